"""Makes a trajectory, totals and an ending out of Gemini CLI's events and saved chats."""

import json
import re
from datetime import datetime

from pytest_nasde.agents.background import stopped_mark
from pytest_nasde.agents.base import AgentRun
from pytest_nasde.agents.events import Event, conclude, missing_totals
from pytest_nasde.agents.trajectory import Step, TextBudget, ToolCall, Trajectory
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.gateway.wire.gemini import request_tokens
from pytest_nasde.results.records import ModelCall, Tokens
from pytest_nasde.sandboxes.base import Finished, Stop

_EXIT_LOGIN, _EXIT_TURN_LIMIT = 41, 53
_BACKGROUNDED = re.compile(r"Background process started|Command moved to background")
_RETRY = re.compile(rb"Attempt \d+ failed.{0,200}")
_STATUS = re.compile(rb"status: (\d{3})\b")
_AS_ON_THE_WIRE = {
    "input": "promptTokenCount",
    "tool": "toolUsePromptTokenCount",
    "cached": "cachedContentTokenCount",
    "output": "candidatesTokenCount",
    "thoughts": "thoughtsTokenCount",
}
_OWN_LIMIT = re.compile("context window|Loop detected", re.IGNORECASE)


class GeminiStream:
    def __init__(self, equipment: Equipment, loaded: dict[tuple[str, str], bool]) -> None:
        self.chats = Chats(equipment)
        self._servers = list(equipment.servers)
        self._loaded = dict(loaded)
        self._session: str | None = None
        self._ended = False
        self._error: str | None = None
        self._warning = ""
        self._totals: list[ModelCall] = []
        self._retrying = self._status = ""
        self._shorten = TextBudget()
        self._commands: dict[str, str] = {}
        self._not_kept: list[str] = []

    def handle(self, event: Event) -> None:
        match event["type"]:
            case "init":
                self._session = str(event["session_id"])
            case "mcp_server" if event["name"] in self._servers:
                self._loaded["mcp_server", event["name"]] = bool(event["connected"])
                self._stop_if_untreated()
            case "mcp_settled":
                for name in self._servers:
                    self._loaded.setdefault(("mcp_server", name), False)
                self._stop_if_untreated()
            case "message" | "tool_use" if event.get("role") != "user":
                self._retrying = ""
                if event.get("parameters", {}).get("is_background"):
                    self._commands[event["tool_id"]] = str(event["parameters"]["command"])
            case "tool_result" if _BACKGROUNDED.match(event["output"]):
                self._not_kept.append(self._commands[event["tool_id"]])
            case "background_kept":
                self._not_kept.clear()
            case "error":
                self._warning = self._shorten(event["message"])
            case "result":
                self._ended = True
                if event["status"] != "success":
                    self._error = self._shorten(event.get("error", {}).get("message") or self._warning)
                self._totals = [_total(*own) for own in event["stats"]["models"].items() if own[1]["total_tokens"]]

    def handle_stderr(self, data: bytes) -> None:
        """Retries, and the status of a failed request, show only here."""
        if status := _STATUS.search(data):
            self._status = f" ({status[1].decode()})"
        if retry := _RETRY.search(data):
            self._retrying = retry[0].decode(errors="replace").rpartition(" ")[0]

    def finish(self, done: Finished) -> AgentRun:
        trajectory = self.chats.trajectory(self._session)
        trajectory.other_calls = self._totals or list(self.chats.calls.values())
        run = AgentRun(trajectory, trajectory.last_words, loaded=self._loaded, shows_use=True)
        run.permission_denials = self.chats.denials
        error, has_worked = self._error or "", bool(trajectory.steps)
        if has_worked and (done.exit_code == _EXIT_TURN_LIMIT or "session turns" in error + self._warning):
            run.marks["max_turns"] = ""
        elif has_worked and _OWN_LIMIT.search(error + self._warning):
            run.marks["agent_limit"] = error or self._warning
        elif done.exit_code == _EXIT_LOGIN:
            run.fault = InfrastructureError(Fault.LOGIN, f"Gemini CLI could not log in. {error}")
        else:
            failure = error + self._status if error.startswith("[API Error") else "" if self._ended else self._retrying
            conclude(
                run, done, "Gemini CLI", failure=failure, ended_well=self._ended and self._error is None, said=error
            )
        if has_worked and not trajectory.other_calls:
            run.marks |= missing_totals("Gemini CLI")
        if not done.timed_out:
            run.marks |= stopped_mark(self._not_kept)
        return run

    def _stop_if_untreated(self) -> None:
        if not all(self._loaded.values()):
            raise Stop


