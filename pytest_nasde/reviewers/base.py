"""What every reviewer offers, and what it is asked."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pytest_nasde.errors import InfrastructureError
from pytest_nasde.host.run_state import RunState
from pytest_nasde.results.records import ModelCall
from pytest_nasde.reviewers.workspace import FinishedFiles

ASKS_AGAIN = 2
WRAP_UP = "You cannot look any further. Answer now, from what you have seen."


@dataclass(frozen=True)
class Question:
    system: str
    prompt: str
    schema: dict[str, Any]
    """The answer's JSON schema. Every object in it is closed and all its fields are required."""
    workspace: FinishedFiles
    run: RunState
    complaints: Callable[[Any], list[str]]
    """What is wrong with an answer. A reviewer asks its model again, up to `ASKS_AGAIN` times."""
    report: Callable[[Sequence[ModelCall]], None] = lambda calls: None
    """To be called with all calls so far after each one. The first lets the other repetitions start."""
    over_budget: Callable[[], InfrastructureError | None] = lambda: None
    """To be called before each request. An error that it gives is the answer's fault."""


@dataclass
class Answer:
    data: Any = None
    """The last answer, even if there are complaints about it."""
    calls: list[ModelCall] = field(default_factory=list)
    fault: InfrastructureError | None = None
    """Returned instead of raised, so that what was spent before it still counts."""
    text: str = ""
    """The last thing that the model wrote. It is stored if the answer cannot be used."""

    @property
    def as_given(self) -> str:
        return self.text or ("" if self.data is None else json.dumps(self.data, ensure_ascii=False, default=repr))


class Reviewer(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def model(self) -> str: ...

    def prepare(self) -> "Setup":
        """Raises ConfigError for whatever would keep it from running, such as a missing key. Asks no model."""

    def ask(self, question: Question) -> Answer:
        """Called from several threads at once."""


@dataclass(frozen=True)
class Setup:
    identity: object = None
    """Anything JSON-like, beside its name and model, that could change its scores."""
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    note: str = ""
    """For the run's header."""
