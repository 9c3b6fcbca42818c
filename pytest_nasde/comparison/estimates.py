"""One metric's difference between two variants: its size, its interval, and what the design could have detected."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pytest_nasde.comparison.permutation import Floats, can_reach

MAX_ATTEMPTS = 1000

_Z_FOR_80_PERCENT_POWER = 0.8416
# Student's t at 97.5%, by degrees of freedom.
_T_QUANTILES = {
    10**9: 1.96,
    30: 2.042,
    15: 2.131,
    10: 2.228,
    7: 2.365,
    5: 2.571,
    4: 2.776,
    3: 3.182,
    2: 4.303,
    1: 12.706,
}


@dataclass(frozen=True)
class Estimate:
    """Arrays are by arm (baseline, candidate) and task."""

    counts: Floats
    means: Floats
    variances: Floats
    is_binary: bool

    @classmethod
    def of(cls, tasks: Sequence[tuple[Floats, Floats]]) -> "Estimate | None":
        """From each task's baseline and candidate values. A task that lacks either is left out."""
        kept = [[values[~np.isnan(values)] for values in arms] for arms in tasks]
        kept = [arms for arms in kept if all(map(len, arms))]
        if not kept:
            return None
        cells = [values for arms in kept for values in arms]
        counts, pooled = np.array([len(values) for values in cells]), np.concatenate(cells)
        starts = np.cumsum(counts) - counts
        means = np.add.reduceat(pooled, starts) / counts
        squares = np.add.reduceat((pooled - np.repeat(means, counts)) ** 2, starts)
        variances = np.where(counts > 1, squares / np.maximum(counts - 1, 1), np.nan)
        by_arm = [array.astype(float).reshape(-1, 2).T for array in (counts, means, variances)]
        return cls(by_arm[0], by_arm[1], by_arm[2], is_binary=bool(np.isin(pooled, (0, 1)).all()))

    @property
    def tasks(self) -> int:
        return int(self.counts.shape[1])

    @property
    def baseline(self) -> float:
        return float(self.means[0].mean())

    @property
    def candidate(self) -> float:
        return float(self.means[1].mean())

    @property
    def difference(self) -> float:
        return self.candidate - self.baseline

    def interval(self) -> tuple[float, float] | None:
        """95%, for the mean difference on these tasks. None if nothing shows how much trials vary."""
        if self._noise is None:
            return None
        parts = self._noise / self.counts / self.tasks**2
        variance, freedom = float(parts.sum()), float(self.tasks - 1)
        if self._has_repeats:
            # Welch's degrees of freedom, which fall when a few tasks hold most of the noise.
            effective = variance**2 / float((parts**2 / (self.counts + 1)).sum()) - 2 if variance else math.inf
            freedom = min(effective, float((self.counts - 1).sum()))
        centre, factor = self.difference, _t_quantile(freedom)
        if self.is_binary:
            # One imagined pass and one failure in each arm, as Agresti and Caffo add: all passes is not certainty.
            totals = self.counts.sum(axis=1)
            shrink = float((totals / (totals + 2)).mean())
            variance = variance * shrink**2 + float((1 / (totals + 2) ** 2).sum())
            centre, factor = centre * shrink, _t_quantile(float(totals.sum()))
        margin = factor * math.sqrt(variance)
        return min(centre - margin, self.difference), max(centre + margin, self.difference)

    def smallest_drop(self, critical: float, alpha: float, tolerance: float) -> float | None:
        """The smallest true drop that the gate would catch 4 times in 5. None if not even a drop to zero."""
        drops = np.linspace(0, self.baseline, 1001)[1:]
        caught = self._catches(drops, self.counts, critical, alpha, tolerance)
        return float(drops[caught][0]) if caught.any() else None

    def attempts_to_catch(self, drop: float, critical: float, alpha: float, tolerance: float) -> int | None:
        def is_enough(attempts: int) -> bool:
            counts = np.full_like(self.counts, attempts)
            return bool(self._catches(np.array([drop]), counts, critical, alpha, tolerance)[0])

        if drop > self.baseline:
            return None
        attempts = bisect_left(range(MAX_ATTEMPTS + 1), True, lo=1, key=is_enough)
        return attempts if attempts <= MAX_ATTEMPTS else None

    def _catches(
        self, drops: Floats, counts: Floats, critical: float, alpha: float, tolerance: float
    ) -> NDArray[np.bool_]:
        sizes = [(int(baseline), int(candidate)) for baseline, candidate in counts.T[:100]]
        if self._noise is None or self.baseline <= 0 or not can_reach(alpha, sizes):
            return np.zeros(len(drops), dtype=bool)
        before = float(self._noise.mean())
        after = np.full_like(drops, before)
        if self.is_binary:
            # Passes that turn into failures bring noise of their own.
            before, kept = min(before, self.baseline * (1 - self.baseline)), 1 - drops / self.baseline
            after = np.maximum(self.baseline * kept - (self.baseline - before) * kept**2, 0)
        actual = (before * (1 / counts[0]).mean() + after * (1 / counts[1]).mean()) / self.tasks
        # Shuffling mixes a real drop into what the test takes for noise.
        shuffled = actual + drops**2 * (1 / (counts.sum(axis=0) - 1)).mean() / self.tasks
        threshold = np.maximum(critical * np.sqrt(shuffled), tolerance)
        return np.asarray(drops > threshold + _Z_FOR_80_PERCENT_POWER * np.sqrt(actual))

    @property
    def _has_repeats(self) -> bool:
        return bool((self.counts > 1).mean() >= 0.5)

    @cached_property
    def _noise(self) -> Floats | None:
        """The variance of one trial, by arm and task."""
        if self._has_repeats:
            other_arm = np.where(np.isnan(self.variances), self.variances[::-1], self.variances)
            return np.where(np.isnan(other_arm), np.nanmean(self.variances), other_arm)
        if self.tasks < 2:
            return None
        # With single attempts, only the scatter of the differences between tasks shows the noise.
        scatter = np.var(self.means[1] - self.means[0], ddof=1)
        return np.full_like(self.counts, scatter / (1 / self.counts).sum(axis=0).mean())


def _t_quantile(freedom: float) -> float:
    return float(np.interp(1 / max(freedom, 1), [1 / known for known in _T_QUANTILES], list(_T_QUANTILES.values())))
