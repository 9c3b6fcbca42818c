"""Turns the `[evaluation]` table into a reviewer."""

from contextlib import suppress
from typing import cast

from pytest_nasde.agents.claude.login import api_login
from pytest_nasde.benchmark.project import Project
from pytest_nasde.benchmark.registry import Registry
from pytest_nasde.errors import ConfigError
from pytest_nasde.reviewers.base import Reviewer

REVIEWERS = Registry("pytest_nasde.reviewers", ("prepare", "ask"))

_CLI_ONLY = ("skills_dir", "mcp_config", "allowed_tools")


def choose_reviewer(project: Project) -> Reviewer:
    settings, where = project.config.evaluation, f"{project.where}: evaluation"
    cli_only = [key for key in _CLI_ONLY if getattr(settings, key)]
    backend = settings.backend or ("anthropic" if _has_api_key(project) and not cli_only else "claude")
    cli_only += ["gateway"] * (not settings.gateway)
    if backend == "anthropic" and cli_only:
        raise ConfigError(f'{where}.{cli_only[0]}: needs backend = "claude" or "codex"')
    return cast(Reviewer, REVIEWERS.make(backend, project.root, f"{where}.backend", project=project))


def _has_api_key(project: Project) -> bool:
    """A token for a Bedrock or Vertex router is none, but Claude Code can use it."""
    with suppress(ConfigError):
        return api_login(project.environ, "") is not None
    return False
