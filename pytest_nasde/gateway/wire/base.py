"""A request and a reply, in one form for every API."""

import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_nasde.results.records import Tokens

Json = dict[str, Any]
Stop = Literal["end", "max_tokens", "overflow", "refusal"]

MISSHAPEN = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""What reading JSON of an unexpected shape raises."""

_MAX_TEXT_CHARS = 200_000


class Text:
    """Grows by pieces, up to a limit."""

    def __init__(self) -> None:
        self._buffer = io.StringIO()

    def add(self, piece: object) -> None:
        if isinstance(piece, str) and self._buffer.tell() <= _MAX_TEXT_CHARS:
            self._buffer.write(piece[: _MAX_TEXT_CHARS + 1])

    def __str__(self) -> str:
        if len(text := self._buffer.getvalue()) <= _MAX_TEXT_CHARS:
            return text
        # Cut at white space only: half a secret would get past the redactor.
        return "".join(text[:_MAX_TEXT_CHARS].rsplit(None, 1)[:-1]) + " [cut]"


@dataclass
class CalledTool:
    id: str
    name: str
    input: Text = field(default_factory=Text)
    result: str | None = None

    @classmethod
    def whole(cls, id: str, name: str, given: object) -> "CalledTool":
        use = cls(str(id), str(name))
        use.input.add(given if isinstance(given, str) else json.dumps(given))
        return use

    @property
    def arguments(self) -> Json:
        with suppress(*MISSHAPEN):
            if isinstance(given := json.loads(str(self.input) or "{}", parse_constant=str), dict):
                return given
        return {"input": str(self.input)}


@dataclass(frozen=True)
class Ask:
    model: str = ""
    is_stream: bool = False
    tools: frozenset[str] = frozenset()
    opening: str = ""
    """What the user said before the model's first turn."""
    results: dict[str, str] = field(default_factory=dict)
    """Of tools, by the id of their use, or by their name where uses have none."""
    continues: str = ""
    """The id of a reply whose conversation the service has kept."""
    is_aside: bool = False
    """It is no turn of a conversation, as an embedding is not."""
    usage: dict[str, Tokens] = field(default_factory=dict)
    """What a reply will cost, for a call whose reply does not say."""


@dataclass
class Reply(ABC):
    """Filled in as the events of a stream arrive. A reply that is not streamed is one event."""

    id: str = ""
    model: str = ""
    usage: dict[str, Tokens] = field(default_factory=dict)
    """By model, and under a blank for the one that answered. Empty until the service has said."""
    text: Text = field(default_factory=Text)
    reasoning: Text = field(default_factory=Text)
    tools: dict[object, CalledTool] = field(default_factory=dict)
    stop: Stop | None = None
    """None until the reply is whole."""
    why: str = ""
    """The service's words for a refusal."""
    error: Json | None = None

    @staticmethod
    @abstractmethod
    def ask(path: str, body: Json) -> Ask:
        """Reads the request that this kind of reply answers."""

    @abstractmethod
    def take(self, event: Json) -> None: ...


def text_of(content: object) -> str:
    """Of a message's content, which is a text or a list of parts."""
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict))
        return "\n".join(
            part["text"] if isinstance(part.get("text"), str) else f"[{part.get('type')}]" for part in parts
        )
    return content if isinstance(content, str) else ""


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from strings_in(inner)


def count(table: Json | None, key: str) -> int:
    return max(0, int((table or {}).get(key) or 0))
