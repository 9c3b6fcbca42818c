"""Finds the benchmark and the jobs that a command is about."""

import argparse
from pathlib import Path

from pytest_nasde.benchmark import folders
from pytest_nasde.errors import ConfigError

JOB_HELP = "A job's folder, its name in jobs/, or `latest`."


def add_project_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-C", "--project-dir", type=Path, metavar="DIR", help="The benchmark. Default: the one around you."
    )


def benchmark_root(given: Path | None, *near: Path) -> Path:
    for path in [given] if given else [*near, Path()]:
        if path.exists() and (root := folders.enclosing_benchmark(path.resolve())):
            return root
    raise ConfigError(f"no benchmark was found at or above {given or Path.cwd()}; name its folder with -C")


def job_folder(name: str, project_dir: Path | None) -> Path:
    if Path(name).is_dir():
        folder = Path(name).resolve()
    else:
        home = folders.jobs_folder(benchmark_root(project_dir))
        stored = (
            sorted({p.parent for p in home.glob("*/.nasde-job") if any(p.parent.glob("*/result.json"))})
            if name == "latest"
            else []
        )
        folder = max(stored, key=lambda job: (job.name[:20], job.stat().st_mtime_ns), default=home / name)
    if not any(folder.glob("*/result.json")):
        raise ConfigError(f"{name}: is not a job with stored trials; give a folder under jobs/")
    return folder
