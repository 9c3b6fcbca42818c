"""Finds the benchmark and the jobs that a command is about."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_nasde.benchmark import folders
from pytest_nasde.errors import ConfigError, Findings
from pytest_nasde.host.text import some

if TYPE_CHECKING:
    from pytest_nasde.benchmark.project import Project
    from pytest_nasde.results.store import Job, Trial

JOB_HELP = "A job's folder, its name in jobs/, or `latest`."


def add_project_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-C", "--project-dir", type=Path, metavar="DIR", help="The benchmark. Default: the one around you."
    )


def pointed_at(given: Path | None) -> Path:
    """With links left as they are, since a task may be linked into a benchmark."""
    return Path(os.path.abspath(given or "."))  # noqa: PTH100


def benchmark_roots(given: Path | None) -> list[Path]:
    """Those whose tasks pytest would collect in that folder, or else the one around it."""
    path = pointed_at(given)
    if path.exists() and (roots := folders.benchmarks_under(path)):
        return roots
    if path.exists() and (root := folders.enclosing_benchmark(path)):
        return [root]
    raise ConfigError(f"no benchmark was found in or around {given or path}; name its folder with -C")


def benchmark_root(given: Path | None, *near: Path) -> Path:
    """For a command that works on one benchmark: the one around it, or else the only one in its folder."""
    for path in [pointed_at(given)] if given else [*near, Path.cwd()]:
        if path.exists() and (root := folders.enclosing_benchmark(path)):
            return root.resolve()
    first, *others = benchmark_roots(given)
    if others:
        found = some([os.path.relpath(root) for root in (first, *others)])
        raise ConfigError(f"{given or Path.cwd()} holds several benchmarks: {found}; name one with -C")
    return first.resolve()


def benchmark_to_add_to(into: str | Path | None, if_none: str) -> Path:
    """The folder of `--into`, which need not exist, or else the benchmark around the user."""
    try:
        root = Path(into).resolve() if into else benchmark_root(None)
    except ConfigError:
        raise ConfigError(if_none) from None
    if root.exists() and not root.is_dir():
        raise ConfigError(f"--into: {into} is not a folder")
    if root.is_dir() and not folders.tasks_folder(root).is_dir() and folders.task_folders(root):
        raise ConfigError(f"--into: a tasks/ folder would hide the tasks that lie directly in {root}; move them to it")
    return root


def project_at(root: Path) -> "Project":
    """Raises ConfigError for any problem in the benchmark's own files."""
    from pytest_nasde.benchmark.project import load_project

    findings = Findings()
    project = load_project(root, findings)
    findings.raise_problems()
    return project


def task_of(trial: "Trial", root: Path, tasks: dict[str, Path]) -> str | None:
    """The name that a stored trial's task has today, which another task of the same name may have changed."""
    name, group = trial.record.task, trial.record.metadata.get("group")
    by_path = {folders.path_in(root, folder): today for today, folder in tasks.items()}
    # A job that lies in a group was run with that group as its benchmark.
    beside_jobs = folders.path_in(root, trial.folder.parent.parent.parent / name)
    paths = [path for path in (f"{group}/{name}", beside_jobs, name) if path in by_path]
    return by_path[paths[0]] if paths else name if name in tasks else None


def job_named(name: str, project_dir: Path | None) -> "Job":
    from pytest_nasde.results.store import PLAN, RESULT, Job, runs_in

    def is_job(folder: Path) -> bool:
        """Also one that was stopped before any trial ended, or `latest` would give an earlier run's verdict."""
        return (folder / PLAN).is_file() or any(folder.glob(f"*/{RESULT}"))

    if Path(name).is_dir():
        folder = Path(name).resolve()
    else:
        home = folders.jobs_folder(benchmark_root(project_dir))
        jobs = runs_in(home) if name == "latest" else []
        folder = max(filter(is_job, jobs), key=lambda job: (job.name[:20], job.stat().st_mtime_ns), default=home / name)
    if not is_job(folder):
        raise ConfigError(f"{name}: is not a job with stored trials; give a folder under jobs/")
    return Job(folder)
