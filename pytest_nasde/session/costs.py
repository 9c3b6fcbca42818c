"""What a trial is likely to cost, going by this run's finished trials and by earlier jobs."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import TypedDict

from pytest_nasde.agents.base import traits_of
from pytest_nasde.agents.observing import why_direct
from pytest_nasde.agents.registry import agent_name
from pytest_nasde.errors import ConfigError
from pytest_nasde.host.run_state import Key, RunState
from pytest_nasde.host.text import counted, dollars, duration
from pytest_nasde.results.history import Earlier, Forecast
from pytest_nasde.results.pricing import total_cost
from pytest_nasde.results.store import REVIEWS, Job, Trial
from pytest_nasde.session.options import Options
from pytest_nasde.session.plan import Case
from pytest_nasde.trial.judging.checks import llm
from pytest_nasde.trial.spec import TrialSpec

_TALLY = Key[tuple[float, float]]("cost tally")
"""The dollars that finished trials cost, and the units that they got for them."""


class Item(TypedDict):
    """Something to be paid for: an agent's work, or all that a reviewer is asked about it."""

    units: list[tuple[str, float]]
    """Its size by each of this run's tallies, the most telling first."""
    earlier_usd: float | None


Needs = dict[str, Item]
"""Under `agent` and `reviewer`. A free trial has neither."""


class Costs:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._forecasts: dict[Job, Forecast] = {}

    def needs(self, spec: TrialSpec, earlier: Earlier | None) -> Needs:
        """`earlier` is the trial that it will reuse."""
        needs = {}
        if not earlier and traits_of(spec.agent).uses_model:
            needs["agent"] = self._agent(spec)
        if (reviewing := spec.reviewing) and (asks := _asks(spec, earlier)):
            each = _cost_of_an_ask(self._forecast(spec).like(spec.task.name, spec.variant.name))
            tally = f"reviewer/{spec.job.folder}/{reviewing.reviewer.model}"
            units: list[tuple[str, float]] = [(f"{tally}/{spec.task.name}", asks), (tally, asks)]
            needs["reviewer"] = Item(units=units, earlier_usd=None if each is None else asks * each)
        return needs

    def expected(self, item: Item) -> float | None:
        for name, units in item["units"]:
            if tally := self._run.get(_TALLY.of(name)):
                return units * tally[0] / tally[1]
        return item["earlier_usd"]

    def learn(self, needs: Needs, trial: Trial, spent_usd: float) -> None:
        """Work that broke off says nothing about the cost of finishing it."""
        if trial.outcome == "error":
            return
        agent = (trial.record.cost_usd or 0) if "agent" in needs else 0
        for payee, item in needs.items():
            if payee == "reviewer" and (trial.lacks_scores or trial.unseen_files):
                continue
            cost = agent if payee == "agent" else max(spent_usd - agent, 0)
            for name, units in item["units"]:
                before = self._run.get(_TALLY.of(name)) or (0, 0)
                self._run.put(_TALLY.of(name), (before[0] + cost, before[1] + units))

    def _agent(self, spec: TrialSpec) -> Item:
        task, arm, config = spec.task.name, spec.variant.name, spec.variant.config
        like = self._forecast(spec).like(task, arm)
        earlier = _mean(own.cost_usd for own in like if own.model == config.model)
        earlier = 0 if _is_unmetered(spec) else earlier
        tally = f"agent/{spec.job.folder}/{config.agent}/{config.command}/{config.model}"
        # Earlier jobs know which tasks are dear, and this run knows how much dearer the variant has become.
        corrected = [(f"{tally}/{arm}/against earlier jobs", earlier)] if earlier else []
        units = [(f"{tally}/{arm}/task {task}", 1), *corrected, (f"{tally}/{arm}/any task", 1)]
        return Item(units=[*units, (tally, 1)] if earlier is None else units, earlier_usd=earlier)

    def _forecast(self, spec: TrialSpec) -> Forecast:
        if spec.job not in self._forecasts:
            self._forecasts[spec.job] = Forecast(spec.job)
        return self._forecasts[spec.job]


def forecast_line(cases: Iterable[Case], jobs: Mapping[Path, Job], options: Options) -> str:
    forecasts = {root: Forecast(job) for root, job in jobs.items()}
    cost_of_an_ask = cache(_cost_of_an_ask_in)
    seconds, cost, known, unknown = 0.0, 0.0, 0, 0
    for case in cases:
        if not (like := forecasts[case.task.project.root].like(case.task.name, case.arm)):
            unknown += 1
            continue
        known += 1
        seconds += fmean(own.duration_sec for own in like)
        cost += _mean(own.cost_usd for own in like) or 0
        if (repetitions := options.repetitions(case.task, case.variant)) and (reviewed := _reviewed(like)):
            cost += repetitions * (cost_of_an_ask(reviewed) or 0)
    if not known:
        return "no earlier job tells what they would cost"
    rest = f", and {counted(unknown, 'trial')} of variants that have not run before" if unknown else ""
    return f"going by earlier jobs, about {dollars(cost)} and {duration(seconds)} on one worker{rest}"


def _is_unmetered(spec: TrialSpec) -> bool:
    """A command whose calls pass no gateway has no way to report a cost."""
    with suppress(ConfigError):
        is_command = agent_name(spec.variant, spec.agent) == "command"
        return is_command and bool(why_direct(spec.agent.plan(spec.task, spec.variant), spec.sandboxes))
    return False


def _asks(spec: TrialSpec, earlier: Earlier | None) -> int:
    """How many reviews and `llm` checks are to be paid for."""
    assert spec.reviewing
    if earlier and earlier.state == "judged":
        return spec.reviewing.missing(earlier.load())
    scored = llm.scored_questions(spec.task) if spec.reviewing.asks_scored_checks else {}
    return spec.reviewing.repetitions + len(llm.required_questions(spec.task)) + len(scored)


def _reviewed(trials: list[Earlier]) -> str | None:
    return next((own.folder for own in trials if Path(own.folder, REVIEWS).is_dir()), None)


def _cost_of_an_ask(like: list[Earlier]) -> float | None:
    return _cost_of_an_ask_in(_reviewed(like) or like[0].folder) if like else None


def _cost_of_an_ask_in(folder: str) -> float | None:
    """That of a review of this trial, or else of one of its `llm` checks."""
    with suppress(ConfigError):
        trial = Trial.load(Path(folder))
        if reviews := trial.assessment.reviews:
            return _mean(total_cost(call.cost_usd for call in review.calls) for review in reviews)
        checks = sum(check.type == "llm" for check in trial.record.checks)
        if checks and (cost := total_cost(call.cost_usd for call in trial.record.check_calls)) is not None:
            return cost / checks
    return None


def _mean(costs: Iterable[float | None]) -> float | None:
    known = [cost for cost in costs if cost is not None]
    return fmean(known) if known else None
