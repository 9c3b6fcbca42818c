"""What the gateway lets through, to where, and when."""

import ssl
import threading
import time
from urllib.parse import urlsplit

import anthropic
import pytest
import urllib3

from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.gateway.authority import certified
from pytest_nasde.gateway.credentials import Placeholders
from pytest_nasde.sandboxes.proxy.program import address_of, carry, connect
from tests.gateway.rig import MODEL, gateway_to, request_for
from tests.rig.bench import KEY
from tests.rig.model import NO_CREDIT, Fail, Say, ScriptedModel, Stall, rate_limit
from tests.sandboxes.servers import serving

HOST = "api.anthropic.com"


def test_only_the_variables_that_hold_a_key_change():
    env = {"A_API_KEY": "sk-ant-api03-secret", "COPY": "sk-ant-api03-secret", "B_API_KEY": "x", "MODE": "x"}
    env["A_CUSTOM_HEADERS"] = "X-Token: header-secret\nX-Team: a"
    placeholders = Placeholders(env, ["A_API_KEY", "B_API_KEY", "A_CUSTOM_HEADERS"])
    assert "secret" not in str(placeholders.env)
    assert placeholders.env["A_API_KEY"].startswith("sk-ant-api03-")
    assert placeholders.env["MODE"] == "x"
    assert {name: placeholders.reveal("x-team", value) for name, value in placeholders.env.items()} == env


def test_the_service_gets_the_key_only_in_fields_for_credentials(gateway, model):
    path, body = request_for("gemini")
    headers = {"authorization": f"Bearer {gateway.placeholder}", "x-note": gateway.placeholder}
    gateway.send(f"{path}&note={gateway.placeholder}&key={gateway.placeholder}", body, headers=headers)
    [request] = model.requests
    assert (request.headers["x-api-key"], request.headers["authorization"]) == (KEY, f"Bearer {KEY}")
    assert request.path.endswith(f"&note={gateway.placeholder}&key={KEY}")
    assert request.headers["x-note"] == gateway.placeholder


def test_a_key_that_the_service_repeats_does_not_come_back(gateway, model):
    for in_stream in (False, True):
        model.script(Fail(400, {"x-seen": KEY}, {"error": {"message": f"{KEY} is wrong"}}, in_stream))
        response = gateway.call("chat")
        assert b"is wrong" in response.data
        assert KEY not in f"{response.data} {response.headers} {gateway.traffic.fault(ended_well=True)}"


def test_a_placeholder_is_useless_to_another_trial_and_after_its_own(gateway, model, run):
    with gateway_to(model.url, run) as other:
        assert gateway.send(*request_for("chat"), key=other.placeholder).status == 401
        assert model.requests == []
        assert other.call("chat").status == 200
    with pytest.raises(urllib3.exceptions.HTTPError):
        other.send(*request_for("chat"))
    assert (len(model.requests), gateway.traffic.fault(ended_well=True)) == (1, None)


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/v1/files"),
        ("POST", "/v1/messages/batches"),
        ("DELETE", "/v1/models/mine"),
        ("POST", "/v1/files%3F/v1/messages"),
    ],
)
def test_a_placeholder_opens_nothing_else_of_the_account(gateway, model, method, path):
    assert gateway.send(path, method=method).status == 403
    assert (model.others, list(gateway.traffic.marks(MODEL))) == ([], ["call_refused"])
    gateway.send("/v1/models", method="GET")
    assert [headers["x-api-key"] for *_, headers in model.others] == [KEY]


def test_a_request_cannot_name_where_the_key_goes(gateway, model):
    with ScriptedModel() as elsewhere:
        gateway.send(*request_for("chat"), headers={"host": elsewhere.url.removeprefix("http://")})
        proxied = urllib3.ProxyManager(gateway.url, headers={"x-api-key": gateway.placeholder})
        assert proxied.request("GET", f"{elsewhere.url}/v1/models").status == 400
    assert (elsewhere.requests, elsewhere.others) == ([], [])
    assert [request.host for request in model.requests] == [model.url.removeprefix("http://")]


