"""The keys of task.toml: Harbor's, nasde-toolkit's and ours."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pytest_nasde.benchmark.documents import (
    Count,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    Table,
    Text,
    Texts,
    Trimmed,
    Variables,
    Word,
)
from pytest_nasde.benchmark.mcp import NamedMcpServer

NetworkMode = Literal["public", "no-network", "allowlist"]


def _megabytes(size: object) -> object:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([KMG])(?:I?B)?", str(size).strip().upper())
    if not found:
        raise ValueError('should be a size such as "2G" or "512M"')
    return round(float(found[1]) * {"K": 1 / 1024, "M": 1, "G": 1024}[found[2]])


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("should be an absolute path in the sandbox")
    return path.rstrip("/") or "/"


Size = Annotated[PositiveCount, BeforeValidator(_megabytes)]
SandboxPath = Annotated[Word, AfterValidator(_absolute)]


class Package(Table):
    name: Word
    version: Any = None
    description: str = ""
    authors: list[Any] = Field(default_factory=list)
    keywords: Texts = Field(default_factory=list)


class Networked(Table):
    network_mode: NetworkMode | None = None
    allowed_hosts: Texts | None = None


class AgentPhase(Networked):
    timeout_sec: Positive = 3600
    user: Text | None = None


class VerifierPhase(Networked):
    timeout_sec: Positive = 600
    user: Text | None = None
    env: Variables = Field(default_factory=dict)
    environment_mode: Literal["shared", "separate"] | None = None
    environment: dict[str, Any] | None = None
    collect: list[dict[str, Any]] = Field(default_factory=list)


class Solution(Table):
    env: Variables = Field(default_factory=dict)


class Healthcheck(Table):
    command: Word
    interval_sec: NonNegative = 5
    timeout_sec: Positive = 30
    start_period_sec: NonNegative = 0
    start_interval_sec: NonNegative = 5
    retries: PositiveCount = 3


class Environment(Networked):
    docker_image: Word | None = None
    build_timeout_sec: Positive = 600
    os: Annotated[Literal["linux", "windows"], BeforeValidator(lambda name: str(name).lower())] = "linux"
    cpus: Positive | None = None
    memory_mb: PositiveCount | None = None
    memory: Size | None = None
    storage_mb: PositiveCount | None = None
    storage: Size | None = None
    gpus: Count = 0
    gpu_types: Texts | None = None
    tpu: dict[str, Any] | None = None
    workdir: SandboxPath | None = None
    env: Variables = Field(default_factory=dict)
    skills_dir: str | None = None
    allow_internet: bool | None = None
    healthcheck: Healthcheck | None = None
    mcp_servers: list[NamedMcpServer] = Field(default_factory=list)

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        for key, old, new in (("memory", self.memory, self.memory_mb), ("storage", self.storage, self.storage_mb)):
            if old and new and old != new:
                raise ValueError(f"{key} and {key}_mb disagree; keep {key}_mb alone")
        return self

    @property
    def memory_limit_mb(self) -> int | None:
        return self.memory_mb or self.memory

    @property
    def network(self) -> NetworkMode:
        return self.network_mode or ("no-network" if self.allow_internet is False else "public")


class Source(Table):
    git: Trimmed = ""
    ref: Trimmed = "HEAD"
    path: Trimmed = ""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.path and (self.git or "ref" in self.model_fields_set):
            raise ValueError("give either path, or git and ref")
        if "ref" in self.model_fields_set and "git" not in self.model_fields_set:
            raise ValueError("ref needs git, the repository's path or URL")
        if self.git.startswith("-") or self.ref.startswith("-"):
            raise ValueError("git and ref cannot start with a dash")
        return self


class TaskDocker(Table):
    base_image: Word | None = None
    build_commands: Texts | None = None


class TaskLocal(Table):
    setup: Texts = Field(default_factory=list)


class PluginReference(Table):
    path: Word
    ref: Trimmed = ""
    install_root: SandboxPath | Literal[""] = ""
    build: Trimmed = ""
    env: Variables = Field(default_factory=dict)


class Protection(Table):
    protect: Texts = Field(default_factory=list)


class Nasde(Table):
    source: Source = Field(default_factory=Source)
    docker: TaskDocker = Field(default_factory=TaskDocker)
    local: TaskLocal | None = None
    plugin: PluginReference | None = None
    pass_threshold: Number = 1
    nop_passes: bool = False
    verifier: Protection = Field(default_factory=Protection)
    check: list[dict[str, Any]] = Field(default_factory=list)


class TaskFile(Table):
    schema_version: Any = None
    version: Any = None
    source: str | None = None
    artifacts: list[Any] = Field(default_factory=list)
    multi_step_reward_strategy: Literal["mean", "final"] | None = None
    steps: list[dict[str, Any]] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    task: Package | None = None
    agent: AgentPhase = Field(default_factory=AgentPhase)
    verifier: VerifierPhase = Field(default_factory=VerifierPhase)
    solution: Solution = Field(default_factory=Solution)
    environment: Environment = Field(default_factory=Environment)
    nasde: Nasde = Field(default_factory=Nasde)
