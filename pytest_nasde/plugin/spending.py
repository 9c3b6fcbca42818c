"""What a run will likely cost, and whether it kept to its budget."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import pytest

from pytest_nasde.errors import ConfigError
from pytest_nasde.host.text import counted, dollars, duration, one_line
from pytest_nasde.plugin.cases import Case
from pytest_nasde.plugin.run import Run
from pytest_nasde.results.history import Forecast
from pytest_nasde.results.pricing import total_cost
from pytest_nasde.results.store import Trial
from pytest_nasde.trial.admission import Budget


def forecast_line(run: Run, trials: Iterable[tuple[Case, str]]) -> str:
    """`trials` are each a case and its arm's name."""
    forecasts = {root: Forecast(run.job(root)) for root in run.benchmarks}
    review_costs: dict[Path | None, float] = {None: 0}
    seconds, cost, known, unknown = 0.0, 0.0, 0, 0
    for case, arm in trials:
        forecast, task = forecasts[case.task.project.root], case.task.name
        if (length := forecast.duration_sec(task, arm)) is None:
            unknown += 1
            continue
        repetitions = run.repetitions(case.task, case.variant)
        reviewed = forecast.reviewed(task, arm) if repetitions else None
        if reviewed and reviewed not in review_costs:
            review_costs[reviewed] = _cost_of_a_review(reviewed)
        seconds, known = seconds + length, known + 1
        cost += (forecast.cost_usd(task, arm) or 0) + repetitions * review_costs[reviewed]
    if not known:
        return "no earlier job tells what they would cost"
    rest = f", and {counted(unknown, 'trial')} of variants that have not run before" if unknown else ""
    return f"going by earlier jobs, about {dollars(cost)} and {duration(seconds)} on one worker{rest}"


def _cost_of_a_review(folder: Path) -> float:
    with suppress(ConfigError):
        costs = [total_cost(call.cost_usd for call in review.calls) for review in Trial.load(folder).assessment.reviews]
        return fmean([cost for cost in costs if cost is not None] or [0])
    return 0


class BudgetReport:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._line = ""

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if reason := self._budget.why_closed():
            spent = self._budget.spent_usd
            over = f", {dollars(spent - self._budget.limit_usd)} over it" if spent > self._budget.limit_usd else ""
            self._line = f"nasde: {reason}; the run cost {dollars(spent)}{over}. --nasde-reuse runs only what is left"
            if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._line:
            terminalreporter.write_line(one_line(self._line), red=True)
