"""Gemini's generateContent API: directly, through Vertex and through Code Assist, which wraps it."""

import json
import re
from dataclasses import dataclass

from pytest_nasde.gateway.wire.base import Ask, CalledTool, Json, Reply, count, text_of
from pytest_nasde.results.records import Tokens

ROUTE = re.compile(r"(/models/(?P<model>.+)|/v1internal):(generateContent|(?P<stream>streamGenerateContent))$")

_REFUSALS = {"SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "IMAGE_SAFETY", "MODEL_ARMOR"}


@dataclass
class Generation(Reply):
    @staticmethod
    def ask(path: str, body: Json) -> Ask:
        route, inner = ROUTE.search(path), body.get("request") or body
        assert route
        declared = (own for tool in inner.get("tools") or () for own in tool.get("functionDeclarations") or ())
        answers = (
            part["functionResponse"]
            for turn in inner["contents"]
            for part in turn["parts"]
            if "functionResponse" in part
        )
        return Ask(
            model=str(route["model"] or body["model"]),
            is_stream=bool(route["stream"]),
            tools=frozenset(str(own["name"]) for own in declared),
            opening=text_of(inner["contents"][0]["parts"]),
            results={key: _result(own) for own in answers for key in (own.get("id"), own["name"]) if key},
        )

    def take(self, event: Json) -> None:
        event = event.get("response") or event
        self.id, self.model = str(event.get("responseId") or self.id), str(event.get("modelVersion") or self.model)
        if (usage := event.get("usageMetadata")) and "promptTokenCount" in usage:
            self.usage = {"": request_tokens(usage)}
        if event.get("error"):
            self.error = event
        if blocked := (event.get("promptFeedback") or {}).get("blockReason"):
            self.stop, self.why = "refusal", str(blocked)
        for candidate in (event.get("candidates") or ())[:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                (self.reasoning if part.get("thought") else self.text).add(part.get("text"))
                if call := part.get("functionCall"):
                    self.tools[len(self.tools)] = CalledTool.whole(
                        call.get("id") or "", call["name"], call.get("args") or {}
                    )
            if (reason := candidate.get("finishReason")) in _REFUSALS:
                self.stop, self.why = "refusal", reason
            elif reason:
                self.stop = "max_tokens" if reason == "MAX_TOKENS" else "end"


def request_tokens(usage: Json) -> Tokens:
    thoughts = count(usage, "thoughtsTokenCount")
    return Tokens(
        input=count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount"),
        cached=count(usage, "cachedContentTokenCount"),
        output=count(usage, "candidatesTokenCount") + thoughts,
        reasoning=thoughts,
    )


def _result(answer: Json) -> str:
    response = answer.get("response") or {}
    return str(response.get("output") or response.get("error") or json.dumps(response))
