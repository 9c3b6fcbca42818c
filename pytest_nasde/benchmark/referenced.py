"""A folder that a task or variant refers to, as it is now or as it was at a git ref."""

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

from pytest_nasde.benchmark import repositories
from pytest_nasde.benchmark.documents import shown
from pytest_nasde.benchmark.files import File, read_folder, walk
from pytest_nasde.benchmark.folders import private_paths, root_of_task
from pytest_nasde.errors import ConfigError, InfrastructureError
from pytest_nasde.host.cache import cached_folder, digest
from pytest_nasde.host.programs import git_line

_EVALS = re.compile(r"(skills/)?([^/]+/)?evals/")


@cache
def referenced_files(folder: Path, ref: str, skip: Collection[str], where: str) -> list[File]:
    """Read once per process, so that a run's trials do not differ by an edit made while it goes on."""
    if not ref:
        if not folder.is_dir():
            raise ConfigError(f"{where}: {shown(folder)} is not a folder; the path starts at this file's folder")
        return _without_answers(folder, skip)
    try:
        return _without_answers(_exported(folder, ref, where), skip)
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


def _without_answers(folder: Path, skip: Collection[str]) -> list[File]:
    """A skill's or plugin's own evals, and a benchmark kept inside it, are what the agent is judged by."""
    paths = list(walk(folder, skip))
    roots = {root_of_task((folder / path).parent) for path in paths if re.search(r"(^|/)tasks/[^/]+/task\.toml$", path)}
    private = [path for root in roots for path in private_paths(root) if path.is_relative_to(folder)]
    hidden = tuple(f"{path.relative_to(folder)}/" for path in private)
    return read_folder(folder, skip, [p for p in paths if not f"{p}/".startswith(hidden) and not _EVALS.match(p)])
