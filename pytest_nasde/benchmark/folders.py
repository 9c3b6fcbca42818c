"""Where a benchmark's parts lie on disk. Imported by every pytest run that meets a task, so it stays light."""

from pathlib import Path


def is_task(folder: Path) -> bool:
    if not (folder / "task.toml").is_file():
        return False
    return folder.parent.name == "tasks" or (folder / "instruction.md").is_file() or (folder / "steps").is_dir()


def enclosing_task(path: Path) -> Path | None:
    """The outermost one: a task's own environment may hold another benchmark."""
    return next((folder for folder in reversed((path, *path.parents)) if is_task(folder)), None)


def root_of_task(task: Path) -> Path:
    home = task.parent.parent if task.parent.name == "tasks" else task.parent
    return home.parent if home.name == ".nasde" else home


def tasks_folder(root: Path) -> Path:
    return root / ".nasde/tasks" if (root / ".nasde/tasks").is_dir() else root / "tasks"


def jobs_folder(root: Path) -> Path:
    return root / ".nasde/jobs" if (root / ".nasde").is_dir() else root / "jobs"


def task_folders(root: Path) -> list[Path]:
    """A benchmark's tasks: those under `tasks/`, or else Harbor task folders directly in `root`."""
    home = tasks_folder(root) if tasks_folder(root).is_dir() else root
    return sorted(folder for folder in home.iterdir() if not folder.name.startswith(".") and is_task(folder))


def variant_folders(root: Path) -> dict[str, Path]:
    return {
        folder.name: folder
        for home in (root / "variants", root / ".nasde/variants")
        if home.is_dir()
        for folder in sorted(home.iterdir())
        if folder.is_dir() and not folder.name.startswith((".", "__"))
    }


def is_benchmark(folder: Path) -> bool:
    return (folder / "nasde.toml").is_file() or any(tasks_folder(folder).glob("*/task.toml"))


def enclosing_benchmark(path: Path) -> Path | None:
    if task := enclosing_task(path):
        return root_of_task(task)
    found = next((folder for folder in (path, *path.parents) if is_benchmark(folder)), None)
    return found.parent if found and found.name == ".nasde" else found


def holds_no_tests(folder: Path) -> bool:
    """Results, and variants' skills, hold Python files that must never be imported on the host."""
    if folder.name in {"jobs", "variants"} and is_benchmark(folder.parent):
        # With .nasde/, a `jobs` beside it is the project's own.
        return folder.name == "variants" or not (folder.parent / ".nasde").is_dir()
    return (folder / ".nasde-job").is_file()


def private_paths(root: Path) -> list[Path]:
    """What no agent may see, if the benchmark lies inside a source tree."""
    names = ["nasde.toml", "pricing.toml", "assessment_dimensions.json", ".env", ".nasde"]
    if not (root / ".nasde/tasks").is_dir():
        names += ["tasks", "variants", "jobs"]
    return [root / name for name in names]
