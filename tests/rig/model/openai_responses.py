"""OpenAI Responses, as Codex calls it.

Most Codex models use code mode: one `exec` tool takes JavaScript, which calls the others. The rest get classic tools.
"""

import json
import re
import shlex
import time
from dataclasses import replace

from . import openai_chat
from .replies import Call, MaxTokens, Mcp, Refuse, Say, Shell, Usage, UseSkill
from .wire import as_events, as_json, new_id

ROUTE = re.compile(r"/responses$")
USAGE = Usage(input=1000, cached=700, output=50, reasoning=20)

error = openai_chat.error
billed_midway = openai_chat.billed_midway


def conversation(body, said):
    items = [item for item in _input(body) if item.get("type") != "additional_tools"]
    return [(False, body.get("instructions")), *((_by_model(item), item) for item in items)]


def tool_call(request, reply):
    match reply:
        case Shell(command):
            # By default the call returns after 10 s, with the command still running.
            return Call("exec_command", {"cmd": command, "yield_time_ms": 30_000})
        case Mcp(server, tool, arguments):
            server, tool = (re.sub(r"\W", "_", name) for name in (server, tool))
            separator = "__" if "exec" in _offered(request) else "."
            return Call(f"mcp__{server}{separator}{tool}", arguments)
        case UseSkill(name):
            path = _skill_path(request, name)
            command = ["cat", path] if path else ["echo", f"No skill named {name} was offered."]
            return tool_call(request, Shell(shlex.join(command)))
    raise TypeError(f"not a reply: {reply!r}")


def answer(request, reply, usage):
    item = _message(reply) if isinstance(reply, Say) else _call(request, reply)
    cut_short = "max_output_tokens" if isinstance(reply, MaxTokens) else getattr(reply, "stop_reason", None)
    response = _started(reply.model or request.model) | {
        "status": "incomplete" if cut_short else "completed",
        "incomplete_details": {"reason": cut_short} if cut_short else None,
        "output": [item],
        "usage": {
            "input_tokens": usage.input,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.input + usage.output,
        },
    }
    if not request.body.get("stream"):
        return as_json(response)
    events = [
        _created(response),
        *(event | {"output_index": 0} for event in _item_events(item, reply)),
        {"type": f"response.{response['status']}", "response": response},
    ]
    return as_events(event | {"sequence_number": number} for number, event in enumerate(events))


def trouble(request, case, seconds):
    if case != "overflow":
        return openai_chat.trouble(request, case, seconds)
    message = "Your input exceeds the context window of this model. Please adjust your input and try again."
    failure = openai_chat.failure(400, "invalid_request_error", "context_length_exceeded", message, "input")
    return replace(failure, in_stream=True)


def error_stream(request, body, started):
    response, said = _started(request.model), body["error"]
    failed = response | {
        "status": "failed",
        "error": {"code": said.get("code") or said["type"], "message": said["message"]},
    }
    events = [{"type": "response.failed", "response": failed}]
    return as_events(events if started else [_created(response), *events])


def _started(model):
    response = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
    return response | {"status": "in_progress", "error": None, "output": [], "usage": None}


def _created(response):
    nothing_yet = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    return {"type": "response.created", "response": response | nothing_yet}


def _item_events(item, reply):
    if item["type"] == "message":
        [part] = item["content"]
        key = "text" if "text" in part else "refusal"
        empty = {"content": []}
        events = [
            {"type": "response.content_part.added", "part": part | {key: ""}},
            *_deltas(part["type"], key, part[key], reply),
            {"type": "response.content_part.done", "part": part},
        ]
        events = [event | {"content_index": 0} for event in events]
    elif item["type"] == "tool_search_call":
        empty, events = {}, []
    else:
        key = "input" if "input" in item else "arguments"
        empty, events = {key: ""}, _deltas(f"{item['type']}_{key}", key, item[key], reply)
    return [
        {"type": "response.output_item.added", "item": item | empty | {"status": "in_progress"}},
        *(event | {"item_id": item["id"]} for event in events),
        {"type": "response.output_item.done", "item": item},
    ]


def _deltas(name, key, text, reply):
    deltas = [{"type": f"response.{name}.delta", "delta": piece} for piece in reply.split(text)]
    return [*deltas, {"type": f"response.{name}.done", key: text}]


def _input(body):
    return [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]


def _by_model(item):
    return item.get("role") == "assistant" or item.get("type", "").endswith("_call")


def _message(reply):
    content = [{"type": "output_text", "text": reply.text, "annotations": []}]
    if isinstance(reply, Refuse) and not reply.stop_reason:
        content = [{"type": "refusal", "refusal": reply.text}]
    return {"type": "message", "id": new_id("msg_"), "role": "assistant", "status": "completed", "content": content}


def _call(request, call):
    """`call.name` is `tool` or `namespace.tool`. In code mode, a tool that is not on offer is called through `exec`."""
    offered = _offered(request)
    if call.name not in offered and "exec" in offered:
        return _call(request, Call("exec", f"text(await tools.{call.name}({json.dumps(call.arguments)}));"))
    item = {"call_id": new_id("call_"), "status": "completed"}
    if call.name == "tool_search":
        return item | {
            "type": "tool_search_call",
            "id": new_id("tsc_"),
            "execution": "client",
            "arguments": call.arguments,
        }
    namespace, _, name = offered.get(call.name, call.name).rpartition(".")
    item |= {"name": name} | ({"namespace": namespace} if namespace else {})
    if isinstance(call.arguments, str):
        return item | {"type": "custom_tool_call", "id": new_id("ctc_"), "input": call.arguments}
    return item | {"type": "function_call", "id": new_id("fc_"), "arguments": json.dumps(call.arguments)}


def _offered(request):
    """The full name of each tool on offer, by its short and its full name."""
    names = {}
    for holder in (request.body, *_input(request.body)):
        for tool in holder.get("tools") or []:
            for inner in tool.get("tools", []):
                full = f"{tool['name']}.{inner['name']}"
                names |= {inner["name"]: full, full: full}
            if "tools" not in tool:
                name = tool.get("name", tool["type"])
                names[name] = name
    return names


def _skill_path(request, name):
    listed = re.search(rf"^- {re.escape(name)}: .*\(file: (.+)\)$", request.text, re.MULTILINE)
    if not listed:
        return None
    # A path may start with the alias of a root: "r1/tidy/SKILL.md".
    roots = dict(re.findall(r"^- `(r\d+)` = `(.+)`$", request.text, re.MULTILINE))
    alias, _, rest = listed[1].partition("/")
    return f"{roots.get(alias, alias)}/{rest}"
