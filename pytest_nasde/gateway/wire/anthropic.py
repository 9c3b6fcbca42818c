"""Anthropic's Messages API: directly, through Bedrock and through Vertex."""

import re
from dataclasses import dataclass, field

from pytest_nasde.gateway.wire.base import Ask, CalledTool, Json, Reply, Stop, count, text_of
from pytest_nasde.results.records import Tokens

ROUTE = re.compile(
    r"/v1/messages$"
    r"|/models?/(?!count-tokens)(?P<model>.+)(:rawPredict|:streamRawPredict|/invoke|/invoke-with-response-stream)$"
)

_STOPS: dict[str, Stop] = {
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "overflow",
    "refusal": "refusal",
}


@dataclass
class Message(Reply):
    _usage: Json = field(default_factory=dict)

    @staticmethod
    def ask(path: str, body: Json) -> Ask:
        route, messages = ROUTE.search(path), body["messages"]
        blocks = (block for own in messages if isinstance(own["content"], list) for block in own["content"])
        return Ask(
            model=str((route and route["model"]) or body["model"]),
            is_stream=bool(body.get("stream")),
            tools=frozenset(str(tool.get("name")) for tool in body.get("tools") or ()),
            continues=str((body.get("thread") or {}).get("previous_message_id") or ""),
            opening=text_of(messages[0]["content"]),
            results={own["tool_use_id"]: text_of(own.get("content")) for own in blocks if own["type"] == "tool_result"},
        )

    def take(self, event: Json) -> None:
        match event["type"]:
            case "message_start":
                self._take_message(event["message"])
            case "message":
                self._take_message(event)
                self.stop = self.stop or "end"
            case "content_block_start":
                self._take_block(event["index"], event["content_block"])
            case "content_block_delta":
                self.text.add(event["delta"].get("text"))
                self.reasoning.add(event["delta"].get("thinking"))
                if use := self.tools.get(event["index"]):
                    use.input.add(event["delta"].get("partial_json"))
            case "message_delta":
                self._take_usage(event.get("usage"))
                self._take_stop(event["delta"])
            case "message_stop":
                self.stop = self.stop or "end"
            case "error":
                self.error = event

    def _take_message(self, message: Json) -> None:
        self.id, self.model = str(message.get("id") or ""), str(message.get("model") or "")
        self._take_usage(message.get("usage"))
        self._take_stop(message)
        for index, block in enumerate(message.get("content") or ()):
            self._take_block(index, block)

    def _take_block(self, index: int, block: Json) -> None:
        self.text.add(block.get("text"))
        self.reasoning.add(block.get("thinking"))
        if block["type"] in {"tool_use", "server_tool_use"}:
            self.tools[index] = CalledTool.whole(block["id"], block["name"], block.get("input") or "")
        elif block["type"] == "fallback":
            self.model = str(block["to"]["model"])

    def _take_stop(self, fields: Json) -> None:
        if reason := fields.get("stop_reason"):
            self.stop = _STOPS.get(reason, "end")
            details = fields.get("stop_details") or {}
            self.why = ": ".join(str(details[key]) for key in ("category", "explanation") if details.get(key))

    def _take_usage(self, usage: Json | None) -> None:
        if not usage:
            return
        self._usage |= {key: value for key, value in usage.items() if value is not None}
        whole, rounds = request_tokens(self._usage), self._usage.get("iterations") or ()
        self.usage = {"": whole}
        # The top level leaves out compaction, an advisor's share, and what a model wrote before it declined.
        if any(own["type"] != "message" for own in rounds):
            self.model = next((own["model"] for own in rounds if own["type"] == "fallback_message"), self.model)
            self.usage = {"": Tokens(reasoning=whole.reasoning, web_searches=whole.web_searches)}
            for own in rounds:
                name = "" if own.get("model") in {None, self.model} else str(own["model"])
                self.usage[name] = Tokens.total([self.usage.get(name, Tokens()), request_tokens(own)])


def request_tokens(usage: Json) -> Tokens:
    cached, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
    return Tokens(
        input=count(usage, "input_tokens") + cached + written,
        cached=cached,
        cache_write=written,
        cache_write_1h=count(usage.get("cache_creation"), "ephemeral_1h_input_tokens"),
        output=count(usage, "output_tokens"),
        reasoning=count(usage.get("output_tokens_details"), "thinking_tokens"),
        web_searches=count(usage.get("server_tool_use"), "web_search_requests"),
    )
