"""Writes a job of made-up trials, for timing the reports: `python -m tests.reports.large_job FOLDER TRIALS`."""

import json
import random
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pytest_nasde.agents.trajectory import Step, ToolCall, Trajectory
from pytest_nasde.results import records
from pytest_nasde.results.store import PATCH, TRAJECTORY, Job, Trial

MAXIMA = {"correctness": 30, "design": 25, "tests": 25, "clarity": 10, "scope": 10}
VARIANTS = {"current": (0.0, 0.9), "proposed": (0.06, 1.2)}
ATTEMPTS = 5


def write_job(folder, trials):
    job, rng, now = Job(Path(folder)), random.Random(0), datetime.now(UTC)
    job.create()
    for number in range(trials // (len(VARIANTS) * ATTEMPTS)):
        level = rng.uniform(0.45, 0.8)
        for variant, (gain, price) in VARIANTS.items():
            for attempt in range(1, ATTEMPTS + 1):
                now -= timedelta(seconds=1)
                write_trial(job, rng, f"task-{number}", variant, attempt, level + gain, price, now)


def write_trial(job, rng, task, variant, attempt, level, price, now):
    tokens = records.Tokens(input=40_000, cached=30_000, output=900)
    calls = [records.ModelCall(model="claude-sonnet-4-6", tokens=tokens, cost_usd=price / 20) for _ in range(20)]
    passed = rng.random() < level
    record = records.TrialRecord(
        benchmark="made-up",
        task=task,
        variant=variant,
        attempt=attempt,
        outcome="passed" if passed else "failed",
        reward=int(passed),
        agent=records.AgentRecord(name="claude", reply="Finished. " * 50),
        verifier=records.VerifierRecord(exit_code=0, output_end="test_one PASSED\n" * 30),
        calls=calls,
        tokens=records.Tokens.total(call.tokens for call in calls),
        cost_usd=price * rng.lognormvariate(0, 0.3),
        maxima=MAXIMA,
        started_at=now,
        phases_sec={"agent": 200 * rng.lognormvariate(0, 0.3)},
        fingerprints=records.Fingerprints(task=task, configuration=variant),
        metadata={"language": ("Go", "Python", "Rust")[len(task) % 3 + int(task[-1]) % 2 - 1]},
    )
    trial = Trial(job.trial_folder(task, variant, attempt), record)
    trial.save()
    (trial.folder / "agent").mkdir()
    steps = [Step(message="Next.", tool_calls=[ToolCall("id", "Bash", {"command": "ls"}, "file\n" * 100)])] * 20
    (trial.folder / TRAJECTORY).write_text(json.dumps(Trajectory(steps).to_atif(record.agent, "Do it.")))
    (trial.folder / PATCH).write_text("diff --git a/a b/a\n" + "@@ -1 +1 @@\n-old\n+new\n same\n" * 50)
    trial.choose_reviews("rubric")
    luck = rng.gauss(0, 0.06)
    for number in (1, 2, 3):
        points = {name: round(top * min(1, level + luck + rng.gauss(0, 0.06))) for name, top in MAXIMA.items()}
        scores = {name: records.DimensionScore(score=own, reasoning="Because. " * 40) for name, own in points.items()}
        about = {"fingerprint": "rubric", "backend": "anthropic", "model": "claude-opus-5-5", "maxima": MAXIMA}
        trial.save_review(records.ReviewRecord(number=number, scores=scores, calls=calls[:4], started_at=now, **about))


if __name__ == "__main__":
    write_job(sys.argv[1], int(sys.argv[2]))
