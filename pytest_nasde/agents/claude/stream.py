"""Makes a trajectory, totals and an ending out of Claude Code's events."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from pytest_nasde.agents.base import AgentRun
from pytest_nasde.agents.events import Event, conclude, missing_totals
from pytest_nasde.agents.trajectory import Step, TextBudget, ToolCall, Trajectory
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.gateway.wire.anthropic import request_tokens
from pytest_nasde.results.records import ModelCall, Tokens
from pytest_nasde.sandboxes.base import Finished, Stop

_OWN_LIMITS = ("budget_exhausted", "prompt_too_long", "blocking_limit")


class ClaudeStream:
    def __init__(self, equipment: Equipment, report_spending: Callable[[Sequence[ModelCall]], None]) -> None:
        self._equipment, self._report_spending = equipment, report_spending
        self._loaded: dict[tuple[str, str], bool] = {}
        self._denials: list[str] = []
        self.init: Event = {}
        self.result: Event = {}
        self._trajectory = Trajectory()
        self._steps: dict[str, Step] = {}
        self._tool_calls: dict[str, ToolCall] = {}
        self._calls: dict[str, ModelCall] = {}
        self._has_read_saved = False
        self._failure = ""
        self._shorten = TextBudget()

    def handle(self, event: Event) -> None:
        match event["type"], event.get("subtype"):
            case "system", "init":
                self.init = event
                self._loaded = _loaded(event, self._equipment)
                # Nothing is paid for an arm that lacks its treatment.
                if not all(self._loaded.values()) and not self._steps:
                    raise Stop
            case "system", "api_retry":
                self._failure = f"{event.get('error')} ({event.get('error_status') or 'no answer'})"
                if event.get("error_status") == 401:
                    raise Stop
            case "assistant", _ if event["message"]["model"] != "<synthetic>":
                self._assistant(event)
            case "user", _:
                self._tool_results(event["message"]["content"])
            case "result", _:
                # Totals are cumulative, and there is one result more for each subagent run in the background.
                self.result = event
                self._denials += [str(denial["tool_name"]) for denial in event.get("permission_denials", [])]
                self._trajectory.other_calls = [_total(name, usage) for name, usage in event["modelUsage"].items()]

    def handle_saved(self, event: Event) -> None:
        """The stream shows a reply's output tokens as they stood at its start; the saved session has them all."""
        if event["type"] == "assistant" and (message := event["message"])["model"] != "<synthetic>":
            self._count(message)
            self._has_read_saved = True

    def finish(self, done: Finished) -> AgentRun:
        trajectory = self._trajectory
        trajectory.session_id = _text_or_none(self.init.get("session_id"))
        run = AgentRun(trajectory, trajectory.last_words, _text_or_none(self.init.get("claude_code_version")))
        run.loaded, run.shows_use, run.permission_denials = self._loaded, True, self._denials
        reason, said = self.result.get("terminal_reason"), self._shorten(str(self.result.get("result") or ""))
        is_error = bool(self.result.get("is_error"))
        if reason == "max_turns" or self.result.get("subtype") == "error_max_turns":
            run.marks["max_turns"] = ""
        elif trajectory.steps and (reason in _OWN_LIMITS or (is_error and "Prompt is too long" in said)):
            run.marks["agent_limit"] = said or str(reason)
        else:
            has_failed = is_error and (reason == "api_error" or self.result.get("api_error_status"))
            failure, ended_well = (
                (said or "no answer") if has_failed else self._failure,
                bool(self.result) and not is_error,
            )
            conclude(run, done, "Claude Code", failure=failure, ended_well=ended_well, said=said)
        if trajectory.steps and (done.timed_out or not self.result) and not self._has_read_saved:
            run.marks |= missing_totals("Claude Code")
        return run

    def _assistant(self, event: Event) -> None:
        message, self._failure = event["message"], ""
        key = str(message["id"])
        if key not in self._steps:
            timestamp = datetime.fromisoformat(event["timestamp"]).isoformat() if "timestamp" in event else None
            self._steps[key] = Step(timestamp=timestamp)
            self._steps_under(event.get("parent_tool_use_id")).append(self._steps[key])
            # Until the totals replace it, for a budget without the gateway. It has next to none of the output.
            self._count(message)
            self._report_spending(self._trajectory.other_calls)
        step = self._steps[key]
        for block in message["content"]:
            if block["type"] == "text":
                step.message += self._shorten(block["text"])
            elif block["type"] == "thinking":
                step.reasoning += self._shorten(block["thinking"])
            elif block["type"] == "tool_use":
                tool_call = ToolCall(str(block["id"]), str(block["name"]), dict(block["input"]))
                self._name_what_it_uses(tool_call)
                self._tool_calls[tool_call.id] = tool_call
                step.tool_calls.append(tool_call)

    def _count(self, message: Event) -> None:
        self._calls[message["id"]] = ModelCall(model=message["model"], tokens=request_tokens(message["usage"]))
        self._trajectory.other_calls = list(self._calls.values())

    def _name_what_it_uses(self, call: ToolCall) -> None:
        equipment = self._equipment
        if call.name == "Skill":
            asked = str(call.arguments.get("skill")).removeprefix("/")
            known = (skill.full_name for skill in equipment.skills if asked in {skill.name, skill.declared_name})
            call.skill = asked if any(asked == skill.full_name for skill in equipment.skills) else next(known, asked)
        for name in equipment.servers:
            if call.name.startswith(f"mcp__{re.sub(r'[^A-Za-z0-9_-]', '_', _server_name(name, equipment))}__"):
                call.server = name

    def _steps_under(self, parent: str | None) -> list[Step]:
        if not parent:
            return self._trajectory.steps
        if str(parent) in self._tool_calls:
            self._tool_calls[parent].subagent = parent
        return self._trajectory.subagents.setdefault(str(parent), [])

    def _tool_results(self, blocks: list[Event]) -> None:
        for block in blocks:
            if block["type"] == "tool_result":
                content = block.get("content", "")
                if isinstance(content, list):
                    content = "\n".join(part.get("text", f"[{part['type']}]") for part in content)
                call = self._tool_calls[block["tool_use_id"]]
                call.result, call.skill = self._shorten(content), None if block.get("is_error") else call.skill


