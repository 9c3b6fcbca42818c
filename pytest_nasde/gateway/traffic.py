"""What passed between one run of an agent and its model, and what that says of how the run ended."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.gateway.faults import Trouble
from pytest_nasde.gateway.wire.base import Ask, CalledTool, Reply
from pytest_nasde.host.cache import digest
from pytest_nasde.host.clock import awake_time
from pytest_nasde.host.text import counted, some
from pytest_nasde.host.threads import heed_interrupt
from pytest_nasde.results.records import ModelCall

MAX_WAIT_SEC = 1800
"""How long, in all, an agent's clock may stand still."""
DRAIN_SEC = 5
"""How long a reply that nobody waits for any more is read on, to learn what it cost."""
LONGEST_SILENCE_SEC = 300
"""After it, or after the agent's whole time limit if that is shorter, a service counts as hung."""

_NOT_THE_NAME = re.compile(
    r"^.*/|^(\w+\.)?anthropic\.|\[\w+\]$|\.gguf$|[-:]latest$|-v\d+:\d+$|-preview(-[\d-]+)?|[-@]\d{8}|-\d{4}-\d\d-\d\d|-00\d$"
)


@dataclass(eq=False)
class Exchange:
    """One call, with all of the gateway's tries at it."""

    model: str
    """The one that was asked for."""
    tools: frozenset[str]
    thread: str
    """Equal for the calls of a conversation."""
    is_judged: bool
    """It carries the trial's credential, and is a turn of a conversation."""
    began: datetime = field(default_factory=lambda: datetime.now(UTC))
    text: str = field(default="", repr=False)
    """All that the model was sent. Kept only for the first call of the main conversation."""
    reply: Reply | None = None
    trouble: Trouble | None = None
    calls: list[ModelCall] = field(default_factory=list)
    sent_at: float = field(default_factory=awake_time)
    heard_at: float | None = None
    """When the service last sent anything, in this try."""
    is_open: bool = True

    @property
    def is_answered(self) -> bool:
        return bool(self.reply and self.reply.stop)

    @property
    def is_pending(self) -> bool:
        return self.is_open and not (self.trouble or self.is_answered)

    @property
    def answered_by(self) -> str:
        return (self.reply and self.reply.model) or self.model

    @property
    def silent_since(self) -> float:
        return self.heard_at or self.sent_at


