"""The real Gemini CLI, against the scripted model."""

import json
import queue
import re
import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_nasde.agents.events import JsonLines
from pytest_nasde.agents.gemini.agent import Gemini
from pytest_nasde.agents.gemini.login import gemini_login
from pytest_nasde.agents.gemini.stream import GeminiStream
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.errors import ConfigError, InfrastructureError
from pytest_nasde.results.records import AgentRecord
from pytest_nasde.sandboxes.base import Finished, Platform
from pytest_nasde.sandboxes.local.sandbox import host_platform
from tests.agents.contract import (
    AWAIT_SERVER,
    NEEDS_SERVER,
    SERVER,
    WEB_SERVER,
    DirectCliContract,
    EquippedCliContract,
    also_serve,
    assert_counts_what_was_billed,
    assert_metered_with_a_login_inside,
    at_vertex,
    skill,
)
from tests.rig import mcp_server
from tests.rig.bench import KEY, passes_if, write
from tests.rig.model import Call, Fail, Mcp, Say, Shell
from tests.rig.parts import require_agent

MODEL = "gemini-2.5-pro"
OWN_SETTINGS = {"~/.gemini/settings.json": "settings.json"}


@pytest.fixture
def gemini(bench, model):
    require_agent("gemini")
    bench.env = {"GEMINI_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": model.url}
    bench.task()
    model.script(Shell("touch done"), Say("Finished."))
    return bench


class TestGemini(EquippedCliContract, DirectCliContract):
    agent, model_name, instruction_file, skills_folder = "gemini", MODEL, "GEMINI.md", "gemini_skills"
    needs_bash = True
    retries_a_broken_reply = False
    short_limit_sec = 20

    def edit(self, path):
        return [Call("write_file", {"file_path": path, "content": "yes\n"})]

    def in_background(self, command):
        return Call("run_shell_command", {"command": command, "is_background": True})

    def stop_background(self, request):
        return Shell(f"kill -- -{re.search(r'background.+PID: ([0-9]+)', request.text)[1]}")

    def login(self, url):
        return {"GEMINI_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": url}


def test_a_subagents_steps_and_tokens_are_counted_once(gemini, model):
    folder = {"helper.md": "---\nname: helper\ndescription: Helps.\n---\nHelp.\n"}
    gemini.variant(agent="gemini", model=MODEL, folder=folder, files={"~/.gemini/agents/helper.md": "helper.md"})
    gemini.task(test=passes_if("[ -e done ] && [ ! -e ~/.gemini ] && ! grep -q /tools/node done"))
    model.script(Call("invoke_agent", {"agent_name": "helper", "prompt": "CHILD-TASK"}), Say("Finished."))
    model.script(Shell("echo $PATH > done"), Call("complete_task", {"result": "Helped."}), when="CHILD-TASK")
    result = gemini.run()
    assert result.trial.passed, result
    assert_counts_what_was_billed(result.record, model)
    [child] = result.trial.trajectory["subagent_trajectories"]
    [answer] = result.trial.trajectory["steps"][1]["observation"]["results"]
    assert answer["subagent_trajectory_ref"] == [{"trajectory_id": child["trajectory_id"]}]
    assert [step["source"] for step in child["steps"]] == ["user", "agent", "agent"]
    assert ["metrics" in step for step in child["steps"]] == [False, True, True]


def test_the_named_model_runs_with_its_effort_and_turn_limit(gemini, model):
    gemini.variant("old", agent="gemini", model=f"google/{MODEL}", reasoning_effort="low", max_turns=2)
    gemini.variant("new", agent="gemini", model="gemini-3-pro-preview", reasoning_effort="low", max_turns=2)
    model.script(Shell("touch done"), Shell("true"), Shell("rm done"))
    result = gemini.run("old,new")
    assert [(trial.outcome, list(trial.record.marks)) for trial in result.trials] == [("passed", ["max_turns"])] * 2
    assert {request.model: request.body["generationConfig"]["thinkingConfig"] for request in model.requests} == {
        MODEL: {"includeThoughts": True, "thinkingBudget": 1024},
        "gemini-3-pro-preview": {"includeThoughts": True, "thinkingLevel": "LOW"},
    }


