"""A folder that a task or variant refers to, as it is now or as it was at a git ref."""

from collections.abc import Collection
from functools import cache
from pathlib import Path

from pytest_nasde.benchmark import repositories
from pytest_nasde.benchmark.documents import shown
from pytest_nasde.benchmark.files import File, read_folder
from pytest_nasde.errors import ConfigError, InfrastructureError
from pytest_nasde.host.cache import cached_folder, digest
from pytest_nasde.host.programs import git_line


@cache
def referenced_files(folder: Path, ref: str, skip: Collection[str], where: str) -> list[File]:
    """Read once per process, so that a run's trials do not differ by an edit made while it goes on."""
    if not ref:
        if not folder.is_dir():
            raise ConfigError(f"{where}: {shown(folder)} is not a folder; the path starts at this file's folder")
        return read_folder(folder, skip)
    try:
        return read_folder(_exported(folder, ref, where), skip)
    except InfrastructureError as error:
        raise ConfigError(f"{where}: cannot take {shown(folder)} at {ref!r}: {error}") from None


def _exported(folder: Path, ref: str, where: str) -> Path:
    # The folder may be gone from the working tree and still exist at the ref.
    repository = repositories.top_level(next(path for path in (folder, *folder.parents) if path.is_dir()))
    commit = repositories.find_commit(repository, ref)
    if commit is None:
        raise ConfigError(f"{where}: {shown(repository)} has no commit {ref!r}; fetch it, or correct the ref")
    inner = "" if folder == repository else folder.relative_to(repository).as_posix()
    tree = git_line(repository, "rev-parse", f"{commit}:{inner}")
    return cached_folder(
        "refs", digest(tree), lambda into: repositories.export(repository, commit, into, str(repository), inner)
    )
