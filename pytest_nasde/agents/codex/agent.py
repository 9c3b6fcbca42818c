"""OpenAI's Codex CLI."""

import shlex
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from pytest_nasde.agents import background, install
from pytest_nasde.agents.base import AgentRun, AgentSession, Plan
from pytest_nasde.agents.cli import CliAgent, Login, merged, staged_settings
from pytest_nasde.agents.codex.background import HELD_EVENT, Keeper
from pytest_nasde.agents.codex.login import BASE_URL, KEY, codex_login
from pytest_nasde.agents.codex.rollout import Rollouts, model_call
from pytest_nasde.agents.codex.stream import CodexStream
from pytest_nasde.agents.events import Event, JsonLines, read_saved_events
from pytest_nasde.agents.models import codex_urls
from pytest_nasde.benchmark.equipment.mcp import McpServer
from pytest_nasde.benchmark.equipment.skills import NAMED_ONLY
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError, Fault, InfrastructureError
from pytest_nasde.results.records import ModelCall
from pytest_nasde.sandboxes.base import ROOT, Platform, Stop, Tool

Config = Mapping[str, Any]

_CONFIG_FILE = "codex/config.toml"
_MACHINES = {"x64": "x86_64", "arm64": "aarch64"}
_SYSTEMS = {"linux": "unknown-linux-musl", "darwin": "apple-darwin"}
_MAX_PROMPT_CHARS = 1_048_576
_SPENDING_INTERVAL_SEC = 5
_ALWAYS_ON = {"enabled": True, "required": True}
_DEFAULTS: Config = {
    "model_provider": "nasde",
    "check_for_update_on_startup": False,
    "cli_auth_credentials_store": "file",
    "project_doc_max_bytes": 2**30,
    # No instructions from folders above the working directory.
    "project_root_markers": [],
    # A login shell would replace the image's PATH.
    "allow_login_shell": False,
    "analytics": {"enabled": False},
    "feedback": {"enabled": False},
    "features": {
        "plugins": False,
        "apps": False,
        "unbounded_connection_retries": False,
        "omit_skill_descriptions": False,
    },
}


class Codex(CliAgent):
    name = "codex"
    skill_switches = (NAMED_ONLY,)
    default_version = "0.177.4"
    reads = ("AGENTS.md",)
    config_folder = ".codex"
    transports = ("stdio", "http")
    has_turn_limit = False

    def model_urls(self, variant: Variant, env: Mapping[str, str]) -> Sequence[str]:
        return codex_urls(env)

    def login(self, variant: Variant, host: Mapping[str, str], own: Mapping[str, str]) -> Login:
        return codex_login(host, own, variant.where)

    def download(self, version: str, platform: Platform) -> Sequence[Tool]:
        target, build = _target(platform), f"{platform.os}-{platform.arch}"

        def fill(folder: Path) -> None:
            install.unpack_npm_package(f"@openai/codex@{version}-{build}", folder)

        return [Tool(self.name, install.downloaded(f"codex-{version}-{build}", fill) / "vendor" / target)]

    def plan(self, task: Task, variant: Variant) -> Plan:
        plan = super().plan(task, variant)
        _own_config(plan, variant)
        if len(task.instruction) > _MAX_PROMPT_CHARS:
            raise ConfigError(f"{task.where}: Codex takes at most {_MAX_PROMPT_CHARS:,} characters of instruction")
        return plan

    def run(self, session: AgentSession) -> AgentRun:
        keeper = Keeper(session)
        config = {
            **keeper.config(_own_config(session.plan, session.variant), f"{session.private}/{_CONFIG_FILE}"),
            "mcp_servers": {name: server_config(server) for name, server in session.servers().items()},
            # Otherwise a .codex/config.toml that the variant stages or keeps is passed over in silence.
            "projects": {session.sandbox.layout.workdir: {"trust_level": "trusted"}},
        }
        arguments = ["--dangerously-bypass-approvals-and-sandbox"]
        return self.converse(session, session.task.instruction, arguments, config, keeper=keeper)

    def converse(
        self,
        session: AgentSession,
        prompt: str,
        arguments: Sequence[str] = (),
        config: Config | None = None,
        *,
        keeper: Keeper | None = None,
    ) -> AgentRun:
        """`config` goes over the defaults and the variant's own config.toml. The run's `reply` is the last message."""
        settings, home = _settings(session, config or {}), f"{session.private}/codex"
        session.write(
            {f"{session.private}/{_CONFIG_FILE}": tomli_w.dumps(settings), **(keeper.files() if keeper else {})}
        )
        command = [self.program(session, "bin/codex"), "exec", "--json", "--skip-git-repo-check", *arguments]
        command += [f"--model={(session.variant.config.model or '').removeprefix('openai/')}", "-"]

        equipment = session.plan.equipment
        spending = _Spending(session, f"{home}/sessions")
        stream = CodexStream(equipment, spending.report)

        def take_over(event: Event) -> None:
            if keeper and event["type"] == HELD_EVENT and keeper.take_over(int(event["pid"])):
                stream.handle({"type": "turn.completed"})

        done = session.exec(
            (keeper.preamble() if keeper else "") + background.findable(session, shlex.join(command)),
            stdin=prompt,
            # Its SQLite would otherwise touch /var/tmp, which looks like work outside the workspace.
            env={"CODEX_HOME": home, "SQLITE_TMPDIR": session.plan.env.get("SQLITE_TMPDIR", home)},
            stdout=JsonLines(stream.handle, take_over),
            stderr=stream.handle_stderr,
        )
        kept = keeper.kept if keeper and not done.timed_out else []
        # A timeout after the turn's end is none: Codex then waits 2 s for its MCP servers to end.
        if kept or (stream.completed and done.timed_out):
            done = background.ended_by_us(session)
        rollouts = Rollouts(equipment)
        read_saved_events(session.sandbox, f"{home}/sessions", "rollout-*.jsonl", rollouts.handle)
        run = stream.finish(done, rollouts)
        if not done.timed_out and len(stream.unfinished) > len(kept):
            run.marks |= background.stopped_mark(Counter(stream.unfinished) - Counter(kept))
        return replace(run, reply="", marks={"max_turns": ""}) if spending.stopped else run


