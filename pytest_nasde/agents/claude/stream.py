"""Makes a trajectory, usage and an ending out of Claude Code's events."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from pytest_nasde.agents.base import AgentRun
from pytest_nasde.agents.events import Event, TextBudget, model_fault, no_answer
from pytest_nasde.agents.trajectory import Step, ToolCall, Trajectory
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.results.records import ModelCall, Tokens
from pytest_nasde.sandboxes.base import Finished, Stop

_OWN_LIMITS = ("budget_exhausted", "prompt_too_long", "blocking_limit")
_RETRIES_BEFORE_ANY_ANSWER = 2


class ClaudeStream:
    def __init__(self, equipment: Equipment, report_spending: Callable[[Sequence[ModelCall]], None]) -> None:
        self._equipment = equipment
        self._loaded: dict[tuple[str, str], bool] = {}
        self._denials: list[str] = []
        self.init: Event = {}
        self.result: Event = {}
        self._trajectory = Trajectory()
        self._report_spending = report_spending
        self._steps: dict[str, Step] = {}
        self._calls: dict[str, ModelCall] = {}
        self._tool_calls: dict[str, ToolCall] = {}
        self._totals: dict[str, tuple[str, Tokens]] = {}
        self._retrying: InfrastructureError | None = None
        self._shorten = TextBudget()

    def handle(self, event: Event) -> None:
        match event["type"], event.get("subtype"):
            case "system", "init":
                self.init = event
                self._loaded = _loaded(event, self._equipment)
                # Nothing is paid for an arm that lacks its treatment.
                if not all(self._loaded.values()) and not self._calls:
                    raise Stop
            case "system", "api_retry":
                self._retry(event)
            case "assistant", _ if event["message"]["model"] != "<synthetic>":
                self._assistant(event)
            case "user", _:
                self._tool_results(event["message"]["content"])
            case "result", _:
                # Totals are cumulative, and there is one result more for each subagent run in the background.
                self.result = event
                self._denials += [str(denial["tool_name"]) for denial in event.get("permission_denials", [])]
                self._totals = {
                    name: (str(usage.get("canonicalModel") or name), _total_tokens(usage))
                    for name, usage in event["modelUsage"].items()
                }

    def handle_saved(self, event: Event) -> None:
        """The stream shows a reply's output tokens as they stood at its start; the saved session has them all."""
        message = event["message"]
        if event["type"] == "assistant" and message["model"] != "<synthetic>":
            call = ModelCall(model=message["model"], tokens=request_tokens(message["usage"]))
            known = self._calls.setdefault(str(message["id"]), call)
            if call.tokens.output >= known.tokens.output:
                known.tokens = call.tokens

    def finish(self, done: Finished) -> AgentRun:
        trajectory = self._trajectory
        trajectory.session_id = _text_or_none(self.init.get("session_id"))
        outside_steps = [call for key, call in self._calls.items() if key not in self._steps]
        trajectory.other_calls = outside_steps + self._unseen_usage()
        run = AgentRun(trajectory, trajectory.last_words, _text_or_none(self.init.get("claude_code_version")))
        run.loaded, run.shows_use, run.permission_denials = self._loaded, True, self._denials
        reason, said = self.result.get("terminal_reason"), self._shorten(str(self.result.get("result") or ""))
        status = self.result.get("api_error_status")
        if reason == "max_turns" or self.result.get("subtype") == "error_max_turns":
            run.marks["max_turns"] = ""
        elif self._calls and (reason in _OWN_LIMITS or (self.result.get("is_error") and "Prompt is too long" in said)):
            run.marks["agent_limit"] = said or str(reason)
        elif self.result.get("is_error") and (reason == "api_error" or status):
            run.fault = model_fault(status if isinstance(status, int) else None, said)
        elif self._retrying:
            run.fault = self._retrying
        elif not self._calls:
            run.fault = no_answer("Claude Code", done, said)
        elif not done.timed_out and (not self.result or self.result.get("is_error")):
            run.marks["agent_crashed"] = f"exit code {done.exit_code}"
        return run

    def _retry(self, event: Event) -> None:
        status = event.get("error_status")
        self._retrying = model_fault(status and int(status), str(event.get("error")))
        # Waiting out minutes of retries pays only when there is paid work to save.
        if self._retrying.kind == Fault.LOGIN or (not self._calls and event["attempt"] > _RETRIES_BEFORE_ANY_ANSWER):
            raise Stop

    def _assistant(self, event: Event) -> None:
        message, self._retrying = event["message"], None
        key = str(message["id"])
        if key not in self._steps:
            call = ModelCall(model=message["model"], tokens=request_tokens(message["usage"]))
            timestamp = datetime.fromisoformat(event["timestamp"]).isoformat() if "timestamp" in event else None
            self._calls[key], self._steps[key] = call, Step(timestamp=timestamp, call=call)
            self._steps_under(event.get("parent_tool_use_id")).append(self._steps[key])
            self._report_spending(list(self._calls.values()))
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

    def _unseen_usage(self) -> list[ModelCall]:
        """What the totals hold beyond the known requests. Also gives each request the name that it is billed under."""
        main = str(self.init.get("model") or "")
        billed_as = {canonical: name for name, (canonical, _) in reversed(self._totals.items())}
        seen = defaultdict(list)
        for call in self._calls.values():
            if self._totals:
                # A gateway may answer under any name.
                own = (c for name, (c, _) in self._totals.items() if call.model == name or call.model.startswith(c))
                canonical = max(own, key=len, default=self._totals.get(main, next(iter(self._totals.values())))[0])
                seen[canonical].append(call.tokens)
                call.model = billed_as[canonical]
            elif call.model in main:
                call.model = main
        unseen = []
        for canonical, name in billed_as.items():
            total = Tokens.total(tokens for own, tokens in self._totals.values() if own == canonical)
            rest = total.beyond(Tokens.total(seen[canonical]))
            if rest != Tokens() and rest.input >= rest.cached + rest.cache_write:
                unseen.append(ModelCall(model=name, tokens=rest, is_sum=True))
        return unseen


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


def request_tokens(usage: Event) -> Tokens:
    cached, written = usage.get("cache_read_input_tokens") or 0, usage.get("cache_creation_input_tokens") or 0
    return Tokens(
        input=(usage.get("input_tokens") or 0) + cached + written,
        cached=cached,
        cache_write=written,
        cache_write_1h=(usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
        output=usage.get("output_tokens") or 0,
        reasoning=(usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
        web_searches=(usage.get("server_tool_use") or {}).get("web_search_requests") or 0,
    )


def _total_tokens(usage: Event) -> Tokens:
    cached, written = usage.get("cacheReadInputTokens", 0), usage.get("cacheCreationInputTokens", 0)
    return Tokens(
        input=usage["inputTokens"] + cached + written,
        cached=cached,
        cache_write=written,
        cache_write_1h=usage.get("cacheCreationEphemeral1hInputTokens", 0),
        output=usage["outputTokens"],
        reasoning=usage.get("thinkingTokens", 0),
        web_searches=usage.get("webSearchRequests", 0),
    )


def _text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) else None
