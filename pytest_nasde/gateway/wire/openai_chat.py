"""OpenAI's Chat Completions API, which most other services also speak, with the two older calls of the same shape."""

import re
from dataclasses import dataclass

from pytest_nasde.gateway.wire.base import Ask, CalledTool, Json, Reply, Stop, count, text_of
from pytest_nasde.results.records import Tokens

ROUTE = re.compile(r"(/deployments/(?P<model>[^/]+))?(/chat)?/(completions|embeddings)$")

_STOPS: dict[str, Stop] = {"length": "max_tokens", "content_filter": "refusal"}


@dataclass
class Completion(Reply):
    @staticmethod
    def ask(path: str, body: Json) -> Ask:
        route, messages = ROUTE.search(path), body.get("messages") or ()
        return Ask(
            model=str(body.get("model") or (route and route["model"]) or ""),
            is_stream=bool(body.get("stream")),
            tools=frozenset(
                str(tool[tool["type"]]["name"]) for tool in body.get("tools") or () if tool["type"] in tool
            ),
            opening=next((text_of(own.get("content")) for own in messages if own["role"] == "user"), ""),
            results={own["tool_call_id"]: text_of(own.get("content")) for own in messages if "tool_call_id" in own},
            is_aside=path.endswith("/embeddings"),
        )

    def take(self, event: Json) -> None:
        self.id, self.model = str(event.get("id") or self.id), str(event.get("model") or self.model)
        if usage := event.get("usage"):
            self.usage = {"": request_tokens(usage)}
        if event.get("error"):
            self.error = event
        if "data" in event:
            self.stop = "end"
        for choice in (choice for choice in event.get("choices") or () if not choice.get("index")):
            self.text.add(choice.get("text"))
            self._take_message(choice.get("delta") or choice.get("message") or {})
            if choice.get("error") or choice.get("finish_reason") == "error":
                self.error = self.error or {"error": choice.get("error") or "the reply ended in an error"}
            elif choice.get("finish_reason") or "message" in choice:
                self.stop = "refusal" if self.why else _STOPS.get(choice.get("finish_reason"), "end")

    def _take_message(self, message: Json) -> None:
        self.text.add(text_of(message.get("content")))
        self.reasoning.add(message.get("reasoning_content") or message.get("reasoning"))
        self.why = (self.why + (message.get("refusal") or ""))[:1000]
        for position, call in enumerate(message.get("tool_calls") or ()):
            function = call.get("function") or call.get("custom") or {}
            use = self.tools.setdefault(call.get("index", position), CalledTool("", ""))
            use.id, use.name = use.id or call.get("id") or "", use.name or function.get("name") or ""
            use.input.add(function.get("arguments") or function.get("input"))


def with_usage(body: Json) -> Json | None:
    """A stream reports usage only on request. None if the request needs no change."""
    options = body.get("stream_options") or {}
    if not body.get("stream") or options.get("include_usage"):
        return None
    return body | {"stream_options": options | {"include_usage": True}}


def is_only_usage(event: Json) -> bool:
    return bool(event.get("usage")) and not event.get("choices")


def request_tokens(usage: Json) -> Tokens:
    prompt, reasoning = (
        usage.get("prompt_tokens_details"),
        count(usage.get("completion_tokens_details"), "reasoning_tokens"),
    )
    sent, written = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
    return Tokens(
        input=sent,
        cached=count(prompt, "cached_tokens") or count(usage, "prompt_cache_hit_tokens"),
        cache_write=count(prompt, "cache_write_tokens") or count(usage, "cache_creation_input_tokens"),
        # Some services leave reasoning out of the completion's count, and have it in the total.
        output=max(written, count(usage, "total_tokens") - sent),
        reasoning=reasoning,
    )
