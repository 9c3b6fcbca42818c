"""Makes a trajectory and usage out of the sessions that Codex saves, one file for each thread."""

import json
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from pytest_nasde.agents.events import Event
from pytest_nasde.agents.trajectory import Step, TextBudget, ToolCall, Trajectory
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.benchmark.equipment.skills import NAMED_ONLY, SKILL_FILE
from pytest_nasde.results.records import ModelCall, Tokens

_ARGUMENTS = ("command", "tool", "arguments")


class Rollouts:
    def __init__(self, equipment: Equipment) -> None:
        self.trajectory = Trajectory()
        self.version: str | None = None
        self._skills = equipment.skills
        self._shorten = TextBudget()
        self._listing = ""
        self._responses: set[str] = set()
        self._tool_calls: dict[str, ToolCall] = {}
        self._steps = self.trajectory.steps
        self._open: Step | None = None
        self._inherited = range(0)
        self._named_skills: list[ToolCall] = []

    def handle(self, event: Event) -> None:
        # A forked thread's file starts with a copy of its parent's history.
        if event.get("ordinal") in self._inherited:
            return
        payload = event["payload"]
        match event["type"]:
            case "session_meta":
                self._start_thread(payload)
            case "response_item":
                self._item(payload, datetime.fromisoformat(event["timestamp"]).isoformat())
            case "token_usage_record":
                self._usage(payload)
            case "event_msg" if payload["type"] == "item_completed":
                self._effect(payload["item"])

    def loaded_skills(self) -> dict[tuple[str, str], bool]:
        """Those that the model was told of. Unknown if it never answered."""
        roots = dict(re.findall(r"^- `(r\d+)` = `(.+)`$", self._listing, re.MULTILINE))
        listing = re.sub(r"\(file: (r\d+)/", lambda alias: f"{roots.get(alias[1])}/", self._listing)
        loaded = {}
        for skill in self._skills if self.trajectory.steps else ():
            listed = f".agents/skills/{skill.name}/{SKILL_FILE}" in listing
            if listed or NAMED_ONLY not in skill.switches:
                loaded["skill", skill.full_name] = listed
        return loaded

    def _start_thread(self, meta: Event) -> None:
        thread, self._open, self._named_skills = str(meta["id"]), None, []
        self._inherited = range(1, meta.get("subagent_history_start_ordinal") or 0)
        if meta.get("parent_thread_id") or meta.get("thread_source") == "subagent":
            self._steps = self.trajectory.subagents.setdefault(thread, [])
        else:
            self._steps, self.trajectory.session_id = self.trajectory.steps, thread
            self.version = str(meta["cli_version"])

    def _step(self, timestamp: str) -> Step:
        if self._open is None:
            self._open, self._named_skills = Step(timestamp=timestamp, tool_calls=self._named_skills), []
            self._steps.append(self._open)
        return self._open

    def _item(self, item: Event, timestamp: str) -> None:
        kind = item["type"]
        if kind == "message" and item["role"] == "assistant":
            text, step = self._shorten(_text(item["content"])), self._step(timestamp)
            step.message = f"{step.message}\n\n{text}" if step.message else text
        elif kind == "message":
            self._context(item)
        elif kind == "reasoning":
            self._step(timestamp).reasoning += self._shorten(_text(item["summary"]))
        elif kind.endswith("_call"):
            name = ".".join(filter(None, (item.get("namespace"), item.get("name") or kind.removesuffix("_call"))))
            key = str(item.get("call_id") or item.get("id") or f"call-{len(self._tool_calls)}")
            call = self._tool_calls[key] = ToolCall(key, name.removeprefix("functions."), _arguments(item))
            self._step(timestamp).tool_calls.append(call)
        elif kind.endswith("_output"):
            self._tool_calls[item["call_id"]].result = self._shorten(_text(item.get("output", item.get("tools", ""))))

    def _context(self, message: Event) -> None:
        for text in (part.get("text", "") for part in message["content"]):
            if message["role"] == "developer" and text.startswith("<skills_instructions>"):
                self._listing += text
            # A skill named as $skill in the prompt is put in by Codex itself.
            elif text.startswith("<skill>"):
                for skill in self._skills_read(text.partition("</path>")[0]):
                    self._named_skills.append(
                        ToolCall(f"{message['id']}-{skill}", "skill", {"name": skill}, skill=skill)
                    )

    def _usage(self, record: Event) -> None:
        """It ends a step. For a run without the gateway it is also the count: Codex's totals leave out subagents."""
        call, response = _model_call(record), str(record.get("response_id") or len(self._responses))
        if response in self._responses:
            return
        self._responses.add(response)
        if self._open:
            self._open.call, self._open = call, None
        else:
            self.trajectory.other_calls.append(call)

    def _effect(self, item: Event) -> None:
        """What a tool call did. In code mode one call is a script, which can do many things."""
        match item["type"]:
            case "SubAgentActivity" if item["kind"] == "started":
                self._note(item, "subagent", item["agent_thread_id"])
            case "CollabAgentToolCall" if item["tool"] == "spawn_agent":
                self._note(item, "subagent", item["receiver_thread_ids"][0])
            case "McpToolCall":
                self._note(item, "server", item["server"])
            case "CommandExecution":
                for skill in self._skills_read(" ".join([*item["command"], item["cwd"]])):
                    self._note(item, "skill", skill)

    def _note(self, item: Event, field: str, value: object) -> None:
        step = next((step for step in reversed(self._steps) if step.tool_calls), None)
        if step is None:
            return
        call = self._tool_calls.get(item["id"], step.tool_calls[-1])
        if getattr(call, field):
            # Each use needs a call of its own to be counted.
            arguments = {key: part for key, part in item.items() if key in _ARGUMENTS}
            call = ToolCall(f"{item['id']}-{len(step.tool_calls)}", str(item["type"]), arguments)
            step.tool_calls.append(call)
        setattr(call, field, str(value))

    def _skills_read(self, text: str) -> list[str]:
        named = (skill for skill in self._skills if re.search(rf"skills/{re.escape(skill.name)}(?![\w.-])", text))
        return [skill.full_name for skill in named] if SKILL_FILE in text else []


def _model_call(record: Event) -> ModelCall:
    """From a `token_usage_record`, whose input includes the cache and whose output includes reasoning."""
    usage = record["usage"]
    tokens = Tokens(
        input=usage["input_tokens"],
        cached=usage.get("cached_input_tokens", 0),
        cache_write=usage.get("cache_write_input_tokens", 0),
        output=usage["output_tokens"],
        reasoning=usage.get("reasoning_output_tokens", 0),
    )
    return ModelCall(model=record["model"], tokens=tokens)


def _arguments(item: Event) -> dict[str, Any]:
    given: Any = item.get("arguments", item.get("input", item.get("action", {})))
    if item["type"] == "function_call":
        with suppress(ValueError):
            given = json.loads(given, parse_constant=str)
    return given if isinstance(given, dict) else {"input": given}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", f"[{part.get('name') or part['type']}]") for part in content)
