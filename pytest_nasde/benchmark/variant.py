"""A variant folder: one configuration of an agent."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field, field_validator

from pytest_nasde.benchmark.documents import (
    Positive,
    PositiveCount,
    Table,
    Texts,
    Trimmed,
    Variables,
    Word,
    check_file_names,
    read_document,
    read_text,
    shown,
    validate,
)
from pytest_nasde.benchmark.equipment.mcp import McpServer
from pytest_nasde.benchmark.files import File
from pytest_nasde.benchmark.harbor_config import apply_harbor_config
from pytest_nasde.benchmark.project import Project
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.task_file import PluginReference
from pytest_nasde.benchmark.variables import Expanded, expand
from pytest_nasde.errors import ConfigError, Findings

BUILT_IN_VARIANTS = ("oracle", "nop")
INSTRUCTION_FILES = {"CLAUDE.md": "claude", "AGENTS.md": "codex", "GEMINI.md": "gemini"}


class SkillReference(Table):
    path: Word
    ref: Trimmed = ""


class VariantFile(Table):
    agent: Word
    model: Word | None = None
    reasoning_effort: Word | None = None
    max_turns: PositiveCount | None = None
    tasks: Texts = Field(default_factory=list)
    command: Word | None = None
    api: Literal["anthropic", "openai", "gemini"] | None = None
    gateway: bool = True
    agent_version: Word | None = None
    agent_path: Word | None = None
    env: Variables = Field(default_factory=dict)
    repo_config: Literal["hide", "keep"] = "hide"
    plugins: bool = True
    files: dict[Word, Word] = Field(default_factory=dict)
    skill: list[SkillReference] = Field(default_factory=list)
    plugin: list[PluginReference] = Field(default_factory=list)
    mcp_servers: dict[str, McpServer] = Field(default_factory=dict)
    timeout_sec: Positive | None = None
    replay: Word | None = None
    replay_variant: Word | None = None

    @field_validator("env")
    @classmethod
    def _holds_no_settings(cls, env: dict[str, str]) -> dict[str, str]:
        """In TOML, a line added at the end of the file lands in the last table."""
        if strays := [key for key in env if key in cls.model_fields]:
            raise ValueError(f"{', '.join(strays)} would only set a variable; move it above [env]")
        return env


@dataclass(frozen=True)
class Overrides:
    """Options that beat the files."""

    model: str | None = None
    effort: str | None = None
    timeout_sec: float | None = None

    def applied_to(self, config: VariantFile) -> VariantFile:
        given = {"model": self.model, "reasoning_effort": self.effort, "timeout_sec": self.timeout_sec}
        return config.model_copy(update={key: value for key, value in given.items() if value})


class Omission(NamedTuple):
    of: str
    """The variant that has the part."""
    kind: str
    name: str


@dataclass(frozen=True)
class Variant:
    name: str
    folder: Path | None
    config: VariantFile = field(repr=False)
    instructions: dict[str, str] = field(repr=False)
    """The text of CLAUDE.md and its like, by file name."""
    project: Project = field(repr=False)
    omission: Omission | None = None
    given_files: Sequence[File] = field(default=(), repr=False)
    given_skills: Mapping[str, Sequence[File]] = field(default_factory=dict, repr=False)
    """These two come from a `MemoryVariant`, and lie over what the folder has."""

    @property
    def where(self) -> str:
        return shown(self.folder / "variant.toml") if self.folder else f"variant {self.name}"

    def covers(self, task: Task) -> bool:
        return not self.config.tasks or not task.names.isdisjoint(self.config.tasks)

    def variables(self) -> Expanded:
        return expand(self.config.env, self.project.environ, f"{self.where}: env")

    def host_path(self, written: str) -> Path:
        return ((self.folder or self.project.root) / Path(written).expanduser()).resolve()


@dataclass(frozen=True)
class MemoryVariant:
    """A variant that a program makes, with no folder of its own."""

    name: str
    based_on: str | None = None
    """A variant of the benchmark, which this one starts as a copy of."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keys of variant.toml."""
    files: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Texts by their path in the working directory or under `~/`, such as `CLAUDE.md`."""
    skills: Mapping[str, str | Mapping[str, str]] = field(default_factory=dict, repr=False)
    """By name: the text of SKILL.md, or texts by their path in the skill."""

    def built(self, base: Variant | None, project: Project, overrides: Overrides, findings: Findings) -> Variant:
        where = f"variant {self.name}"
        inherited = base.config.model_dump(exclude_unset=True, by_alias=True) if base else {}
        config = overrides.applied_to(validate(inherited | dict(self.settings), VariantFile, where, findings))
        files = _in_memory(self.files, where)
        skills = {
            name: _in_memory({"SKILL.md": given} if isinstance(given, str) else given, f"{where}: skills: {name}")
            for name, given in self.skills.items()
        }
        if odd := [name for name in (self.name, *skills) if name.strip(". ") == "" or "/" in name]:
            raise ConfigError(f"{where}: {odd[0]!r} should be a name that a folder could have")
        base = base or Variant(self.name, None, config, {}, project)
        instructions = base.instructions | {
            own.path: own.content.decode() for own in files if own.path in INSTRUCTION_FILES
        }
        return replace(
            base, name=self.name, config=config, instructions=instructions, given_files=files, given_skills=skills
        )


def _in_memory(texts: Mapping[str, str], where: str) -> list[File]:
    """As the same text would be read from a file."""
    files = []
    for path, text in texts.items():
        if not isinstance(text, str) or {"..", ".git", ""} & set(path.split("/")):
            raise ConfigError(
                f"{where}: {path}: should be a relative path without .. or .git, with a text as its value"
            )
        clean = text.removeprefix("\ufeff").replace("\r\n", "\n")
        files.append(File(posixpath.normpath(path), clean.encode(), path.endswith(".sh") or clean.startswith("#!")))
    return files


def load_variant(name: str, folder: Path | None, project: Project, overrides: Overrides, findings: Findings) -> Variant:
    own = Findings()
    instructions = {}
    for file_name in INSTRUCTION_FILES:
        if folder and (folder / file_name).exists():
            with own.gathering():
                instructions[file_name] = read_text(folder / file_name)
    if folder:
        with own.gathering():
            check_file_names(folder, ["variant.toml", *INSTRUCTION_FILES])
    with own.gathering():
        config = _read_config(name, folder, project.root, findings)
    own.raise_problems()
    return Variant(name, folder, overrides.applied_to(config), instructions, project)


def _read_config(name: str, folder: Path | None, root: Path, findings: Findings) -> VariantFile:
    if folder is None:
        return VariantFile(agent=name)
    path = folder / "variant.toml"
    data = apply_harbor_config(read_document(path) if path.exists() else {}, folder, root, findings)
    implied = [agent for file_name, agent in INSTRUCTION_FILES.items() if (folder / file_name).exists()]
    implied = [name] if name in BUILT_IN_VARIANTS else implied
    if len(implied) == 1:
        data.setdefault("agent", implied[0])
    elif not data:
        state = "is empty; fill it in" if path.exists() else "is missing; add it"
        raise ConfigError(f'{shown(path)}: {state}, with agent = "claude" and a model, for example')
    return validate(data, VariantFile, shown(path), findings)
