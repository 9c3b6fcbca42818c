"""Jobs and trials on disk."""

import json
import os
import re
import secrets
import shutil
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic_core import from_json

from pytest_nasde.errors import ConfigError
from pytest_nasde.host.cache import digest, machine_lock, write_atomically
from pytest_nasde.results.plan import JobPlan
from pytest_nasde.results.pricing import total_cost
from pytest_nasde.results.records import FORMAT_VERSION, Outcome, ReviewRecord, TrialRecord
from pytest_nasde.results.scores import Assessment, assess

RESULT = "result.json"
UNJUDGED = "unjudged.json"
"""The record as the agent left it. It stays until the tests have given a verdict, if the patch is all of the work."""
JOB_MARKER = ".nasde-job"
EVIDENCE_MARKER = ".nasde-evidence"
"""In a job that is no run: `nasde check` chose its trials by how they ended."""
PLAN = "plan.json"
PATCH = "changes.patch"
TRAJECTORY = "agent/trajectory.json"
TEST_OUTPUT = "verifier/test-stdout.txt"
REVIEWS = "reviews"

Stored = TypeVar("Stored", TrialRecord, ReviewRecord, JobPlan)


@dataclass(frozen=True)
class Trial:
    """A finished trial, as the `nasde_trial` fixture gives it."""

    folder: Path
    record: TrialRecord
    figures_only: bool = False
    """Long texts are left out and each model's calls are added up, so that thousands of trials fit in memory."""

    @classmethod
    def load(cls, folder: Path, *, figures_only: bool = False, name: str = RESULT) -> Self:
        return cls(folder, _read(f"{folder}/{name}", TrialRecord, figures_only), figures_only)

    def save(self, name: str = RESULT) -> None:
        """The record comes last and appears whole: a folder without one is a trial that never ended."""
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / name, self.record.model_dump_json(indent=2) + "\n")

    @property
    def outcome(self) -> Outcome:
        return self.record.outcome

    @property
    def passed(self) -> bool:
        return self.record.outcome == "passed"

    @property
    def reward(self) -> float | None:
        return self.record.reward

    @property
    def changed_files(self) -> list[str]:
        return [change.path for change in self.record.changes]

    @cached_property
    def patch(self) -> str:
        return (self.folder / PATCH).read_bytes().decode(errors="replace")

    @cached_property
    def trajectory(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / TRAJECTORY).read_bytes()))

    @property
    def instruction(self) -> str:
        """As the agent got it, whatever the task says now."""
        return str(self.trajectory["steps"][0]["message"])

    @cached_property
    def reviews(self) -> list[ReviewRecord]:
        """Every review ever made of the trial, under any rubric, failed ones too."""
        paths = (entry.path for entry in _entries(f"{self.folder}/{REVIEWS}") if entry.name.endswith(".json"))
        stored = (_read(path, ReviewRecord, self.figures_only) for path in paths)
        return sorted(stored, key=lambda review: (review.number, review.started_at))

    @cached_property
    def assessment(self) -> Assessment:
        return assess(self.record, self.reviews, self._chosen_reviews)

    @cached_property
    def _chosen_reviews(self) -> str | None:
        chosen = self.folder / REVIEWS / "current"
        return chosen.read_text().strip() if chosen.exists() else None

    @property
    def score(self) -> float | None:
        """From 0 to 1. None unless every dimension has a score."""
        return self.assessment.total.mean if self.assessment.total else None

    @property
    def scores(self) -> dict[str, float]:
        """Points by dimension, averaged over the reviews."""
        return {name: score.mean for name, score in self.assessment.dimensions.items()}

    @property
    def lacks_scores(self) -> bool:
        """A review or a scored check that should have run did not."""
        was_cut_off = self.outcome != "error" and bool(self._chosen_reviews) and not self.assessment.reviews
        return was_cut_off or bool(self.assessment.failed_reviews) or "check_could_not_run" in self.record.marks

    @property
    def unseen_files(self) -> list[str]:
        """Added or edited, but not in the patch, so no reviewer can read them. A deletion is told by its name."""
        return [change.path for change in self.record.changes if not change.in_patch and change.status != "deleted"]

    def choose_reviews(self, fingerprint: str) -> None:
        """From now on only the reviews with this fingerprint count."""
        (self.folder / REVIEWS).mkdir(exist_ok=True)
        write_atomically(self.folder / REVIEWS / "current", f"{fingerprint}\n")

    def save_review(self, review: ReviewRecord) -> None:
        ending = f"-failed-{secrets.token_hex(3)}" if review.error else ""
        path = self.folder / REVIEWS / f"{review.fingerprint}-{review.number}{ending}.json"
        write_atomically(path, review.model_dump_json(indent=2) + "\n")

    def __repr__(self) -> str:
        return f"<Trial {self.folder.name} {self.outcome}>"


