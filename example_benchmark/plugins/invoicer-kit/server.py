"""An MCP server with one tool. It speaks JSON-RPC on stdin and stdout, one message to a line."""

import json
import sys
from collections import Counter

FIELDS = ("quantity", "unit_cents", "tax_percent")
LINE = {"type": "object", "properties": {name: {"type": "integer"} for name in FIELDS}, "required": FIELDS}
TOOL = {
    "name": "invoice_totals",
    "description": "The net, tax and total of an invoice, in cents. Tax is rounded half up, once for each rate.",
    "inputSchema": {"type": "object", "properties": {"lines": {"type": "array", "items": LINE}}, "required": ["lines"]},
}


def invoice_totals(lines):
    by_rate = Counter()
    for line in lines:
        by_rate[line["tax_percent"]] += line["quantity"] * line["unit_cents"]
    net = sum(by_rate.values())
    tax = sum((cents * rate + 50) // 100 for rate, cents in by_rate.items())
    return f"net {net}, tax {tax}, total {net + tax}"


def call_tool(params):
    if params.get("name") != TOOL["name"]:
        return {"error": {"code": -32602, "message": f"The only tool is {TOOL['name']}"}}
    try:
        text, failed = invoice_totals(params["arguments"]["lines"]), False
    except (KeyError, TypeError):
        text, failed = f"Give lines, each with the integers {', '.join(FIELDS)}", True
    return {"result": {"content": [{"type": "text", "text": text}], "isError": failed}}


def answer(method, params):
    if method == "initialize":
        about = {"name": "calculator", "version": "1.0.0"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}}
    if method == "tools/list":
        return {"result": {"tools": [TOOL]}}
    if method == "tools/call":
        return call_tool(params)
    if method == "ping":
        return {"result": {}}
    return {"error": {"code": -32601, "message": f"Unknown method {method}"}}


if __name__ == "__main__":
    for request in map(json.loads, filter(str.strip, sys.stdin)):
        if "id" in request:
            response = answer(request.get("method"), request.get("params", {}))
            sys.stdout.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], **response}) + "\n")
            sys.stdout.flush()
