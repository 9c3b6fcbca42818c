"""The pi coding agent."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from pytest_nasde.agents import install
from pytest_nasde.agents.base import AgentSession, Plan, Traits
from pytest_nasde.agents.cli import merged, staged_settings
from pytest_nasde.agents.events import Event, JsonLines
from pytest_nasde.agents.observed_cli import ObservedCli, Unseen
from pytest_nasde.agents.providers import Model
from pytest_nasde.agents.trajectory import ToolCall
from pytest_nasde.benchmark.equipment.mcp import McpServer
from pytest_nasde.benchmark.equipment.skills import USER_ONLY
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.sandboxes.base import Finished, Platform, Tool

# What its bundle leaves out: for scripts, which MCP tools are called from, for extensions and for images.
_NEEDED = {"quickjs-wasi": "3.6.2", "jiti": "2.7.0", "@silvia-odwyer/photon-node": "0.3.4"}


class Pi(ObservedCli):
    name = "pi"
    traits = Traits(scratch=("/tmp/node-compile-cache",))
    default_version = "1.12.0"
    efforts = ("off", "minimal", "low", "medium", "high", "xhigh", "max")
    reads = ("AGENTS.md", "CLAUDE.md")
    settings: ClassVar[Mapping[str, str]] = {"PI_OFFLINE": "1", "JITI_FS_CACHE": "false"}
    skill_switches = (USER_ONLY,)
    config_folder = ".pi"
    transports = ("stdio", "http")

    def download(self, version: str, platform: Platform) -> Sequence[Tool]:
        packages = {f"node_modules/{name}": f"{name}@{release}" for name, release in _NEEDED.items()}
        folder = install.npm_packages(f"pi-{version}", {"": f"@earendil-works/pi-coding-agent@{version}", **packages})
        return [install.node_runtime(self.name, platform), Tool(self.name, folder)]

    def plan(self, task: Task, variant: Variant) -> Plan:
        _own_settings(plan := super().plan(task, variant), variant)
        return plan

    def tool_prefix(self, server: str) -> str:
        return f"mcp__{_plain(server)}__"

    def work(self, session: AgentSession, unseen: Unseen) -> Finished:
        config, model, home = session.variant.config, Model.of(session.variant), f"{session.private}/pi/agent"
        servers = {_plain(name): _server(server) for name, server in session.servers().items()}
        own = _own_settings(session.plan, session.variant)
        for name, ours in {"models.json": _models(session, model), "mcp.json": {"mcpServers": servers}}.items():
            session.write({f"{home}/{name}": json.dumps(merged(ours, own.get(name, {})))})
        session.write({f"{home}/guard.mjs": Path(__file__).with_name("pi_guard.mjs").read_text()})
        node = [] if config.agent_path else [f"{session.sandbox.layout.tools}/node/node"]
        program, env = [*node, self.program(session, "dist/bundle/cli.js")], {"PI_CODING_AGENT_DIR": home}
        # It connects to a server only in the background, and works on without one that fails.
        if servers:
            done = session.exec(
                shlex.join([*program, "mcp", "list", "--json"]), env=env, stdout=(said := bytearray()).extend
            )
            with suppress(ValueError):
                up = {entry["name"] for entry in json.loads(said)["servers"] if entry["state"] == "connected"}
                unseen.started = {name: _plain(name) in up for name in session.plan.equipment.servers}
            if done.exit_code:
                return done
        command = [*program, "--mode", "json", "--approve", "--extension", f"{home}/guard.mjs"]
        command += ["--provider", model.catalogue_provider, "--model", model.name]
        command += ["--thinking", config.reasoning_effort] if config.reasoning_effort else []

        def note(event: Event) -> None:
            if event["type"] == "tool_execution_start":
                call = ToolCall(event["toolCallId"], event["toolName"], event["args"])
                unseen.inner_calls.setdefault(event["parentToolCallId"], []).append(call)

        # A prompt that starts with a slash may be run as a command, and white space before it is dropped.
        prompt = re.sub(r"^(?=\s*/)", "\N{ZERO WIDTH SPACE}", session.task.instruction)
        return session.exec(f"exec {shlex.join(command)}", stdin=prompt, env=env, stdout=JsonLines(note))


def _own_settings(plan: Plan, variant: Variant) -> dict[str, Any]:
    files = (file for file in plan.private if re.fullmatch(r"pi/agent/(models|mcp|settings)\.json", file.path))
    return {Path(file.path).name: staged_settings(file.content, f"~/.{file.path}", variant) for file in files}


def _models(session: AgentSession, model: Model) -> dict[str, Any]:
    provider: dict[str, Any] = {"baseUrl": url} if (url := model.own_url(session.plan.env)) else {}
    if model.is_hosted_elsewhere(session.plan.env):
        reasons = bool(session.variant.config.reasoning_effort)
        provider["models"] = [{"id": model.name, "api": "openai-completions", "reasoning": reasons}]
    return {"providers": {model.catalogue_provider: provider} if provider else {}}


def _plain(server: str) -> str:
    return re.sub(r"\W", "_", server, flags=re.ASCII)


def _server(server: McpServer) -> dict[str, Any]:
    """In these values pi would fill in `$NAME`, and run one that starts with `!`."""
    table, values = ("env", server.env) if server.command else ("headers", server.headers)
    return server.to_json() | {table: {name: re.sub(r"\$|^!", r"$\g<0>", value) for name, value in values.items()}}
