"""OpenAI's Responses API, with a key or a ChatGPT login."""

import re
from dataclasses import dataclass
from itertools import takewhile

from pytest_nasde.gateway.wire.base import Ask, CalledTool, Json, Reply, count, text_of
from pytest_nasde.results.records import Tokens

ROUTE = re.compile(r"/responses(/compact)?$")
SEARCH_ROUTE = re.compile(r"/alpha/search$")


@dataclass
class Response(Reply):
    _items: int = 0
    _searches: int = 0

    @staticmethod
    def ask(path: str, body: Json) -> Ask:
        given = body.get("input") or []
        items: list[Json] = [{"role": "user", "content": given}] if isinstance(given, str) else given
        offers = [body, *(item for item in items if item.get("type") == "additional_tools")]
        before = takewhile(lambda item: item.get("role") != "assistant" and "call_id" not in item, items)
        return Ask(
            model=str(body["model"]),
            is_stream=bool(body.get("stream")),
            tools=frozenset(str(tool.get("name") or tool["type"]) for own in offers for tool in own.get("tools") or ()),
            opening="\n".join(text_of(item.get("content")) for item in before if item.get("role") == "user"),
            results={
                item["call_id"]: text_of(item["output"]) for item in items if {"call_id", "output"} <= item.keys()
            },
            continues=str(body.get("previous_response_id") or ""),
            is_aside=path.endswith("/compact"),
        )

    def take(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_item.done":
                self._take_item(event["item"])
            case "response.created":
                self._take_names(event["response"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self._take_end(event["response"])
            case "error":
                self.error = event
            case None:
                self._take_end(event)

    def _take_names(self, response: Json) -> None:
        self.id, self.model = str(response.get("id") or self.id), str(response.get("model") or self.model)

    def _take_end(self, response: Json) -> None:
        self._take_names(response)
        for item in () if self._items else response.get("output") or ():
            self._take_item(item)
        if usage := response.get("usage"):
            self.usage = {"": request_tokens(usage).model_copy(update={"web_searches": self._searches})}
        if response.get("error"):
            self.error = {"error": response["error"]}
            return
        reason = (response.get("incomplete_details") or {}).get("reason")
        is_refusal = bool(self.why) or reason == "content_filter"
        self.stop = "refusal" if is_refusal else "max_tokens" if reason == "max_output_tokens" else "end"

    def _take_item(self, item: Json) -> None:
        self._items, kind = self._items + 1, item["type"]
        if kind == "message" and item.get("role") != "user":
            for part in item["content"]:
                self.text.add(part.get("text"))
                self.why += part.get("refusal") or ""
        elif kind == "reasoning":
            self.reasoning.add(text_of(item.get("summary") or item.get("content")))
        elif kind.endswith("_call"):
            given = item.get("arguments") or item.get("input") or item.get("action") or ""
            name = item.get("name") or kind.removesuffix("_call")
            self.tools[self._items] = CalledTool.whole(item.get("call_id") or item.get("id") or "", name, given)
            # Opening a page that a search found is free.
            self._searches += kind == "web_search_call" and (item.get("action") or {}).get("type", "search") == "search"


@dataclass
class Search(Reply):
    """In code mode, Codex searches the web with a call of its own."""

    @staticmethod
    def ask(path: str, body: Json) -> Ask:
        searches = Tokens(web_searches=int(bool(body["commands"].get("search_query"))))
        return Ask(model=str(body["model"]), is_aside=True, usage={"": searches})

    def take(self, event: Json) -> None:
        self.stop = "end"


def request_tokens(usage: Json) -> Tokens:
    return Tokens(
        input=count(usage, "input_tokens"),
        cached=count(usage.get("input_tokens_details"), "cached_tokens"),
        cache_write=count(usage.get("input_tokens_details"), "cache_write_tokens"),
        output=count(usage, "output_tokens"),
        reasoning=count(usage.get("output_tokens_details"), "reasoning_tokens"),
    )
