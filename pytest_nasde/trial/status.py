"""What each trial of a run is doing and has spent, and whether the budget allows one more call."""

import json
import math
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TypedDict

from pytest_nasde.benchmark.project import Price
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import digest
from pytest_nasde.host.run_state import Key, RunState
from pytest_nasde.host.text import dollars
from pytest_nasde.results.pricing import at_rates
from pytest_nasde.results.records import ModelCall

MARGIN = 0.1
"""The share of the limit by which running trials may pass it. One that is cut has been paid for in vain."""

_MAX_UNCOUNTED = 3
_DEAR_MODEL = Price(input_per_1m=15, cached_input_per_1m=1.5, output_per_1m=75)
# The default would add 50 ms to a model call whenever two end together.
_LOCK_POLL_SEC = 0.002


class Spending(TypedDict):
    cost_usd: float
    unpriced: list[str]
    unpriced_usd: float
    """What those models' calls would have cost at a high price."""


class TrialStatus(TypedDict):
    cost_usd: float
    unpriced_usd: float
    folder: str
    activity: str | None
    """None once the trial has ended."""
    since: float
    calls: int


STATUS = Key[TrialStatus]("status")
LIMIT = Key[float]("limit")
_TOTAL = Key[Spending]("spending")


class Status:
    def __init__(self, run: RunState, folder: Path) -> None:
        self._run, self._folder, self._key = run, folder, STATUS.of(folder)
        # So that a trial's cost is not lost if its worker dies. The last line for each position counts.
        self._journal = run.folder / f"calls.{digest(str(folder))}.jsonl"
        self._in_journal: list[tuple[ModelCall, float | None]] = []

    def update(self, activity: str | None, calls: Sequence[ModelCall]) -> None:
        """`calls` are all of the trial's so far. Only those that are new or changed are written."""
        with (
            suppress(OSError),
            self._run.lock(_TOTAL).acquire(poll_interval=_LOCK_POLL_SEC) if calls else nullcontext(),
        ):
            now = [(call, call.cost_usd) for call in calls]
            cost = math.fsum(cost or 0 for _, cost in now)
            unpriced = [call for call, cost in now if cost is None and _is_billed(call)]
            guess = math.fsum(at_rates(call.tokens, _DEAR_MODEL) for call in unpriced)
            before = self._run.get(self._key)
            if calls:
                total = spending(self._run)
                total["cost_usd"] += cost - (before["cost_usd"] if before else 0)
                total["unpriced_usd"] += guess - (before["unpriced_usd"] if before else 0)
                total["unpriced"] = sorted({*total["unpriced"], *(call.model for call in unpriced)})
                self._run.put(_TOTAL, total)
            since = before["since"] if before else time.time()
            entry = TrialStatus(
                folder=str(self._folder),
                activity=activity,
                since=since,
                cost_usd=cost,
                unpriced_usd=guess,
                calls=len(now),
            )
            self._run.put(self._key, entry)
            if activity:
                self._add_to_journal(now)

    def cost_usd(self) -> float:
        entry = self._run.get(self._key)
        return entry["cost_usd"] if entry else 0

    def calls(self) -> list[ModelCall]:
        """Those of a trial that has not ended."""
        entry, found = self._run.get(self._key), {}
        if not (entry and entry["activity"] and self._journal.exists()):
            return []
        for line in self._journal.read_bytes().splitlines():
            # The worker may have died in the middle of a line.
            with suppress(ValueError):
                position, call = json.loads(line)
                found[position] = ModelCall.model_validate(call)
        return [found[position] for position in range(entry["calls"]) if position in found]

    def _add_to_journal(self, now: list[tuple[ModelCall, float | None]]) -> None:
        known = self._in_journal
        if changed := [at for at, own in enumerate(now) if at >= len(known) or own != known[at]]:
            with self._journal.open("a", encoding="utf-8") as journal:
                journal.writelines(f"[{at}, {now[at][0].model_dump_json()}]\n" for at in changed)
        self._in_journal = now


def spending(run: RunState) -> Spending:
    """Of the whole run: agents and reviewers in every worker, as far as running trials have reported."""
    return run.get(_TOTAL) or Spending(cost_usd=0, unpriced=[], unpriced_usd=0)


def over_budget(run: RunState, uncounted: int = 0) -> InfrastructureError | None:
    """Why no further call may be made to a model, if that is so. `uncounted` replies to this agent named no usage."""
    if (limit := run.get(LIMIT)) is None:
        return None
    if uncounted >= _MAX_UNCOUNTED:
        return InfrastructureError(Fault.BUDGET, "the model's service names no usage, so the budget cannot be kept")
    spent = spending(run)
    is_past = round(spent["cost_usd"] + spent["unpriced_usd"] - limit * (1 + MARGIN), 9) >= 0
    return InfrastructureError(Fault.BUDGET, why_spent(run, limit) or "") if is_past else None


def why_spent(run: RunState, limit_usd: float) -> str | None:
    """Why no further trial may start, if that is so."""
    spent = spending(run)
    if unpriced := spent["unpriced"]:
        return f"{unpriced[0]} was used, whose price is unknown, so the budget cannot be kept; add it to pricing.toml"
    is_spent = round(spent["cost_usd"] - limit_usd, 9) >= 0
    return f"the budget of {dollars(limit_usd)} is spent" if is_spent else None


def _is_billed(call: ModelCall) -> bool:
    return bool(call.tokens.input or call.tokens.output)
