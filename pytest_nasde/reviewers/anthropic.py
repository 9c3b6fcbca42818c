"""A reviewer on Anthropic's API: a short tool loop with a cached prefix."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pytest_nasde.agents.claude.login import BASE_URL, KEY, TOKEN, api_login, custom_headers
from pytest_nasde.agents.cli import Login
from pytest_nasde.agents.events import model_fault
from pytest_nasde.agents.models import CLAUDE_REVIEW_MODEL
from pytest_nasde.benchmark.project import Project
from pytest_nasde.errors import ConfigError, Fault, InfrastructureError
from pytest_nasde.gateway.wire.anthropic import request_tokens
from pytest_nasde.results.records import ModelCall
from pytest_nasde.reviewers.answers import correction, parsed, refusal
from pytest_nasde.reviewers.base import ASKS_AGAIN, WRAP_UP, Answer, Question, Setup
from pytest_nasde.reviewers.logins import check_against_variants
from pytest_nasde.reviewers.tools import TOOLS, ToolError, use_tool

if TYPE_CHECKING:
    from anthropic import Anthropic
    from anthropic.types import Message

_MAX_REPLY_TOKENS = 16_000
# With one more reply and its tools' results, this still fits a context of 200,000 tokens.
_EXPLORE_UNTIL_TOKENS = 140_000
_RESULT_CHARS_PER_TURN = 60_000
_CACHED = {"type": "ephemeral"}


@dataclass(frozen=True)
class AnthropicReviewer:
    project: Project = field(repr=False)
    name = "anthropic"

    @property
    def model(self) -> str:
        return self.project.config.evaluation.model or CLAUDE_REVIEW_MODEL

    @property
    def max_turns(self) -> int:
        return self.project.config.evaluation.max_turns

    @cached_property
    def _login(self) -> Login:
        return login_for(self.project, "the anthropic reviewer")

    def prepare(self) -> Setup:
        return Setup((TOOLS, self.max_turns), self._login.secrets)

    def ask(self, question: Question) -> Answer:
        import anthropic

        answer = Answer()
        try:
            with client_for(self._login, 3 * self.project.config.defaults.retries) as client:
                self._converse(client, question, answer)
        except anthropic.APIError as error:
            answer.fault = model_fault(getattr(error, "status_code", None), error.message)
        return answer

    def _converse(self, client: "Anthropic", question: Question, answer: Answer) -> None:
        # This mark caches what all repetitions share; the request's own mark caches the conversation as it grows.
        brief = {"type": "text", "text": question.prompt, "cache_control": _CACHED}
        messages: list[dict[str, Any]] = [{"role": "user", "content": [brief]}]
        asks_left, may_explore = ASKS_AGAIN, True
        while True:
            if fault := question.over_budget():
                answer.fault = fault
                return
            reply = self._request(client, question, messages, may_explore=may_explore)
            tokens = request_tokens(reply.usage.model_dump())
            answer.calls.append(ModelCall(model=self._billed_as(reply), tokens=tokens))
            question.report(answer.calls)
            blocks = [block.model_dump(exclude_none=True) for block in reply.content or []]
            texts = [block["text"] for block in blocks if block["type"] == "text"]
            answer.text = "\n".join(texts).strip() or answer.text
            if reply.stop_reason in {"refusal", "model_context_window_exceeded"}:
                answer.fault = InfrastructureError(Fault.REVIEW, why_stopped(reply))
                return
            if reply.stop_reason == "tool_use" and may_explore and any(b["type"] == "tool_use" for b in blocks):
                may_explore = (
                    len(answer.calls) < self.max_turns and tokens.input + tokens.output < _EXPLORE_UNTIL_TOKENS
                )
                follow_up = _tool_results(question, blocks) + [{"type": "text", "text": WRAP_UP}] * (not may_explore)
            else:
                blocks = [block for block in blocks if block["type"] != "tool_use"]
                data = (parsed(texts[-1]) or parsed("".join(texts))) if texts else None
                complaints = question.complaints(data)
                # An answer that only cited a wrong line is not given up for a later one that is no answer at all.
                answer.data = answer.data if data is None else data
                if not complaints or not asks_left:
                    return
                asks_left -= 1
                follow_up = [{"type": "text", "text": correction(complaints)}]
            messages += [
                {"role": "assistant", "content": _sendable(blocks) or "(no answer)"},
                {"role": "user", "content": follow_up},
            ]

    def _billed_as(self, reply: "Message") -> str:
        """The model that answered. A name that only adds a provider and region to it has the more exact price."""
        answered = reply.model or self.model
        return self.model if re.search(rf"[./]{re.escape(answered)}(-v[\d:]+)?$", self.model) else answered

    def _request(self, client: "Anthropic", question: Question, messages: list[Any], *, may_explore: bool) -> "Message":
        options: dict[str, Any] = {
            "system": question.system,
            "tools": [{**tool, "strict": True} for tool in TOOLS],
            "tool_choice": {"type": "auto" if may_explore else "none"},
            "output_config": {"format": {"type": "json_schema", "schema": question.schema}},
            "cache_control": _CACHED,
        }
        reply: Message = client.messages.create(
            model=self.model, max_tokens=_MAX_REPLY_TOKENS, messages=messages, **options
        )
        return reply


def login_for(project: Project, user: str) -> Login:
    if (login := api_login(project.environ, user)) is None:
        raise ConfigError(f"{user} has no key; set {KEY} in the environment or in .env")
    check_against_variants(login.env, project, user)
    return login


def client_for(login: Login, retries: int) -> "Anthropic":
    """It sends what the login holds, and nothing that the SDK would find in the environment by itself."""
    import anthropic

    env, url = login.env, login.env.get(BASE_URL, "https://api.anthropic.com")
    client = anthropic.Anthropic(api_key=env.get(KEY), auth_token=env.get(TOKEN), base_url=url, max_retries=retries)
    own = custom_headers(env)
    wanted = {name.lower(): value for name, value in (client.auth_headers | own).items()}
    found: dict[str, Any] = {name: wanted.get(name.lower(), anthropic.omit) for name in custom_headers(os.environ)}
    return client.with_options(default_headers=found | own)


def why_stopped(reply: "Message") -> str:
    if reply.stop_reason == "refusal":
        return refusal(reply.to_dict(warnings=False).get("stop_details"))
    return f"the model stopped with {reply.stop_reason}"


def _tool_results(question: Question, blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    for block in (block for block in blocks if block["type"] == "tool_use"):
        try:
            if sum(len(result["content"]) for result in results) > _RESULT_CHARS_PER_TURN:
                raise ToolError("Not run: the results of this turn are already long. Ask again if you still need it.")
            outcome: dict[str, Any] = {"content": use_tool(question.workspace, block["name"], block["input"])}
        except ToolError as error:
            outcome = {"content": str(error), "is_error": True}
        results.append({"type": "tool_result", "tool_use_id": block["id"], **outcome})
    return results


def _sendable(blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The API refuses a blank text, and a turn that ends in thinking, as one that ran out of tokens can."""
    kept = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
    while kept and kept[-1]["type"] in {"thinking", "redacted_thinking"}:
        kept.pop()
    return kept
