"""Jobs and trials on disk."""

import json
import re
import secrets
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pytest_nasde.errors import ConfigError
from pytest_nasde.host.cache import digest, write_atomically
from pytest_nasde.results.records import FORMAT_VERSION, Outcome, TrialRecord

RESULT = "result.json"
PATCH = "changes.patch"
TRAJECTORY = "agent/trajectory.json"


@dataclass(frozen=True)
class Trial:
    """A finished trial, as the `nasde_trial` fixture gives it."""

    folder: Path
    record: TrialRecord

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            data = json.loads((folder / RESULT).read_bytes())
            if data["format_version"] > FORMAT_VERSION:
                raise ConfigError(f"{folder / RESULT}: was written by a later pytest-nasde; upgrade to read it")
            return cls(folder, TrialRecord.model_validate(data))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{folder / RESULT}: is not a trial record of pytest-nasde: {error}") from None

    def save(self) -> None:
        """The record comes last and appears whole: a folder without one is a trial that never ended."""
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / RESULT, self.record.model_dump_json(indent=2) + "\n")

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
        ours = not home.exists() or not any(home.iterdir())
        self.folder.mkdir(parents=True, exist_ok=True)
        for folder in (self.folder, home) if ours else (self.folder,):
            write_atomically(folder / ".gitignore", "*\n")
        write_atomically(self.folder / ".nasde-job", "")

    def trial_folder(self, task: str, variant: str, attempt: int) -> Path:
        return self.folder / f"{_folder_name(task)}__{_folder_name(variant)}__{attempt}"

    def trials(self) -> list[Trial]:
        return [Trial.load(path.parent) for path in sorted(self.folder.glob(f"*/{RESULT}"))]


def _folder_name(name: str) -> str:
    """Safe in a shell and on any file system, and still distinct for distinct names."""
    plain = re.sub(r"[^A-Za-z0-9.-]+", "-", name).strip("-.")[:60]
    is_plain = re.fullmatch(r"[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*", name) and len(name) <= 60
    return name if is_plain else f"{plain}-{digest(name)[:6]}".lstrip("-")
