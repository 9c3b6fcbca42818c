"""Stands in for Opik: keeps what it is sent by id, and refuses what the SDK's own models do not allow."""

import gzip
import json
import threading
import uuid
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REQUEST_LIMIT = 4_000_000
BATCHES = {
    "PUT datasets/items": ("items", "DatasetItemWrite"),
    "POST traces/batch": ("traces", "TraceWrite"),
    "POST spans/batch": ("spans", "SpanWrite"),
    "POST experiments/items": ("experiment_items", "ExperimentItem"),
    "PUT traces/feedback-scores": ("scores", "FeedbackScoreBatchItem"),
}


class OpikServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/api"
        self.requests, self.stored, self.closing = [], defaultdict(dict), threading.Event()
        self.fault = lambda route: None
        """Gives a status to answer with, "stall" or "trickle"."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def all(self, kind):
        return list(self.stored[kind].values())

    def scores(self, trace):
        return {name: score for (owner, name), score in self.stored["scores"].items() if owner == trace["id"]}

    def answer(self, route, body):
        stored = self.stored
        if route in BATCHES:
            kind, model = BATCHES[route]
            assert 0 < len(body[kind]) <= 1000
            for item in body[kind]:
                validate(model, item)
                stored[kind][(item["id"], item["name"]) if kind == "scores" else item["id"]] = item
            return 204, None
        if route == "POST datasets/retrieve":
            found = stored["datasets"].get(body["dataset_name"])
            return (200, found) if found else (404, {})
        if route == "POST datasets":
            stored["datasets"][body["name"]] = {**body, "id": str(uuid.uuid4())}
            return 201, None
        if route == "POST experiments":
            validate("Experiment", body)
            assert body["dataset_name"] in stored["datasets"]
            return (201, None) if stored["experiments"].setdefault(body["id"], body) is body else (409, {})
        trace = stored["traces"].get(route.split("/")[1])
        if trace and route.endswith("/feedback-scores/delete"):
            del stored["scores"][trace["id"], body["name"]]
            return 204, None
        return (200, {**trace, "feedback_scores": list(self.scores(trace).values())}) if trace else (404, {})


def validate(model, item):
    from opik.rest_api import types

    parsed = getattr(types, model).model_validate(item)
    assert not parsed.model_extra, f"{model} has no {list(parsed.model_extra)}"
    assert uuid.UUID(item["id"]).version == 7


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        server, raw = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        raw = gzip.decompress(raw) if self.headers.get("Content-Encoding") == "gzip" else raw
        route = f"{self.command} {self.path.partition('?')[0].removeprefix('/api/v1/private/')}"
        server.requests.append((route, self.headers))
        fault = server.fault(route) or (413 if len(raw) > REQUEST_LIMIT else None)
        if fault in {"stall", "trickle"}:
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n" if fault == "trickle" else b"")
                while not server.closing.wait(0.1):
                    self.wfile.write(b" " if fault == "trickle" else b"")
            return
        try:
            refusal = {"message": f"refused {self.headers['Authorization']}"}
            status, answer = (fault, refusal) if fault else server.answer(route, json.loads(raw or "{}"))
        except (AssertionError, ValueError) as error:
            status, answer = 422, {"message": repr(error)}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"" if answer is None else json.dumps(answer).encode())

    do_GET = do_POST = do_PUT = handle_request

    def log_message(self, *_):
        pass
