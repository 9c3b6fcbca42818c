"""What a run will likely cost, what it has cost so far, and when it has to stop."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import fmean

from pytest_nasde.benchmark.project import Project
from pytest_nasde.errors import ConfigError
from pytest_nasde.host.run_state import RunState
from pytest_nasde.host.text import counted, dollars, duration
from pytest_nasde.results.history import Forecast
from pytest_nasde.results.pricing import price, total_cost
from pytest_nasde.results.records import ModelCall, Tokens
from pytest_nasde.results.store import REVIEWS, Job, Trial
from pytest_nasde.session.options import Options
from pytest_nasde.session.plan import Case
from pytest_nasde.trial.status import spending, why_spent


def why_closed(run: RunState, limit_usd: float | None) -> str | None:
    return None if limit_usd is None else why_spent(run, limit_usd)


def overspending(run: RunState, limit_usd: float | None) -> str | None:
    if not (limit_usd and (reason := why_closed(run, limit_usd))):
        return None
    spent = spending(run)["cost_usd"]
    over = f", {dollars(spent - limit_usd)} over it" if round(spent, 9) > limit_usd else ""
    return f"{reason}; the run cost {dollars(spent)}{over}. --nasde-reuse runs only what is left"


def price_problems(model: str, project: Project) -> list[str]:
    if price(ModelCall(model=model, tokens=Tokens(input=1)), project.prices) is not None:
        return []
    return [
        f"--nasde-max-cost: the price of {model!r} is unknown; give the model's full name, or add it to pricing.toml"
    ]


def forecast_line(cases: Iterable[Case], jobs: Mapping[Path, Job], options: Options) -> str:
    forecasts = {root: Forecast(job) for root, job in jobs.items()}
    cost_of_a_review = cache(_cost_of_a_review)
    seconds, cost, known, unknown = 0.0, 0.0, 0, 0
    for case in cases:
        if not (like := forecasts[case.task.project.root].like(case.task.name, case.arm)):
            unknown += 1
            continue
        known += 1
        seconds += fmean(own.duration_sec for own in like)
        cost += _mean_cost(own.cost_usd for own in like)
        if repetitions := options.repetitions(case.task, case.variant):
            reviewed = next((own.folder for own in like if Path(own.folder, REVIEWS).is_dir()), None)
            cost += repetitions * cost_of_a_review(reviewed) if reviewed else 0
    if not known:
        return "no earlier job tells what they would cost"
    rest = f", and {counted(unknown, 'trial')} of variants that have not run before" if unknown else ""
    return f"going by earlier jobs, about {dollars(cost)} and {duration(seconds)} on one worker{rest}"


def _cost_of_a_review(folder: str) -> float:
    with suppress(ConfigError):
        reviews = Trial.load(Path(folder)).assessment.reviews
        return _mean_cost(total_cost(call.cost_usd for call in review.calls) for review in reviews)
    return 0


def _mean_cost(costs: Iterable[float | None]) -> float:
    return fmean([cost for cost in costs if cost is not None] or [0])
