"""Uploads a stored job to Opik. Every id follows from the records, so a second upload replaces the first."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_nasde.benchmark.documents import shown
from pytest_nasde.errors import ConfigError
from pytest_nasde.host.text import counted, one_line
from pytest_nasde.reports.opik_server import Server, UploadError
from pytest_nasde.reports.opik_trace import (
    Fields,
    Trace,
    clipped,
    feedback_scores,
    instruction_of,
    is_own_score,
    stable_id,
)
from pytest_nasde.results.store import Job, Trial

if TYPE_CHECKING:
    from opik.rest_api.client import OpikApi

# Opik takes 4 MB and 1,000 items in a request.
_BATCH_BYTES, _BATCH_ITEMS = 3_000_000, 1000
# Jobs share dataset items, so an item's id cannot carry the time of any one of them.
_ITEM_TIME = datetime(2025, 1, 1, tzinfo=UTC)


def upload(job: Job, server: Server, root: Path | None) -> tuple[bool, list[str]]:
    """Whether all of the job arrived, and the lines that say so."""
    try:
        trials = job.trials()
        benchmark = trials[0].record.benchmark
        project = server.project_name or benchmark
        with server.api() as api:
            _Upload(server, api, project, benchmark).send(job, trials)
    except (UploadError, ConfigError, OSError, ValueError) as error:
        return False, [one_line(f"opik: the upload failed: {error}"), retry_line(job, root)]
    return True, [one_line(f"opik: uploaded {counted(len(trials), 'trial')} to project {project} at {server.host}")]


def retry_line(job: Job, root: Path | None) -> str:
    benchmark = ["-C", shown(root)] if root and not job.folder.is_relative_to(root) else []
    command = shlex.join(["nasde", "export", "--opik", shown(job.folder), *benchmark])
    return one_line(f"opik: the trials are stored; upload them with: {command}")


@dataclass(frozen=True)
class _Upload:
    server: Server
    api: "OpikApi"
    project: str
    dataset: str

    def send(self, job: Job, trials: list[Trial]) -> None:
        scope = (self._dataset_id(), self.project)
        items = self._send_tasks(trials, scope)
        by_variant = defaultdict(list)
        for trial in trials:
            by_variant[trial.record.variant].append(trial)
        for own in by_variant.values():
            experiment = self._send_experiment(job, min(own, key=lambda trial: trial.record.started_at), scope)
            for trial in own:
                # A copy, so that no more than one trajectory is held in memory.
                self._send_trial(replace(trial), scope, experiment, items[_task_of(trial)])

    def _dataset_id(self) -> object:
        server, datasets = self.server, self.api.datasets
        named = {"dataset_name": self.dataset, "project_name": self.project}
        if found := server.call_unless(404, datasets.get_dataset_by_identifier, **named):
            return found.id
        server.call_unless(409, datasets.create_dataset, name=self.dataset, project_name=self.project)
        return server.call(datasets.get_dataset_by_identifier, **named).id

    def _send_tasks(self, trials: list[Trial], scope: object) -> dict[tuple[str, str | None], str]:
        """A task that has changed is another item, so Opik lines up only trials that can be compared."""
        from opik.rest_api.types import DatasetItemWrite

        instructions: dict[tuple[str, str | None], str | None] = {}
        for trial in trials:
            instructions[_task_of(trial)] = instructions.get(_task_of(trial)) or instruction_of(replace(trial))
        ids = {task: stable_id(_ITEM_TIME, scope, *task) for task in instructions}
        items = (
            {"id": ids[task], "data": {"task": task[0], "fingerprint": task[1], "instruction": clipped(text)}}
            for task, text in instructions.items()
        )
        for batch in _batches(items):
            self.server.call(
                self.api.datasets.create_or_update_dataset_items,
                dataset_name=self.dataset,
                project_name=self.project,
                items=[DatasetItemWrite(source="sdk", **item) for item in batch],
            )
        return ids

    def _send_experiment(self, job: Job, first: Trial, scope: object) -> str:
        record = first.record
        experiment = stable_id(record.started_at, "experiment", Trace(first, scope).id)
        about = record.agent.model_dump(include={"version", "model", "effort"})
        self.server.call_unless(
            409,
            self.api.experiments.create_experiment,
            id=experiment,
            name=f"{record.variant} {job.folder.name}",
            dataset_name=self.dataset,
            project_name=self.project,
            metadata={"job": job.folder.name, "variant": record.variant, "agent": record.agent.name, **about},
        )
        return experiment

    def _send_trial(self, trial: Trial, scope: object, experiment: str, item: str) -> None:
        """Not by the bulk call: it takes no id for the link to the experiment, and a large trace does not fit."""
        from opik.rest_api.types import ExperimentItem, FeedbackScoreBatchItem, SpanWrite, TraceWrite

        call, api, project = self.server.call, self.api, self.project
        trace, scores = Trace(trial, scope), feedback_scores(trial)
        earlier = self.server.call_unless(404, api.traces.get_trace_by_id, id=trace.id)
        call(api.traces.create_traces, traces=[TraceWrite(project_name=project, **trace.fields())])
        for batch in _batches(trace.spans()):
            call(api.spans.create_spans, spans=[SpanWrite(project_name=project, **span) for span in batch])
        for batch in _batches(scores):
            given = [FeedbackScoreBatchItem(id=trace.id, project_name=project, source="sdk", **one) for one in batch]
            call(api.traces.score_batch_of_traces, scores=given)
        current = {score["name"] for score in scores}
        for old in (earlier.feedback_scores if earlier else None) or []:
            if is_own_score(old.name) and old.source == "sdk" and old.name not in current:
                call(api.traces.delete_trace_feedback_score, id=trace.id, name=old.name)
        link = ExperimentItem(
            id=stable_id(trial.record.started_at, experiment, trace.id),
            experiment_id=experiment,
            dataset_item_id=item,
            trace_id=trace.id,
            project_name=project,
        )
        call(api.experiments.create_experiment_items, experiment_items=[link])


def _task_of(trial: Trial) -> tuple[str, str | None]:
    return trial.record.task, trial.record.fingerprints.task


def _batches(items: Iterable[Fields]) -> Iterator[list[Fields]]:
    batch: list[Fields] = []
    total = 0
    for item in items:
        size = len(json.dumps(item, default=str))
        if batch and (total + size > _BATCH_BYTES or len(batch) == _BATCH_ITEMS):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