def test_the_agents_own_wrong_key_stops_nothing(gateway, model):
    model.key = KEY
    for _ in range(2):
        assert gateway.send(*request_for("chat"), key="from-the-repositorys-tests").status == 401
        assert gateway.call("chat").status == 200
    assert gateway.send(*request_for("chat"), key="from-the-repositorys-tests").status == 401
    assert (gateway.traffic.fault(ended_well=False), gateway.forwarder.limits.stopped()) == (None, None)


def test_an_agent_with_a_dummy_key_written_in_is_not_blamed_for_an_outage(gateway, model):
    model.script(Fail(503))
    gateway.send(*request_for("chat"), key="ollama")
    assert (gateway.traffic.fault(ended_well=False).kind, len(model.requests)) == ("model", 3)


def test_each_key_goes_only_to_its_own_service():
    env, only_for = {"A": "first-key", "B": "second-key"}, {"A": ["https://a.test/v1"], "B": ["http://b.test:81"]}
    own = Placeholders(env, list(env), only_for)
    assert [own.may_go(own.env["A"], origin) for origin in ("https://a.test", "http://b.test:81")] == [True, False]
    assert not own.may_go(own.env["A"] + own.env["B"], "https://a.test")


def test_a_wait_on_the_side_does_not_stop_the_clock(gateway, model):
    path, body = request_for("anthropic")
    gateway.send(path, body | {"tools": [{"name": "shell"}]})
    for text, tools, is_held_up in (("Give it a title.", [], False), ("Look around.", [{"name": "read"}], True)):
        model.fail_first(1, 429, {"retry-after-ms": "300"})
        assert gateway.send(path, request_for("anthropic", text=text)[1] | {"tools": tools}).status == 200
        assert (gateway.traffic.waited_sec >= 0.3, gateway.traffic.waited_sec > 0) == (is_held_up, is_held_up)


@pytest.mark.parametrize("midway", [False, True])
def test_a_hang_in_a_subagent_is_a_fault(gateway, model, midway):
    path, body = request_for("anthropic")
    gateway.send(path, body | {"tools": [{"name": "delegate"}]})
    model.script(Say("One, two.", midway=Stall()) if midway else Stall())
    with pytest.raises(urllib3.exceptions.TimeoutError):
        gateway.send(path, request_for("anthropic", text="Look.")[1] | {"tools": [{"name": "read"}]}, timeout=1)
    gateway.traffic.settle(1.2, timed_out=True)
    assert "hung" in str(gateway.traffic.fault(ended_well=False))
    assert list(gateway.traffic.marks(MODEL)) == ["usage_incomplete"]


def test_the_real_sdk_stays_on_its_usual_host_behind_a_company_proxy_and_authority(model, run, tmp_path, monkeypatch):
    model.key = KEY
    with gateway_to(f"https://{HOST}", run, host=model.as_hosts(HOST)) as gateway:
        authority, context = certified(run, [HOST])
        proxy = f"http://127.0.0.1:{gateway.server.serve_proxy([f'https://{HOST}'], context)}"
        trust = ssl.create_default_context(cadata=authority)
        trust.verify_flags |= ssl.VERIFY_X509_STRICT
        http = anthropic.DefaultHttpxClient(proxy=proxy, verify=trust)
        client = anthropic.Anthropic(api_key=gateway.placeholder, http_client=http, max_retries=0)
        for _ in range(2):
            with client.messages.stream(
                model=MODEL, max_tokens=9, messages=[{"role": "user", "content": "Hi."}]
            ) as stream:
                assert stream.get_final_text() == "Done."
        with pytest.raises(urllib3.exceptions.ProxyError, match="403"):
            urllib3.ProxyManager(proxy, retries=False).request("GET", "https://other.test/")
    assert ([request.host for request in model.requests], model.proxied) == ([HOST] * 2, [f"{HOST}:443"])


def test_a_socks_proxy_leads_to_the_service(model, run):
    def socks(connection):
        for answer in (b"\5\0", b"\5\0\0\1" + bytes(6)):
            asked.append(connection.recv(100))
            connection.sendall(answer)
        carry(connection, connect(address_of(urlsplit(model.url))))

    asked = []
    with (
        serving(socks) as port,
        gateway_to("http://model.test", run, host={"ALL_PROXY": f"socks5h://127.0.0.1:{port}"}) as gateway,
    ):
        assert gateway.call("chat").status == 200
    assert (b"model.test" in asked[1], model.requests[0].host) == (True, "model.test")