def test_what_would_be_swapped_leaked_or_lost_is_refused_in_preflight(gemini, model):
    login = {"~/.gemini/oauth_creds.json": "login.json"}
    gemini.variant("swapped", agent="gemini", model="gemini-3.5-flash")
    gemini.variant("leaked", agent="gemini", model=MODEL, folder={"login.json": {}}, files=login)
    gemini.variant("lost", agent="gemini", model=MODEL, folder={"settings.json": "{broken"}, files=OWN_SETTINGS)
    result = gemini.run("swapped,leaked,lost")
    expected = ("would run gemini-3.8-flash", "would put a refresh token", "settings.json: is not valid JSON")
    assert [text for text in expected if text not in result.output] == [], result
    assert model.requests == []


def test_a_server_outlives_its_shell_and_the_turn_limit(gemini, model):
    gemini.variant(agent="gemini", model=MODEL, max_turns=2)
    gemini.write({"app/web.py": WEB_SERVER})
    gemini.task(**NEEDS_SERVER)
    model.script(TestGemini().in_background("python3 web.py &"), AWAIT_SERVER, Shell("true"))
    result = gemini.run()
    assert (result.record.outcome, sorted(result.record.marks)) == ("passed", ["max_turns", "processes_left_running"])


def test_a_program_that_does_not_load_our_hook_is_marked(gemini, model):
    cli, runtime = (tool.folder for tool in Gemini().download(Gemini.default_version, host_platform()))
    gemini.configure(local={"read_only": [str(cli), str(runtime)]})
    gemini.write({"wrapper": f'#!/bin/sh\nNODE_OPTIONS= exec {runtime}/node {cli}/bundle/gemini.js "$@"\n'})
    gemini.variant(agent="gemini", model=MODEL, agent_path="../../wrapper")
    model.script(TestGemini().in_background("sleep 600"), Say("Finished."))
    assert gemini.run().record.marks == {"background_stopped": "sleep 600"}


def test_a_shell_tool_with_no_temporary_folder_is_an_error_before_anything_is_paid(gemini, model):
    gemini.variant(agent="gemini", model=MODEL, env={"TMPDIR": "/missing"})
    record = gemini.run().record
    assert (record.outcome, record.error.kind, model.requests) == ("error", "setup", [])
    assert "cannot write to /missing" in record.error.message


def test_the_routing_request_is_counted(gemini, model):
    gemini.variant(agent="gemini", model="auto")
    record = gemini.run().record
    assert len(model.billed) == 3
    assert_counts_what_was_billed(record, model)


def test_own_settings_are_merged_and_a_servers_variables_arrive_as_written(gemini, model):
    gemini.write({"app/lib/shouter.py": SERVER})
    env = {"PYTHONPATH": "lib", "SIGNATURE": "${SIGNED}"}
    gemini.env["SIGNED"] = "pa$HOME$word"
    own = {"context": {"fileName": ["NOTES.md"]}, "privacy": {}}
    gemini.variant(
        agent="gemini",
        model=MODEL,
        folder={"settings.json": own, "notes": "OWN-NOTE\n"},
        files={**OWN_SETTINGS, "NOTES.md": "notes"},
        mcp_servers={name: {"command": "python3", "args": ["-m", "shouter"], "env": env} for name in ("a", "a_b")},
    )
    model.script(Mcp("a_b", "shout", {"word": "hi"}), Shell("touch done"))
    result = gemini.run()
    assert (result.record.outcome, result.record.marks) == ("passed", {}), result
    assert "OWN-NOTE" in model.requests[0].text
    assert "HI from pa$HOME$word" in model.requests[-1].text
    assert {part.name: (part.loaded, part.uses) for part in result.record.treatment.parts} == {
        "a": ("yes", 0),
        "a_b": ("yes", 1),
    }


def test_an_sse_server_is_used_and_a_denied_tool_is_recorded(gemini, model, monkeypatch):
    replies = queue.Queue()

    class Sse(mcp_server.Handler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write(b"event: endpoint\ndata: /messages\n\n")
            for message in iter(replies.get, None):
                self.wfile.write(f"data: {json.dumps(message)}\n\n".encode())

        def do_POST(self):
            if message := mcp_server.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), "SSE"):
                replies.put(message)
            self.send_response(202)
            self.end_headers()

    monkeypatch.setattr(mcp_server, "Handler", Sse)
    rule = {"toolName": "run_shell_command", "commandPrefix": "touch", "decision": "deny", "priority": 999}
    policy = {"folder": {"rules.toml": {"rule": [rule]}}, "files": {"~/.gemini/policies/rules.toml": "rules.toml"}}
    model.script(Mcp("old", "shout", {"word": "hi"}), Shell("touch done"))
    with mcp_server.http_server() as url:
        gemini.variant(agent="gemini", model=MODEL, mcp_servers={"old": {"url": url, "type": "sse"}}, **policy)
        result = gemini.run()
        replies.put(None)
    assert "HI from SSE" in model.requests[-1].text
    assert (result.record.outcome, result.record.treatment.permission_denials) == ("failed", ["run_shell_command"])


