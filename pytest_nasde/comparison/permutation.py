"""A permutation test within tasks, corrected across metrics by the maximum statistic."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Block = tuple[Floats, Floats]
"""One task: the baseline's and the candidate's trials by metric. NaN is a missing value."""

SHUFFLES = 4999
_SEED = 0
_TIE = 1e-9


@dataclass(frozen=True)
class Significance:
    """For each metric, the corrected one-sided chance of so large a difference between two equal variants."""

    lower: Floats
    higher: Floats
    null_minima: Floats
    """The lowest standardised statistic of each shuffle."""

    def critical_value(self, alpha: float) -> float:
        return float(-np.quantile(self.null_minima, alpha, method="lower"))


def arrangements(sizes: Iterable[tuple[int, int]]) -> int:
    return math.prod(math.comb(baseline + candidate, candidate) for baseline, candidate in sizes)


def can_reach(alpha: float, sizes: Iterable[tuple[int, int]]) -> bool:
    """Whether even the most extreme result would be significant, given each task's numbers of attempts."""
    return arrangements(sizes) >= 1 / alpha - _TIE


def significance(blocks: Sequence[Block]) -> Significance:
    """Exact when the trials can be dealt in few enough ways, and seeded otherwise."""
    rng, metrics = np.random.default_rng(_SEED), blocks[0][0].shape[1]
    ways = arrangements((len(baseline), len(candidate)) for baseline, candidate in blocks)
    exact = ways <= SHUFFLES
    shuffled = np.zeros((1 if exact else SHUFFLES, metrics))
    observed, variance = np.zeros(metrics), np.zeros(metrics)
    for baseline, candidate in blocks:
        weighted, size, drawn = _weighted(baseline, candidate), len(baseline) + len(candidate), len(candidate)
        observed += weighted[len(baseline) :].sum(axis=0)
        variance += (weighted**2).sum(axis=0) * drawn * (size - drawn) / (size * (size - 1))
        if math.comb(size, drawn) <= SHUFFLES:
            sums = _subsets(size, drawn) @ weighted
            if exact:
                shuffled = (shuffled[:, None] + sums[None]).reshape(-1, metrics)
            else:
                shuffled += sums[rng.integers(len(sums), size=SHUFFLES)]
        else:
            shuffled += _random_subset_sums(weighted, drawn, rng)
    shuffled = shuffled if exact else np.vstack([shuffled, observed])

    # A metric that is the same in every trial can show nothing, and must not count in the correction.
    varies = variance > _TIE**2
    if not varies.any():
        return Significance(np.ones(metrics), np.ones(metrics), np.zeros(1))
    scale = np.sqrt(np.where(varies, variance, 1))
    null, statistic = (shuffled / scale)[:, varies], observed / scale
    minima, maxima = null.min(axis=1), null.max(axis=1)
    lower = (minima[:, None] <= statistic + _TIE).mean(axis=0)
    higher = (maxima[:, None] >= statistic - _TIE).mean(axis=0)
    return Significance(np.where(varies, lower, 1), np.where(varies, higher, 1), minima)


def _weighted(baseline: Floats, candidate: Floats) -> Floats:
    """Summed over the candidate's trials, these give the difference of the two means. A missing value adds nothing."""
    pooled = np.vstack([baseline, candidate])
    present = ~np.isnan(pooled)
    mean = np.nansum(pooled, axis=0) / np.maximum(present.sum(axis=0), 1)
    return np.where(present, pooled - mean, 0) * (1 / len(baseline) + 1 / len(candidate))


@cache
def _subsets(size: int, drawn: int) -> Floats:
    chosen = np.array(list(combinations(range(size), drawn)))
    members = np.zeros((len(chosen), size))
    np.put_along_axis(members, chosen, 1, axis=1)
    return members


def _random_subset_sums(weighted: Floats, drawn: int, rng: np.random.Generator) -> Floats:
    """Selection sampling, one trial at a time, so that memory does not grow with the number of attempts."""
    sums, wanted = np.zeros((SHUFFLES, weighted.shape[1])), np.full(SHUFFLES, drawn)
    for start in range(0, len(weighted), 64):
        rows = weighted[start : start + 64]
        taken = rng.random((len(rows), SHUFFLES))
        for offset, chances in enumerate(taken):
            chances[:] = chances * (len(weighted) - start - offset) < wanted
            wanted -= chances.astype(int)
        sums += taken.T @ rows
    return sums
