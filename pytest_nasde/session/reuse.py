"""Takes a trial from an earlier job in place of a new one."""

import shutil
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from pytest_nasde.comparison.observations import Observation
from pytest_nasde.host.run_state import Key, RunState
from pytest_nasde.results.history import Earlier, trials_before
from pytest_nasde.results.records import Fingerprints, on_same_images
from pytest_nasde.results.store import RESULT, REVIEWS, UNJUDGED, Job, Trial
from pytest_nasde.results.summary import grouped
from pytest_nasde.trial.identity import mark_changed_host_files
from pytest_nasde.trial.recording import new_record
from pytest_nasde.trial.spec import TrialSpec

_SPOKEN_FOR = Key[list[tuple[str, float]]]("spoken for")
_OFFERS = Key[list[Any]]("offers")
_CLAIM = Key[str]("claim")


def set_aside(run: RunState, baseline: Iterable[Observation]) -> None:
    """These are in the run already."""
    run.put(_SPOKEN_FOR, [(own.task, own.started_at.timestamp()) for own in baseline])


class Offers:
    """The oldest come first. The newest could be those of a run that was repeated until it passed, as by `--lf`."""

    def __init__(self, run: RunState, job: Job) -> None:
        listed = run.once(_OFFERS.of(job.folder), lambda: _usable(trials_before(job)))
        taken = {tuple(entry) for entry in run.get(_SPOKEN_FOR) or []}
        free = (own for own in map(Earlier._make, listed) if (own.task, _start_of(own)) not in taken)
        self._by_task = grouped(sorted(free, key=_start_of), lambda own: own.task)

    def claim(self, spec: TrialSpec, wanted: Fingerprints) -> Earlier | None:
        """For this run, which uses each once."""
        alike = (own for own in self._by_task.get(spec.task.name, []) if _fits(own, wanted, spec))
        for earlier in sorted(alike, key=lambda own: own.variant != spec.variant.name):
            if spec.run.once(_CLAIM.of(earlier.task, earlier.started_at), lambda: str(spec.folder)) == str(spec.folder):
                return earlier
        return None


def copy_into_job(earlier: Earlier, spec: TrialSpec) -> Trial:
    """The job holds all its trials, so that it outlives the one they came from."""
    stored, now = earlier.load(), new_record(spec.task, spec.variant, spec.attempt)
    today = {name: getattr(now, name) for name in ("benchmark", "variant", "attempt", "metadata", "ablation")}
    origin = stored.record.reused_from or f"{stored.folder.parent.name}/{stored.folder.name}"
    left_behind = {str(stored.folder): [RESULT, UNJUDGED]}
    shutil.copytree(stored.folder, spec.folder, ignore=lambda at, _: left_behind.get(at, []), dirs_exist_ok=True)
    trial = Trial(spec.folder, stored.record.model_copy(update={**today, "reused_from": origin}))
    mark_changed_host_files(spec, trial.record)
    trial.save(earlier.record_name)
    return trial


def _usable(trials: Iterable[Earlier]) -> list[Earlier]:
    """A trial that was reused stands in several jobs, and is known by when it began. Its fullest copy is offered."""

    def fullness(own: Earlier) -> tuple[int, int]:
        return ["unjudged", "error", "judged"].index(own.state), len(list(Path(own.folder, REVIEWS).glob("*.json")))

    copies = grouped(trials, lambda own: (own.task, own.started_at)).values()
    fullest = (max(own, key=fullness) if len(own) > 1 else own[0] for own in copies)
    return [own for own in fullest if own.state != "error"]


def _fits(earlier: Earlier, wanted: Fingerprints, spec: TrialSpec) -> bool:
    own = earlier.fingerprints
    if (own["task"], own["configuration"]) != (wanted.task, wanted.configuration):
        return False
    if own.get("circumstances") is None:
        # Of the first release's parameters, only the name tells.
        is_alike = not spec.parameters or earlier.variant == spec.variant.name
    else:
        is_alike = own["circumstances"] == wanted.circumstances
    return is_alike and on_same_images(own.get("base_images", {}), wanted.base_images)


def _start_of(earlier: Earlier) -> float:
    return datetime.fromisoformat(earlier.started_at).timestamp()
