"""With a baseline, the comparison decides the run, and failed trials alone do not."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import pytest

from pytest_nasde.comparison.gate import Comparison, Rules, attempts_for_significance
from pytest_nasde.comparison.observations import Observation, arms_of
from pytest_nasde.comparison.permutation import can_reach
from pytest_nasde.comparison.selection import Baseline
from pytest_nasde.errors import ConfigError
from pytest_nasde.host.text import counted, one_line
from pytest_nasde.plugin.options import only_looks
from pytest_nasde.plugin.preflight import PlannedTrial
from pytest_nasde.plugin.run import Run
from pytest_nasde.reports.comparison import comparison_lines
from pytest_nasde.results.store import RESULT, Trial
from pytest_nasde.results.summary import grouped
from pytest_nasde.trial.reuse import set_aside

Planned = Mapping[str, PlannedTrial]


class Gate:
    def __init__(self, run: Run, baseline: Baseline, planned: Callable[[], Planned]) -> None:
        self.run, self.config, self.baseline, self._planned = run, run.config, baseline, planned
        option = self.config.option
        set_aside(run.state, ((own.task, own.started_at) for own in baseline.stored_trials))
        self.rules = Rules(option.nasde_tolerance, option.nasde_target_drop)
        self.comparisons = run.comparisons
        self._unforgiven = False

    def design_problems(self) -> list[str]:
        """A run whose result could not pass the gate, however it came out, is not worth paying for."""
        problems = []
        for trials in grouped(self._planned().values(), lambda trial: trial["root"]).values():
            counts = Counter((trial["arm"], trial["task"]) for trial in trials)
            candidates = self._candidates(trials)
            if not candidates:
                problems.append(f"--nasde-baseline: no other variant than {self.baseline.variant} has a trial to run")
            for name in candidates:
                try:
                    problems += self._too_small(name, counts, Rules(candidates=len(candidates)).alpha)
                except ConfigError as error:
                    problems += error.problems
        return problems

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._unforgiven |= report.failed and not getattr(report, "nasde_verdict", False)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._unforgiven |= report.failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.USAGE_ERROR or only_looks(self.config) or not self._planned():
            return
        for root, own in grouped(self._planned().items(), lambda entry: Path(entry[1]["root"])).items():
            self.comparisons[root] = self._compare(dict(own))
        comparisons = [comparison for own in self.comparisons.values() for comparison in own]
        forgivable = session.exitstatus == pytest.ExitCode.TESTS_FAILED and not (self._unforgiven or session.shouldfail)
        for root, own_comparisons in self.comparisons.items():
            for comparison in own_comparisons:
                self._report(session, root, comparison)
        if forgivable or session.exitstatus == pytest.ExitCode.OK:
            passed = all(comparison.passed for comparison in comparisons)
            session.exitstatus = pytest.ExitCode.OK if passed else pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for comparison in (comparison for own in self.comparisons.values() for comparison in own):
            terminalreporter.write_sep("=", "nasde: gate")
            first, *rest = comparison_lines(comparison, self.config.option.nasde_by)
            terminalreporter.write_line(first, bold=True, green=comparison.passed, red=not comparison.passed)
            for line in rest:
                terminalreporter.write_line(line)

    def _candidates(self, trials: list[PlannedTrial]) -> list[str]:
        variants = self.run.benchmarks[Path(trials[0]["root"])].variants
        whole = (trial["arm"] for trial in trials if not variants[trial["variant"]].omission)
        return [arm for arm in dict.fromkeys(whole) if arm != self.baseline.variant]

    def _too_small(self, name: str, counts: Counter[tuple[str, str]], alpha: float) -> list[str]:
        label, stored = self.baseline.arm_for(name, {})
        on_record = Counter(own.task for own in stored if own.outcome != "error")
        sizes = [
            (before, attempts)
            for (arm, task), attempts in counts.items()
            if arm == name and (before := counts[label, task] if self.baseline.variant else on_record[task])
        ]
        if not sizes:
            return [f"--nasde-baseline: {label} has no trial of any task that {name} is to run"]
        if can_reach(alpha, sizes):
            return []
        needed = attempts_for_significance(alpha, lambda n: [(n if self.baseline.variant else b, n) for b, _ in sizes])
        return [
            f"--nasde-baseline: with {counted(len(sizes), 'task')} and so few attempts, no result of {name} could be "
            f"significant; pass --nasde-attempts={needed} or more, or add tasks"
        ]

    def _compare(self, planned: Planned) -> list[Comparison]:
        finished = {folder for folder in planned if Path(folder, RESULT).exists()}
        arms = arms_of(
            Observation.of(Trial.load(Path(folder), figures_only=True)) for folder in planned if folder in finished
        )
        comparisons = self.baseline.compare(arms, self._candidates(list(planned.values())), self.rules)
        missing = Counter(trial["arm"] for folder, trial in planned.items() if folder not in finished)
        for comparison in comparisons:
            if count := missing[comparison.candidate] + missing[comparison.baseline]:
                comparison.doubts.insert(0, f"{counted(count, 'trial')} did not run to the end")
        return comparisons

    def _report(self, session: pytest.Session, root: Path, comparison: Comparison) -> None:
        """The verdict as a test of its own, which is how it reaches JUnit."""
        suite = one_line(self.run.benchmarks[root].project.name).replace("::", ":").replace("[", "(")
        nodeid = f"{suite}::gate[{one_line(comparison.candidate)}]"
        text = "\n".join(comparison_lines(comparison, self.config.option.nasde_by))
        named = {"verdict": comparison.verdict, "baseline": comparison.baseline, "candidate": comparison.candidate}
        properties = [(f"nasde.gate.{key}", one_line(value)) for key, value in named.items()]
        session.testscollected += 1
        for phase in ("setup", "call", "teardown"):
            failed = phase == "call" and not comparison.passed
            report = pytest.TestReport(
                nodeid,
                (suite, None, nodeid.partition("::")[2]),
                {},
                "failed" if failed else "passed",
                text if failed else None,
                phase,
                user_properties=properties if self.config.getini("nasde_junit_properties") else [],
            )
            self.config.hook.pytest_runtest_logreport(report=report)
