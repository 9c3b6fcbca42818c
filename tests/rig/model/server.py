"""The choice of reply, and the record of what was asked and billed.

A protocol is a module with:

    ROUTE                           a pattern for the path, which may capture `model`
    USAGE                           what a reply bills by default
    conversation(body, said)        (by the model?, message) pairs; `said` holds every text this server has sent
    tool_call(request, reply)       a Shell, Mcp or UseSkill as a Call
    answer(request, reply, usage)   the response to a Say or Call
    billed_midway(usage)            what a stream has reported, and so bills, when it ends halfway; or None
    error(request, status)          the API's usual Fail for that status
    trouble(request, case, seconds) a Trouble as a Fail
    error_stream(request, body, started)    the events that report an error's body in a stream
"""

import json
import threading
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from urllib.parse import unquote, urlsplit

from . import anthropic, gemini, openai_chat, openai_responses
from .company_proxy import company_proxy
from .connections import Handler, listening
from .replies import Bill, Break, Call, Fail, Say, Stall, Trouble
from .wire import Request, Response, as_json, text_of

PROTOCOLS = [anthropic, gemini, openai_chat, openai_responses]
NOT_FOUND = as_json({"error": {"message": "scripted model: no such route"}}, 404)
NO_WEBSOCKETS = as_json({"error": {"message": "scripted model: use HTTP"}}, 426)


class ScriptedModel:
    """Plays scripts to any number of conversations at once, and records what it was asked and what it billed."""

    def __init__(self, address="127.0.0.1"):
        self._address = address
        self.requests = []
        self.billed = []
        self.others = []  # (method, host, path, headers) of each request that was no call of a model
        self.proxied = []  # what the proxy of as_hosts was asked for, granted or not: "host:port", or a URL
        self.key = None  # if set, a call that carries any other gets 401
        self.compresses = False  # gzip for a client that accepts it, streams included
        self.respond = None  # callable(request) -> a reply, or None to follow the script
        self._default = ()
        self._marked = {}
        self._failures = []
        self._said = set()
        self._errors = []
        self._lock = threading.Lock()
        self.stopped = threading.Event()
        self._servers = ExitStack()

    def __enter__(self):
        self.url = self._servers.enter_context(listening(Handler, self._address, model=self))
        return self

    def __exit__(self, kind, error, traceback):
        self.stopped.set()
        self._servers.close()
        if self._errors:
            raise self._errors[0]

    def as_hosts(self, *hosts):
        """Variables under which a client on this machine finds this model at https://HOST, and no other HTTPS host."""
        return self._servers.enter_context(company_proxy(self, hosts))

    def script(self, *replies, when=None):
        """Give reply N to a conversation that holds N assistant turns, and "Done." past the end.

        With `when`, only to conversations whose opening contains that marker. If several match, the last set wins.
        """
        if when is None:
            self._default = replies
        else:
            self._marked = {marker: old for marker, old in self._marked.items() if marker != when} | {when: replies}

    def fail_first(self, n, status, headers=None):
        """Fail the next `n` requests, whatever the script says. `status` may also be a reply, such as OVERFLOW."""
        with self._lock:
            self._failures = [Fail(status, headers) if isinstance(status, int) else status] * n

    def total(self, field):
        return sum(getattr(bill, field) for bill in self.billed)

    def serve(self, method, path, headers, content):
        """The response to a request, or None to drop the connection."""
        host = headers.get("host", "")
        for protocol in PROTOCOLS:
            if method == "POST" and (route := protocol.ROUTE.search(unquote(urlsplit(path).path))):
                try:
                    body = json.loads(content)
                    model = route.groupdict().get("model") or body["model"]
                    turn, opening = _progress(protocol.conversation(body, self._said))
                    return self._play(protocol, Request(host, path, headers, body, model, time.time(), turn, opening))
                except Exception as error:
                    # A CLI would retry a dropped connection for minutes and hide the cause. __exit__ raises it.
                    self._errors.append(error)
                    return as_json({"error": {"message": f"scripted model: {error!r}"}}, 400)
        self.others.append((method, host, path, headers))
        return NO_WEBSOCKETS if headers.get("upgrade", "").lower() == "websocket" else NOT_FOUND

    def _choose(self, request):
        with self._lock:
            self.requests.append(request)
            if self.key and request.keys != {self.key}:
                return Fail(401)
            if self._failures:
                return self._failures.pop()
        if self.respond and (reply := self.respond(request)):
            return reply
        if gemini.is_routing(request):
            return gemini.ROUTING_ANSWER
        marked = [replies for marker, replies in self._marked.items() if marker in request.opening]
        replies = marked[-1] if marked else self._default
        return replies[request.turn] if request.turn < len(replies) else Say("Done.")

    def _play(self, protocol, request):
        reply = self._choose(request)
        if self.stopped.wait(None if isinstance(reply, Stall) else reply.delay) or isinstance(reply, Break):
            return None
        if isinstance(reply, Fail | Trouble):
            return _failure(protocol, request, reply)
        usage = reply.usage or protocol.USAGE
        if isinstance(reply, Say):
            self._said.add(reply.text.strip())
        elif not isinstance(reply, Call):
            call = protocol.tool_call(request, reply)
            reply = replace(call, **{name: getattr(reply, name) for name in ("model", "trickle", "deltas", "midway")})
        response = replace(protocol.answer(request, reply, usage), seconds=reply.trickle)
        if reply.midway and not request.streams:
            raise TypeError(f"only a stream can end midway: {reply!r}")
        if reply.midway:
            response, usage = _first_half(protocol, request, response, reply.midway), protocol.billed_midway(usage)
        if usage:
            self.billed.append(Bill(model=reply.model or request.model, **asdict(usage)))
        return response


def _failure(protocol, request, reply, started=False):
    fail = protocol.trouble(request, reply.case, reply.seconds) if isinstance(reply, Trouble) else reply
    usual = protocol.error(request, fail.status)
    body = usual.body if fail.body is None else fail.body
    if started or (request.streams and (reply.in_stream or fail.in_stream)):
        return protocol.error_stream(request, body, started)
    headers = (usual.headers or {}) | (fail.headers or {})
    if isinstance(body, str):
        return Response(body.encode(), {"content-type": "text/html"} | headers, fail.status)
    return as_json(body, fail.status, headers)


def _first_half(protocol, request, response, ending):
    half = response.content[: len(response.content) // 2]
    if isinstance(ending, Break | Stall):
        return replace(response, content=half, then=ending)
    return replace(response, content=half + _failure(protocol, request, ending, started=True).content)


def _progress(conversation):
    """How many turns the model has had, and the text before the first."""
    speakers = [by_model for by_model, _ in conversation]
    # One turn can be several messages in a row.
    starts = [i for i, by_model in enumerate(speakers) if by_model and (i == 0 or not speakers[i - 1])]
    opening = [message for _, message in conversation[: min(starts, default=None)]]
    return len(starts), text_of(opening)