class Chats:
    """Makes a trajectory out of the saved chats. The stream has no subagents."""

    def __init__(self, equipment: Equipment) -> None:
        self._equipment = equipment
        self.calls: dict[str, ModelCall] = {}
        """For a run that ends without its totals."""
        self._session = ""
        self._steps: dict[str, tuple[str, Step]] = {}
        self._denials: dict[str, str] = {}
        self._shorten = TextBudget()

    def handle(self, event: Event) -> None:
        if "sessionId" in event:
            self._session = str(event["sessionId"])
        elif event["type"] == "gemini":
            # A reply is saved again each time one of its tool calls moves on.
            key = str(event["id"])
            step = self._steps.setdefault(key, (self._session, Step()))[1]
            if usage := event.get("tokens"):
                counts = {name: usage.get(own) for own, name in _AS_ON_THE_WIRE.items()}
                self.calls[key] = ModelCall(model=event["model"], tokens=request_tokens(counts))
            step.timestamp = datetime.fromisoformat(event["timestamp"]).isoformat()
            step.message = self._shorten(_text(event.get("content") or ""))
            thoughts = (f"{thought['subject']}\n{thought['description']}" for thought in event.get("thoughts") or [])
            step.reasoning = self._shorten("\n\n".join(thoughts))
            step.tool_calls = [self._tool_call(call) for call in event.get("toolCalls") or []] or step.tool_calls
        elif event["type"] == "user" and all("text" in part for part in event["content"]):
            prompt = Step("user", self._shorten(_text(event["content"])))
            self._steps[str(event["id"])] = self._session, prompt

    @property
    def denials(self) -> list[str]:
        return list(self._denials.values())

    def trajectory(self, main: str | None) -> Trajectory:
        trajectory = Trajectory(session_id=main)
        for session, step in self._steps.values():
            if session != main:
                trajectory.subagents.setdefault(session, []).append(step)
            elif step.source == "agent":
                trajectory.steps.append(step)
        return trajectory

    def _tool_call(self, saved: Event) -> ToolCall:
        call = ToolCall(str(saved["id"]), str(saved["name"]), dict(saved["args"]))
        call.subagent = str(saved["agentId"]) if "agentId" in saved else None
        if result := saved.get("result"):
            call.result = self._shorten(_text(result))
            if saved["status"] == "error" and "denied by policy" in call.result:
                self._denials[call.id] = call.name
        if call.name == "activate_skill" and saved["status"] == "success":
            asked = str(call.arguments.get("name"))
            call.skill = next((one.full_name for one in self._equipment.skills if one.declared_name == asked), asked)
        servers = (name for name in self._equipment.servers if _is_tool_of(name, call.name))
        call.server = max(servers, key=len, default=None)
        return call


def _total(model: str, stats: Event) -> ModelCall:
    """Reasoning is what the CLI's total holds beyond input and output."""
    sent, written = stats["input_tokens"], stats["output_tokens"]
    reasoning = max(0, stats["total_tokens"] - sent - written)
    tokens = Tokens(input=sent, cached=stats["cached"], output=written + reasoning, reasoning=reasoning)
    return ModelCall(model=model, tokens=tokens, is_sum=True)


def _is_tool_of(server: str, tool: str) -> bool:
    prefix = re.sub(r"[^A-Za-z0-9_.:-]", "_", "mcp_" + f"{server}_".removeprefix("mcp_"))
    # The CLI cuts the middle out of a long name.
    return tool.startswith(prefix[:30] if tool[30:33] == "..." else prefix)


def _text(content: str | list[Event]) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content:
        if response := part.get("functionResponse", {}).get("response"):
            texts.append(str(response.get("output") or response.get("error") or json.dumps(response)))
        elif "text" in part and not part.get("thought"):
            texts.append(part["text"])
    return "\n".join(texts)
