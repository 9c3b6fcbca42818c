"""One offline page. It holds no script and forbids any, so whatever an agent wrote stays text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pytest_nasde.agents.trajectory import Step, Trajectory
from pytest_nasde.host import text
from pytest_nasde.reports import charts, comparison
from pytest_nasde.reports.junit import explanation
from pytest_nasde.reports.report import Report
from pytest_nasde.results.store import PATCH, TEST_OUTPUT, Trial
from pytest_nasde.results.summary import grouped
from pytest_nasde.version import __version__

MAX_TRIALS_IN_FULL = 500
_PAGE_CHARS = 30_000_000
_MAX_PART_CHARS = 200_000
_MAX_STEP_CHARS = 2000


@dataclass(frozen=True)
class Details:
    """The long parts of a trial, each cut to its share of the page."""

    trial: Trial
    share: int

    @property
    def why(self) -> str:
        return "" if self.trial.passed else explanation(self.trial).partition("\n\n")[0]

    @property
    def diff(self) -> Iterator[tuple[str, str]]:
        """Runs of lines of one kind, which keeps the page's elements few."""
        kinds = {"+": "added", "-": "removed", "@": "place", "d": "file"}
        for kind, lines in groupby(self._read(PATCH).splitlines(), lambda line: kinds.get(line[:1], "")):
            yield kind, "\n".join(lines)

    @property
    def test_output(self) -> str:
        return self._read(TEST_OUTPUT)

    @property
    def steps(self) -> Iterator[tuple[str, str]]:
        left = self.share
        for label, content in self._all_steps():
            if left <= 0:
                yield "cut", "The rest is in agent/trajectory.json."
                return
            left -= min(len(content), _MAX_STEP_CHARS) + 100
            yield label, text.shortened(content, _MAX_STEP_CHARS)

    def _all_steps(self) -> Iterator[tuple[str, str]]:
        with suppress(OSError, ValueError, LookupError):
            trajectory = Trajectory.from_atif(self.trial.trajectory)
            yield "task", self.trial.instruction
            yield from _entries(trajectory.steps, "")
            for steps in trajectory.subagents.values():
                yield from _entries(steps, "subagent: ")

    def _read(self, name: str) -> str:
        path = self.trial.folder / name
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            size, half = path.stat().st_size, self.share // 2
            content = file.read(self.share if size <= self.share else half)
            if size > self.share:
                file.seek(size - half)
                content += f"\n[{size - 2 * half:,} bytes cut; see {name}]\n".encode() + file.read()
        return content.decode(errors="replace")


def html(report: Report) -> str:
    # Those that need a look come first, if not all fit.
    ranked = sorted(report.trials, key=lambda trial: (trial.passed and not trial.record.marks, trial.record.attempt))
    in_full = {id(trial) for trial in ranked[:MAX_TRIALS_IN_FULL]}
    shown = sorted((t for t in report.trials if id(t) in in_full), key=lambda t: (t.record.task, t.record.variant))
    share = min(_MAX_PART_CHARS, _PAGE_CHARS // (3 * len(shown) or 1))
    by_task = grouped(sorted(report.trials, key=lambda trial: trial.record.task), lambda trial: trial.record.task)
    return (
        _templates()
        .get_template("report.html")
        .render(
            report=report,
            grid={task: grouped(own, lambda trial: trial.record.variant) for task, own in by_task.items()},
            anchors={id(trial): f"trial-{number}" for number, trial in enumerate(shown)},
            # Loaded whole one at a time, and dropped again once written.
            details=(Details(Trial.load(trial.folder), share) for trial in shown),
            profiles=charts.profiles(report.verdict.arms),
            scatter=charts.scatter(report.verdict.arms),
        )
    )


def _templates() -> Environment:
    def plain(value: object) -> object:
        return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value

    loader = PackageLoader("pytest_nasde.reports")
    options = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, finalize=plain, trim_blocks=True)
    options.globals.update(text=text, comparison=comparison, forest=charts.forest, id=id, version=__version__)
    return options


def _entries(steps: list[Step], prefix: str) -> Iterator[tuple[str, str]]:
    for step in steps:
        yield from (
            (prefix + label, said) for label, said in (("thinks", step.reasoning), ("says", step.message)) if said
        )
        for call in step.tool_calls:
            yield prefix + call.name, json.dumps(call.arguments, indent=1, ensure_ascii=False).replace("\\n", "\n")
            yield from [("result", call.result)] if call.result else []
