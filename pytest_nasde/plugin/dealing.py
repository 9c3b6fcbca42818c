"""The order in which trials go to free workers."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

from pytest_nasde.plugin.preflight import PlannedTrial
from pytest_nasde.plugin.run import Run
from pytest_nasde.results.history import Forecast
from pytest_nasde.results.summary import grouped


@dataclass(frozen=True)
class Unit:
    positions: list[int]
    """Of its tests in the collection."""
    built_marker: str | None = None


def longest_first(run: Run, trials: Iterable[PlannedTrial]) -> list[Unit]:
    """By task, so that a task's variants still run side by side. A task that has never run may be the longest."""
    forecasts = {str(root): Forecast(run.job(root)) for root in run.benchmarks}

    def length(own: list[PlannedTrial]) -> float:
        forecast, task = forecasts[own[0]["root"]], own[0]["task"]
        known = [earlier.duration_sec for arm in {t["arm"] for t in own} for earlier in forecast.of(task, arm)]
        return fmean(known) if known else math.inf

    tasks = grouped(trials, lambda trial: (trial["root"], trial["task"])).values()
    return [Unit(t["positions"], t["built_marker"]) for own in sorted(tasks, key=length, reverse=True) for t in own]


class Queue:
    def __init__(self, units: Iterable[Unit]) -> None:
        self._units = deque(units)
        self._begun: set[str | None] = set()

    def __bool__(self) -> bool:
        return bool(self._units)

    def put_back(self, unit: Unit) -> None:
        self._units.appendleft(unit)

    def take(self) -> Unit:
        """Passes over trials that would only wait for a build, while there are others."""
        is_building = cache(lambda marker: marker in self._begun and not Path(marker).exists())
        ready = (unit for unit in self._units if not (unit.built_marker and is_building(unit.built_marker)))
        unit = next(ready, self._units[0])
        self._units.remove(unit)
        self._begun.add(unit.built_marker)
        return unit
