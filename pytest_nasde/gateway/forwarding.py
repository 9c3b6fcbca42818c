"""Carries each request to the model's service with the real key, and reads the reply as it passes."""

import gzip
import io
import json
import random
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

import urllib3

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.gateway.credentials import Placeholders
from pytest_nasde.gateway.faults import LONGEST_WAIT_SEC, Trouble, trouble_of
from pytest_nasde.gateway.limits import Limits
from pytest_nasde.gateway.server import MAX_REQUEST_BYTES, Client, Request
from pytest_nasde.gateway.traffic import DRAIN_SEC, MAX_WAIT_SEC, WITHOUT_IT, Exchange, Traffic, same_model
from pytest_nasde.gateway.upstream import Upstream
from pytest_nasde.gateway.wire import openai_chat
from pytest_nasde.gateway.wire.base import MISSHAPEN, Ask, Json, Reply, strings_in
from pytest_nasde.gateway.wire.framing import Frame, ServerSentEvents, framing_for
from pytest_nasde.gateway.wire.routes import is_free, reply_kind
from pytest_nasde.host.clock import awake_time
from pytest_nasde.results.records import ModelCall

_RETRIES = 8
# Waiting out minutes of an outage pays only when there is paid work to save.
_RETRIES_BEFORE_ANY_ANSWER = 2
_LONGEST_BACK_OFF_SEC = 60
_MAX_ERROR_BYTES = 1_000_000
_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
_BROKEN = (urllib3.exceptions.HTTPError, OSError)


@dataclass(frozen=True)
class _Failure:
    """A try that the client has heard nothing of yet."""

    trouble: Trouble
    headers: list[tuple[str, str]] = field(default_factory=list)
    body: bytes = b""

    def pass_on(self, client: Client) -> None:
        if self.trouble.status:
            client.answer(self.trouble.status, self.headers, self.body)
        else:
            client.refuse(502, self.trouble.message)


