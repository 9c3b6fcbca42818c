"""OpenAI's Codex CLI."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from pytest_nasde.agents import background, install
from pytest_nasde.agents.base import AgentRun, AgentSession, Plan
from pytest_nasde.agents.cli import CliAgent, Login, merged, staged_settings
from pytest_nasde.agents.codex.background import HELD_EVENT, Keeper
from pytest_nasde.agents.codex.login import BASE_URL, KEY, codex_login
from pytest_nasde.agents.codex.rollout import Rollouts
from pytest_nasde.agents.codex.stream import CodexStream
from pytest_nasde.agents.events import Event, JsonLines, read_saved_events
from pytest_nasde.agents.models import codex_urls, named_urls
from pytest_nasde.agents.providers import Model
from pytest_nasde.benchmark.equipment.mcp import McpServer
from pytest_nasde.benchmark.equipment.skills import NAMED_ONLY
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError, Fault, InfrastructureError
from pytest_nasde.sandboxes.base import Platform, Stop, Tool

Config = Mapping[str, Any]

_CONFIG_FILE = "codex/config.toml"
_MACHINES = {"x64": "x86_64", "arm64": "aarch64"}
_SYSTEMS = {"linux": "unknown-linux-musl", "darwin": "apple-darwin"}
_MAX_PROMPT_CHARS = 1_048_576
_OTHER_PROVIDER = "nasde"
_ALWAYS_ON = {"enabled": True, "required": True}
_DEFAULTS: Config = {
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
        # It would send the key to chatgpt.com for a newer list of models, and wait 6 s if that is out of reach.
        "api_key_model_discovery": False,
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
        plan = _with_own_address(plan, _own_config(plan, variant))
        if len(task.instruction) > _MAX_PROMPT_CHARS:
            raise ConfigError(f"{task.where}: Codex takes at most {_MAX_PROMPT_CHARS:,} characters of instruction")
        # The first release ran it under a provider of ours, with other tools, so those trials cannot stand in.
        return replace(plan, identity="built-in provider")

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
        command += [f"--model={_model_name(session.variant)}", "-"]

        equipment = session.plan.equipment
        limit = _TurnLimit(session)
        stream = CodexStream(equipment, limit.check)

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
        return replace(run, reply="", marks={"max_turns": ""}) if limit.is_reached else run


class _TurnLimit:
    """Only a reviewer has one. Codex is stopped at a tool call, each of which is a turn if there is no gateway."""

    def __init__(self, session: AgentSession) -> None:
        self._turns, self._traffic = session.variant.config.max_turns, session.traffic
        self._earlier, self._tool_calls = len(session.traffic.main), 0
        self.is_reached = False

    def check(self) -> None:
        self._tool_calls += 1
        taken = sum(bool(call.reply and call.reply.tools) for call in self._traffic.main[self._earlier :])
        if self._turns and (taken or self._tool_calls) >= self._turns:
            self.is_reached = True
            raise Stop


def _target(platform: Platform) -> str:
    if platform.os not in _SYSTEMS or platform.arch not in _MACHINES:
        raise InfrastructureError(Fault.SETUP, f"Codex is not made for {platform.os} on {platform.arch}")
    return f"{_MACHINES[platform.arch]}-{_SYSTEMS[platform.os]}"


def _settings(session: AgentSession, extra: Config) -> Config:
    plan, effort = session.plan, session.variant.config.reasoning_effort
    own, url = _own_config(plan, session.variant), plan.env.get(BASE_URL)
    settings = merged(_DEFAULTS, own, {"model_reasoning_effort": effort} if effort else {}, extra)
    # Only OpenAI's servers can do what the built-in provider asks for, such as compaction.
    is_elsewhere = Model("openai", _model_name(session.variant)).is_hosted_elsewhere(plan.env)
    if is_elsewhere or _table(own, "model_providers", _OTHER_PROVIDER):
        login = {"requires_openai_auth": True} if plan.logins else {"env_key": KEY}
        provider = {_OTHER_PROVIDER: {"name": _OTHER_PROVIDER, **login}}
        settings = merged({"model_provider": _OTHER_PROVIDER, "model_providers": provider}, settings)
    # Codex itself ignores the variable.
    name = str(settings.get("model_provider"))
    if url and (name == _OTHER_PROVIDER or "base_url" in _table(own, "model_providers", name)):
        settings = merged(settings, {"model_providers": {name: {"base_url": url}}})
    elif url:
        settings["openai_base_url"] = url
    # Codex starts without a server that is broken or takes over a second, unless it is required.
    required = {name: {"required": True, "startup_timeout_sec": 30} for name in settings.get("mcp_servers", {})}
    return merged({"mcp_servers": required}, settings)


def _with_own_address(plan: Plan, own: Config) -> Plan:
    """The variant's config.toml may name the model's address and key, which the gateway has to know."""
    provider = _table(own, "model_providers", str(own.get("model_provider", _OTHER_PROVIDER)))
    if not (urls := named_urls({BASE_URL: str(provider.get("base_url") or own.get("openai_base_url"))})):
        return plan
    keys = [*plan.keys, *{str(provider.get("env_key"))} & plan.env.keys() - {*plan.keys}]
    return replace(plan, env={**plan.env, BASE_URL: urls[0]}, model_urls=urls, gateway_urls=urls, keys=keys)


def _table(config: Config, outer: str, inner: str) -> Config:
    """Empty if it is none. Codex then says what is wrong."""
    tables = config.get(outer)
    return tables[inner] if isinstance(tables, dict) and isinstance(tables.get(inner), dict) else {}


def _model_name(variant: Variant) -> str:
    return (variant.config.model or "").removeprefix("openai/")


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
