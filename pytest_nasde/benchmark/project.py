"""nasde.toml and pricing.toml."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from pytest_nasde.benchmark.documents import (
    NO_EFFECT,
    Count,
    NonNegative,
    Positive,
    PositiveCount,
    Table,
    Text,
    Texts,
    Word,
    check_file_names,
    load,
    shown,
)
from pytest_nasde.benchmark.task_file import NetworkMode
from pytest_nasde.benchmark.variables import read_dotenv
from pytest_nasde.errors import Findings
from pytest_nasde.host.frozen import Frozen


class About(Table):
    name: str | None = None
    version: Any = None


class Defaults(Table):
    variant: Word | None = None
    sandbox: Word | None = None
    retries: Count = 2
    retry_wait_sec: NonNegative = 5
    harbor_env: Word | None = None
    model: Any = None
    timeout_sec: Any = None


class DockerSettings(Table):
    base_image: Word = "ubuntu:22.04"
    build_commands: Texts = Field(default_factory=list)


class LocalSettings(Table):
    read_only: Texts = Field(default_factory=list)
    host_ports: list[Annotated[PositiveCount, Field(le=65535)]] = Field(default_factory=list)


class Toleration(Table):
    key: Word | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: Text | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class KubernetesSettings(Table):
    registry: Word | None = None
    context: Word | None = None
    namespace: Word | None = None
    node_selector: dict[str, Text] = Field(default_factory=dict)
    tolerations: list[Toleration] = Field(default_factory=list)
    image_pull_secrets: Texts = Field(default_factory=list)
    labels: dict[str, Text] = Field(default_factory=dict)
    annotations: dict[str, Text] = Field(default_factory=dict)
    runtime_class: Word | None = None
    priority_class: Word | None = None
    default_cpus: NonNegative = 0.5
    default_memory_mb: Count = 1024
    gpu_resource: Word = "nvidia.com/gpu"
    gpu_type_label: Word | None = None
    queue_timeout_sec: Positive = 1800

    @field_validator("registry")
    @classmethod
    def _names_its_host(cls, registry: str) -> str:
        # Without a host, Docker would push the user's source code to Docker Hub.
        if not re.fullmatch(r"(localhost|[\w-]+(\.[\w-]+)+|[\w-]+(?=:))(:\d+)?(/[a-z0-9][a-z0-9._-]*)+", registry):
            raise ValueError('should be a host and a repository with no tag, such as "registry.example.com/team/nasde"')
        return registry


class Evaluation(Table):
    backend: Word | None = None
    model: Word | None = None
    dimensions_file: Word = "assessment_dimensions.json"
    eval_repetitions: PositiveCount = 3
    include_trajectory: bool = False
    max_turns: PositiveCount = 60
    allowed_tools: Texts | None = None
    mcp_config: Word | None = None
    skills_dir: Word | None = None
    append_system_prompt: str | None = None
    gateway: bool = True
    network_mode: NetworkMode | None = None
    allowed_hosts: Texts | None = None


class Reporting(Table):
    platform: Annotated[str, NO_EFFECT] = "opik"
    project_name: str | None = None


class ProjectFile(Table):
    project: About = Field(default_factory=About.blank)
    defaults: Defaults = Field(default_factory=Defaults.blank)
    docker: DockerSettings = Field(default_factory=DockerSettings.blank)
    local: LocalSettings = Field(default_factory=LocalSettings.blank)
    kubernetes: KubernetesSettings = Field(default_factory=KubernetesSettings.blank)
    evaluation: Evaluation = Field(default_factory=Evaluation.blank)
    reporting: Reporting = Field(default_factory=Reporting.blank)
    calibration: Annotated[dict[str, Any] | None, NO_EFFECT] = None


class Price(Table):
    input_per_1m: NonNegative
    output_per_1m: NonNegative
    cached_input_per_1m: NonNegative | None = None
    cache_write_per_1m: NonNegative | None = None
    cache_write_1h_per_1m: NonNegative | None = None
    as_of: Any = None
    source: Annotated[str | None, NO_EFFECT] = None


class PricingFile(Table):
    models: dict[str, Price] = Field(default_factory=dict)


@dataclass(frozen=True)
class Project:
    root: Path
    config: ProjectFile
    prices: dict[str, Price]
    dotenv: dict[str, str] = field(repr=False)
    frozen: Frozen = field(default_factory=Frozen, repr=False, compare=False)
    """Whatever is read of the benchmark after loading goes through this."""

    @property
    def name(self) -> str:
        return self.config.project.name or self.root.name

    @property
    def where(self) -> str:
        return shown(self.root / "nasde.toml")

    @property
    def environ(self) -> dict[str, str]:
        return {**self.dotenv, **os.environ}


def load_project(root: Path, findings: Findings) -> Project:
    """Problems go to `findings` and defaults stand in, so that the tasks can still be checked."""
    config, prices, dotenv = ProjectFile.blank(), {}, {}
    with findings.gathering():
        check_file_names(root, ["nasde.toml", "pricing.toml", ".env"])
    if (root / "nasde.toml").exists():
        with findings.gathering():
            config = load(root / "nasde.toml", ProjectFile, findings)
    findings.warnings += [
        f"{shown(root / 'nasde.toml')}: defaults.{key}: ignored; set {instead}"
        for key, instead in (("model", "model in variant.toml"), ("timeout_sec", "agent.timeout_sec in task.toml"))
        if key in config.defaults.model_fields_set
    ]
    for path in (Path.home() / ".nasde/pricing.toml", root / "pricing.toml"):
        if path.exists():
            with findings.gathering():
                prices.update(load(path, PricingFile, findings).models)
    with findings.gathering():
        dotenv = read_dotenv(root)
    return Project(root, config, prices, dotenv)
