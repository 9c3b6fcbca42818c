"""A reviewer on Anthropic's API: a short tool loop with a cached prefix."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING, Any

from pytest_nasde.agents.apis import APIS
from pytest_nasde.agents.base import Plan
from pytest_nasde.agents.claude.login import BASE_URL, HEADERS, KEY, TOKEN, api_login, custom_headers
from pytest_nasde.agents.cli import Login
from pytest_nasde.agents.models import CLAUDE_REVIEW_MODEL
from pytest_nasde.agents.observing import Objection, limits_of
from pytest_nasde.benchmark.project import Project
from pytest_nasde.errors import ConfigError, Fault, InfrastructureError
from pytest_nasde.gateway.credentials import Placeholders
from pytest_nasde.gateway.limits import Limits
from pytest_nasde.gateway.traffic import MAX_WAIT_SEC, Traffic
from pytest_nasde.gateway.wire.anthropic import Message as WireMessage
from pytest_nasde.host.retries import with_retries
from pytest_nasde.results.records import Tokens
from pytest_nasde.reviewers.answers import correction, parsed
from pytest_nasde.reviewers.asking import answer_from, as_variant, check_for_refusal, objection_to, refusal
from pytest_nasde.reviewers.base import ASKS_AGAIN, WRAP_UP, Answer, Question, Setup
from pytest_nasde.reviewers.logins import check_against_variants
from pytest_nasde.reviewers.tools import TOOLS, ToolError, use_tool
from pytest_nasde.sandboxes.proxy.addresses import redirected

if TYPE_CHECKING:
    from anthropic import Anthropic
    from anthropic.types import Message

_ADDRESS = APIS["anthropic"].address
_MAX_REPLY_TOKENS = 16_000
# With one more reply and its tools' results, this still fits a context of 200,000 tokens.
_EXPLORE_UNTIL_TOKENS = 140_000
_RESULT_CHARS_PER_TURN = 60_000
# The gateway may hold a request back before the model has its ten minutes.
_TIMEOUT_SEC = MAX_WAIT_SEC + 600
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

    @cached_property
    def _plan(self) -> Plan:
        """As far as the gateway needs one."""
        env, keys = self._login.env, [name for name in (KEY, TOKEN, HEADERS) if name in self._login.env]
        if not (url := env.get(BASE_URL, _ADDRESS)).startswith(("http://", "https://")):
            raise ConfigError(f"the anthropic reviewer: {BASE_URL} should start with http:// or https://")
        return Plan(env=env, secrets=self._login.secrets, gateway_urls=[url], keys=keys)

    def prepare(self) -> Setup:
        return Setup((TOOLS, self.max_turns), self._plan.secrets)

    def ask(self, question: Question) -> Answer:
        limits = limits_of(self._plan, as_variant(self.project, self.name, self.model), question.run)

        def review(answer: Answer, traffic: Traffic) -> None:
            with self._client(traffic, limits, objection_to(question, traffic, self.model)) as client:
                self._converse(client, question, answer, traffic)

        return answer_from(review, limits, self.project.config.defaults)

    @contextmanager
    def _client(self, traffic: Traffic, limits: Limits, objection: Objection) -> Iterator["Anthropic"]:
        """Its calls pass a gateway on loopback, as an agent's do."""
        from anthropic import DefaultHttpxClient

        from pytest_nasde.gateway.forwarding import Forwarder
        from pytest_nasde.gateway.server import GatewayServer
        from pytest_nasde.gateway.upstream import Upstream
        from pytest_nasde.sandboxes.proxy.addresses import origin_of

        [url], placeholders = self._plan.gateway_urls, Placeholders(self._plan.env, self._plan.keys)
        upstream, wait_sec = Upstream(self.project.environ, {}), self.project.config.defaults.retry_wait_sec
        forwarder = Forwarder(traffic, upstream, placeholders, limits, wait_sec, objection, lambda: None)
        server = GatewayServer(forwarder.handle)
        with ExitStack() as closing:
            for step in (upstream.close, server.close, forwarder.closed.set):
                closing.callback(step)
            own = redirected(f"http:{url.partition(':')[2]}", "127.0.0.1", server.serve_origin(origin_of(url)))
            login = replace(self._login, env=placeholders.env | {BASE_URL: own})
            http = DefaultHttpxClient(trust_env=False, follow_redirects=False)
            yield closing.enter_context(client_for(login, 0, http_client=http, timeout=_TIMEOUT_SEC))

    def _converse(self, client: "Anthropic", question: Question, answer: Answer, traffic: Traffic) -> None:
        # This mark caches what all repetitions share; the request's own mark caches the conversation as it grows.
        brief = {"type": "text", "text": question.prompt, "cache_control": _CACHED}
        messages: list[dict[str, Any]] = [{"role": "user", "content": [brief]}]
        asks_left, may_explore = ASKS_AGAIN, True
        for turn in count(1):
            request = partial(self._request, client, question, messages, may_explore=may_explore)
            # The gateway tries again what the service turns away, but not a reply that breaks off.
            reply = with_retries(
                partial(_metered, request, question, answer, traffic),
                self.project.config.defaults,
                lambda error: traffic.has_answers and not traffic.halt,
            )
            tokens = Tokens.total(call.tokens for call in traffic.exchanges[-1].calls)
            blocks = [block.model_dump(exclude_none=True) for block in reply.content or []]
            texts = [block["text"] for block in blocks if block["type"] == "text"]
            answer.text = "\n".join(texts).strip() or answer.text
            if reply.stop_reason in {"refusal", "model_context_window_exceeded"}:
                raise InfrastructureError(Fault.REVIEW, why_stopped(reply))
            if reply.stop_reason == "tool_use" and may_explore and any(b["type"] == "tool_use" for b in blocks):
                may_explore = turn < self.max_turns and tokens.input + tokens.output < _EXPLORE_UNTIL_TOKENS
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


