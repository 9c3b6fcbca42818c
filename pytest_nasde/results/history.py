"""What earlier jobs hold, read without building whole records."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pytest_nasde.results.records import FORMAT_VERSION, Fingerprints, on_same_images
from pytest_nasde.results.store import RESULT, UNJUDGED, Job, Trial, runs_in
from pytest_nasde.results.summary import grouped

_JOBS_FOR_A_FORECAST = 10
_TRIALS_FOR_A_FORECAST = 5000
_PASSES_AS_PROOF = 5


class Earlier(NamedTuple):
    folder: str
    task: str
    variant: str
    started_at: str
    state: Literal["judged", "unjudged", "error"]
    fingerprints: dict[str, Any]
    duration_sec: float
    cost_usd: float | None
    model: str | None

    @property
    def record_name(self) -> str:
        return UNJUDGED if self.state == "unjudged" else RESULT

    def load(self) -> Trial:
        return Trial.load(Path(self.folder), name=self.record_name)


def trials_before(job: Job, jobs: int | None = None) -> Iterator[Earlier]:
    """Those in the jobs beside this one, newest job first. Unreadable ones are passed over."""
    others = [other for other in reversed(runs_in(job.folder.parent)) if other != job.folder]
    for folder in (folder for other in others[:jobs] for folder in sorted(other.glob("*__*"))):
        with suppress(OSError, ValueError, KeyError, TypeError):
            is_open = (folder / UNJUDGED).exists()
            record = json.loads((folder / (UNJUDGED if is_open else RESULT)).read_bytes())
            if record["format_version"] <= FORMAT_VERSION:
                named = (record["task"], record["variant"], record["started_at"])
                figures = (record["fingerprints"], record["duration_sec"], record["cost_usd"])
                state: Any = "unjudged" if is_open else "error" if record["outcome"] == "error" else "judged"
                yield Earlier(str(folder), *named, state, *figures, record["agent"].get("model"))


def passes_beside(trial_folder: Path, fingerprints: Fingerprints) -> list[Path]:
    """The latest trials, of this job and those beside it, which show that this trial's tests can be passed fairly."""

    def is_proof(path: Path) -> bool:
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(path.read_bytes())
            is_fair = record["outcome"] == "passed" and "test_setup_changed" not in record["marks"]
            own = record["fingerprints"]
            is_same_task = own["task"] == fingerprints.task
            return is_fair and is_same_task and on_same_images(own.get("base_images", {}), fingerprints.base_images)
        return False

    task = trial_folder.name.partition("__")[0]
    stored = sorted(trial_folder.parents[1].glob(f"*/{task}__*/{RESULT}"), reverse=True)
    return [path.parent for path in islice(filter(is_proof, stored), _PASSES_AS_PROOF)]


class Forecast:
    """What a trial is likely to take, from the latest jobs."""

    def __init__(self, job: Job) -> None:
        judged = (own for own in trials_before(job, _JOBS_FOR_A_FORECAST) if own.state == "judged")
        earlier = list(islice(judged, _TRIALS_FOR_A_FORECAST))
        self._pairs = grouped(earlier, lambda own: (own.task, own.variant))
        self._variants = grouped(earlier, lambda own: own.variant)

    def of(self, task: str, variant: str) -> list[Earlier]:
        return self._pairs.get((task, variant), [])

    def like(self, task: str, variant: str) -> list[Earlier]:
        return (self.of(task, variant) or self._variants.get(variant, []))[:20]
