"""Turns the `[evaluation]` table into a reviewer."""

from typing import cast

from pytest_nasde.benchmark.documents import shown, suggest
from pytest_nasde.benchmark.project import Project
from pytest_nasde.errors import ConfigError
from pytest_nasde.host.imports import instantiate
from pytest_nasde.reviewers.base import DEFAULT_CLAUDE_MODEL, Reviewer

BUILT_IN = ("anthropic", "claude", "codex")

_CLI_ONLY = ("skills_dir", "mcp_config", "allowed_tools")


def choose_reviewer(project: Project) -> Reviewer:
    from pytest_nasde.reviewers.anthropic import KEYS, AnthropicReviewer

    settings, environ, where = project.config.evaluation, project.environ, shown(project.root / "nasde.toml")
    cli_only = [key for key in _CLI_ONLY if getattr(settings, key)]
    has_key = any(environ.get(name, "").strip() for name in KEYS)
    backend = settings.backend or ("anthropic" if has_key and not cli_only else "claude")
    if ":" in backend:
        return cast(Reviewer, instantiate(backend, project.root, f"{where}: evaluation.backend", "prepare", "ask"))
    if backend not in BUILT_IN:
        raise ConfigError(f"{where}: evaluation.backend: {suggest(backend, [*BUILT_IN, 'module:Class'])}")
    if backend == "anthropic":
        if cli_only:
            raise ConfigError(f'{where}: evaluation.{cli_only[0]}: needs backend = "claude" or "codex"')
        return AnthropicReviewer(
            settings.model or DEFAULT_CLAUDE_MODEL, environ, settings.max_turns, 3 * project.config.defaults.retries
        )
    from pytest_nasde.reviewers.claude import ClaudeReviewer
    from pytest_nasde.reviewers.codex import CodexReviewer

    return ClaudeReviewer(project) if backend == "claude" else CodexReviewer(project)
