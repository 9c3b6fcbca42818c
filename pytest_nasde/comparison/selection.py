"""Which arms are compared with which baseline."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_nasde.benchmark.documents import suggest
from pytest_nasde.comparison.gate import Comparison, Rules, compare
from pytest_nasde.comparison.observations import Arms, Observation, baseline_for, stored_baseline
from pytest_nasde.errors import ConfigError


class Baseline:
    """One of the given variants, or else a stored job or baseline file."""

    def __init__(self, written: str, variants: Sequence[str], start: Path) -> None:
        self.variant = written if written in variants else None
        self._stored = None if self.variant else stored_baseline(written, start)
        if not (self.variant or self._stored):
            raise ConfigError(f"the baseline {written!r} is neither a variant nor a path; {suggest(written, variants)}")

    def arm_for(self, candidate: str, arms: Arms) -> tuple[str, list[Observation]]:
        if self._stored:
            return baseline_for(candidate, *self._stored)
        return self.variant or "", arms.get(self.variant or "", [])

    @property
    def stored_trials(self) -> list[Observation]:
        return [own for arm in self._stored[1].values() for own in arm] if self._stored else []

    def compare(self, arms: Arms, candidates: Sequence[str], rules: Rules) -> list[Comparison]:
        names = [name for name in candidates if name != self.variant]
        shared = replace(rules, candidates=len(names))
        return [compare(*self.arm_for(name, arms), name, arms.get(name, []), shared) for name in names]
