"""Classes that a user names as `module:Class`."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from pytest_nasde.errors import ConfigError


def instantiate(name: str, root: Path, where: str, *needs: str) -> Any:
    """An instance of the named class, which must have the methods `needs`. Modules in `root` are importable."""
    if str(root) not in sys.path:
        sys.path.append(str(root))
    try:
        instance = pkgutil.resolve_name(name)()
    except Exception as error:
        raise ConfigError(f"{where}: cannot load {name!r}: {type(error).__name__}: {error}") from None
    if missing := [method for method in needs if not callable(getattr(instance, method, None))]:
        raise ConfigError(f"{where}: {name!r} has no `{missing[0]}` method")
    return instance
