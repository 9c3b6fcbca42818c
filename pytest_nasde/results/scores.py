"""A trial's dimension scores, from its checks and its reviews."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from pytest_nasde.results.pricing import total_cost
from pytest_nasde.results.records import ReviewRecord, TrialRecord


@dataclass(frozen=True, slots=True)
class Score:
    maximum: float
    values: Sequence[float]
    """One for each review, or a single one from checks."""
    reasoning: str = ""

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def spread(self) -> float | None:
        """The standard deviation between reviews."""
        count = len(self.values)
        return math.dist(self.values, [self.mean] * count) / math.sqrt(count - 1) if count > 1 else None


@dataclass(frozen=True)
class Assessment:
    maxima: dict[str, int] = field(default_factory=dict)
    """Every dimension, scored or not."""
    dimensions: dict[str, Score] = field(default_factory=dict)
    total: Score | None = None
    """From 0 to 1. None unless every dimension has a score."""
    fingerprint: str | None = None
    """Of the reviews that count."""
    reviews: Sequence[ReviewRecord] = ()
    failed_reviews: Sequence[ReviewRecord] = ()
    """Those that no later review has made up for."""
    checked: frozenset[str] = frozenset()
    """The dimensions that checks scored."""
    cost_usd: float | None = None
    """Of every review of the trial, under any rubric, and of its `llm` checks."""


def assess(record: TrialRecord, reviews: Sequence[ReviewRecord], fingerprint: str | None) -> Assessment:
    """Only reviews with the given fingerprint count."""
    own = [review for review in reviews if review.fingerprint == fingerprint]
    good = [review for review in own if not review.error]
    failed = {review.number: review for review in own if review.number not in {review.number for review in good}}
    maxima = own[-1].maxima if own else record.maxima
    by_checks = {} if record.outcome == "error" else _from_checks(record, maxima)
    dimensions = {}
    for name, maximum in maxima.items():
        if given := [review.scores[name] for review in good if name in review.scores]:
            middle = fmean(entry.score for entry in given)
            typical = min(given, key=lambda entry: abs(entry.score - middle))
            dimensions[name] = Score(maximum, [entry.score for entry in given], typical.reasoning)
        elif name in by_checks:
            dimensions[name] = by_checks[name]
    calls = [*record.check_calls, *(call for review in reviews for call in review.calls)]
    return Assessment(
        maxima=maxima,
        dimensions=dimensions,
        total=_total(dimensions, record.score_cap) if maxima and dimensions.keys() == maxima.keys() else None,
        fingerprint=fingerprint if good else None,
        reviews=good,
        failed_reviews=list(failed.values()),
        checked=frozenset(name for name in by_checks if dimensions[name] is by_checks[name]),
        cost_usd=total_cost(call.cost_usd for call in calls),
    )


def _from_checks(record: TrialRecord, maxima: dict[str, int]) -> dict[str, Score]:
    scores = {}
    for name, maximum in maxima.items():
        checks = [check for check in record.checks if check.dimension == name]
        # A check that could not run leaves its dimension unscored, and so does a maximum that has changed since.
        if checks and record.maxima.get(name) == maximum and all(check.fraction is not None for check in checks):
            points = sum(check.points * (check.fraction or 0) for check in checks)
            scores[name] = Score(maximum, [points], "\n".join(f"{check.name}: {check.detail}" for check in checks))
    return scores


def _total(dimensions: dict[str, Score], cap: float | None) -> Score:
    scores = dimensions.values()
    full, count = sum(score.maximum for score in scores), max(len(score.values) for score in scores)
    sums = (sum(score.values[index % len(score.values)] for score in scores) for index in range(count))
    return Score(1, [min(points / full, 1 if cap is None else cap) for points in sums])
