"""Starts a trial only if the run can expect to pay for all of it.

The arms' trials of one task and attempt are a heat. A heat is let in whole, in its turn, and the first that does
not fit closes the run. Looking further would pick the cheap arm, or the tasks on which agents give up early.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

from filelock import Timeout

from pytest_nasde.benchmark.project import Project
from pytest_nasde.host.run_state import Key, RunState
from pytest_nasde.host.text import dollars
from pytest_nasde.host.threads import pause
from pytest_nasde.results.pricing import price
from pytest_nasde.results.records import ModelCall, Tokens
from pytest_nasde.results.store import Trial
from pytest_nasde.session.costs import Costs, Needs
from pytest_nasde.trial.spec import TrialSpec
from pytest_nasde.trial.status import MARGIN, Status, spending, why_spent

BLIND_USD = 25
"""Set aside for a trial of whose cost nothing is known."""

# A trial that has used up what it was expected to cost is not about to end for that.
_STILL_TO_COME = 0.25
_POLL_SEC = 0.1


class _Hold(TypedDict):
    needs: Needs
    attempt: int
    state: Literal["awaited", "waiting", "running"]
    """An awaited trial's heat was let in before any worker came with it."""
    is_let_in: bool


_HOLDS = Key[dict[str, _Hold]]("budget holds")
"""By trial folder, in order of arrival."""
_PRESENT = Key[None]("budget presence")
_CLOSED = Key[str]("budget closed")


class NoRoom(Exception):
    """The trial cannot start, for the reason that the message gives."""


@dataclass
class Budget:
    run: RunState
    limit_usd: float
    costs: Costs
    is_to_come: Callable[[str], bool]
    """Whether the trial in that folder is neither stored nor declined."""

    def spend_on(self, spec: TrialSpec, needs: Needs, heat: Mapping[str, Needs], work: Callable[[], Trial]) -> Trial:
        """Waits for room and does the work, or raises NoRoom. `heat` has the other arms' needs, by folder."""
        folder, status = str(spec.folder), Status(self.run, spec.folder)
        # The kernel frees this lock if the worker is killed, and with it goes the hold.
        with self.run.lock(_PRESENT.of(folder)):
            with self._holds() as holds:
                is_let_in = folder in holds and holds[folder]["is_let_in"]
                holds[folder] = _Hold(needs=needs, attempt=spec.attempt, state="waiting", is_let_in=is_let_in)
            if not self._starts(folder, heat):
                status.update("waiting for room in the budget", [])
                try:
                    while not self._starts(folder, heat):
                        pause(_POLL_SEC)
                except NoRoom:
                    status.update(None, [])
                    raise
            trial = work()
            with suppress(OSError), self._holds():
                self.costs.learn(needs, trial, status.cost_usd())
            return trial

    def _starts(self, folder: str, heat: Mapping[str, Needs]) -> bool:
        with self._holds() as holds:
            own = holds[folder]
            if not self.is_to_come(folder):
                raise NoRoom("it was declined while it waited")
            if reason := why_spent(self.run, self.limit_usd) or (not own["is_let_in"] and self.run.get(_CLOSED)):
                raise NoRoom(reason)
            if self._at_most(own["needs"]):
                # The rest of a heat goes first, then the earliest round, then whoever came first.
                waiting = (name for name, hold in holds.items() if hold["state"] == "waiting")
                if folder != min(waiting, key=lambda name: (not holds[name]["is_let_in"], holds[name]["attempt"])):
                    return False
                others = {} if own["is_let_in"] else self._yet_to_start(heat, holds)
                if not self._has_room({folder: own["needs"], **others}, holds, is_let_in=own["is_let_in"]):
                    return False
                for name, needs in others.items():
                    awaited = _Hold(needs=needs, attempt=own["attempt"], state="awaited", is_let_in=True)
                    holds.setdefault(name, awaited)["is_let_in"] = True
            own["state"] = "running"
            return True

    def _yet_to_start(self, heat: Mapping[str, Needs], holds: Mapping[str, _Hold]) -> dict[str, Needs]:
        running = {name for name, hold in holds.items() if hold["state"] == "running"}
        return {name: needs for name, needs in heat.items() if name not in running and self.is_to_come(name)}

    def _has_room(self, wanted: Mapping[str, Needs], holds: Mapping[str, _Hold], *, is_let_in: bool) -> bool:
        """False while it depends on how the running trials end. The rest of a heat may use the margin."""
        running = {name for name, hold in holds.items() if hold["state"] == "running"}
        promised = set() if is_let_in else {name for name, hold in holds.items() if hold["is_let_in"]}
        reserved = sum(self._still_to_pay(name, holds[name]) for name in (running | promised) - wanted.keys())
        # Read last, so that a call which ends meanwhile is counted twice and not missed.
        left = self.limit_usd * (1 + MARGIN * is_let_in) - spending(self.run)["cost_usd"]
        known = sum(self.costs.expected(item) or 0 for needs in wanted.values() for item in needs.values())
        owed = (holds[name]["needs"] for name in promised - running - wanted.keys())
        if (
            round(known + sum(self.costs.expected(item) or 0 for needs in owed for item in needs.values()) - left, 9)
            > 0
        ):
            what = "trial" if len(wanted) == 1 else "task with each variant"
            reason = self.run.get(_CLOSED) or (
                f"the budget of {dollars(self.limit_usd)} has too little left for the next {what}, "
                f"at about {dollars(known)}"
            )
            self.run.put(_CLOSED, reason)
            raise NoRoom(reason)
        return not running or round(reserved + sum(map(self._at_most, wanted.values())) - left, 9) <= 0

    def _at_most(self, needs: Needs) -> float:
        each = [self.costs.expected(item) for item in needs.values()]
        return sum(cost or 0 for cost in each) + BLIND_USD * (None in each)

    def _still_to_pay(self, folder: str, hold: _Hold) -> float:
        spent = Status(self.run, Path(folder)).cost_usd()
        return max(self._at_most(hold["needs"]) - spent, _STILL_TO_COME * spent)

    @contextmanager
    def _holds(self) -> Iterator[dict[str, _Hold]]:
        """Those that still stand, to be read and changed by one trial at a time."""
        with self.run.lock(_HOLDS):
            holds = {name: hold for name, hold in (self.run.get(_HOLDS) or {}).items() if self._stands(name, hold)}
            yield holds
            self.run.put(_HOLDS, holds)

    def _stands(self, folder: str, hold: _Hold) -> bool:
        if hold["state"] == "awaited":
            return self.is_to_come(folder)
        try:
            with self.run.lock(_PRESENT.of(folder)).acquire(timeout=0):
                return False
        except Timeout:
            return True


def overspending(run: RunState, limit_usd: float | None) -> str | None:
    if not (limit_usd and (reason := why_spent(run, limit_usd) or run.get(_CLOSED))):
        return None
    spent = spending(run)["cost_usd"]
    over = f", {dollars(spent - limit_usd)} over it" if round(spent, 9) > limit_usd else ""
    return f"{reason}; the run cost {dollars(spent)}{over}. --nasde-reuse runs only what is left"


def price_problems(model: str, project: Project) -> list[str]:
    if price(ModelCall(model=model, tokens=Tokens(input=1)), project.prices) is not None:
        return []
    return [
        f"--nasde-max-cost: the price of {model!r} is unknown; give the model's full name, or add it to pricing.toml"
    ]
