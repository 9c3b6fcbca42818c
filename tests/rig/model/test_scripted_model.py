"""The makers' own SDKs read the scripted model's replies as it means them."""

import socket
import time
from dataclasses import replace

import anthropic
import openai
import pytest
import requests

from . import NO_CREDIT, OVERFLOW, USAGE_LIMIT, Break, Call, Fail, MaxTokens, Refuse, Say, rate_limit

HELLO = [{"role": "user", "content": "Hello"}]
GEMINI = {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]}


def messages(url, key="key"):
    with (
        anthropic.Anthropic(base_url=url, api_key=key, max_retries=0) as client,
        client.messages.stream(model="asked", max_tokens=9, messages=HELLO) as stream,
    ):
        return stream.get_final_message()


def chat(url):
    with openai.OpenAI(base_url=url, api_key="key", max_retries=0) as client:
        return list(client.chat.completions.create(model="asked", messages=HELLO, stream=True))


def responses(url):
    with (
        openai.OpenAI(base_url=url, api_key="key", max_retries=0) as client,
        client.responses.stream(model="asked", input="Hello") as stream,
    ):
        return list(stream)[-1].response


def gemini(url, method="generateContent"):
    return requests.post(f"{url}/v1beta/models/asked:{method}", json=GEMINI)


def test_it_stands_in_for_its_hosts_alone(model, monkeypatch):
    variables = model.as_hosts("model.test")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    model.key, model.compresses = "right", True
    assert messages("https://model.test", "right").content[0].text == "Done."
    with pytest.raises(anthropic.AuthenticationError):
        messages("https://model.test", "wrong")
    with requests.Session() as session:
        for headers, status in (({"Upgrade": "websocket"}, 426), ({}, 404)):
            answer = session.get("https://model.test/v1/responses", headers=headers, verify=variables["SSL_CERT_FILE"])
            assert answer.status_code == status
        with pytest.raises(requests.exceptions.ProxyError, match="403"):
            session.get("https://other.test")
    assert {request.host for request in model.requests} == {"model.test"}
    assert model.proxied == ["model.test:443"] * 3 + ["other.test:443"], "the session's connection was kept alive"


def test_no_connection_outlives_it(model):
    with type(model)() as brief:
        connection = socket.create_connection(("127.0.0.1", int(brief.url.rpartition(":")[2])), timeout=10)
        gemini(brief.url)
    with connection:
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    ("reply", "reasons"),
    [
        (Refuse(), ["refusal", "stop", "refusal", "SAFETY"]),
        (MaxTokens(), ["max_tokens", "length", "max_output_tokens", "MAX_TOKENS"]),
    ],
)
def test_why_a_reply_ended_and_who_gave_it(model, reply, reasons):
    model.script(replace(reply, model="other", deltas=3))
    message, last, response = messages(model.url), chat(model.url)[-1], responses(model.url)
    generated = gemini(model.url).json()
    assert reasons == [
        message.stop_reason,
        last.choices[0].finish_reason,
        response.incomplete_details.reason if response.incomplete_details else response.output[0].content[0].type,
        generated["candidates"][0]["finishReason"],
    ]
    assert {message.model, last.model, response.model, generated["modelVersion"]} == {"other"}


def test_a_call_that_trickles_arrives_whole(model):
    model.script(Call("tool", {"a": 1}, trickle=0.3))
    start = time.monotonic()
    assert messages(model.url).content[0].input == {"a": 1}
    assert responses(model.url).output[0].arguments == '{"a": 1}'
    pieces = [chunk.choices[0].delta.tool_calls[0].function.arguments for chunk in chat(model.url)[:-1]]
    assert ("".join(pieces), len(pieces)) == ('{"a": 1}', 3)
    assert time.monotonic() - start >= 0.9


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (OVERFLOW, ["prompt is too long", "context_length_exceeded", "maximum number of tokens"]),
        (NO_CREDIT, ["credit balance", "insufficient_quota", "credits are depleted"]),
        (USAGE_LIMIT, ["account's rate limit", "usage_limit_reached", "PerDay"]),
        (rate_limit(30), ["rate_limit_error", "try again in 30s", '"retryDelay": "30s"']),
        (Fail(400, body={"error": {"message": "Mine"}}), ["Mine"] * 3),
        (Say("Hello", midway=Fail(500)), ["api_error", "server had an error", "INTERNAL"]),
    ],
)
def test_failures_are_in_each_apis_words(model, reply, words):
    model.script(reply)
    with pytest.raises(anthropic.APIStatusError, match=words[0]):
        messages(model.url)
    with pytest.raises(openai.APIError, match=words[1]):
        chat(model.url)
    assert words[2] in gemini(model.url, "streamGenerateContent").text


def test_responses_fail_in_the_stream(model):
    for reply, code in ((OVERFLOW, "context_length_exceeded"), (Say("Hello", midway=Fail(500)), "server_error")):
        model.script(reply)
        response = responses(model.url)
        assert (response.status, response.error.code) == ("failed", code)


def test_a_stream_that_breaks_off_bills_what_it_had_reported(model):
    model.script(Say("Hello", midway=Break()))
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        gemini(model.url, "streamGenerateContent")
    assert (model.total("input"), model.total("output")) == (1000, 0)
