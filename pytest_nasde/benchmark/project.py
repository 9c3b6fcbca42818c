"""nasde.toml and pricing.toml."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field

from pytest_nasde.benchmark.documents import (
    Count,
    NonNegative,
    PositiveCount,
    Table,
    Texts,
    Word,
    check_file_names,
    load,
    shown,
)
from pytest_nasde.benchmark.variables import read_dotenv
from pytest_nasde.errors import Findings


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


class Docker(Table):
    base_image: Word = "ubuntu:22.04"
    build_commands: Texts = Field(default_factory=list)


class Local(Table):
    read_only: Texts = Field(default_factory=list)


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


class Reporting(Table):
    platform: str = "opik"
    project_name: str | None = None


class ProjectFile(Table):
    project: About = Field(default_factory=About)
    defaults: Defaults = Field(default_factory=Defaults)
    docker: Docker = Field(default_factory=Docker)
    local: Local = Field(default_factory=Local)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    reporting: Reporting = Field(default_factory=Reporting)
    calibration: dict[str, Any] | None = None


class Price(Table):
    input_per_1m: NonNegative
    output_per_1m: NonNegative
    cached_input_per_1m: NonNegative | None = None
    cache_write_per_1m: NonNegative | None = None
    cache_write_1h_per_1m: NonNegative | None = None
    as_of: Any = None
    source: str | None = None


class PricingFile(Table):
    models: dict[str, Price] = Field(default_factory=dict)


@dataclass(frozen=True)
class Project:
    root: Path
    config: ProjectFile
    prices: dict[str, Price]
    dotenv: dict[str, str] = field(repr=False)

    @property
    def name(self) -> str:
        return self.config.project.name or self.root.name

    @property
    def environ(self) -> dict[str, str]:
        return {**self.dotenv, **os.environ}


def load_project(root: Path, findings: Findings) -> Project:
    """Problems go to `findings` and defaults stand in, so that the tasks can still be checked."""
    config, prices, dotenv = ProjectFile(), {}, {}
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
