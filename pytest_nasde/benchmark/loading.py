"""Loads a whole benchmark, and gathers every problem in its files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_nasde.benchmark import folders
from pytest_nasde.benchmark.documents import shown, suggest
from pytest_nasde.benchmark.project import Project, load_project
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.task_loading import load_task
from pytest_nasde.benchmark.variant import BUILT_IN_VARIANTS, Overrides, Variant, load_variant
from pytest_nasde.errors import Findings


@dataclass(frozen=True)
class Benchmark:
    project: Project
    tasks: dict[str, Task]
    variants: dict[str, Variant]


def variant_names(root: Path) -> list[str]:
    return list(dict.fromkeys([*folders.variant_folders(root), *BUILT_IN_VARIANTS]))


def load_benchmark(
    root: Path, wanted: Sequence[str] | None, overrides: Overrides, findings: Findings, baseline: str | None = None
) -> Benchmark:
    """With the `wanted` variants that it has, or with its default variant if `wanted` is None, after the baseline."""
    project = load_project(root, findings)
    tasks = {}
    for folder in folders.task_folders(root):
        with findings.gathering():
            tasks[folder.name] = load_task(folder, project, findings)
    findings.problems += _unreadable_tasks(root)

    known = variant_names(root)
    if wanted is None:
        default = project.config.defaults.variant
        wanted = [default] if default else []
        if default and default not in known:
            where = shown(root / "nasde.toml")
            findings.problems.append(f"{where}: defaults.variant: no variant {default!r}; {suggest(default, known)}")
    variants = {}
    homes = folders.variant_folders(root)
    for name in (name for name in dict.fromkeys([baseline or "", *wanted]) if name in known):
        with findings.gathering():
            variants[name] = load_variant(name, homes.get(name), project, overrides, findings)
            findings.problems += _unknown_scope(variants[name], tasks)
    return Benchmark(project, tasks, variants)


def _unreadable_tasks(root: Path) -> list[str]:
    """Folders that look like tasks but would silently not run."""
    home = folders.tasks_folder(root)
    return [
        f"{shown(folder)}: has no task.toml; add one, or move the folder out of {home.name}/"
        for folder in sorted({path.parent for path in home.glob("[!.]*/instruction.md")})
        if not (folder / "task.toml").is_file()
    ]


def _unknown_scope(variant: Variant, tasks: dict[str, Task]) -> list[str]:
    if not variant.config.tasks:
        return []
    known = {folder.name for folder in folders.task_folders(variant.project.root)}
    known.update(*(task.names for task in tasks.values()))
    return [
        f"{variant.where}: tasks: no task {name!r}; {suggest(name, sorted(known))}"
        for name in variant.config.tasks
        if name not in known
    ]