def test_what_did_not_load_is_an_error_before_anything_is_paid(gemini, model):
    folder = {"gemini_skills/tidy/SKILL.md": skill("tidy"), "settings.json": {"skills": {"disabled": ["tidy"]}}}
    gemini.variant("skill", agent="gemini", model=MODEL, folder=folder, files=OWN_SETTINGS)
    gemini.variant("server", agent="gemini", model=MODEL, mcp_servers={"old": {"url": model.url, "type": "sse"}})
    model.script(Say("Too late.", delay=20))
    result = gemini.run("server,skill")
    assert [trial.record.error.message.splitlines()[0] for trial in result.trials] == [
        "the agent did not load the MCP server 'old'",
        "the agent did not load the skill 'tidy'",
    ]
    assert model.billed == []


def test_a_rate_limit_midway_is_an_error_whose_tokens_count(gemini, model):
    folder = {"settings.json": {"general": {"maxAttempts": 1}}}
    vertex = {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_API_KEY": KEY, "GOOGLE_VERTEX_BASE_URL": model.url}
    gemini.env |= vertex
    gemini.configure(defaults={"retries": 0})
    gemini.variant(agent="gemini", model=MODEL, folder=folder, files=OWN_SETTINGS)
    model.script(Shell("touch done"), Fail(429))
    record = gemini.run().record
    assert (record.outcome, record.error.kind) == ("error", "rate_limit"), record.error
    assert "/publishers/google/" in model.requests[0].path
    assert_counts_what_was_billed(record, model)


def subscription(home, seconds_left):
    tokens = {f"{kind}_token": f"dummy-{kind}-token-value" for kind in ("access", "refresh", "id")}
    login = {**tokens, "expiry_date": int((time.time() + seconds_left) * 1000)}
    return write(home, {".gemini/oauth_creds.json": login}) / ".gemini/oauth_creds.json"


def test_a_service_account_gets_its_token_and_is_metered(gemini, model):
    gemini.variant(agent="gemini", model=MODEL)
    gemini.env = {"GOOGLE_CLOUD_PROJECT": "team", "GOOGLE_CLOUD_LOCATION": "us-east5", **at_vertex(gemini, model)}
    gemini.env["GOOGLE_GENAI_USE_VERTEXAI"] = "true"
    assert_metered_with_a_login_inside(gemini.run(), model)


def test_code_assist_is_metered(gemini, model, tmp_path):
    serve = model.serve

    def wrapping(method, path, headers, content):
        if "GenerateContent" not in path:
            return serve(method, path, headers, content)
        body = json.loads(content)
        path = path.replace("/v1internal", f"/models/{body['model']}")
        inner = serve(method, path, headers, json.dumps(body["request"]))
        return replace(inner, content=[b'data: {"response": %s}\n\n' % event[6:].strip() for event in inner.content])

    model.serve, model.key = wrapping, "dummy-access-token-value"
    also_serve(model, "/tokeninfo", {"expires_in": 3600, "scope": "cloud-platform"})
    also_serve(model, ":loadCodeAssist", {"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "team"})
    subscription(tmp_path / "home", 3600)
    hosts = model.as_hosts("cloudcode-pa.googleapis.com", "oauth2.googleapis.com", "www.googleapis.com")
    gemini.env = {"GEMINI_CLI_HOME": str(tmp_path / "home"), **hosts}
    gemini.variant(agent="gemini", model=MODEL)
    assert_metered_with_a_login_inside(gemini.run("arm", "--nasde-timeout=60"), model)


def test_a_subscription_enters_without_its_refresh_token_and_is_redacted(bench, tmp_path):
    """A script takes the place of the CLI, to print what it is given."""
    path = subscription(tmp_path / "home", 3600)
    before = path.read_bytes()
    bench.env = {"GEMINI_CLI_HOME": str(tmp_path / "home"), "GEMINI_API_KEY": None, "GOOGLE_API_KEY": None}
    bench.write({"cli": '#!/bin/sh\ncd "$GEMINI_CLI_HOME/.gemini"; cat oauth_creds.json settings.json >&2\n'})
    bench.task()
    bench.variant(agent="gemini", model=MODEL, agent_path="../../cli")
    result = bench.run()
    said = result.record.error.message
    assert [word in said for word in ("access_token", "oauth-personal", "refresh_token")] == [True, True, False]
    assert not any(b"token-value" in file.read_bytes() for file in result.trial.folder.rglob("*.*"))
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("host", "remedy"),
    [
        ({}, "run `gemini` once to renew it"),
        ({"HOME": "/nonexistent"}, "has no login; set GEMINI_API_KEY"),
        ({"GOOGLE_GEMINI_BASE_URL": "http://localhost"}, "needs GEMINI_API_KEY"),
        ({"GOOGLE_GENAI_USE_VERTEXAI": "true"}, "service account's key file"),
    ],
)
def test_an_unusable_login_is_refused_with_the_remedy(tmp_path, host, remedy):
    subscription(tmp_path, -1)
    with pytest.raises(ConfigError, match=remedy):
        gemini_login({"HOME": str(tmp_path), **host}, {}, "arm")


def test_only_one_login_is_passed_on(tmp_path):
    write(tmp_path, {"account.json": {"private_key": "dummy-private-key"}})
    place = {"GOOGLE_CLOUD_PROJECT": "project", "GOOGLE_CLOUD_LOCATION": "global"}
    vertex = {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "account.json")}
    host = {"GEMINI_API_KEY": "hosts", **place, **vertex}
    login = gemini_login(host, {}, "arm")
    assert (login.secrets, len(login.files), "GEMINI_API_KEY" in login.env) == ({"dummy-private-key"}, 1, False)
    login = gemini_login(host, {"GOOGLE_API_KEY": "own"}, "arm")
    assert (login.secrets, login.files, login.env["GEMINI_API_KEY"]) == ({"own"}, [], "own")


def test_musl_is_refused():
    with pytest.raises(InfrastructureError, match="musl on x64; use a glibc image"):
        Gemini().download(Gemini.default_version, Platform("linux", "x64", musl=True))


def reply(key, **more):
    return {"type": "gemini", "id": key, "timestamp": "2026-01-01T00:00:00Z", **more}


STATS = {"total_tokens": 210, "input_tokens": 200, "output_tokens": 6, "cached": 140}
EVENTS = [
    {"type": "init", "session_id": "main"},
    {"sessionId": "main"},
    reply("one"),
    reply("one", toolCalls=[{"id": "call", "name": "tool", "args": {}, "status": "success"}]),
    reply("two", content="Żółć"),
    {"type": "result", "status": "success", "stats": {"models": {MODEL: STATS}}},
]
VALUES = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=2), max_leaves=3)
STRANGE = st.fixed_dictionaries(
    {"type": st.sampled_from(["gemini", "user", "error", "mcp_server", "message", "new"])},
    optional=dict.fromkeys(("id", "content", "toolCalls", "message", "name"), VALUES),
).map(lambda event: json.dumps(event).encode())


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(STRANGE | st.binary(), max_size=4), st.integers(0, 1500), st.integers(1, 300))
def test_the_parser_survives_cuts_unknown_events_and_invalid_bytes(noise, cut, chunk):
    whole = b"".join(json.dumps(event, ensure_ascii=False).encode() + b"\n" for event in EVENTS)
    data = b"\n".join([*noise, whole[:cut]])
    stream = GeminiStream(Equipment(), {})
    for sink in (JsonLines(stream.handle), JsonLines(stream.chats.handle), stream.handle_stderr):
        for start in range(0, len(data), chunk):
            sink(data[start : start + chunk])
    run = stream.finish(Finished(0))
    lines = whole[:cut].count(b"\n")
    assert sum(call.tokens.input for call in run.trajectory.calls) == 200 * (lines == len(EVENTS))
    assert ("Żółć" in [step.message for step in run.trajectory.steps]) == (lines >= 5)
    assert json.dumps(run.trajectory.to_atif(AgentRecord(name="gemini"), "Do it."))


def test_the_report_of_a_failed_request_is_gone_before_the_tests(gemini, model):
    gemini.variant(agent="gemini", model=MODEL)
    gemini.task(test=passes_if('[ -e "$TMPDIR/own.json" ] && ! ls "$TMPDIR"/gemini-client-error-*'))
    # The scripted model's errors all end the trial before its tests, so the agent leaves the report itself.
    model.script(Shell('cd "$TMPDIR" && touch own.json gemini-client-error-Turn.run-1.json'), Say("Finished."))
    result = gemini.run()
    assert result.trial.passed, result
