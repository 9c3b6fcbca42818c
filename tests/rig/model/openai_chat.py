"""OpenAI chat completions, as aider, OpenCode, pi and Copilot CLI call it."""

import json
import re
import time

from .replies import Call, Fail, MaxTokens, Mcp, Refuse, Say, Shell, Usage, UseSkill
from .wire import as_events, as_json, new_id, text_of

ROUTE = re.compile(r"/chat/completions$")
USAGE = Usage(input=1000, cached=700, output=50)

ERRORS = {
    400: ("invalid_request_error", None, "Invalid request."),
    401: ("invalid_request_error", "invalid_api_key", "Incorrect API key provided."),
    403: ("invalid_request_error", "model_not_found", "Your project does not have access to this model."),
    404: ("invalid_request_error", "model_not_found", "The model does not exist or you do not have access to it."),
    429: ("requests", "rate_limit_exceeded", "Rate limit reached for requests."),
    500: ("server_error", None, "The server had an error while processing your request. Sorry about that!"),
}


def conversation(body, said):
    return [(_by_model(message, said), message) for message in body["messages"]]


def tool_call(request, reply):
    """Like a model, it goes by the tools that the request offers."""
    offered = {tool["function"]["name"]: tool["function"] for tool in request.body["tools"] if "function" in tool}
    match reply:
        case Shell(command):
            described = "description" in offered["bash"]["parameters"]["properties"]
            return Call("bash", {"command": command} | ({"description": "Run it"} if described else {}))
        case Mcp(server, tool, arguments) if "codemode" in offered:
            name = re.sub(r"\W", "_", f"mcp__{server}__{tool}")
            return Call("codemode", {"code": f"return await tools.{name}({json.dumps(arguments)})"})
        case Mcp(server, tool, arguments):
            pattern = re.sub(r"\W", ".", f"{server} {tool}")
            return Call(next((name for name in offered if re.fullmatch(pattern, name)), tool), arguments)
        case UseSkill(name) if "skill" in offered:
            return Call("skill", {offered["skill"]["parameters"]["required"][0]: name})
        case UseSkill(name):
            listed = re.search(rf"<name>{re.escape(name)}</name>.*?<location>(.+?)<", request.text, re.DOTALL)
            return Call("read", {"path": listed[1] if listed else f"No skill named {name} was offered."})
    raise TypeError(f"not a reply: {reply!r}")


def answer(request, reply, usage):
    if isinstance(reply, Say):
        kind = "refusal" if isinstance(reply, Refuse) and not reply.stop_reason else "content"
        message = {"role": "assistant", "content": None, kind: reply.text}
        finish_reason = reply.stop_reason or ("length" if isinstance(reply, MaxTokens) else "stop")
        first, *rest = reply.split(reply.text)
        deltas = [message | {kind: first}, *({kind: piece} for piece in rest)]
    else:
        function = {"name": reply.name, "arguments": json.dumps(reply.arguments)}
        call = {"index": 0, "id": new_id("call_"), "type": "function", "function": function}
        message, finish_reason = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
        first, *rest = reply.split(function["arguments"])
        deltas = [
            message | {"tool_calls": [call | {"function": function | {"arguments": first}}]},
            *({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]} for piece in rest),
        ]
    head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": reply.model or request.model}
    tokens = {
        "prompt_tokens": usage.input,
        "prompt_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write},
        "completion_tokens": usage.output,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.input + usage.output,
    }
    if not request.body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return as_json(head | {"object": "chat.completion", "choices": [choice], "usage": tokens})
    head |= {"object": "chat.completion.chunk"}
    chunks = [
        *(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas),
        head | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]},
    ]
    # As in the real API, a stream reports usage only on request.
    if request.body.get("stream_options", {}).get("include_usage"):
        chunks.append(head | {"choices": [], "usage": tokens})
    return as_events([*chunks, "[DONE]"])


def billed_midway(usage):
    return None


def error(request, status):
    return failure(status, *ERRORS.get(status, ERRORS[400 if status < 500 else 500]))


def trouble(request, case, seconds):
    if case == "overflow":
        message = (
            "This model's maximum context length is 128000 tokens. However, your messages resulted in 140000 tokens. "
            "Please reduce the length of the messages."
        )
        return failure(400, "invalid_request_error", "context_length_exceeded", message, "messages")
    if case == "no_credit":
        message = "You exceeded your current quota, please check your plan and billing details."
        return failure(429, "insufficient_quota", "insufficient_quota", message)
    if case == "rate_limit":
        message = f"Rate limit reached for {request.model} on tokens per min (TPM). Please try again in {seconds}s."
        return Fail(429, {"retry-after": seconds}, failure(429, "tokens", "rate_limit_exceeded", message).body)
    limit = {"type": "usage_limit_reached", "message": "The usage limit has been reached", "plan_type": "plus"}
    return Fail(429, body={"error": limit | {"resets_at": int(time.time()) + seconds, "resets_in_seconds": seconds}})


def error_stream(request, body, started):
    return as_events([body])


def failure(status, kind, code, message, param=None):
    return Fail(status, body={"error": {"message": message, "type": kind, "param": param, "code": code}})


def _by_model(message, said):
    # aider pads its prompt with assistant turns of its own, such as "Ok.", which must not advance the script.
    is_ours = "tool_calls" in message or text_of(message.get("content")).strip() in said
    return message["role"] == "assistant" and is_ours