def client_for(login: Login, retries: int, **options: Any) -> "Anthropic":
    """It sends what the login holds, and nothing that the SDK would find in the environment by itself."""
    import anthropic

    env, url = login.env, login.env.get(BASE_URL, _ADDRESS)
    client = anthropic.Anthropic(
        api_key=env.get(KEY), auth_token=env.get(TOKEN), base_url=url, max_retries=retries, **options
    )
    own = custom_headers(env)
    wanted = {name.lower(): value for name, value in (client.auth_headers | own).items()}
    found: dict[str, Any] = {name: wanted.get(name.lower(), anthropic.omit) for name in custom_headers(os.environ)}
    return client.with_options(default_headers=found | own)


def why_stopped(reply: "Message") -> str:
    if reply.stop_reason == "refusal":
        (read := WireMessage()).take(reply.to_dict(warnings=False))
        return refusal(read.why)
    return f"the model stopped with {reply.stop_reason}"


def _metered(request: Callable[[], "Message"], question: Question, answer: Answer, traffic: Traffic) -> "Message":
    """Its usage, and why it failed, are the gateway's to say."""
    import anthropic

    try:
        reply = request()
    except anthropic.APIError as error:
        _report(question, answer, traffic)
        check_for_refusal(traffic)
        if limit := traffic.limit_met().get("agent_limit"):
            raise InfrastructureError(Fault.REVIEW, f"the reviewer stopped: {limit}") from None
        unseen = InfrastructureError(Fault.MODEL, f"the model gave no answer: {error.message}")
        raise traffic.fault(ended_well=False) or unseen from None
    _report(question, answer, traffic)
    # Such as a login page, with status 200.
    if fault := traffic.fault(ended_well=True):
        raise fault
    return reply


def _report(question: Question, answer: Answer, traffic: Traffic) -> None:
    traffic.await_last_calls()
    if calls := traffic.calls:
        answer.calls = calls
        question.report(calls)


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