class _Spending:
    """Codex prints usage only at its end, so while it works the saved sessions are looked at now and then."""

    def __init__(self, session: AgentSession, folder: str) -> None:
        self._session, self._folder = session, folder
        self._calls: dict[str, ModelCall] = {}
        self._next = time.monotonic() + _SPENDING_INTERVAL_SEC
        self._turns = session.variant.config.max_turns
        self.stopped = False
        if self._turns:
            self._read()
        self._earlier = len(self._calls)

    def report(self, uses_tool: bool) -> None:
        """With a turn limit, which only a reviewer has, it looks every time and stops Codex at the next tool call."""
        if self._turns or time.monotonic() >= self._next:
            self._read()
        if self._turns and uses_tool and len(self._calls) - self._earlier >= self._turns:
            self.stopped = True
            raise Stop

    def _read(self) -> None:
        command = f'grep -rh \'"type":"token_usage_record"\' {shlex.quote(self._folder)}'
        # Only progress is lost: the final count is read separately.
        with suppress(InfrastructureError):
            self._session.sandbox.exec(command, user=ROOT, cwd="/", stdout=JsonLines(self._add))
        self._next = time.monotonic() + _SPENDING_INTERVAL_SEC

    def _add(self, event: Event) -> None:
        if (key := event["payload"]["response_id"]) not in self._calls:
            self._calls[key] = model_call(event["payload"])
            self._session.report_spending(list(self._calls.values()))


def _target(platform: Platform) -> str:
    if platform.os not in _SYSTEMS or platform.arch not in _MACHINES:
        raise InfrastructureError(Fault.SETUP, f"Codex is not made for {platform.os} on {platform.arch}")
    return f"{_MACHINES[platform.arch]}-{_SYSTEMS[platform.os]}"


def _settings(session: AgentSession, extra: Config) -> Config:
    # The built-in provider ignores OPENAI_BASE_URL, and its retries cannot be set.
    provider: dict[str, Any] = {"name": "nasde", "request_max_retries": 2, "stream_max_retries": 4}
    provider |= {"requires_openai_auth": True} if session.plan.logins else {"env_key": KEY}
    if url := session.plan.env.get(BASE_URL):
        provider["base_url"] = url
    effort = session.variant.config.reasoning_effort
    settings = merged(
        _DEFAULTS,
        {"model_providers": {"nasde": provider}},
        _own_config(session.plan, session.variant),
        {"model_reasoning_effort": effort} if effort else {},
        extra,
    )
    # Codex starts without a server that is broken or takes over a second, unless it is required.
    required = {name: {"required": True, "startup_timeout_sec": 30} for name in settings.get("mcp_servers", {})}
    return merged({"mcp_servers": required}, settings)


def _own_config(plan: Plan, variant: Variant) -> Config:
    content = next((file.content for file in plan.private if file.path == _CONFIG_FILE), b"")
    config: Config = staged_settings(content, "~/.codex/config.toml", variant)
    if not isinstance(config.get("mcp_servers", {}), dict):
        raise ConfigError(f"{variant.where}: files: ~/.codex/config.toml: mcp_servers: should be a table")
    return config


def server_config(server: McpServer) -> Config:
    if server.command:
        return {"command": server.command, "args": server.args, "env": server.env, **_ALWAYS_ON}
    return {"url": server.url, "http_headers": server.headers, **_ALWAYS_ON}
