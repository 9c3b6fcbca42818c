"""Requests, responses and the helpers that every protocol uses."""

import json
import uuid
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from .replies import Break, Stall


@dataclass(frozen=True)
class Request:
    host: str  # as in the Host header: "api.anthropic.com" or "127.0.0.1:4000"
    path: str
    headers: dict = field(repr=False)
    body: dict = field(repr=False)
    model: str
    time: float
    turn: int  # assistant turns that the conversation already holds
    opening: str = field(repr=False)  # the system text and what the user said before the first of them

    @property
    def text(self):
        return text_of(self.body)

    @property
    def streams(self):
        return bool(self.body.get("stream")) or any(
            mark in self.path for mark in (":streamGenerateContent", "/invoke-with-response-stream")
        )

    @property
    def keys(self):
        """Every key or token that it carries, wherever an API takes one."""
        names = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
        in_headers = {self.headers.get(name, "").removeprefix("Bearer ") for name in names}
        return {*in_headers, *parse_qs(urlsplit(self.path).query).get("key", [])} - {""}


@dataclass(frozen=True)
class Response:
    content: bytes | list[bytes]  # a list is a stream, with a chunk for each event
    headers: dict
    status: int = 200
    seconds: float = 0  # that sending it takes
    then: Stall | Break | None = None  # in place of a stream's proper end


def text_of(value):
    """Every string in a JSON value, one per line."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return "\n".join(filter(None, map(text_of, value)))
    return value if isinstance(value, str) else ""


def new_id(prefix):
    # Readers of transcripts merge records by id, also across runs.
    return prefix + uuid.uuid4().hex[:24]


def as_json(body, status=200, headers=None):
    return Response(json.dumps(body).encode(), {"content-type": "application/json", **(headers or {})}, status)


def as_events(events):
    """Server-sent events. One with a `type` is named after it; a string is sent as it is."""
    return Response([_event(event).encode() for event in events], {"content-type": "text/event-stream"})


def _event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
