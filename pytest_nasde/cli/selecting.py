"""Options that choose among a benchmark's tasks and variants."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_nasde.benchmark import folders
from pytest_nasde.cli.locating import add_project_option, benchmark_roots, pointed_at
from pytest_nasde.errors import ConfigError, Findings
from pytest_nasde.host.arguments import count, name

if TYPE_CHECKING:
    from pytest_nasde.benchmark.loading import Benchmark
    from pytest_nasde.benchmark.project import Project


def add_names_option(parser: "argparse._ActionsContainer", flag: str, help: str) -> None:
    parser.add_argument(flag, type=_names, action="extend", default=[], metavar="A[,B]", help=help)


def add_selection_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("benchmark", nargs="?", type=Path, metavar="BENCH", help="A folder of benchmarks or tasks, or one task's.")
    add_project_option(parser)
    add_names_option(parser, "--tasks", "Only these tasks. Default: all.")
    add_names_option(parser, "--variant", "Only these variants. Default: all.")
    add("--sandbox", type=name, metavar="NAME", help="As --nasde-sandbox. Default: nasde.toml's.")
    workers = min(max(os.cpu_count() or 1, 2), 8)
    add("--workers", type=count, default=workers, metavar="N", help="Sandboxes at once. Default: %(default)s.")


def selected_benchmarks(arguments: argparse.Namespace) -> "list[tuple[Benchmark, Findings]]":
    """Each with the problems in its files. The parts that have them are left out."""
    from dataclasses import replace

    from pytest_nasde.benchmark.loading import variant_names
    from pytest_nasde.session.inputs import load_each
    from pytest_nasde.session.options import Options

    if arguments.benchmark and arguments.project_dir:
        raise ConfigError("BENCH and -C both name the benchmark; give one")
    given = arguments.benchmark or arguments.project_dir
    roots = benchmark_roots(given)
    names = known_tasks(arguments.tasks, roots)
    variants = _known("--variant", "variant", arguments.variant, [own for root in roots for own in variant_names(root)])
    selected = []
    for benchmark, findings in load_each(roots, Options.of(variants=variants, all_variants=not variants)):
        root = benchmark.project.root
        found = folders.named_tasks(root)
        wanted = found.keys() & names if names else _tasks_at(given, found)
        if names and not wanted:
            continue
        if not found:
            findings.problems.append(f"{root}: has no task; a task is a folder under tasks/ with a task.toml")
        check_sandbox(arguments.sandbox, benchmark.project)
        tasks = {key: task for key, task in benchmark.tasks.items() if key in wanted}
        selected.append((replace(benchmark, tasks=tasks), findings))
    if not selected:
        raise ConfigError("the chosen tasks lie in another task's source; name their benchmark's folder")
    return selected


def check_sandbox(option: str | None, project: "Project") -> None:
    from pytest_nasde.sandboxes.registry import sandbox_name

    try:
        sandbox_name(option, project)
    except ConfigError as error:
        raise ConfigError(str(error).replace("--nasde-", "--")) from None


def known_tasks(words: list[str], roots: Sequence[Path]) -> list[str]:
    """Their names. A task in a group can also be given as `group/name`."""
    meant: dict[str, str] = {}
    for root in roots if words else ():
        for own, folder in folders.named_tasks(root).items():
            meant |= {own: own, folders.path_in(root, folder): own}
    return list(dict.fromkeys(meant[word] for word in _known("--tasks", "task", words, list(meant))))


def _tasks_at(given: Path | None, tasks: dict[str, Path]) -> set[str]:
    """The task or the group that was pointed at, or else all."""
    path = pointed_at(given)
    at = {own for own, folder in tasks.items() if path.is_relative_to(folder) or folder.is_relative_to(path)}
    return at if given and at else set(tasks)


def _known(flag: str, noun: str, names: list[str], known: Sequence[str]) -> list[str]:
    from pytest_nasde.benchmark.loading import suggest_task

    if unknown := [word for word in names if word not in known]:
        choices = list(dict.fromkeys(known))
        raise ConfigError(*(f"{flag}: no {noun} {word!r}; {suggest_task(word, choices)}" for word in unknown))
    return list(dict.fromkeys(names))


def _names(text: str) -> list[str]:
    return [name(word) for word in text.strip(", ").split(",")]
