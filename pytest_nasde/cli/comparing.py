"""What `compare` and `report` share: their options, and the way from jobs to comparisons."""

import argparse
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_nasde.cli.locating import JOB_HELP, add_project_option, job_folder
from pytest_nasde.errors import ConfigError
from pytest_nasde.host.arguments import fraction, name

if TYPE_CHECKING:
    from pytest_nasde.comparison.gate import Comparison
    from pytest_nasde.comparison.observations import Arms
    from pytest_nasde.results.store import Trial


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("jobs", nargs="+", metavar="JOB", help=f"{JOB_HELP} Several are merged.")
    add_project_option(parser)
    add("--baseline", type=name, metavar="VARIANT|PATH", help="A variant in the jobs, another job, or a baseline file.")
    add("--variant", action="append", default=[], metavar="NAME", help="Only this candidate. Repeatable.")
    add(
        "--tolerance",
        type=fraction,
        default=0,
        metavar="X",
        help="The drop to put up with, as a fraction of the scale.",
    )
    add("--target-drop", type=fraction, default=0.1, metavar="X", help="Say how many attempts would catch this drop.")
    add("--by", action="append", default=[], metavar="KEY", help="Break the result down by this task metadata.")


def stored_trials(arguments: argparse.Namespace) -> "list[Trial]":
    from pytest_nasde.results.store import Job

    # The records are many small objects that all stay, which the collector would scan over and over.
    gc.disable()
    folders = dict.fromkeys(job_folder(job, arguments.project_dir) for job in arguments.jobs)
    return [trial for folder in folders for trial in Job(folder).trials(figures_only=True)]


def chosen_variants(arguments: argparse.Namespace, arms: "Arms") -> Sequence[str]:
    from pytest_nasde.benchmark.documents import suggest

    if unknown := [variant for variant in arguments.variant if variant not in arms]:
        raise ConfigError(f"--variant: no variant {unknown[0]!r} in these jobs; {suggest(unknown[0], list(arms))}")
    return list(arguments.variant or [name for name, arm in arms.items() if not arm[0].ablation])


def comparisons_of(arguments: argparse.Namespace, arms: "Arms") -> "list[Comparison]":
    from pytest_nasde.comparison.gate import Rules
    from pytest_nasde.comparison.selection import Baseline

    baseline = Baseline(arguments.baseline, list(arms), Path())
    found = baseline.compare(arms, chosen_variants(arguments, arms), Rules(arguments.tolerance, arguments.target_drop))
    if not found:
        raise ConfigError(f"there is no variant to compare with {arguments.baseline}")
    return found
