"""Options that choose among a benchmark's tasks and variants."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_nasde.benchmark import folders
from pytest_nasde.cli.locating import add_project_option, benchmark_root
from pytest_nasde.errors import ConfigError, Findings
from pytest_nasde.host.arguments import count, name

if TYPE_CHECKING:
    from pytest_nasde.benchmark.loading import Benchmark


def add_names_option(parser: "argparse._ActionsContainer", flag: str, help: str) -> None:
    parser.add_argument(flag, type=_names, action="extend", default=[], metavar="A[,B]", help=help)


def add_selection_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("benchmark", nargs="?", type=Path, metavar="BENCH", help="A benchmark's folder, or one task's.")
    add_project_option(parser)
    add_names_option(parser, "--tasks", "Only these tasks. Default: all.")
    add_names_option(parser, "--variant", "Only these variants. Default: all.")
    add("--sandbox", type=name, metavar="NAME", help="As --nasde-sandbox. Default: nasde.toml's.")
    workers = min(max(os.cpu_count() or 1, 2), 8)
    add("--workers", type=count, default=workers, metavar="N", help="Sandboxes at once. Default: %(default)s.")


def selected_benchmark(arguments: argparse.Namespace, findings: Findings) -> "Benchmark":
    """Problems in its files go to `findings`, and the parts that have them are left out."""
    from dataclasses import replace

    from pytest_nasde.benchmark.loading import load_benchmark, variant_names
    from pytest_nasde.benchmark.variant import Overrides
    from pytest_nasde.sandboxes.choice import sandbox_name

    if arguments.benchmark and arguments.project_dir:
        raise ConfigError("BENCH and -C both name the benchmark; give one")
    given = arguments.benchmark or arguments.project_dir
    root = benchmark_root(given)
    pointed_at = folders.enclosing_task(given.resolve()) if given else None
    tasks = known_tasks(arguments.tasks, root) or ([pointed_at.name] if pointed_at else [])
    variants = _known("--variant", "variant", arguments.variant, variant_names(root))
    benchmark = load_benchmark(root, variants or list(folders.variant_folders(root)), Overrides(), findings)
    if not folders.task_folders(root):
        findings.problems.append(f"{root}: has no task; a task is a folder under tasks/ with a task.toml")
    try:
        sandbox_name(arguments.sandbox, benchmark.project)
    except ConfigError as error:
        raise ConfigError(str(error).replace("--nasde-", "--")) from None
    return replace(benchmark, tasks={key: task for key, task in benchmark.tasks.items() if not tasks or key in tasks})


def known_tasks(names: list[str], root: Path) -> list[str]:
    return _known("--tasks", "task", names, [folder.name for folder in folders.task_folders(root)])


def _known(flag: str, noun: str, names: list[str], known: Sequence[str]) -> list[str]:
    from pytest_nasde.benchmark.documents import suggest

    if unknown := [word for word in names if word not in known]:
        raise ConfigError(*(f"{flag}: no {noun} {word!r}; {suggest(word, known)}" for word in unknown))
    return list(dict.fromkeys(names))


def _names(text: str) -> list[str]:
    return [name(word) for word in text.strip(", ").split(",")]
