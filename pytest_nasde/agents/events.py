"""Reads the JSON lines that agent CLIs print and save, and what a CLI says of how it ended."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from shlex import quote
from typing import Any

from pytest_nasde.agents.base import AgentRun
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.gateway.faults import trouble_of
from pytest_nasde.gateway.wire.base import MISSHAPEN
from pytest_nasde.sandboxes.base import ROOT, Finished, Sandbox

MAX_LINE_BYTES = 10_000_000

_STATUS = re.compile(r'(?:status:? |Error: |code\\*"?: ?|\()([45]\d\d)\b')

Event = dict[str, Any]


class JsonLines:
    """A sink that hands each line's object to `handlers`. It passes over what is cut, too long or of another shape."""

    def __init__(self, *handlers: Callable[[Event], object]) -> None:
        self._handlers = handlers
        self._line = bytearray()

    def __call__(self, data: bytes) -> None:
        *ended, rest = data.split(b"\n")
        for part in ended:
            self._extend(part)
            self.flush()
        self._extend(rest)

    def flush(self) -> None:
        line, self._line = self._line, bytearray()
        if line.startswith(b"{") and len(line) <= MAX_LINE_BYTES:
            with suppress(*MISSHAPEN):
                event = json.loads(line.decode(errors="replace"), parse_constant=str)
                for handle in self._handlers:
                    with suppress(*MISSHAPEN):
                        handle(event)

    def _extend(self, part: bytes) -> None:
        if len(self._line) <= MAX_LINE_BYTES:
            self._line += part


def read_saved_events(sandbox: Sandbox, folder: str, pattern: str, handle: Callable[[Event], object]) -> None:
    """The lines of every file under `folder` whose name matches, one file after the other."""
    lines = JsonLines(handle)
    script = f"find {quote(folder)} -type f -name {quote(pattern)} -exec cat {{}} \\; -exec echo \\;"
    sandbox.exec(script, user=ROOT, cwd="/", stdout=lines)
    lines.flush()


def model_fault(status: int | None, message: str) -> InfrastructureError:
    """What a failed model request means for the trial. No status is a connection that failed."""
    if status in {401, 403}:
        return InfrastructureError(Fault.LOGIN, f"the model refused the login ({status}): {message}")
    if status == 429:
        return InfrastructureError(Fault.RATE_LIMIT, f"the model's rate limit was reached (429): {message}")
    if status is None or status >= 500 or status in {408, 409}:
        return InfrastructureError(Fault.MODEL, f"the model was unavailable ({status or 'no answer'}): {message}")
    return InfrastructureError(Fault.AGENT, f"the model refused the request ({status}): {message}")


def no_answer(cli: str, done: Finished, said: str = "") -> InfrastructureError:
    ending = "ran out of time" if done.timed_out else f"exited {done.exit_code}"
    return InfrastructureError(Fault.AGENT, f"{cli} {ending} with no answer from the model{said and f'. {said}'}")


def conclude(run: AgentRun, done: Finished, cli: str, *, failure: str, ended_well: bool, said: str = "") -> None:
    """`failure` is the CLI's word that its model failed and has not answered since. The gateway knows better."""
    if failure:
        # Without a status, it is read like an error inside a stream.
        status = _STATUS.search(failure)
        trouble = trouble_of(int(status[1]) if status else 200, {}, failure)
        if trouble.cause == "overflow" and run.trajectory.steps:
            run.marks["agent_limit"] = trouble.message
        else:
            run.fault = InfrastructureError(trouble.fault().kind, f"{cli} says that its model failed: {failure}")
    elif not run.trajectory.steps:
        run.fault = no_answer(cli, done, said)
    elif not (ended_well or done.timed_out):
        run.marks["agent_crashed"] = said or f"exit code {done.exit_code}"


def missing_totals(cli: str) -> dict[str, str]:
    return {"usage_incomplete": f"{cli} ended without its totals"}
