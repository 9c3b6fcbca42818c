"""Makes a trajectory, usage and an ending out of cursor-agent's events."""

import json
import re

from pytest_nasde.agents.base import AgentRun
from pytest_nasde.agents.events import Event, model_fault, no_answer
from pytest_nasde.agents.trajectory import Step, TextBudget, ToolCall, Trajectory
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.host.programs import last_lines
from pytest_nasde.results.records import ModelCall, Tokens
from pytest_nasde.sandboxes.base import Finished

# The CLI reports a failed request only in words.
_STATUSES = {
    r"unauthenticated|unauthorized|authentication|api key|not logged in": 401,
    r"rate.?limit|usage limit|resource.exhausted|too many requests": 429,
    r"unavailable|overloaded|connection|ECONN|ENOTFOUND|ETIMEDOUT|EAI_AGAIN": None,
}


class CursorStream:
    def __init__(self, model: str, equipment: Equipment) -> None:
        self._model, self._equipment = model, equipment
        self._trajectory = Trajectory()
        self._tool_calls: dict[str, ToolCall] = {}
        self._result: Event = {}
        self._shorten = TextBudget()

    def handle(self, event: Event) -> None:
        match event["type"], event.get("subtype"):
            case "system", "init":
                self._trajectory.session_id = self._shorten(event["session_id"])
            case "thinking", "delta":
                text = self._shorten(event["text"])
                self._open_step().reasoning += text
            case "assistant", _:
                parts = (part["text"] for part in event["message"]["content"] if part["type"] == "text")
                text = self._shorten("".join(parts))
                self._open_step().message += text
            case "tool_call", "started" | "completed":
                self._tool_call(event)
            case "result", _:
                self._result = event
                call = ModelCall(model=self._model, tokens=_tokens(event["usage"]), is_sum=True)
                self._trajectory.other_calls = [call]

    def finish(self, done: Finished) -> AgentRun:
        steps = self._trajectory.steps
        run = AgentRun(self._trajectory, self._trajectory.last_words)
        if steps and (done.timed_out or (self._result and not self._result.get("is_error"))):
            return run
        said = self._shorten(str(self._result.get("result") or "")) or last_lines(done.stderr, 5)
        if statuses := [status for words, status in _STATUSES.items() if re.search(words, said, re.IGNORECASE)]:
            run.fault = model_fault(statuses[0], said)
        elif steps:
            run.marks["agent_crashed"] = f"exit code {done.exit_code}"
        else:
            run.fault = no_answer("cursor-agent", done, said)
        return run

    def _open_step(self) -> Step:
        steps = self._trajectory.steps
        if not steps or steps[-1].tool_calls:
            steps.append(Step())
        return steps[-1]

    def _tool_call(self, event: Event) -> None:
        key = str(event["call_id"])
        kinds = [kind for kind in event["tool_call"] if kind.endswith("ToolCall") or kind == "function"]
        details = event["tool_call"][kinds[0]]
        if key not in self._tool_calls:
            arguments = details.get("args") or {"arguments": details.get("arguments")}
            call = ToolCall(key, str(details.get("name") or kinds[0].removesuffix("ToolCall")), dict(arguments))
            self._name_what_it_uses(call)
            self._tool_calls[key] = call
            (self._trajectory.steps or [self._open_step()])[-1].tool_calls.append(call)
        if "result" in details:
            self._tool_calls[key].result = self._shorten(json.dumps(details["result"], ensure_ascii=False))

    def _name_what_it_uses(self, call: ToolCall) -> None:
        if call.name == "mcp" and (server := str(call.arguments.get("providerIdentifier"))) in self._equipment.servers:
            call.server = server
        for skill in self._equipment.skills:
            if call.name == "read" and str(call.arguments.get("path")).endswith(f"/skills/{skill.name}/SKILL.md"):
                call.skill = skill.full_name


def _tokens(usage: Event) -> Tokens:
    cached, written = usage.get("cacheReadTokens") or 0, usage.get("cacheWriteTokens") or 0
    return Tokens(
        input=usage["inputTokens"] + cached + written, cached=cached, cache_write=written, output=usage["outputTokens"]
    )
