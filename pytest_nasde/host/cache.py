"""Things made once and kept between runs."""

import hashlib
import json
import os
import secrets
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path


def cache_dir(*parts: str) -> Path:
    root = os.environ.get("NASDE_CACHE_DIR") or user_cache_path("pytest-nasde")
    folder = Path(root, *parts).expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*parts: object) -> str:
    """A short hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def machine_lock(*key: str) -> FileLock:
    return FileLock(cache_dir("locks") / digest(*key))


def cached_folder(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """The folder that `fill` made, in this process or another. It appears whole or not at all."""
    folder = cache_dir(kind) / key
    if folder.exists():
        return folder
    with machine_lock(kind, key):
        if not folder.exists():
            unfinished = folder.with_name(f"{key}.unfinished")
            remove_tree(unfinished)
            unfinished.mkdir()
            try:
                fill(unfinished)
                unfinished.rename(folder)
            finally:
                remove_tree(unfinished)
    return folder


def write_atomically(path: Path, content: str | bytes) -> None:
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}.unfinished")
    try:
        unfinished.write_bytes(content.encode() if isinstance(content, str) else content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def remove_tree(folder: Path) -> None:
    with suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    if folder.exists() and not folder.is_symlink():
        # Package caches, such as Go's, make their folders read-only, and a runaway copy nests deeper than Python goes.
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, folder.absolute()], capture_output=True, check=False)
