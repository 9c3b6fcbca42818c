"""The numbers behind the HTML report's charts. Positions are percentages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pytest_nasde.comparison.gate import Comparison, Finding
from pytest_nasde.comparison.observations import Arms, Observation
from pytest_nasde.comparison.pairing import COST, PASS_RATE, TIME, TOTAL, Metric
from pytest_nasde.reports.comparison import level
from pytest_nasde.results.summary import grouped


@dataclass(frozen=True)
class ForestRow:
    finding: Finding
    point: float
    low: float
    high: float


@dataclass(frozen=True)
class Point:
    variant: str
    x: float
    y: float
    text: str
    on_front: bool


@dataclass(frozen=True)
class Scatter:
    quality: str
    price: str
    points: list[Point]
    ticks: list[tuple[float, str]]


def forest(comparison: Comparison) -> list[ForestRow]:
    """No difference is in the middle and better is to the right. Cost and time are scaled by the baseline's."""

    def spans(finding: Finding) -> list[float]:
        scale = 1 if finding.metric.is_gated else -(max(finding.baseline, finding.candidate) or 1)
        ends = sorted(end / scale for end in finding.interval or [finding.difference] * 2)
        return [finding.difference / scale, *ends]

    gated = [abs(end) for finding in comparison.findings if finding.metric.is_gated for end in spans(finding)]
    reach = max([0.05, *gated])
    return [
        ForestRow(own, *(50 + 47 * max(-1, min(1, end / (reach if own.metric.is_gated else 1))) for end in spans(own)))
        for own in comparison.findings
    ]


def task_mean(arm: Sequence[Observation], metric: Metric) -> float | None:
    known = [(own.task, value) for own in arm if not math.isnan(value := metric.value(own))]
    tasks = grouped(known, lambda entry: entry[0]).values()
    return fmean(fmean(value for _, value in own) for own in tasks) if known else None


def profiles(arms: Arms) -> dict[str, list[float | None]]:
    """For each dimension, each variant's mean as a fraction of the maximum."""
    names = dict.fromkeys(name for arm in arms.values() for own in arm for name in own.scores)
    return {name: [task_mean(arm, Metric(name, "dimension")) for arm in arms.values()] for name in names}


def scatter(arms: Arms) -> Scatter | None:
    """Score and cost if every variant has them, else pass rate and time."""
    judged = {name: arm for name, arm in arms.items() if any(own.outcome != "error" for own in arm)}
    if len(judged) < 2:
        return None
    quality, heights = _first_known(judged, Metric(TOTAL, "total"), Metric(PASS_RATE, "pass"))
    price, prices = _first_known(judged, Metric(COST, "cost"), Metric(TIME, "time"))
    reach = 1.15 * max(prices.values()) or 1
    points = []
    for name in sorted(judged, key=prices.__getitem__):
        own = prices[name], heights[name]
        beaten = any(
            (prices[other], heights[other]) != own and prices[other] <= own[0] and heights[other] >= own[1]
            for other in judged
        )
        text = f"{level(quality, own[1])} for {level(price, own[0])}"
        points.append(Point(name, 100 * own[0] / reach, 100 * own[1], text, not beaten))
    return Scatter(quality.name, price.name, points, [(100 * part, level(price, part * reach)) for part in (0, 0.5, 1)])


def _first_known(arms: Arms, preferred: Metric, fallback: Metric) -> tuple[Metric, dict[str, float]]:
    means = {name: task_mean(arm, preferred) for name, arm in arms.items()}
    if None in means.values():
        return fallback, {name: task_mean(arm, fallback) or 0 for name, arm in arms.items()}
    return preferred, {name: mean or 0 for name, mean in means.items()}
