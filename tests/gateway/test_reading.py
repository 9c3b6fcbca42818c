"""Tokens, the model that answered and the kind of fault, as each API words them."""

import gzip
import json
import time
from itertools import pairwise

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.gateway.faults import trouble_of
from pytest_nasde.gateway.traffic import Traffic, same_model
from pytest_nasde.gateway.wire.anthropic import Message
from pytest_nasde.gateway.wire.base import Ask
from pytest_nasde.gateway.wire.framing import ServerSentEvents
from pytest_nasde.results.records import Tokens
from tests.agents.contract import assert_counts_what_was_billed
from tests.gateway.rig import APIS, MODEL, request_for
from tests.rig.model import NO_CREDIT, OVERFLOW, USAGE_LIMIT, Break, Call, Fail, MaxTokens, Refuse, Say

each_api = pytest.mark.parametrize("api", APIS)
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@each_api
@streamed_or_not
def test_a_reply_is_read_as_it_was_billed(gateway, model, api, stream):
    for reply in (Say("Zażółć it.", deltas=3), Call("look", {"at": "this"})):
        model.script(reply)
        assert gateway.call(api, stream=stream).status == 200
    said, called = (exchange.reply for exchange in gateway.traffic.main)
    assert (str(said.text), said.stop) == ("Zażółć it.", "end")
    assert [(use.name, use.arguments) for use in called.tools.values()] == [("look", {"at": "this"})]
    gateway.tokens = Tokens.total(call.tokens for call in gateway.traffic.calls)
    assert_counts_what_was_billed(gateway, model)
    assert (gateway.traffic.marks(MODEL), gateway.traffic.fault(ended_well=True)) == ({}, None)


@each_api
@streamed_or_not
@pytest.mark.parametrize(
    ("reply", "mark"),
    [
        (Refuse(), "refused"),
        (MaxTokens(), "agent_limit"),
        (OVERFLOW, "agent_limit"),
        (Say("Hi.", model="b-2"), "other_model"),
    ],
)
def test_what_the_model_did_is_a_mark_and_no_fault(gateway, model, api, stream, reply, mark):
    for own in (Say("Hi."), reply):
        model.script(own)
        gateway.call(api, stream=stream)
    assert (list(gateway.traffic.marks(MODEL)), gateway.traffic.fault(ended_well=False)) == ([mark], None)
    assert len(model.requests) == 2


@pytest.mark.parametrize("api", ["anthropic", "chat", "responses", "gemini"])
@pytest.mark.parametrize(
    ("reply", "kind", "requests"),
    [
        (OVERFLOW, "setup", 1),
        (NO_CREDIT, "quota", 1),
        (USAGE_LIMIT, "quota", 1),
        (Fail(401), "login", 1),
        (Fail(403), "login", 1),
        (Fail(404), "agent", 1),
        (Fail(429), "rate_limit", 9),
        (Fail(503), "model", 3),
        (Fail(502, body="<html>Bad gateway</html>"), "model", 3),
        (Break(), "model", 3),
        (Say("Hi there.", midway=Break()), "model", 1),
        (Say("Hi there.", midway=Fail(500)), "model", 1),
    ],
)
def test_what_the_service_did_is_a_fault(gateway, model, api, reply, kind, requests):
    model.script(reply)
    gateway.call(api)
    fault = gateway.traffic.fault(ended_well=True)
    assert (fault.kind, len(model.requests)) == (kind, requests), fault
    assert ("--nasde-reuse" in str(fault)) == (kind == "quota")
    assert ("resets at" in str(fault)) == (reply is USAGE_LIMIT), fault


def test_a_chat_stream_is_metered_though_its_client_asked_for_no_usage(gateway, model):
    events = [line for line in gateway.call("chat").data.splitlines() if line.startswith(b"data: {")]
    assert all(json.loads(line[6:])["choices"] for line in events)
    assert [call.tokens.input for call in gateway.traffic.calls] == [model.total("input")]

    model.respond = lambda request: "stream_options" in request.body and Fail(400, body="stream_options is unknown")
    assert b"Done." in gateway.call("chat").data
    assert list(gateway.traffic.marks(MODEL)) == ["usage_incomplete"]


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
def test_a_compressed_request_is_read(gateway, model, name, pack):
    model.serve = lambda *request: None
    path, body = request_for("responses", text="Packed.")
    gateway.send(path, pack(json.dumps(body).encode()), headers={"content-encoding": name})
    assert (gateway.traffic.main[0].model, "Packed." in gateway.traffic.main[0].text) == (MODEL, True)


def test_a_fallback_and_a_compaction_inside_one_reply_are_billed_to_their_models():
    def share(kind, tokens, **named):
        return {"type": kind, "input_tokens": tokens, "output_tokens": 1, **named}

    rounds = [
        share("compaction", 100),
        share("message", 20, model="first"),
        share("fallback_message", 3, model="second"),
    ]
    reply = Message()
    reply.take({"type": "message", "model": "first", "usage": {**share("", 3), "iterations": rounds}})
    assert reply.model == "second"
    assert reply.usage == {"": Tokens(input=103, output=2), "first": Tokens(input=20, output=1)}