@dataclass
class Forwarder:
    traffic: Traffic
    upstream: Upstream
    placeholders: Placeholders
    limits: Limits
    retry_wait_sec: float
    objection: Callable[[Exchange], InfrastructureError | None]
    """Asked before each call. An answer stops the agent."""
    on_spending: Callable[[], None]
    closed: threading.Event = field(default_factory=threading.Event)
    _has_seen_placeholder: bool = False

    def handle(self, request: Request, client: Client) -> None:
        credentials = "\n".join([request.target, *(value for _, value in request.headers)])
        has_placeholder, kind = self.placeholders.are_in(credentials), reply_kind(request.method, request.path)
        try:
            if not self.placeholders.may_go(credentials, request.origin):
                client.refuse(401, "this placeholder is for another trial, or for another service")
            elif kind:
                # The agent may be working on a program that calls the same API with a key of its own.
                has_other = any(map(request.header, _CREDENTIAL_HEADERS)) or "key=" in request.target
                self._has_seen_placeholder |= has_placeholder
                self._call(request, client, kind, is_ours=has_placeholder or not (self.placeholders and has_other))
            elif has_placeholder and not is_free(request.method, request.path):
                self.traffic.note_refused(f"{request.method} {request.path}"[:200])
                client.refuse(403, "the placeholder works only for calls to a model")
            elif isinstance(answer := self._send(request), _Failure):
                answer.pass_on(client)
            else:
                self._relay(answer, client)
        except Exception as error:
            if not self.closed.is_set():
                own = InfrastructureError(Fault.CRASH, f"the gateway failed: {error!r}")
                self.traffic.stop(error if isinstance(error, InfrastructureError) else own)

    def _call(self, request: Request, client: Client, kind: type[Reply], *, is_ours: bool) -> None:
        body, ask = _read(request, kind)
        self._make_up_for_last_call()
        # An agent that never sends its placeholder has a key of its own written in, as is usual for a local model.
        is_judged = is_ours or not self._has_seen_placeholder
        exchange = self.traffic.begin(ask, is_ours=is_judged, named=self.limits.model)
        try:
            if self.traffic.main[:1] == [exchange]:
                exchange.text = "\n".join(strings_in(body))
            if body.get("background") is True:
                # Its reply and its usage would come by another request.
                unmetered = f"the gateway cannot meter a response in background mode; {WITHOUT_IT}"
                self.traffic.stop(InfrastructureError(Fault.SETUP, unmetered))
            if fault := self.traffic.halt or self.objection(exchange):
                self.traffic.stop(fault)
                client.refuse(400, "the trial has been stopped")
                return
            metered = _asking_for_usage(request, body) if kind is openai_chat.Completion else None
            del body
            answer = self._persist(metered or request, client, exchange)
            if metered and isinstance(answer, _Failure) and b"stream_options" in answer.body:
                metered, answer = None, self._persist(request, client, exchange)
            if isinstance(answer, _Failure):
                self._stop_if_hopeless(exchange, is_ours=is_ours, has_retried=not client.is_gone)
                answer.pass_on(client)
            elif answer:
                exchange.reply = kind(usage=dict(ask.usage))
                self._meter(answer, client, exchange, is_stream=ask.is_stream, hides_usage=bool(metered))
                self._stop_if_hopeless(exchange, is_ours=is_ours, has_retried=False)
        finally:
            try:
                if exchange.reply and exchange.reply.usage:
                    exchange.calls = _billed(exchange, exchange.reply)
                    self.on_spending()
            finally:
                self.traffic.end(exchange)

    def _persist(
        self, request: Request, client: Client, exchange: Exchange
    ) -> urllib3.BaseHTTPResponse | _Failure | None:
        """Tries again what passes, with the agent's clock stopped. None if the client left before the first try."""
        failure, wait, retries = None, 0.0, 0
        while self._wait(wait, client, exchange):
            exchange.sent_at, exchange.trouble, exchange.is_sent = awake_time(), None, True
            if not isinstance(answer := self._send(request), _Failure):
                return answer
            if self.closed.is_set():
                return None
            failure, trouble = answer, answer.trouble
            exchange.trouble = trouble
            if not (trouble.passes and exchange.is_judged):
                break
            self.traffic.give_back(exchange, exchange.sent_at)
            back_off = min(self.retry_wait_sec * 2**retries, _LONGEST_BACK_OFF_SEC) * random.uniform(0.75, 1.25)
            wait = min(trouble.wait_sec or back_off, LONGEST_WAIT_SEC)
            if trouble.cause == "rate_limit":
                self.limits.back_off(exchange.model, wait)
            is_worth_it = trouble.cause == "rate_limit" or self.traffic.has_answers
            if (retries := retries + 1) > (_RETRIES if is_worth_it else _RETRIES_BEFORE_ANY_ANSWER):
                break
        return failure

    def _wait(self, seconds: float, client: Client, exchange: Exchange) -> bool:
        """Also for as long as another trial was told to. False if there is no point in going on."""
        shared = self.limits.wait_sec(exchange.model) if exchange.is_judged else 0
        if not (seconds or shared):
            return not self.closed.is_set()
        exchange.trouble = exchange.trouble or Trouble("rate_limit", "it has told this run to wait", 429)
        # Workers that waited together must not all come back at once.
        began = awake_time()
        until = began + max(seconds, shared * 1.01 + random.uniform(0, min(shared / 10, 2)))
        while (left := max(until - awake_time(), self.limits.wait_sec(exchange.model))) > 0:
            if self.traffic.waited_sec > MAX_WAIT_SEC:
                self.traffic.stop(exchange.trouble.fault())
            if self.closed.wait(min(left, 0.1)) or self.traffic.halt or client.is_gone:
                return False
            self.traffic.give_back(exchange, began)
        return True

    def _make_up_for_last_call(self) -> None:
        """A reply that broke off is tried again by the agent itself, after a wait of its own."""
        for last in self.traffic.main[-1:]:
            if last.reply and last.trouble and last.trouble.passes and last is self.traffic.exchanges[-1]:
                lost = last.silent_since - last.sent_at + min(awake_time() - last.silent_since, _LONGEST_BACK_OFF_SEC)
                self.traffic.give_back(last, awake_time() - lost)
                if self.traffic.waited_sec > MAX_WAIT_SEC:
                    self.traffic.stop(last.trouble.fault())

    def _stop_if_hopeless(self, exchange: Exchange, *, is_ours: bool, has_retried: bool) -> None:
        if not ((trouble := exchange.trouble) and exchange.is_judged):
            return
        is_main = exchange in self.traffic.main
        # A CLI may try a small model first, and do without it.
        is_needed = is_main and bool(exchange.tools or exchange.is_named or not self.limits.model)
        if is_ours and trouble.cause in {"login", "forbidden", "quota"} and (is_needed or not trouble.is_one_models):
            about = f"{exchange.model}: " if trouble.is_one_models else ""
            fault = replace(trouble, message=about + trouble.message).fault()
            self.limits.stop(fault, whole_login=not trouble.is_one_models)
            self.traffic.stop(fault)
        elif trouble.cause == "untrusted" or (is_main and has_retried and trouble.passes):
            self.traffic.stop(trouble.fault())

    def _send(self, request: Request) -> urllib3.BaseHTTPResponse | _Failure:
        headers = [(name, self.placeholders.reveal(name, value)) for name, value in request.headers]
        target = self.placeholders.reveal_in_target(request.target)
        try:
            response = self.upstream.send(request.method, request.origin, target, headers, request.body)
            if response.status < 300:
                return response
            with response:
                body = self.placeholders.hide(response.read(_MAX_ERROR_BYTES, decode_content=True))
        except _BROKEN as error:
            return _Failure(self._broken(error, request.origin))
        kept = [own for own in self._headers(response) if own[0].lower() != "content-encoding"]
        lowered = {name.lower(): value for name, value in kept}
        return _Failure(trouble_of(response.status, lowered, body.decode(errors="replace")), kept, body)

    def _relay(self, response: urllib3.BaseHTTPResponse, client: Client) -> None:
        with suppress(*_BROKEN), response:
            client.begin(response.status, self._headers(response))
            while not client.is_gone and (data := response.read1(65_536)):
                client.write(data)
            client.end()

    def _meter(
        self,
        response: urllib3.BaseHTTPResponse,
        client: Client,
        exchange: Exchange,
        *,
        is_stream: bool,
        hides_usage: bool,
    ) -> None:
        reply, gone_since = exchange.reply, None
        assert reply
        framing = framing_for(response.headers.get("content-type", ""), is_stream=is_stream)
        by_event = isinstance(framing, ServerSentEvents)
        dropped = {"content-encoding", "content-length"} if by_event or "content-encoding" in response.headers else ()
        exchange.heard_at = awake_time()
        client.begin(response.status, [own for own in self._headers(response) if own[0].lower() not in dropped])
        try:
            with response:
                while True:
                    data = response.read1(65_536, decode_content=True)
                    frames = list(framing.feed(data))
                    # A router sends comments and blanks while the service behind it hangs.
                    if any(frame.event for frame in frames) if by_event else data.strip():
                        exchange.heard_at = awake_time()
                    passed = b"".join(self._taken(frame, reply, hides_usage) for frame in frames)
                    client.write(passed if by_event else data)
                    if not data:
                        break
                    if client.is_gone and awake_time() - (gone_since := gone_since or awake_time()) > DRAIN_SEC:
                        return
            client.end()
            broken = Trouble("outage", "its reply broke off, or was in no form that its API has", response.status)
        except _BROKEN as error:
            broken = self._broken(error, "its reply broke off")
        if reply.error:
            said = self.placeholders.hide(json.dumps(reply.error).encode()).decode()
            exchange.trouble = trouble_of(response.status, {}, said)
        elif not (reply.stop or self.closed.is_set()):
            exchange.trouble = broken

    def _taken(self, frame: Frame, reply: Reply, hides_usage: bool) -> bytes:
        """Reads an event into the reply, and gives what the client is to get of it."""
        if frame.event:
            with suppress(*MISSHAPEN):
                reply.take(frame.event)
        # A client that did not ask for the usage may not expect an event without choices.
        if hides_usage and openai_chat.is_only_usage(frame.event):
            return b""
        return self.placeholders.hide(frame.raw) if reply.error else frame.raw

    def _headers(self, response: urllib3.BaseHTTPResponse) -> list[tuple[str, str]]:
        hide = self.placeholders.hide
        return [(name, hide(value.encode("latin-1")).decode("latin-1")) for name, value in response.headers.items()]

    def _broken(self, error: Exception, about: str) -> Trouble:
        cause: BaseException = error
        # A bare ValueError is the library failing to parse the end of a stream.
        while (inner := cause.__cause__ or cause.__context__) and type(inner) is not ValueError:
            cause = inner
        message = self.placeholders.hide(f"{about}: {cause}".encode(errors="replace")).decode()
        return Trouble("untrusted" if "CERTIFICATE_VERIFY_FAILED" in message else "outage", message)


