"""Write an HTML or Markdown report of stored jobs, with a comparison if there is a baseline."""

import argparse
from pathlib import Path

from pytest_nasde.cli import comparing
from pytest_nasde.host.text import one_line


def configure(parser: argparse.ArgumentParser) -> None:
    comparing.add_options(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="Default: report.html in the first job.")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="For a pull request or a job summary.")


def run(arguments: argparse.Namespace) -> int:
    from pytest_nasde.reports.files import write_reports
    from pytest_nasde.reports.report import Report

    report = Report(comparing.stored_trials(arguments), by=arguments.by)
    if arguments.baseline:
        report.comparisons = comparing.comparisons_of(arguments, report.arms)
    default = None if arguments.markdown else report.trials[0].folder.parent / "report.html"
    for line in write_reports(report, arguments.html or default, arguments.markdown):
        print(one_line(line))
    return 0