@given(st.lists(st.text(max_size=20), max_size=5), st.sampled_from(["\n", "\r\n"]), st.data())
def test_events_do_not_depend_on_how_the_bytes_arrive(texts, newline, data):
    events = [{"text": text} for text in texts]
    blocks = (f": note{newline}data: {json.dumps(event, ensure_ascii=False)}{newline}{newline}" for event in events)
    stream = "".join(blocks).encode()
    cuts = sorted(data.draw(st.sets(st.integers(0, len(stream)))) | {0, len(stream)})
    framing = ServerSentEvents()
    frames = [frame for part in [*(stream[a:b] for a, b in pairwise(cuts)), b""] for frame in framing.feed(part)]
    assert ([frame.event for frame in frames], b"".join(frame.raw for frame in frames)) == (events, stream)


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"retry-after": "30"}, "", 30),
        ({"retry-after-ms": "1500", "retry-after": "2"}, "", 1.5),
        ({"retry-after": "soon"}, "", None),
        ({"retry-after": "1e999"}, "", None),
        ({}, "Please try again in 1m30.5s.", 90.5),
        ({}, "Please try again in 120ms.", 0.12),
        ({}, "Please try again in a moment.", None),
        ({}, '{"retryDelay": "17s"}', 17),
    ],
)
def test_the_wait_that_a_service_asks_for(headers, body, seconds):
    trouble = trouble_of(429, headers, body)
    assert (trouble.cause, trouble.wait_sec) == ("rate_limit", seconds)


@pytest.mark.parametrize(
    ("status", "said", "cause"),
    [
        (400, "This organization has been disabled.", "login"),
        (400, "User location is not supported for the API use.", "rejected"),
        (400, "messages.4.content.0.image.source.base64: invalid base64 data", "invalid"),
        (500, "Failed to parse tool call arguments as JSON", "garbled"),
        (401, '{"error": {"type": "key_model_access_denied"}}', "forbidden"),
        (403, "This model requires moderation. Your input was flagged for harassment", "refusal"),
        (400, '{"error": {"type": "budget_exceeded"}}', "quota"),
        (400, "The prompt is longer than the maximum model length of 8192", "overflow"),
        (429, "Request too large for gpt-5 on tokens per min (TPM): Limit 30000, Requested 40000", "rejected"),
    ],
)
def test_what_other_services_say(status, said, cause):
    assert trouble_of(status, {}, said).cause == cause


def test_what_the_agent_may_have_caused_is_left_to_the_tests(gateway, model):
    garbled, invalid = Fail(500, body="error parsing tool call"), Fail(400, body="The image cannot be read")
    endings = []
    for reply in (invalid, garbled, Say("Hi."), invalid, Say("Hi.", stop_reason="error")):
        model.script(reply)
        gateway.call("chat")
        fault = gateway.traffic.fault(ended_well=False)
        endings.append(fault.kind if fault else list(gateway.traffic.limit_met()))
    assert (endings, len(model.requests)) == (["agent", ["rejected"], [], ["rejected"], "model"], 5)


def test_a_route_is_not_the_main_conversation_and_a_kept_one_goes_on():
    traffic = Traffic()
    traffic.begin(Ask("small", tools=frozenset({"route"})), is_ours=True, named="big")
    first = traffic.begin(Ask("big", tools=frozenset({"shell"}), opening="Do it."), is_ours=True, named="big")
    first.reply = Message(id="reply-1")
    assert [first, traffic.begin(Ask("big", continues="reply-1"), is_ours=True, named="big")] == traffic.main


def test_a_wait_until_a_date_and_one_of_hours():
    soon = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(time.time() + 100))
    assert 80 < trouble_of(429, {"retry-after": soon}, "").wait_sec <= 100
    assert trouble_of(429, {"retry-after": "7200"}, "").cause == "quota"


@given(st.integers(200, 599), st.dictionaries(st.sampled_from(["retry-after", "retry-after-ms"]), st.text()), st.text())
def test_any_error_gives_a_fault(status, headers, body):
    assert str(status) in str(trouble_of(status, headers, body).fault())


@pytest.mark.parametrize(
    ("asked", "answered", "is_same"),
    [
        ("claude-haiku-4-5", "claude-haiku-4-5-20251001", True),
        ("claude-sonnet-4-0", "claude-sonnet-4-20250514", True),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-haiku-4-5-20251001", True),
        ("claude-sonnet-4-6[1m]", "anthropic/claude-sonnet-4.6", True),
        ("openai/gpt-5.5", "gpt-5.5-2026-04-23", True),
        ("gemini-2.5-pro", "models/gemini-2.5-pro-preview-05-06", True),
        ("us-gov.anthropic.claude-opus-4-6-v1", "claude-opus-4-6", True),
        ("openai/gpt-5:nitro", "openai/gpt-5", True),
        ("gpt-5", "gpt-5-mini", False),
        ("claude-opus-4", "claude-opus-4-1", False),
        ("deepseek-v3", "deepseek-v4", False),
    ],
)
def test_a_release_or_a_region_is_not_another_model(asked, answered, is_same):
    assert same_model(asked, answered) == is_same


def test_the_main_conversation_is_followed_past_side_calls_subagents_and_a_summary():
    traffic, tools = Traffic(), frozenset({"shell", "delegate"})
    asks = {
        "routing": Ask("small", opening="How hard is it?"),
        "first": Ask("big", tools=tools, opening="Do it."),
        "subagent": Ask("small", tools=frozenset({"shell"}), opening="Look around."),
        "more tools": Ask("big", tools=tools | {"web"}, opening="Do it."),
        "summary": Ask("big", opening="Do it."),
        "after it": Ask("big", tools=tools | {"web"}, opening="So far..."),
    }
    exchanges = {name: traffic.begin(ask, is_ours=True) for name, ask in asks.items()}
    assert [name for name, own in exchanges.items() if own in traffic.main] == ["first", "more tools", "after it"]
