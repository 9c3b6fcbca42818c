"""Gemini generateContent, as Gemini CLI calls it."""

import re

from .replies import Call, Fail, MaxTokens, Mcp, Refuse, Say, Shell, Usage, UseSkill
from .wire import as_events, as_json, new_id

ROUTE = re.compile(r"/models/(?P<model>.+):(generateContent|streamGenerateContent)$")
USAGE = Usage(input=1000, cached=700, output=50, reasoning=20)
ROUTING_ANSWER = Say('{"complexity_reasoning": "Scripted.", "complexity_score": 100}')
STOP_REASONS = {Refuse: "SAFETY", MaxTokens: "MAX_TOKENS"}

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
        parts = [{"text": piece} for piece in (reply.split(reply.text) if request.streams else [reply.text])]
        finish_reason = reply.stop_reason or STOP_REASONS.get(type(reply), "STOP")
    else:
        call = {"id": new_id("call_"), "name": reply.name, "args": reply.arguments}
        parts, finish_reason = [*({"text": ""} for _ in reply.split("")[1:]), {"functionCall": call}], "STOP"
    head = {"responseId": new_id(""), "modelVersion": reply.model or request.model}
    candidates = [{"index": 0, "content": {"role": "model", "parts": [part]}} for part in parts]
    candidates[-1]["finishReason"] = finish_reason
    if isinstance(reply, Refuse):
        del candidates[-1]["content"]  # blocked content is left out
    # As in the real API, every chunk counts the prompt again, and only the last has the whole bill.
    so_far = {"promptTokenCount": usage.input, "totalTokenCount": usage.input}
    chunks = [head | {"candidates": [candidate], "usageMetadata": so_far} for candidate in candidates]
    chunks[-1]["usageMetadata"] = {
        "promptTokenCount": usage.input,
        "cachedContentTokenCount": usage.cached,
        "candidatesTokenCount": usage.output - usage.reasoning,
        "thoughtsTokenCount": usage.reasoning,
        "totalTokenCount": usage.input + usage.output,
    }
    return as_events(chunks) if request.streams else as_json(chunks[-1])


def billed_midway(usage):
    return Usage(input=usage.input)


def error(request, status):
    return _failure(status, ERRORS.get(status, ERRORS[400 if status < 500 else 500])[1])


def trouble(request, case, seconds):
    if case == "overflow":
        return _failure(400, "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).")
    if case == "no_credit":
        return _failure(429, "Your prepayment credits are depleted. Please go to AI Studio to manage your billing.")
    # A day's quota has a minute's words, and a delay of seconds too. Only the quota's name tells them apart.
    period, delay = ("Day", 26) if case == "usage_limit" else ("Minute", seconds)
    violation = {
        "quotaMetric": "generativelanguage.googleapis.com/generate_content_free_tier_requests",
        "quotaId": f"GenerateRequestsPer{period}PerProjectPerModel-FreeTier",
        "quotaDimensions": {"location": "global", "model": request.model},
        "quotaValue": "250",
    }
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [violation]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{delay}s"},
    ]
    message = "You exceeded your current quota, please check your plan and billing details."
    return _failure(429, message, details=details)


def error_stream(request, body, started):
    return as_events([body])


def _failure(status, message, **more):
    name, _ = ERRORS.get(status, ERRORS[400 if status < 500 else 500])
    return Fail(status, body={"error": {"code": status, "message": message, "status": name, **more}})
