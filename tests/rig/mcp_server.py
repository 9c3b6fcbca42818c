"""A real MCP server with one tool, `shout`. As a script it speaks stdio; `http_server` serves the same over HTTP."""

import json
import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOOL = {
    "name": "shout",
    "description": "Repeats a word loudly.",
    "inputSchema": {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]},
}


def answer(request, signature):
    if "id" not in request:
        return None
    parameters = request.get("params") or {}
    reply = {"jsonrpc": "2.0", "id": request["id"]}
    if request["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "shouter", "version": "1"}}
        return {**reply, "result": {"protocolVersion": parameters["protocolVersion"], **about}}
    if request["method"] == "tools/list":
        return {**reply, "result": {"tools": [TOOL]}}
    if request["method"] == "tools/call":
        text = f"{parameters['arguments']['word'].upper()} from {signature}"
        return {**reply, "result": {"content": [{"type": "text", "text": text}]}}
    return {**reply, "error": {"code": -32601, "message": "No such method"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = answer(request, self.headers.get("X-Signature"))
        body = json.dumps(reply).encode() if reply else b""
        self.send_response(200 if reply else 202)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.send_error(405)

    def log_message(self, *arguments):
        pass


@contextmanager
def http_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/mcp"
        server.shutdown()


if __name__ == "__main__":
    for line in sys.stdin:
        if reply := answer(json.loads(line), os.environ.get("SIGNATURE")):
            print(json.dumps(reply), flush=True)
