"""Simulated benchmarks, put through the product's own comparison. `make simulate` prints the table in the docs."""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from pytest_nasde.comparison.gate import ALPHA, Rules, compare
from pytest_nasde.comparison.observations import Observation
from pytest_nasde.comparison.permutation import can_reach

DIMENSIONS = [f"d{number}" for number in range(5)]
KINDS = ("normal", "binary", "skewed", "missing")
NOW = datetime(2027, 1, 1, tzinfo=UTC)


def observation(task="task", outcome="passed", scores=None, **fields):
    scores = scores or {}
    total = sum(scores.values()) / len(scores) if scores else None
    about = {"variant": "arm", "started_at": NOW, "maxima": dict.fromkeys(scores, 1), "total": total}
    about |= {"review_fingerprint": "review" if scores else None}
    return Observation(task=task, outcome=outcome, scores=scores, **about | fields)


def arm(rng, kind, levels, attempts, drop=0.0):
    """`drop` lowers the first dimension, or for `binary` the chance of a pass by that share of it."""
    trials = []
    for number, level in enumerate(levels):
        for _ in range(attempts):
            passed = rng.random() < level * (1 - drop * (kind == "binary"))
            if kind == "skewed":
                # Mostly near the top of the scale, with a long tail of poor attempts.
                values = np.clip(1 - (1 - level) * 0.4 * rng.lognormal(0, 0.9) * rng.lognormal(0, 0.3, 5), 0, 1)
            else:
                values = 0.4 + 0.3 * level + rng.normal(0, 0.06) + rng.normal(0, 0.06, 5)
            values[0] -= drop
            scores = None if kind == "binary" else dict(zip(DIMENSIONS, map(float, values), strict=True))
            outcome = "passed" if passed else "failed"
            if kind == "missing" and (chance := rng.random()) < 0.2:
                scores, outcome = None, "error" if chance < 0.1 else outcome
            trials.append(observation(f"t{number}", outcome, scores))
    return trials


def comparisons(kind, tasks, attempts, runs, drop=0.0):
    """Each with the true difference in the metric that `drop` lowers."""
    rng = np.random.default_rng([KINDS.index(kind), tasks, attempts, int(drop * 1000)])
    for _ in range(runs):
        levels = rng.beta(2, 1.3, tasks)
        result = compare("a", arm(rng, kind, levels, attempts), "b", arm(rng, kind, levels, attempts, drop), Rules())
        yield result, -drop * (levels.mean() if kind == "binary" else 1)


def lowered(result, kind):
    return next((f for f in result.findings if f.metric.name == ("pass rate" if kind == "binary" else "d0")), None)


@dataclass
class Rates:
    alarms: float
    coverage: float


def rates(kind, tasks, attempts, runs, drop=0.0):
    alarms, covered = [], []
    for result, truth in comparisons(kind, tasks, attempts, runs, drop):
        alarms.append(bool(result.regressions))
        if (finding := lowered(result, kind)) and finding.interval:
            covered.append(finding.interval[0] <= truth <= finding.interval[1])
    return Rates(float(np.mean(alarms)), float(np.mean(covered)))


def main(runs=1000):
    print("| Tasks | Attempts | " + " | ".join(KINDS) + " |")
    print("|---" * (2 + len(KINDS)) + "|")
    for tasks, attempts in ((2, 1), (2, 2), (2, 10), (5, 1), (8, 3), (20, 1), (20, 5), (50, 1), (50, 10)):
        accepted, cells = can_reach(ALPHA, [(attempts, attempts)] * tasks), []
        for kind in KINDS:
            found = rates(kind, tasks, attempts, runs)
            cells.append(f"{found.alarms:.1%} / " + (f"{found.coverage:.1%}" if accepted else "refused"))
        print(f"| {tasks} | {attempts} | " + " | ".join(cells) + " |", flush=True)
    for kind, drop in (("normal", 0.1), ("missing", 0.1), ("binary", 0.6)):
        found = rates(kind, 8, 3, runs, drop)
        print(f"8 tasks, 3 attempts, {kind}, drop {drop}: caught {found.alarms:.1%}, covered {found.coverage:.1%}")


if __name__ == "__main__":
    main()
