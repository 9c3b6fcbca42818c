"""A task's starting tree: pinned once per run, and written out with a single commit."""

import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pytest_nasde.benchmark import repositories
from pytest_nasde.benchmark.documents import shown
from pytest_nasde.benchmark.files import folder_digest
from pytest_nasde.benchmark.folders import private_paths, task_folders
from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import ConfigError, Fault, InfrastructureError
from pytest_nasde.host.cache import digest, remove_tree
from pytest_nasde.host.programs import NEUTRAL_GIT, git, init_repository
from pytest_nasde.host.run_state import RunState

_TASK_PARTS = ("task.toml", "tests", "solution", "assessment_criteria.md", "ground_truth_decisions.json", "precheck.sh")


@dataclass(frozen=True)
class StartingTree:
    folder: str
    """The repository or plain folder on this machine that the files come from."""
    origin: str
    content: str
    """The commit, or a hash of the working files."""
    commit: str | None
    left_out: list[str]
    public_urls: list[str]
    """Where else the repository, and so perhaps the fix, can be found."""

    @property
    def key(self) -> str:
        return digest(self.content, self.left_out) if self.commit else self.content

    @property
    def is_remote(self) -> bool:
        return repositories.is_remote(self.origin)

    def write_to(self, into: Path) -> None:
        """A fresh repository, so no later commit can be found in it."""
        into.mkdir(parents=True, exist_ok=True)
        if self.commit:
            repositories.export(Path(self.folder), self.commit, into, self.origin)
            for path in (into / name for name in self.left_out):
                # At this commit a folder on the way may be a link to somewhere on this machine.
                if not path.parent.resolve().is_relative_to(into.resolve()):
                    continue
                if path.is_symlink() or path.is_file():
                    path.unlink()
                else:
                    remove_tree(path)
        else:
            paths = self.working_files()
            if folder_digest(Path(self.folder), paths) != self.content:
                raise InfrastructureError(Fault.SETUP, f"{self.folder} changed after the run began; start it again")
            for name in paths:
                (into / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(Path(self.folder, name), into / name, follow_symlinks=False)
        _commit_everything(into)

    def working_files(self) -> list[str]:
        prefixes = tuple(f"{name}/" for name in self.left_out)
        return [path for path in repositories.working_files(Path(self.folder)) if not f"{path}/".startswith(prefixes)]


def pin_source(task: Task, run: RunState) -> StartingTree | None:
    """Every trial of a run starts from the same tree, even if a branch moves meanwhile."""
    source = task.config.nasde.source
    if not task.has_source:
        return None
    location = source.git or source.path
    if not (source.git and repositories.is_remote(location)):
        location = str((task.folder / Path(location).expanduser()).resolve())
    ref = source.ref if source.git else ""
    try:
        key = f"source {digest(location, ref, str(task.project.root))}"
        return StartingTree(**run.once(key, lambda: asdict(_pin(location, ref, task, run))))
    except (InfrastructureError, OSError) as error:
        raise ConfigError(f"{task.where}: nasde.source: {repositories.without_login(str(error))}") from None


def _pin(location: str, ref: str, task: Task, run: RunState) -> StartingTree:
    if repositories.is_remote(location):
        mirror, fetched = repositories.fetch(location, ref or "HEAD")
        return StartingTree(str(mirror), location, fetched, fetched, _benchmark_in_clone(location, task), [location])
    folder = Path(location)
    if not folder.is_dir():
        raise InfrastructureError(Fault.SETUP, f"{shown(folder)} is not a folder; the path starts at the task's folder")
    if not ref:
        tree = StartingTree(location, location, "", None, _left_out(folder, task, run), repositories.remotes(folder))
        return replace(tree, content=folder_digest(folder, tree.working_files()))
    folder = repositories.top_level(folder)
    commit = repositories.find_commit(folder, ref) or repositories.find_commit(folder, f"origin/{ref}")
    if commit is None:
        raise InfrastructureError(Fault.SETUP, f"{shown(folder)} has no commit {ref!r}; fetch it, or correct the ref")
    return StartingTree(
        str(folder), str(folder), commit, commit, _left_out(folder, task, None), repositories.remotes(folder)
    )


def _benchmark_in_clone(url: str, task: Task) -> list[str]:
    """A benchmark that names its own repository by URL is in that source too."""
    root = task.project.root.resolve()
    clone = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), None)
    if clone is None:
        return []
    same = repositories.address(url) in map(repositories.address, [str(clone), *repositories.remotes(clone)])
    return _left_out(clone, task, None) if same else []


def _left_out(source: Path, task: Task, run: RunState | None) -> list[str]:
    """The benchmark's own files, where they lie inside the source."""
    root = task.project.root.resolve()
    private: Iterable[Path] = [*private_paths(root), *map(Path, (run and run.get("jobs")) or [])]
    if task.folder.parent.name != "tasks":
        private = [*private, *task_folders(root)]
    if root != source and not (root / ".nasde").is_dir():
        private = [*private, root]
    if source == task.folder.resolve():
        private = [source / name for name in _TASK_PARTS]
    inside = {str(path.relative_to(source)) for path in private if path != source and path.is_relative_to(source)}
    return sorted(name for name in inside if not any(name.startswith(f"{other}/") for other in inside))


def _commit_everything(folder: Path) -> None:
    init_repository(folder)
    quiet = ("-c", "gc.auto=0", "-c", "maintenance.auto=false", "-c", "core.logAllRefUpdates=false")
    # One pack instead of a file per object, which every copy of the tree would have to repeat.
    git(folder, "-c", "core.bigFileThreshold=1", "-c", "core.compression=1", "add", "--all", "--force", env=NEUTRAL_GIT)
    git(folder, *quiet, "commit", "--quiet", "--allow-empty", "--message=Initial commit", env=NEUTRAL_GIT)
    for key, value in (("user.name", "nasde"), ("user.email", "nasde@localhost")):
        git(folder, "config", key, value, env=NEUTRAL_GIT)
