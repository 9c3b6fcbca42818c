"""Makes a trajectory and an ending out of the events that hook.py prints."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from pytest_nasde.agents.base import AgentRun
from pytest_nasde.agents.events import Event, conclude
from pytest_nasde.agents.trajectory import Step, TextBudget, ToolCall
from pytest_nasde.gateway.wire.openai_chat import request_tokens
from pytest_nasde.results.records import ModelCall
from pytest_nasde.sandboxes.base import Finished


class AiderStream:
    def __init__(self, report_spending: Callable[[Sequence[ModelCall]], None]) -> None:
        self._report_spending = report_spending
        self._run = AgentRun()
        self._failure = ""
        self._shorten = TextBudget()

    def handle(self, event: Event) -> None:
        run, steps, shorten = self._run, self._run.trajectory.steps, self._shorten
        match event["type"]:
            case "start":
                run.version = shorten(event["version"])
            case "reply" if event["failure"]:
                self._failure = shorten(event["failure"])
            case "reply":
                steps.append(
                    Step("agent", shorten(event["text"]), shorten(event["reasoning"]), datetime.now(UTC).isoformat())
                )
                run.reply, self._failure = steps[-1].message, ""
            case "usage":
                run.trajectory.other_calls.append(
                    ModelCall(model=event["model"], tokens=request_tokens(event["usage"]))
                )
                self._report_spending(run.trajectory.other_calls)
            case "edit":
                files, result = [str(name) for name in event["files"]], shorten(event["problem"]) or "Applied."
                steps[-1].tool_calls.append(ToolCall(f"edit-{len(steps)}", "edit", {"files": files}, result))

    def finish(self, done: Finished) -> AgentRun:
        conclude(self._run, done, "aider", failure=self._failure, ended_well=not done.exit_code)
        return self._run
