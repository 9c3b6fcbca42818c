"""Stored trials, made without running anything."""

import json
from datetime import UTC, datetime

from pytest_nasde.agents.trajectory import Trajectory
from pytest_nasde.results.records import AgentRecord, DimensionScore, ReviewRecord, TrialRecord
from pytest_nasde.results.store import PATCH, TRAJECTORY, Trial
from tests.rig.bench import write


def store(job, task="task", variant="arm", *, trajectory=None, **fields):
    usual = {"outcome": "passed", "reward": 1, "duration_sec": 9, "phases_sec": {"agent": 6, "verifier": 2}}
    names = {"benchmark": "bench", "task": task, "variant": variant, "attempt": 1, "agent": AgentRecord(name="claude")}
    record = TrialRecord(**names, started_at=datetime.now(UTC), **usual | fields)
    trial = Trial(job.trial_folder(task, variant, 1), record)
    if not record.error:
        document = (trajectory or Trajectory()).to_atif(record.agent, "Do it.")
        write(trial.folder, {TRAJECTORY: json.dumps(document).encode(), PATCH: "+done\n"})
    trial.save()
    return trial


def review(trial, rubric, dimension, *points, reasoning="Because."):
    trial.choose_reviews(rubric)
    for number, score in enumerate(points, 1):
        scores = {dimension: DimensionScore(score=score, reasoning=reasoning)}
        about = {"fingerprint": rubric, "backend": "anthropic", "model": "m", "started_at": datetime.now(UTC)}
        trial.save_review(ReviewRecord(**about, number=number, maxima={dimension: 10}, scores=scores))
