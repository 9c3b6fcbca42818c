"""What an agent did, in one form for all agents, and as an ATIF document."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from pytest_nasde.results.pricing import total_cost
from pytest_nasde.results.records import AgentRecord, ModelCall, Tokens

ATIF_VERSION = "ATIF-v1.7"
MAX_TEXT_CHARS = 100_000
MAX_TRAJECTORY_CHARS = 20_000_000


class TextBudget:
    """Keeps a trajectory small, however much the agent's tools print."""

    def __init__(self) -> None:
        self._left = MAX_TRAJECTORY_CHARS

    def __call__(self, text: str) -> str:
        if not isinstance(text, str):
            raise TypeError("not text")
        limit = MAX_TEXT_CHARS if self._left > 0 else 1000
        self._left -= min(len(text), limit)
        if len(text) <= limit:
            return text
        # Cut at white space only: half a secret would get past the redactor.
        head, tail = text[: limit // 2].rsplit(None, 1)[:-1], text[-limit // 2 :].split(None, 1)[1:]
        kept = sum(map(len, head + tail))
        return "".join([*head, f"\n[{len(text) - kept:,} characters cut]\n", *tail])


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    result: str | None = None
    subagent: str | None = None
    """A key of `Trajectory.subagents`."""
    skill: str | None = None
    """The full name of the variant's skill that this call loads."""
    server: str | None = None
    """The MCP server whose tool this is."""


@dataclass
class Step:
    source: str = "agent"
    message: str = ""
    reasoning: str = ""
    timestamp: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    call: ModelCall | None = None


@dataclass
class Trajectory:
    steps: list[Step] = field(default_factory=list)
    subagents: dict[str, list[Step]] = field(default_factory=dict)
    other_calls: list[ModelCall] = field(default_factory=list)
    """Requests that belong to no step, such as a CLI's own summaries."""
    session_id: str | None = None

    @classmethod
    def from_atif(cls, document: dict[str, Any]) -> Self:
        """What one of our own documents says was done. The model calls are left out: they were paid for once."""
        subagents = {
            own["trajectory_id"]: _read_steps(own["steps"]) for own in document.get("subagent_trajectories", [])
        }
        return cls(_read_steps(document["steps"][1:]), subagents, session_id=document.get("session_id"))

    def all_steps(self) -> Iterator[Step]:
        for steps in (self.steps, *self.subagents.values()):
            yield from steps

    @property
    def last_words(self) -> str:
        return next((step.message for step in reversed(self.steps) if step.message), "")

    @property
    def calls(self) -> list[ModelCall]:
        return [step.call for step in self.all_steps() if step.call] + self.other_calls

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for step in self.all_steps() for call in step.tool_calls]

    def to_atif(self, agent: AgentRecord, instruction: str) -> dict[str, Any]:
        """The root's totals include the subagents'."""
        about = _present(name=agent.name, version=agent.version or "unknown", model_name=agent.model)
        steps = [Step("user", instruction), *self.steps]
        subagents = [
            {"schema_version": ATIF_VERSION, "trajectory_id": key, "agent": about, "steps": self._steps(own)}
            for key, own in self.subagents.items()
            if own
        ]
        return _present(
            schema_version=ATIF_VERSION,
            session_id=self.session_id,
            agent=about,
            steps=self._steps(steps),
            subagent_trajectories=subagents or None,
            final_metrics={**_totals(self.calls), "total_steps": len(steps)},
        )

    def _steps(self, steps: list[Step]) -> list[dict[str, Any]]:
        return [self._step(number, step) for number, step in enumerate(steps, 1)]

    def _step(self, number: int, step: Step) -> dict[str, Any]:
        calls = [_tool_call(call) for call in step.tool_calls]
        results = [self._result(call) for call in step.tool_calls if call.result is not None or call.subagent]
        return _present(
            step_id=number,
            timestamp=step.timestamp,
            source=step.source,
            model_name=step.call and step.call.model,
            message=step.message,
            reasoning_content=step.reasoning or None,
            tool_calls=calls or None,
            observation={"results": results} if results else None,
            metrics=step.call and _metrics(step.call),
        )

    def _result(self, call: ToolCall) -> dict[str, Any]:
        reference = [{"trajectory_id": call.subagent}] if self.subagents.get(call.subagent or "") else None
        return _present(source_call_id=call.id, content=call.result, subagent_trajectory_ref=reference)


def _tool_call(call: ToolCall) -> dict[str, Any]:
    extra = _present(skill=call.skill, server=call.server) or None
    return _present(tool_call_id=call.id, function_name=call.name, arguments=call.arguments, extra=extra)


def _read_steps(documents: list[dict[str, Any]]) -> list[Step]:
    steps = []
    for step in documents:
        results = {result["source_call_id"]: result for result in step.get("observation", {}).get("results", [])}
        calls = []
        for call in step.get("tool_calls", []):
            result = results.get(call["tool_call_id"], {})
            subagent = result.get("subagent_trajectory_ref", [{}])[0].get("trajectory_id")
            named = (call["tool_call_id"], call["function_name"], call["arguments"])
            calls.append(ToolCall(*named, result.get("content"), subagent, **call.get("extra", {})))
        steps.append(
            Step(step["source"], step["message"], step.get("reasoning_content", ""), step.get("timestamp"), calls)
        )
    return steps


def _metrics(call: ModelCall) -> dict[str, Any]:
    tokens = call.tokens
    return _present(
        prompt_tokens=tokens.input,
        completion_tokens=tokens.output,
        cached_tokens=tokens.cached,
        cost_usd=call.cost_usd,
        extra={"reasoning_output_tokens": tokens.reasoning, "cache_creation_input_tokens": tokens.cache_write},
    )


def _totals(calls: list[ModelCall]) -> dict[str, Any]:
    if not calls:
        return {}
    tokens = Tokens.total(call.tokens for call in calls)
    return _present(
        total_prompt_tokens=tokens.input,
        total_completion_tokens=tokens.output,
        total_cached_tokens=tokens.cached,
        total_cost_usd=total_cost(call.cost_usd for call in calls),
        extra={"reasoning_output_tokens": tokens.reasoning, "total_cache_creation_input_tokens": tokens.cache_write},
    )


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
