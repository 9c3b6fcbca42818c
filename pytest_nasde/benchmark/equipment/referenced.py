"""A folder that a task or variant refers to, as it is now or as it was at a git ref."""

import re
from collections.abc import Collection
from pathlib import Path

from pytest_nasde.benchmark.documents import shown
from pytest_nasde.benchmark.files import File, outside, read_folder, stat_files, walk
from pytest_nasde.benchmark.folders import private_paths, root_of_task
from pytest_nasde.benchmark.sources import repositories
from pytest_nasde.benchmark.sources.outputs import Kind, own_outputs, remembered_kinds, without_outputs
from pytest_nasde.benchmark.sources.surveys import committed_outputs, enclosing_submodule, gaps
from pytest_nasde.errors import ConfigError, InfrastructureError
from pytest_nasde.host.cache import cache_dir, cached_folder, digest
from pytest_nasde.host.git import Git
from pytest_nasde.host.ignores import is_ignored

_EVALS = re.compile(r"(skills/)?([^/]+/)?evals/")
_TASK_FILE = re.compile(r"(^|/)tasks/.+/task\.toml$")
_ENV_FILE = re.compile(r"(^|/)\.env(?!\.(example|sample|template)$)(rc|[.-][^/]+)$")


def referenced_files(folder: Path, ref: str, skip: Collection[str], where: str) -> list[File]:
    try:
        if ref:
            exported = _exported(folder, ref, where)
            return _read(exported, skip, _without_answers(exported, skip)[0])
        if problems := enclosing_submodule(folder):
            raise ConfigError(*(f"{where}: {problem}" for problem in problems))
        if not folder.is_dir():
            raise ConfigError(f"{where}: {shown(folder)} is not a folder; the path starts at this file's folder")
        return _working_files(folder, skip, where)
    except (InfrastructureError, OSError) as error:
        raise ConfigError(f"{where}: cannot take {shown(folder)}{f' at {ref!r}' if ref else ''}: {error}") from None


def _exported(folder: Path, ref: str, where: str) -> Path:
    # The folder may be gone from the working tree and still exist at the ref.
    repository = Git(next(path for path in (folder, *folder.parents) if path.is_dir())).top_level()
    commit = Git(repository).find_commit(ref)
    if commit is None:
        raise ConfigError(f"{where}: {shown(repository)} has no commit {ref!r}; fetch it, or correct the ref")
    inner = "" if folder == repository else folder.relative_to(repository).as_posix()
    pinned = repositories.Commit(repository, commit, str(repository), inner)
    # By commit, as the rules for Git LFS may lie above the folder.
    return cached_folder("refs", digest(pinned.tree), lambda into: pinned.export(into, committed_outputs(pinned, ())))


def _working_files(folder: Path, skip: Collection[str], where: str) -> list[File]:
    paths, kinds, left_out = _without_answers(folder, skip)
    if problems := gaps(folder, kinds, [*left_out, *skip, "evals"]):
        raise ConfigError(*(f"{where}: {problem}" for problem in problems))
    # Other files that git ignores stay, as a plugin often runs from what it has built.
    return _read(folder, skip, [path for path in paths if not (_ENV_FILE.search(path) and is_ignored(folder / path))])


def _without_answers(folder: Path, skip: Collection[str]) -> tuple[list[str], dict[str, Kind], list[str]]:
    """The paths to take, their kinds, and what is left out.

    A skill's or plugin's own evals, a benchmark kept inside it and our outputs show what the agent is judged by.
    """
    paths = list(walk(folder, skip))
    roots = {root_of_task((folder / path).parent) for path in paths if _TASK_FILE.search(path)}
    private = [cache_dir(), *(path for root in roots for path in private_paths(root))]
    left_out = [str(path.relative_to(folder)) for path in private if path.is_relative_to(folder)]
    stats = stat_files(folder, (path for path in outside(paths, left_out) if not _EVALS.match(path)))
    kinds = remembered_kinds(folder, stats)
    left_out += own_outputs(stats, kinds)
    paths = outside(stats, left_out)
    return paths, {path: kinds[path] for path in paths if path in kinds}, left_out


def _read(folder: Path, skip: Collection[str], paths: list[str]) -> list[File]:
    # A link that leaves the folder may bring in more of our outputs.
    return without_outputs(read_folder(folder, skip, paths))
