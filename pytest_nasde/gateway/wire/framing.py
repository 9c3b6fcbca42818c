"""Splits a reply's bytes into events, as they arrive."""

import base64
import json
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from pytest_nasde.gateway.wire.base import MISSHAPEN, Json

MAX_EVENT_BYTES = 100_000_000

_BLANK_LINE = re.compile(rb"\r?\n\r?\n")
_DATA = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)
_PRELUDE = struct.Struct(">III")
_EXCEPTION = re.compile(rb":exception-type\x07..(\w+?Exception)", re.DOTALL)


class Frame(NamedTuple):
    raw: bytes
    event: Json


class Framing:
    """One JSON document, which may be a list of events."""

    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, data: bytes) -> Iterator[Frame]:
        """No data is the end."""
        seen = len(self._held)
        if seen <= MAX_EVENT_BYTES:
            self._held += data
        return self._frames(seen, not data)

    def _frames(self, seen: int, is_end: bool) -> Iterator[Frame]:
        if is_end:
            document = _parsed(bytes(self._held))
            yield from (Frame(b"", _table(own)) for own in (document if isinstance(document, list) else [document]))


class ServerSentEvents(Framing):
    def _frames(self, seen: int, is_end: bool) -> Iterator[Frame]:
        ends = [found.end() for found in _BLANK_LINE.finditer(self._held, max(0, seen - 3))]
        ends += [len(self._held)] * is_end
        blocks = [bytes(self._held[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
        del self._held[: max(ends, default=0)]
        return (Frame(block, _table(_parsed(b"\n".join(_DATA.findall(block))))) for block in blocks if block)


class AwsEventStream(Framing):
    """Bedrock's: each message has its lengths and a checksum, headers, a payload and another checksum."""

    def _frames(self, seen: int, is_end: bool) -> Iterator[Frame]:
        while len(self._held) >= _PRELUDE.size:
            length, header_length, _ = _PRELUDE.unpack_from(self._held)
            if not _PRELUDE.size < length <= len(self._held):
                return
            raw, start = bytes(self._held[:length]), _PRELUDE.size + header_length
            del self._held[:length]
            payload = _table(_parsed(raw[start:-4]))
            if failure := _EXCEPTION.search(raw[:start]):
                yield Frame(raw, {"type": "error", "error": {"type": failure[1].decode(), **payload}})
            with suppress(*MISSHAPEN):
                yield Frame(raw, _table(_parsed(base64.b64decode(payload["bytes"]))))


def framing_for(content_type: str, *, is_stream: bool) -> Framing:
    if "amazon.eventstream" in content_type:
        return AwsEventStream()
    # ChatGPT's service names no type for its streams.
    return ServerSentEvents() if "event-stream" in content_type or (is_stream and not content_type) else Framing()


def _parsed(content: bytes) -> object:
    with suppress(*MISSHAPEN):
        return json.loads(content.decode(errors="replace"), parse_constant=str)
    return None


def _table(value: object) -> Json:
    return value if isinstance(value, dict) else {}