class Traffic:
    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self.main: list[Exchange] = []
        """The agent's own conversation: not its subagents', nor what its program asks on the side."""
        self.halt: InfrastructureError | None = None
        """Why the agent has to stop now."""
        self.refused_paths: list[str] = []
        self._changed = threading.Condition()
        self._unanswered: dict[str, CalledTool] = {}
        self._waiters, self._waiting_since, self._waited = 0, 0.0, 0.0
        self._hung: Exchange | None = None

    @property
    def calls(self) -> list[ModelCall]:
        return [call for exchange in list(self.exchanges) for call in exchange.calls]

    @property
    def has_answers(self) -> bool:
        return any(exchange.is_answered for exchange in list(self.main))

    @property
    def waited_sec(self) -> float:
        """For a service that was busy or down. It is not the agent's time."""
        with self._changed:
            return self._waited + (awake_time() - self._waiting_since if self._waiters else 0)

    def begin(self, ask: Ask, *, is_ours: bool) -> Exchange:
        exchange = Exchange(ask.model, ask.tools, digest(ask.opening), is_ours and not ask.is_aside)
        with self._changed:
            # A client may send its next call as soon as it has seen a reply's last event.
            self._changed.wait_for(lambda: not any(own.is_open and own.is_answered for own in self.exchanges), 1)
            for key in self._unanswered.keys() & ask.results.keys():
                self._unanswered.pop(key).result = ask.results[key]
            self.exchanges.append(exchange)
            if exchange.is_judged:
                self._place(exchange)
        return exchange

    def end(self, exchange: Exchange) -> None:
        with self._changed:
            exchange.is_open = False
            self._unanswered |= (
                {use.id or use.name: use for use in exchange.reply.tools.values()} if exchange.reply else {}
            )
            self._changed.notify_all()

    def stop(self, fault: InfrastructureError) -> None:
        self.halt = self.halt or fault

    @contextmanager
    def waiting(self) -> Iterator[None]:
        with self._changed:
            self._waiting_since = self._waiting_since if self._waiters else awake_time()
            self._waiters += 1
        try:
            yield
        finally:
            with self._changed:
                self._waiters -= 1
                self._waited += 0 if self._waiters else awake_time() - self._waiting_since

    def give_back(self, seconds: float) -> None:
        """Time that the agent lost to a try which failed."""
        with self._changed:
            self._waited += 0 if self._waiters else seconds

    def settle(self, limit_sec: float, *, timed_out: bool) -> None:
        """Once the agent has ended. Only by waiting on can a service that hangs be told from one that is slow."""
        ended, patience = awake_time(), min(limit_sec, LONGEST_SILENCE_SEC)
        watched = [] if self.halt else list(self.main) if timed_out else self.main[-1:]
        with self._changed:
            while silent := [own for own in watched if own.is_pending and own.silent_since < ended]:
                if awake_time() - (longest := min(silent, key=lambda own: own.silent_since)).silent_since >= patience:
                    self._hung = longest
                    return
                heed_interrupt()
                self._changed.wait(0.1)
        self.await_last_calls()

    def await_last_calls(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not any(own.is_open for own in self.exchanges), DRAIN_SEC)

    def fault(self, *, ended_well: bool) -> InfrastructureError | None:
        if self.halt:
            return self.halt
        if self._hung:
            silence = awake_time() - self._hung.silent_since
            return InfrastructureError(Fault.MODEL, f"the model's service hung: it sent nothing for {silence:.0f} s")
        if not self.main:
            return None
        last = self.main[-1]
        # An agent can also give up over a call on the side, such as the summary that makes room in its context.
        newest = last if ended_well or last.trouble else next(own for own in reversed(self.exchanges) if own.is_judged)
        if not (trouble := newest.trouble) or trouble.cause == "refusal":
            return None
        if newest is not last and not (trouble.passes or trouble.cause == "quota"):
            return None
        return None if trouble.cause == "overflow" and self.has_answers else trouble.fault()

    def limit_met(self) -> dict[str, str]:
        """The mark for a last call that ended in the model's refusal, or at one of its limits."""
        match _ending(self.main[-1]) if self.main else None:
            case "refusal", why:
                return {"refused": why}
            case "max_tokens", _:
                return {"agent_limit": "the reply reached the output limit"}
            case "overflow", why:
                return {"agent_limit": f"the context is full{why and f': {why}'}"}
        return {}

    def marks(self, named: str) -> dict[str, str]:
        """`named` is the variant's model."""
        refusals = [why for ending, why in map(_ending, self.main) if ending == "refusal"]
        marks = {"refused": refusals[-1]} if refusals else {}
        if answered := [exchange for exchange in self.main if exchange.is_answered]:
            # Only the CLI knows what an alias such as "sonnet" stands for.
            meant = named if re.search(r"\d", re.sub(r"\[.*", "", named)) else self.main[0].model
            if others := [own.answered_by for own in answered if meant and not same_model(own.answered_by, meant)]:
                marks["other_model"] = some(others)
        if unmetered := sum(
            bool(own.heard_at and own.reply and not own.calls and not own.trouble) for own in self.exchanges
        ):
            marks["usage_incomplete"] = counted(unmetered, "call")
        if self.refused_paths:
            marks["call_refused"] = some(self.refused_paths)
        return marks | self.limit_met()

    def answered_by(self) -> list[str]:
        return list(dict.fromkeys(exchange.answered_by for exchange in self.main if exchange.is_answered))

    def _place(self, exchange: Exchange) -> None:
        """A conversation keeps its opening until it is summarised, and its tools until more are loaded."""
        if not self.main or (exchange.tools and not self.main[0].tools):
            self.main = [exchange]
        elif exchange.tools == self.main[-1].tools or (exchange.tools and exchange.thread == self.main[-1].thread):
            self.main.append(exchange)


def same_model(one: str, other: str) -> bool:
    """Services add a release date, a region or a provider to the name that they were asked for."""

    def bare(name: str) -> str:
        return _NOT_THE_NAME.sub("", _NOT_THE_NAME.sub("", name.lower())).replace(".", "-").removesuffix("-0")

    return bare(one) == bare(other)


def _ending(exchange: Exchange) -> tuple[str | None, str]:
    if exchange.trouble:
        return exchange.trouble.cause, exchange.trouble.message
    return (exchange.reply.stop, exchange.reply.why) if exchange.reply else (None, "")
