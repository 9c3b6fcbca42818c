"""How a run of Codex ended, from the events that it prints."""

import re
import shlex
from collections.abc import Callable
from contextlib import suppress

from pytest_nasde.agents.base import AgentRun
from pytest_nasde.agents.codex.rollout import Rollouts
from pytest_nasde.agents.events import Event, conclude
from pytest_nasde.agents.trajectory import MAX_TEXT_CHARS
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.sandboxes.base import Finished, Stop

_TOOL_ITEMS = ("command_execution", "mcp_tool_call")
_SERVERS_FAILED = "required MCP servers failed to initialize"


class CodexStream:
    def __init__(self, equipment: Equipment, on_tool_call: Callable[[], None]) -> None:
        self._equipment, self._on_tool_call = equipment, on_tool_call
        self.completed = False
        self._started = False
        self._stderr = b""
        self._failure = ""
        self._broken_tools: str | None = None
        self._running: dict[str, str] = {}

    @property
    def unfinished(self) -> list[str]:
        """The commands that were still running when the turn ended."""
        return [_as_written(command) for command in self._running.values()]

    def handle(self, event: Event) -> None:
        match event["type"]:
            case "turn.started":
                self._started = True
            case "turn.completed":
                self.completed, self._failure = True, ""
            case "turn.failed":
                self._failure = str(event["error"]["message"])
            case "error":
                self._failure = str(event["message"])
            case "item.started" | "item.completed" if event["item"]["type"] != "error":
                self._failure = ""
                if event["type"] == "item.started" and event["item"]["type"] in _TOOL_ITEMS:
                    self._on_tool_call()
                self._note_command(event["item"])
            case "item.completed" if event["item"]["message"].startswith("Code Mode is unavailable"):
                # Codex would go on, at full price, with every tool call failing.
                self._broken_tools = event["item"]["message"]
                raise Stop

    def handle_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-MAX_TEXT_CHARS:]

    def finish(self, done: Finished, rollouts: Rollouts) -> AgentRun:
        trajectory = rollouts.trajectory
        run = AgentRun(trajectory, trajectory.last_words, rollouts.version, shows_use=True)
        run.loaded = rollouts.loaded_skills() | self._loaded_servers()
        if self._broken_tools:
            remedy = "agent_path has to be the folder that holds bin/, codex-path/ and codex-resources/"
            run.fault = InfrastructureError(
                Fault.AGENT, f"Codex could not start its tools; {remedy}. {self._broken_tools}"
            )
        else:
            conclude(run, done, "Codex", failure=self._failure, ended_well=self.completed)
        return run

    def _note_command(self, item: Event) -> None:
        if item["type"] != "command_execution":
            return
        if item["status"] == "in_progress":
            self._running[item["id"]] = str(item["command"])
        elif not self.completed:
            self._running.pop(item["id"], None)

    def _loaded_servers(self) -> dict[tuple[str, str], bool]:
        """Every server is required, so no turn starts unless all have."""
        if self._started:
            return {("mcp_server", name): True for name in self._equipment.servers}
        failures = self._stderr.decode(errors="replace").rpartition(_SERVERS_FAILED)
        failed = (name for name in self._equipment.servers if re.search(rf"(^:|;) {re.escape(name)}: ", failures[2]))
        return {("mcp_server", name): False for name in failed if failures[1]}


def _as_written(command: str) -> str:
    """Codex prints a command with the shell that runs it."""
    with suppress(ValueError):
        _shell, _option, script = shlex.split(command)
        return script
    return command
