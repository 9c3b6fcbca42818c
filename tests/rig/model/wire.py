"""Requests, responses and the helpers that every protocol uses."""

import json
import uuid
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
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


@dataclass(frozen=True)
class Response:
    content: bytes
    headers: dict
    status: int = 200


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
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return Response("".join(lines).encode(), {"content-type": "text/event-stream"})
