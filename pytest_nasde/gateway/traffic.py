"""What passed between one run of an agent and its model, and what that says of how the run ended."""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import digest
from pytest_nasde.host.clock import awake_time
from pytest_nasde.host.text import counted, some
from pytest_nasde.host.threads import heed_interrupt
from pytest_nasde.results.records import ModelCall

if TYPE_CHECKING:
    # An agent without a model has no use for them.
    from pytest_nasde.gateway.faults import Trouble
    from pytest_nasde.gateway.wire.base import Ask, CalledTool, Reply

MAX_WAIT_SEC = 1800
"""How long, in all, an agent's clock may stand still."""
DRAIN_SEC = 5
"""How long a reply that nobody waits for any more is read on, to learn what it cost."""
LONGEST_SILENCE_SEC = 300
"""After it, or after the agent's whole time limit if that is shorter, a service counts as hung."""

WITHOUT_IT = "if the agent needs that, set gateway = false in its variant"

_NOT_THE_NAME = re.compile(
    r"^.*/|^([\w-]+\.)?anthropic\.|\[\w+\]$|\.gguf$|[-:]latest$|:(nitro|floor|free|online|exacto)$|-v\d+:\d+$"
    r"|-preview(-[\d-]+)?|[-@]\d{8}|-\d{4}-\d\d-\d\d|-00\d$"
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
    is_named: bool = False
    """It asks for the variant's model."""
    began: datetime = field(default_factory=lambda: datetime.now(UTC))
    text: str = field(default="", repr=False)
    """All that the model was sent. Kept only for the first call of the main conversation."""
    reply: Reply | None = None
    trouble: Trouble | None = None
    calls: list[ModelCall] = field(default_factory=list)
    sent_at: float = field(default_factory=awake_time)
    heard_at: float | None = None
    """When the service last sent anything, in this try."""
    is_sent: bool = False
    is_open: bool = True

    @property
    def is_answered(self) -> bool:
        return bool(self.reply and self.reply.stop)

    @property
    def is_pending(self) -> bool:
        return self.is_open and not (self.trouble or self.is_answered)

    @property
    def lacks_usage(self) -> bool:
        """The service may have billed more than it has said."""
        if self.trouble:
            return bool(self.reply and (str(self.reply.text) or self.reply.tools))
        return self.is_sent and not (self.is_answered and self.calls)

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
        self.waited_sec = 0.0
        """For a service that was busy or down. It is not the agent's time."""
        self._waited_until = 0.0
        self._last_refused = ""
        """A request that was refused after the last call. The agent may have given up over it."""

    @property
    def calls(self) -> list[ModelCall]:
        return [call for exchange in list(self.exchanges) for call in exchange.calls]

    @property
    def has_answers(self) -> bool:
        return any(exchange.is_answered for exchange in list(self.main))

    def begin(self, ask: Ask, *, is_ours: bool, named: str = "") -> Exchange:
        """`named` is the variant's model."""
        is_judged, is_named = is_ours and not ask.is_aside, same_model(ask.model, named)
        exchange = Exchange(ask.model, ask.tools, digest(ask.opening), is_judged, is_named)
        with self._changed:
            # A client may send its next call as soon as it has seen a reply's last event.
            self._changed.wait_for(lambda: not any(own.is_open and own.is_answered for own in self.exchanges), 1)
            for key in self._unanswered.keys() & ask.results.keys():
                self._unanswered.pop(key).result = ask.results[key]
            for earlier in reversed(self.exchanges) if ask.continues else ():
                if earlier.reply and earlier.reply.id == ask.continues:
                    exchange.thread, exchange.tools = earlier.thread, exchange.tools or earlier.tools
                    break
            self.exchanges.append(exchange)
            self._last_refused = ""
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

    def note_refused(self, request: str) -> None:
        self.refused_paths.append(request)
        self._last_refused = request

    def stop(self, fault: InfrastructureError) -> None:
        self.halt = self.halt or fault

    def give_back(self, exchange: Exchange, since: float) -> None:
        """The time for which this call has held the agent up. One on the side, as for a title, holds nobody up."""
        with self._changed:
            last, now = self.main[-1] if self.main else exchange, awake_time()
            is_inner_work = bool(exchange.tools) or exchange.thread == last.thread
            if exchange in self.main or (is_inner_work and exchange.began > last.began):
                self.waited_sec += now - max(since, self._waited_until)
                self._waited_until = now

    def settle(self, limit_sec: float, *, timed_out: bool) -> None:
        """Once the agent has ended. Only by waiting on can a service that hangs be told from one that is slow."""
        ended, patience = awake_time(), min(limit_sec, LONGEST_SILENCE_SEC)
        watched = [] if self.halt else self.main[-1:]
        if watched and timed_out:
            watched = [*self.main, *(own for own in self.exchanges if own.is_judged and own.began > watched[0].began)]
        with self._changed:
            while silent := [own for own in watched if own.is_pending and own.silent_since < ended]:
                if awake_time() - (longest := min(silent, key=lambda own: own.silent_since)).silent_since >= patience:
                    silence = f"it sent nothing for {awake_time() - longest.silent_since:.0f} s"
                    self.stop(InfrastructureError(Fault.MODEL, f"the model's service hung: {silence}"))
                    return
                heed_interrupt()
                self._changed.wait(0.1)
        self.await_last_calls()

    def await_last_calls(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not any(own.is_open for own in self.exchanges), DRAIN_SEC)

    def fault(self, *, ended_well: bool, timed_out: bool = False) -> InfrastructureError | None:
        if self.halt:
            return self.halt
        has_other_cause = timed_out or self.limit_met() or any(own.trouble for own in self.main[-1:])
        if self._last_refused and not (ended_well or has_other_cause):
            return InfrastructureError(Fault.SETUP, f"the gateway does not carry {self._last_refused}; {WITHOUT_IT}")
        if not self.main:
            return None
        last = self.main[-1]
        # An agent can also give up over a call on the side, such as the summary that makes room in its context.
        newest = last if ended_well or last.trouble else next(own for own in reversed(self.exchanges) if own.is_judged)
        if not (trouble := newest.trouble) or self.limit_met():
            return None
        return trouble.fault() if newest is last or trouble.passes or trouble.cause == "quota" else None

    def limit_met(self) -> dict[str, str]:
        """The mark for a last call that ended badly in a way which the agent or its model may have caused."""
        match _ending(self.main[-1]) if self.main else None:
            case "refusal", why:
                return {"refused": why}
            case "max_tokens", _:
                return {"agent_limit": "the reply reached the output limit"}
            case "overflow", why if self.has_answers:
                return {"agent_limit": f"the context is full{why and f': {why}'}"}
            case "garbled", why:
                return {"rejected": why}
            case "invalid", why if self.has_answers:
                return {"rejected": why}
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
        if unmetered := sum(exchange.lacks_usage for exchange in self.exchanges):
            marks["usage_incomplete"] = counted(unmetered, "call")
        if self.refused_paths:
            marks["call_refused"] = some(self.refused_paths)
        return marks | self.limit_met()

    def answered_by(self) -> list[str]:
        return list(dict.fromkeys(exchange.answered_by for exchange in self.main if exchange.is_answered))

    def _place(self, exchange: Exchange) -> None:
        """A conversation keeps its opening until it is summarised, and its tools until more are loaded.

        One without tools is known only by its model.
        """
        first = self.main[0] if self.main else None
        # What came before a call with a better claim only prepared for it, as a choice of route does.
        if not first or (exchange.is_named, bool(exchange.tools)) > (first.is_named, bool(first.tools)):
            self.main = [exchange]
        elif not exchange.tools:
            if not first.tools and same_model(exchange.model, first.model):
                self.main.append(exchange)
        elif exchange.tools == self.main[-1].tools or exchange.thread == self.main[-1].thread:
            self.main.append(exchange)


def same_model(one: str, other: str) -> bool:
    """Services add a release date, a region or a provider to the name that they were asked for."""

    def bare(name: str) -> str:
        name = _NOT_THE_NAME.sub("", _NOT_THE_NAME.sub("", name.lower())).replace(".", "-").removesuffix("-0")
        return re.sub(r"-v\d$", "", name) if name.startswith("claude-") else name

    return bare(one) == bare(other)


def _ending(exchange: Exchange) -> tuple[str | None, str]:
    if exchange.trouble:
        return exchange.trouble.cause, exchange.trouble.message
    return (exchange.reply.stop, exchange.reply.why) if exchange.reply else (None, "")