@dataclass(frozen=True)
class Job:
    folder: Path

    @staticmethod
    def new_name() -> str:
        return f"{datetime.now():%Y-%m-%d__%H-%M-%S}__{secrets.token_hex(3)}"

    def create(self) -> None:
        home = self.folder.parent
        # A folder that the user already keeps other things in is not ours to hide from git.
        is_ours = not home.exists() or not any(home.iterdir())
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / ".gitignore", "*\n")
        if is_ours:
            write_atomically(home / ".gitignore", "*\n")
        write_atomically(self.folder / JOB_MARKER, "")

    def save_plan(self, plan: JobPlan) -> None:
        write_atomically(self.folder / PLAN, plan.model_dump_json(exclude_none=True) + "\n")

    def plan(self) -> JobPlan | None:
        return _read(f"{self.folder}/{PLAN}", JobPlan, False) if (self.folder / PLAN).exists() else None

    def trial_folder(self, task: str, variant: str, attempt: int) -> Path:
        return self.folder / f"{_folder_name(task)}__{_folder_name(variant)}__{attempt}"

    def tree_file(self, tree: str) -> Path:
        """A starting tree as a git pack, shared by all jobs in this folder."""
        return self.folder.parent / "trees" / f"{tree}.pack"

    def keep_tree(self, tree: str, pack: Path) -> None:
        target = self.tree_file(tree)
        if target.exists():
            return
        with machine_lock("tree", str(target)):
            if target.exists():
                return
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target.with_name(".gitignore"), "*\n")
            for suffix in (".idx", ".pack"):
                shutil.copyfile(pack.with_suffix(suffix), target.with_suffix(".unfinished"))
                target.with_suffix(".unfinished").replace(target.with_suffix(suffix))

    def trials(self, *, figures_only: bool = False) -> list[Trial]:
        folders = (self.folder / name for name in sorted(entry.name for entry in _entries(str(self.folder))))
        return [Trial.load(folder, figures_only=figures_only) for folder in folders if (folder / RESULT).is_file()]


def runs_in(home: Path) -> list[Path]:
    """The folders of the jobs that runs stored there, by name."""
    jobs = (marker.parent for marker in home.glob(f"*/{JOB_MARKER}"))
    return sorted(job for job in jobs if not (job / EVIDENCE_MARKER).exists())


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except FileNotFoundError:
        return []


def _read(path: str, model: type[Stored], figures_only: bool) -> Stored:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - pathlib takes longer than the read
            data = from_json(file.read())
        if "format_version" not in data:
            raise ValueError("it has no format_version; jobs of nasde-toolkit and Harbor are not read")
        if data["format_version"] > FORMAT_VERSION:
            raise ConfigError(f"{path}: was written by a later pytest-nasde; upgrade to read it")
        return model.model_validate(_figures(data) if figures_only else data)
    except (OSError, ValueError, KeyError, TypeError) as error:
        noun = {TrialRecord: "trial", ReviewRecord: "review", JobPlan: "plan"}[model]
        raise ConfigError(f"{path}: is not a {noun} record of pytest-nasde: {error}") from None


def _figures(data: dict[str, Any]) -> dict[str, Any]:
    by_model = defaultdict(list)
    for call in data.get("calls", []):
        by_model[call["model"]].append(call)
    data["calls"] = [_added_up(calls) for calls in by_model.values()]
    for score in data.get("scores", {}).values():
        score.update(reasoning="", evidence=[])
    data.get("agent", {}).pop("reply", None)
    data.get("verifier", {}).pop("output_end", None)
    data.pop("summary", None)
    data.pop("answer", None)
    return data


def _added_up(calls: list[dict[str, Any]]) -> dict[str, Any]:
    tokens = {kind: sum([call["tokens"].get(kind, 0) for call in calls]) for kind in calls[0]["tokens"]}
    cost = total_cost([call["cost_usd"] for call in calls])
    return {"model": calls[0]["model"], "tokens": tokens, "is_sum": True, "cost_usd": cost}


def _folder_name(name: str) -> str:
    """Safe in a shell and on any file system, and still distinct for distinct names."""
    plain = re.sub(r"[^A-Za-z0-9.-]+", "-", name).strip("-.")[:60]
    is_plain = re.fullmatch(r"[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*", name) and len(name) <= 60
    return name if is_plain else f"{plain}-{digest(name)[:6]}".lstrip("-")
