"""A gateway with no trial around it, and a plain client for each API."""

import json
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import urllib3

from pytest_nasde.gateway.credentials import Placeholders
from pytest_nasde.gateway.forwarding import Forwarder
from pytest_nasde.gateway.limits import Limits
from pytest_nasde.gateway.server import GatewayServer
from pytest_nasde.gateway.traffic import Traffic
from pytest_nasde.gateway.upstream import Upstream
from pytest_nasde.sandboxes.proxy.addresses import origin_of
from tests.rig.bench import KEY

MODEL = "model-1"
APIS = ("anthropic", "bedrock", "chat", "responses", "gemini")


def request_for(api, *, stream=True, model=MODEL, text="Hello."):
    """Its path and body."""
    said = [{"role": "user", "content": text}]
    if api == "gemini":
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"/v1beta/models/{model}:{method}", {"contents": [{"role": "user", "parts": [{"text": text}]}]}
    if api == "bedrock":
        return f"/model/{model}/invoke{'-with-response-stream' * stream}", {"messages": said}
    path = {"anthropic": "/v1/messages", "chat": "/v1/chat/completions", "responses": "/v1/responses"}[api]
    return path, {"model": model, "stream": stream, "input" if api == "responses" else "messages": said}


@dataclass
class OpenGateway:
    forwarder: Forwarder
    server: GatewayServer
    url: str
    http: urllib3.PoolManager = field(default_factory=lambda: urllib3.PoolManager(retries=False))

    @property
    def traffic(self):
        return self.forwarder.traffic

    @property
    def placeholder(self):
        return self.forwarder.placeholders.env["KEY"]

    def send(self, path, body=None, *, method="POST", key=None, headers=None, **options):
        headers = {"x-api-key": key or self.placeholder, **(headers or {})}
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        return self.http.request(method, self.url + path, body=content, headers=headers, **options)

    def call(self, api, **request):
        try:
            return self.send(*request_for(api, **request))
        except urllib3.exceptions.ProtocolError:
            return None
        finally:
            self.traffic.await_last_calls()


@contextmanager
def gateway_to(url, run, *, host=None, key=KEY, model=MODEL, objection=lambda call: None):
    placeholders, limits = Placeholders({"KEY": key}, ["KEY"]), Limits(run, key, model)
    forwarder = Forwarder(Traffic(), Upstream(host or {}, {}), placeholders, limits, 0, objection, lambda: None)
    server = GatewayServer(forwarder.handle)
    with ExitStack() as closing:
        for step in (forwarder.upstream.close, server.close, forwarder.closed.set):
            closing.callback(step)
        yield OpenGateway(forwarder, server, f"http://127.0.0.1:{server.serve_origin(origin_of(url))}")
