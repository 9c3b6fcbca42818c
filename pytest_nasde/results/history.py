"""What earlier jobs hold, read without building whole records."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from pytest_nasde.results.records import FORMAT_VERSION
from pytest_nasde.results.store import RESULT, Job
from pytest_nasde.results.summary import grouped

_JOBS_FOR_A_FORECAST = 10
_TRIALS_FOR_A_FORECAST = 5000


class Earlier(NamedTuple):
    folder: str
    task: str
    variant: str
    started_at: str
    task_fingerprint: str
    configuration_fingerprint: str
    duration_sec: float
    cost_usd: float | None


def judged_before(job: Job, jobs: int | None = None) -> Iterator[Earlier]:
    """The trials with a verdict in the jobs beside this one, newest job first. Unreadable ones are passed over."""
    home = job.folder.parent
    others = sorted((path.parent for path in home.glob("*/.nasde-job") if path.parent != job.folder), reverse=True)
    for path in (path for other in others[:jobs] for path in sorted(other.glob(f"*/{RESULT}"))):
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(path.read_bytes())
            if record["outcome"] != "error" and record["format_version"] <= FORMAT_VERSION:
                named = (record["task"], record["variant"], record["started_at"])
                prints = (record["fingerprints"]["task"], record["fingerprints"]["configuration"])
                yield Earlier(str(path.parent), *named, *prints, record["duration_sec"], record["cost_usd"])


class Forecast:
    """What a trial is likely to take, from the latest jobs."""

    def __init__(self, job: Job) -> None:
        earlier = list(islice(judged_before(job, _JOBS_FOR_A_FORECAST), _TRIALS_FOR_A_FORECAST))
        self._pairs = grouped(earlier, lambda own: (own.task, own.variant))
        self._variants = grouped(earlier, lambda own: own.variant)

    def of(self, task: str, variant: str) -> list[Earlier]:
        return self._pairs.get((task, variant), [])

    def like(self, task: str, variant: str) -> list[Earlier]:
        return (self.of(task, variant) or self._variants.get(variant, []))[:20]

    def duration_sec(self, task: str, variant: str) -> float | None:
        return fmean(own.duration_sec for own in like) if (like := self.like(task, variant)) else None

    def cost_usd(self, task: str, variant: str) -> float | None:
        costs = [own.cost_usd for own in self.like(task, variant) if own.cost_usd is not None]
        return fmean(costs) if costs else None

    def reviewed(self, task: str, variant: str) -> Path | None:
        return next(
            (Path(own.folder) for own in self.like(task, variant) if Path(own.folder, "reviews").is_dir()), None
        )