def test_a_service_whose_certificate_is_not_trusted_gets_no_key(model, run):
    only_the_proxy = {"HTTPS_PROXY": model.as_hosts(HOST)["HTTPS_PROXY"]}
    with gateway_to(f"https://{HOST}", run, host=only_the_proxy) as gateway:
        gateway.call("anthropic")
    assert (gateway.traffic.halt.kind, model.requests) == ("setup", [])
    assert "SSL_CERT_FILE" in str(gateway.traffic.halt)


@pytest.mark.parametrize("api", ["anthropic", "chat"])
def test_a_stream_passes_before_it_has_ended(gateway, model, api):
    model.script(Say("First half, second half.", midway=Stall()))
    response = gateway.send(*request_for(api), preload_content=False, timeout=30)
    assert b"data:" in response.read1(1000)
    assert gateway.traffic.main[0].is_open


def test_a_reply_whose_client_has_left_is_still_paid_for(gateway, model):
    model.script(Say("Slowly.", trickle=0.5))
    gateway.send(*request_for("responses"), preload_content=False).close()
    gateway.traffic.await_last_calls()
    assert [call.tokens.output for call in gateway.traffic.calls] == [model.total("output")]


def test_one_trials_rate_limit_holds_back_the_others_on_that_login_and_model(gateway, model, run):
    model.fail_first(1, rate_limit(2))
    first = threading.Thread(target=gateway.call, args=("chat",))
    first.start()
    while not gateway.forwarder.limits.wait_sec(MODEL):
        time.sleep(0.01)
    with gateway_to(model.url, run) as same, gateway_to(model.url, run, key="another-login") as other:
        assert [other.call("chat").status, same.call("chat", model="small").status] == [200, 200]
        assert (other.traffic.waited_sec, same.traffic.waited_sec) == (0, 0)
        assert same.call("chat").status == 200
    first.join()
    limited, *rest = (request.time for request in model.requests if request.model == MODEL and KEY in request.keys)
    assert [moment - limited >= 2 for moment in rest] == [True, True]
    assert (gateway.traffic.waited_sec >= 2, same.traffic.waited_sec > 0) == (True, True)
    assert gateway.traffic.fault(ended_well=True) is None


def test_a_call_whose_client_has_left_is_not_tried_again(gateway, model):
    model.fail_first(1, rate_limit(60))
    with pytest.raises(urllib3.exceptions.TimeoutError):
        gateway.send(*request_for("chat"), timeout=urllib3.Timeout(read=1))
    gateway.traffic.await_last_calls()
    assert (gateway.traffic.main[0].is_open, len(model.requests)) == (False, 1)
    assert gateway.traffic.fault(ended_well=False).kind == "rate_limit"


@pytest.mark.parametrize(("reply", "stops_others"), [(NO_CREDIT, True), (Fail(401), True), (Fail(403), False)])
def test_a_login_stops_as_a_whole_or_for_one_model(gateway, model, run, reply, stops_others):
    model.script(reply)
    gateway.call("anthropic")
    with gateway_to(model.url, run, model="model-2") as sibling, gateway_to(model.url, run, key="another") as other:
        stopped = [bool(own.forwarder.limits.stopped()) for own in (gateway, sibling, other)]
    assert stopped == [True, stops_others, False]


def test_a_small_model_that_is_forbidden_stops_nothing(gateway, model):
    model.fail_first(1, 403)
    assert [gateway.call("anthropic", model="small").status, gateway.call("anthropic").status] == [403, 200]
    assert (gateway.traffic.fault(ended_well=True), gateway.forwarder.limits.stopped()) == (None, None)


def test_no_call_is_made_over_an_objection(model, run):
    with gateway_to(model.url, run, objection=lambda call: InfrastructureError(Fault.BUDGET, "spent")) as gateway:
        assert gateway.call("chat").status == 400
    assert (gateway.traffic.halt.kind, model.requests) == ("budget", [])
