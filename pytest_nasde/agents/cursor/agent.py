"""Cursor's CLI. Its maker ships no package, so it comes from `agent_path` or from the image."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_nasde.agents.base import AgentRun, AgentSession
from pytest_nasde.agents.cli import CliAgent, Login
from pytest_nasde.agents.cursor.stream import CursorStream
from pytest_nasde.agents.events import JsonLines
from pytest_nasde.benchmark.equipment.mcp import mcp_json
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError, Fault, InfrastructureError
from pytest_nasde.sandboxes.base import Platform, Tool

_PROGRAM = "cursor-agent"
_KEY = "CURSOR_API_KEY"
_NOT_FOUND = 127


class Cursor(CliAgent):
    name = "cursor"
    program_name = _PROGRAM
    hides_tool_calls = True
    uses_gateway = False
    default_version = "image"
    efforts = ()
    reads = ("AGENTS.md", "CLAUDE.md")
    skills_folder = "~/.cursor/skills"
    has_turn_limit = False

    def model_urls(self, variant: Variant, env: Mapping[str, str]) -> Sequence[str]:
        return ["https://*.cursor.sh", "https://*.cursorapi.com"]

    def login(self, variant: Variant, host: Mapping[str, str], own: Mapping[str, str]) -> Login:
        if not (key := (own.get(_KEY) or host.get(_KEY, "")).strip()):
            raise ConfigError(f"{variant.where}: Cursor has no login; set {_KEY} in the environment or in .env")
        return Login({_KEY: key}, frozenset({key}))

    def download(self, version: str, platform: Platform) -> Sequence[Tool]:
        return []

    def run(self, session: AgentSession) -> AgentRun:
        config = session.variant.config
        program = self.program(session, "") if config.agent_path else _PROGRAM
        model = (config.model or "").removeprefix("cursor/")
        command = [program, "--print", "--output-format=stream-json", "--force", "--trust", f"--model={model}"]
        settings = f"{session.home}/.cursor/mcp.json"
        if servers := session.servers():
            # The servers' secrets stay in the private folder, which is gone before the tests.
            session.write({f"{session.private}/mcp.json": mcp_json(servers)})
            command.append("--approve-mcps")
        link = f"mkdir -p ~/.cursor && ln -sf {shlex.join([f'{session.private}/mcp.json', settings])} && "
        # The maker's installer puts the program in ~/.local/bin.
        script = f'{link if servers else ""}PATH="$PATH:$HOME/.local/bin" exec {shlex.join(command)}'

        stream = CursorStream(model, session.plan.equipment)
        lines = JsonLines(stream.handle)
        done = session.exec(script, stdin=session.task.instruction, env={"HOME": session.home}, stdout=lines)
        lines.flush()
        run = stream.finish(done)
        session.report_spending(run.trajectory.calls)
        if done.exit_code == _NOT_FOUND and not run.trajectory.steps:
            problem = (
                f"{_PROGRAM} cannot be run in the sandbox; install it in the image, or set agent_path to its folder"
            )
            return replace(run, fault=InfrastructureError(Fault.SETUP, problem))
        return run

    def _version(self, variant: Variant) -> str:
        if variant.config.agent_version:
            raise ConfigError(f"{variant.where}: agent_version: cursor is never downloaded; set agent_path instead")
        return super()._version(variant) if variant.config.agent_path else self.default_version