def _server_name(name: str, equipment: Equipment) -> str:
    plugin = equipment.plugin_of(name)
    return f"plugin:{plugin}:{name}" if plugin else name


def _loaded(init: Event, equipment: Equipment) -> dict[tuple[str, str], bool]:
    loaded = {}
    for skill in equipment.skills:
        names = {skill.full_name, skill.full_name.removesuffix(skill.name) + skill.declared_name}
        listed = not names.isdisjoint(init["skills"])
        # The list leaves out a skill that only the model may call, or that waits for certain files to be touched.
        if listed or not re.search(rb"^(user-invocable|paths)\s*:", skill.files[0].content, re.MULTILINE):
            loaded["skill", skill.full_name] = listed
    statuses = {server["name"]: server["status"] for server in init["mcp_servers"]}
    for name in equipment.servers:
        if (status := statuses.get(_server_name(name, equipment))) != "pending":
            loaded["mcp_server", name] = status == "connected"
    troubles = json.dumps(init.get("plugin_errors", []))
    for plugin in equipment.plugins:
        listed = any(entry["name"] == plugin.name for entry in init["plugins"])
        loaded["plugin", plugin.name] = listed and f'"{plugin.name}@' not in troubles and plugin.root not in troubles
    return loaded


def _total(model: str, usage: Event) -> ModelCall:
    cached, written = usage.get("cacheReadInputTokens", 0), usage.get("cacheCreationInputTokens", 0)
    tokens = Tokens(
        input=usage["inputTokens"] + cached + written,
        cached=cached,
        cache_write=written,
        cache_write_1h=usage.get("cacheCreationEphemeral1hInputTokens", 0),
        output=usage["outputTokens"],
        reasoning=usage.get("thinkingTokens", 0),
        web_searches=usage.get("webSearchRequests", 0),
    )
    return ModelCall(model=model, tokens=tokens, is_sum=True)


def _text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) else None
