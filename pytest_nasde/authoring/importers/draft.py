"""A converted task, before it is written."""

import os
import re
import tempfile
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import AfterValidator

from pytest_nasde.authoring.scaffold import toml_file
from pytest_nasde.benchmark.documents import T, closest, shown, validate
from pytest_nasde.benchmark.files import File, write_folder
from pytest_nasde.benchmark.folders import tasks_folder
from pytest_nasde.benchmark.project import Project
from pytest_nasde.benchmark.task_loading import load_task
from pytest_nasde.errors import ConfigError, Findings
from pytest_nasde.host.text import one_line


@dataclass(frozen=True)
class Destination:
    project: Project
    repository: str | None = None
    base_image: str | None = None
    setup: list[str] = field(default_factory=list)

    def path_to(self, target: Path) -> str:
        """As a task.toml would name it."""
        return os.path.relpath(target.resolve(), tasks_folder(self.project.root) / "task")

    def environment(self, in_image: list[str], locally: list[str], image: str | None = None) -> dict[str, Any]:
        """The `docker` and `local` tables, with the user's set-up ahead of these commands."""
        image = self.base_image or (None if "base_image" in self.project.config.docker.model_fields_set else image)
        docker: dict[str, Any] = {"base_image": image} if image else {}
        if self.setup or in_image:
            docker["build_commands"] = [*self.project.config.docker.build_commands, *self.setup, *in_image]
        return {**({"docker": docker} if docker else {}), "local": {"setup": [*self.setup, *locally]}}


@dataclass
class Draft:
    origin: Path
    name: str
    instruction: str
    tables: dict[str, Any]
    notes: list[str]
    """What was left out, or works differently here."""
    files: list[File] = field(default_factory=list)

    @property
    def folder_name(self) -> str:
        name = re.sub(r"[^\w.-]+", "-", self.name).strip(".-")[:80]
        if not name:
            raise ConfigError(f"{shown(self.origin)}: name: {self.name!r} cannot name a folder; use letters or digits")
        return name

    def checked_files(self, project: Project) -> list[File]:
        """The task's files, once they are known to load."""
        comment = "\n".join(one_line(line) for line in (f"Imported from {self.origin.name}.", *self.notes))
        instruction = File("instruction.md", f"{self.instruction.rstrip()}\n".encode())
        files = [toml_file("task.toml", self.tables, comment), instruction, *self.files]
        with tempfile.TemporaryDirectory(prefix="nasde-") as scratch:
            folder = Path(scratch, "task")
            write_folder(files, folder)
            try:
                load_task(folder, project, Findings())
            except ConfigError as error:
                renamed = (text.replace(f"{shown(folder)}/", "as ") for text in error.problems)
                raise ConfigError(*(f"{shown(self.origin)}: {text}" for text in renamed)) from None
        return files


def no_slip_of(known: Collection[str]) -> AfterValidator:
    """A type that we do not know is left out with a note, but a misspelt one has to be corrected."""

    def check(kind: str) -> str:
        if kind not in known and (meant := closest(unicodedata.normalize("NFKC", kind), known, 0.8)):
            raise ValueError(f"is unknown; did you mean {meant!r}?")
        return kind

    return AfterValidator(check)


def read_table(data: object, model: type[T], where: str, notes: list[str]) -> T:
    """An unknown key becomes a note."""
    findings = Findings()
    table = validate(data, model, where, findings)
    notes += [warning.removeprefix(f"{where}: ") for warning in findings.warnings]
    return table