def _read(request: Request, kind: type[Reply]) -> tuple[Json, Ask]:
    """A request that we cannot read is the service's to refuse."""
    body: Json = {}
    with suppress(OSError, EOFError, *MISSHAPEN):
        body = dict(json.loads(_decoded(request)))
        return body, kind.ask(request.path, body)
    return body, Ask(str(body.get("model") or ""), bool(body.get("stream")))


def _decoded(request: Request) -> bytes:
    match request.header("content-encoding").lower():
        case "gzip":
            return gzip.GzipFile(fileobj=io.BytesIO(request.body)).read(MAX_REQUEST_BYTES)
        case "zstd":
            import zstandard

            with suppress(zstandard.ZstdError):
                parts = zstandard.ZstdDecompressor().read_to_iter(request.body, write_size=1_000_000)
                return b"".join(islice(parts, MAX_REQUEST_BYTES // 1_000_000))
    return request.body


def _asking_for_usage(request: Request, body: Json) -> Request | None:
    if request.header("content-encoding") or request.header("authorization").startswith("AWS4"):
        return None
    with suppress(*MISSHAPEN):
        if changed := openai_chat.with_usage(body):
            return replace(request, body=json.dumps(changed).encode())
    return None


def _billed(exchange: Exchange, reply: Reply) -> list[ModelCall]:
    """Under the name that was asked for, if it is the same model: a region in that name can set the price."""
    calls = []
    for name, tokens in reply.usage.items():
        model = name or exchange.answered_by
        if not exchange.model or same_model(model, exchange.model):
            calls.append(ModelCall(model=exchange.model or model, tokens=tokens))
        else:
            calls.append(ModelCall(model=model, tokens=tokens, asked_for=exchange.model))
    return calls
