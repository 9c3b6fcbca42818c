"""Compare stored trials with a baseline, or save them as one. Exits 1 if the gate fails."""

import argparse
from pathlib import Path

from pytest_nasde.cli import comparing
from pytest_nasde.errors import ConfigError
from pytest_nasde.host.text import counted, one_line


def configure(parser: argparse.ArgumentParser) -> None:
    comparing.add_options(parser)
    parser.add_argument("--save", type=Path, metavar="FILE", help="Write the trials' figures as a baseline to commit.")


def run(arguments: argparse.Namespace) -> int:
    from pytest_nasde.comparison.ablation import contributions
    from pytest_nasde.comparison.observations import Observation, arms_of, load_arms, save_baseline
    from pytest_nasde.reports.comparison import ablation_lines, comparison_lines

    arms = arms_of(map(Observation.of, comparing.stored_trials(arguments)))
    parts = ablation_lines(contributions(arms))
    if not (arguments.baseline or arguments.save or parts):
        raise ConfigError(f"say what to compare with: --baseline VARIANT ({', '.join(arms)}) or --baseline PATH")
    comparisons = comparing.comparisons_of(arguments, arms) if arguments.baseline else []
    for comparison in comparisons:
        print("\n".join(comparison_lines(comparison, arguments.by)), end="\n\n")
    if parts:
        print("\n".join(parts))
    if arguments.save:
        if arguments.save.is_dir():
            raise ConfigError(f"--save: {arguments.save} is a folder; name a file, such as baseline.json")
        if arguments.save.exists() and arguments.save.stat().st_size:
            # Only an earlier baseline is ever overwritten.
            load_arms(arguments.save)
        kept = [own for name in comparing.chosen_variants(arguments, arms) for own in arms[name]]
        save_baseline(kept, arguments.save)
        print(one_line(f"saved {counted(len(kept), 'trial')} to {arguments.save}"))
    return int(not all(comparison.passed for comparison in comparisons))
