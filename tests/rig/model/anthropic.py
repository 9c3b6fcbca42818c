"""Anthropic Messages, as Claude Code calls it: directly, through Vertex and through Bedrock."""

import base64
import json
import re
import struct
import time
import zlib
from dataclasses import replace

from .replies import Call, Fail, MaxTokens, Mcp, Refuse, Say, Shell, Usage, UseSkill
from .wire import Response, as_events, as_json, new_id

ROUTE = re.compile(
    r"/v1/messages$"
    r"|/models?/(?!count-tokens)(?P<model>.+)(:rawPredict|:streamRawPredict|/invoke|/invoke-with-response-stream)$"
)
USAGE = Usage(input=1000, cached=700, cache_write=200, output=50)
THINKING = {"type": "thinking", "thinking": "Let me see.", "signature": "c2lnbmVk"}
STOP_REASONS = {Refuse: "refusal", MaxTokens: "max_tokens"}
REFUSAL = {"type": "refusal", "category": None, "explanation": None}

ERRORS = {
    400: ("invalid_request_error", "Invalid request"),
    401: ("authentication_error", "invalid x-api-key"),
    403: ("permission_error", "Your API key does not have permission to use the specified resource."),
    404: ("not_found_error", "The requested resource could not be found."),
    413: ("request_too_large", "Request exceeds the maximum allowed number of bytes."),
    429: ("rate_limit_error", "This request would exceed the rate limit for your organization."),
    500: ("api_error", "Internal server error"),
    529: ("overloaded_error", "Overloaded"),
}
BEDROCK_ERRORS = {
    400: "ValidationException",
    401: "UnrecognizedClientException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}


_THREADS = {}  # by a reply's id, the conversation that it ended


def _whole(body):
    """A request that continues a thread holds only what is new."""
    earlier = _THREADS.get((body.get("thread") or {}).get("previous_message_id"))
    return earlier | {"messages": earlier["messages"] + body["messages"]} if earlier else body


def conversation(body, said):
    body = _whole(body)
    for message in body["messages"]:
        if message["role"] == "assistant" and isinstance(blocks := message["content"], list):
            assert "thinking" not in blocks[-1]["type"], "the final block of an assistant message cannot be thinking"
            assert all(block.get("text", "-").strip() for block in blocks), "text blocks must not be blank"
    return [(False, body.get("system")), *((message["role"] == "assistant", message) for message in body["messages"])]


def tool_call(request, reply):
    match reply:
        case Shell(command):
            return Call("Bash", {"command": command})
        case Mcp(server, tool, arguments):
            return Call(f"mcp__{server}__{tool}", arguments)
        case UseSkill(name):
            return Call("Skill", {"skill": name})
    raise TypeError(f"not a reply: {reply!r}")


def answer(request, reply, usage):
    message = _message(request, reply, usage)
    if "thread" in request.body:
        whole, said = _whole(request.body), {"role": "assistant", "content": message["content"]}
        _THREADS[message["id"]] = whole | {"messages": [*whole["messages"], said]}
    return _stream(request, _events(message, reply)) if request.streams else as_json(message)


def billed_midway(usage):
    return replace(usage, output=1, reasoning=0)


def error(request, status):
    kind, message = ERRORS.get(status, ERRORS[400 if status < 500 else 500])
    if "/invoke" in request.path:
        name = BEDROCK_ERRORS.get(status, "InternalServerException")
        return Fail(status, {"x-amzn-errortype": name}, {"message": message})
    return Fail(status, body=_error_body(kind, message))


def trouble(request, case, seconds):
    if case == "overflow":
        return Fail(
            400, body=_error_body("invalid_request_error", "prompt is too long: 215000 tokens > 200000 maximum")
        )
    if case == "no_credit":
        message = (
            "Your credit balance is too low to access the Anthropic API. "
            "Please go to Plans & Billing to upgrade or purchase credits."
        )
        return Fail(400, body=_error_body("invalid_request_error", message))
    headers = {"retry-after": seconds}
    if case == "rate_limit":
        return Fail(429, headers)
    reset = int(time.time()) + seconds
    window = {"status": "rejected", "reset": reset, "representative-claim": "five_hour"}
    window |= {"5h-status": "rejected", "5h-reset": reset, "5h-utilization": "1.0"}
    headers |= {f"anthropic-ratelimit-unified-{name}": value for name, value in window.items()}
    message = "This request would exceed your account's rate limit. Please try again later."
    return Fail(429, headers, _error_body("rate_limit_error", message))


def error_stream(request, body, started):
    if "/invoke" in request.path:
        frame = _bedrock_frame({b":exception-type": b"modelStreamErrorException", b":message-type": b"exception"}, body)
        return replace(_stream(request, []), content=[frame])
    return as_events([body])


def _error_body(kind, message):
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": new_id("req_")}


def _stream(request, events):
    if "/invoke" not in request.path:
        return as_events(events)
    fields = {b":event-type": b"chunk", b":message-type": b"event"}
    frames = [
        _bedrock_frame(fields, {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}) for event in events
    ]
    return Response(frames, {"content-type": "application/vnd.amazon.eventstream"})


def _message(request, reply, usage):
    if isinstance(reply, Say):
        block = {"type": "text", "text": reply.text}
        stop_reason = reply.stop_reason or STOP_REASONS.get(type(reply), "end_turn")
    else:
        block = {"type": "tool_use", "id": new_id("toolu_"), "name": reply.name, "input": reply.arguments}
        stop_reason = "tool_use"
    return {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": reply.model or request.model,
        "content": [block, *[THINKING] * reply.then_thinks],
        "stop_reason": stop_reason,
        "stop_details": reply.stop_details or (REFUSAL if isinstance(reply, Refuse) else None),
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.input - usage.cached - usage.cache_write,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": usage.cache_write,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        },
    }


def _events(message, reply):
    [block] = message["content"]
    if block["type"] == "text":
        empty, deltas = {"text": ""}, [{"type": "text_delta", "text": piece} for piece in reply.split(block["text"])]
    else:
        pieces = reply.split(json.dumps(block["input"]))
        empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    # As in the real API, the output count is final only in message_delta.
    so_far = {key: count for key, count in message["usage"].items() if "input" in key} | {"output_tokens": 1}
    stop = {key: message[key] for key in ("stop_reason", "stop_details", "stop_sequence")}
    return [
        {"type": "message_start", "message": message | dict.fromkeys(stop) | {"content": [], "usage": so_far}},
        {"type": "content_block_start", "index": 0, "content_block": block | empty},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": message["usage"]},
        {"type": "message_stop"},
    ]


def _bedrock_frame(fields, body):
    """One message of AWS's binary event stream: lengths, checksum, headers, payload, checksum."""
    string_type = 7
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", string_type, len(value)) + value
        for name, value in (fields | {b":content-type": b"application/json"}).items()
    )
    payload = json.dumps(body).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))
