"""Gemini generateContent, as Gemini CLI calls it."""

import re

from .replies import Call, Mcp, Say, Shell, Usage, UseSkill
from .wire import as_events, as_json, new_id

ROUTE = re.compile(r"/models/(?P<model>.+):(generateContent|streamGenerateContent)$")
USAGE = Usage(input=1000, cached=700, output=50, reasoning=20)
ROUTING_ANSWER = Say('{"complexity_reasoning": "Scripted.", "complexity_score": 100}')

ERRORS = {
    400: ("INVALID_ARGUMENT", "Request contains an invalid argument."),
    401: ("UNAUTHENTICATED", "Request had invalid authentication credentials."),
    403: ("PERMISSION_DENIED", "The caller does not have permission"),
    404: ("NOT_FOUND", "Requested entity was not found."),
    429: ("RESOURCE_EXHAUSTED", "Resource has been exhausted (e.g. check quota)."),
    500: ("INTERNAL", "An internal error has occurred."),
    503: ("UNAVAILABLE", "The model is overloaded. Please try again later."),
}


def is_routing(request):
    """With no model named, the CLI first asks a small one how hard the task is, and retries until it gets JSON."""
    schema = request.body.get("generationConfig", {}).get("responseJsonSchema", {})
    return "complexity_score" in schema.get("properties", {})


def conversation(body, said):
    return [(False, body.get("systemInstruction")), *((turn.get("role") == "model", turn) for turn in body["contents"])]


def tool_call(request, reply):
    match reply:
        case Shell(command):
            return Call("run_shell_command", {"command": command})
        case Mcp(server, tool, arguments):
            return Call(f"mcp_{server}_{tool}", arguments)
        case UseSkill(name):
            return Call("activate_skill", {"name": name})
    raise TypeError(f"not a reply: {reply!r}")


def answer(request, reply, usage):
    if isinstance(reply, Say):
        part, finish_reason = {"text": reply.text}, reply.stop_reason or "STOP"
    else:
        call = {"id": new_id("call_"), "name": reply.name, "args": reply.arguments}
        part, finish_reason = {"functionCall": call}, "STOP"
    response = {
        "responseId": new_id(""),
        "modelVersion": request.model,
        "candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}, "finishReason": finish_reason}],
        "usageMetadata": {
            "promptTokenCount": usage.input,
            "cachedContentTokenCount": usage.cached,
            "candidatesTokenCount": usage.output - usage.reasoning,
            "thoughtsTokenCount": usage.reasoning,
            "totalTokenCount": usage.input + usage.output,
        },
    }
    return as_events([response]) if ":streamGenerateContent" in request.path else as_json(response)


def error(request, status):
    name, message = ERRORS.get(status, ERRORS[400 if status < 500 else 500])
    return as_json({"error": {"code": status, "message": message, "status": name}}, status)
