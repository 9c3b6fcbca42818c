"""The real Codex, against the scripted model."""

import base64
import hashlib
import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.agents.codex.agent import Codex
from pytest_nasde.agents.codex.login import codex_login
from pytest_nasde.agents.codex.rollout import Rollouts
from pytest_nasde.agents.codex.stream import CodexStream
from pytest_nasde.agents.events import JsonLines
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.errors import ConfigError, InfrastructureError
from pytest_nasde.results.records import AgentRecord
from pytest_nasde.sandboxes.base import Finished, Platform
from pytest_nasde.sandboxes.local.sandbox import host_platform
from tests.agents.contract import (
    AWAIT_SERVER,
    NEEDS_SERVER,
    SERVER,
    SERVER_KEPT,
    DirectCliContract,
    EquippedCliContract,
    also_serve,
    assert_counts_what_was_billed,
    assert_metered_with_a_login_inside,
    endings,
    image_where,
    play_at_once,
    skill,
)
from tests.rig.bench import KEY, passes_if, write
from tests.rig.model import Call, Mcp, Say, Shell, Usage, UseSkill, openai_responses

MODEL = "gpt-5.5"
CODE_MODE_MODEL = "gpt-6.3-astra"


def token(life_sec):
    claims = {"exp": int(time.time()) + life_sec, "https://api.openai.com/auth": {"chatgpt_plan_type": "plus"}}
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.signature"


def saved_login(folder, access):
    tokens = {"access_token": access, "id_token": token(5), "refresh_token": "single-use", "account_id": "account"}
    return write(folder, {"auth.json": {"tokens": tokens, "last_refresh": "2020-01-01T00:00:00Z"}})


class TestCodex(EquippedCliContract, DirectCliContract):
    agent, model_name, instruction_file, skills_folder = "codex", MODEL, "AGENTS.md", "agents_skills"
    short_limit_sec = 10

    def login(self, url):
        return {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"{url}/v1"}

    def edit(self, path):
        return [Call("apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+yes\n*** End Patch\n")]

    def describing_skills(self, folder):
        own = {"own.toml": {"features": {"omit_skill_descriptions": False}}}
        return {"folder": folder | own, "files": {"~/.codex/config.toml": "own.toml"}}

    def in_background(self, command, **more):
        return Call("exec_command", {"cmd": command, "yield_time_ms": 250, **more})

    def stop_background(self, request):
        return Call(
            "write_stdin", {"session_id": int(re.search(r"session ID (\d+)", request.text)[1]), "chars": "\x03"}
        )

    def test_settings_and_long_instructions_arrive_with_the_variants_own_config(self, bench, model):
        folder = {"AGENTS.md": "Filler.\n" * 9000 + "LAST-LINE\n", "own.toml": {"developer_instructions": "OWN-CONFIG"}}
        folder["agents_skills/named/SKILL.md"] = skill("named")
        self.prepare(bench, model, folder=folder, files={"~/.codex/config.toml": "own.toml"}, reasoning_effort="high")
        bench.task(instruction="Use $named here.")
        result = bench.run()
        assert result.trial.passed, result
        first = model.requests[0]
        assert [text for text in ("LAST-LINE", "OWN-CONFIG", "Body of named.") if text not in first.text] == []
        assert (first.body["reasoning"]["effort"], first.headers["authorization"]) == ("high", f"Bearer {KEY}")
        assert [(part.loaded, part.uses) for part in result.record.treatment.parts] == [("yes", 1)]

    def test_code_mode_counts_each_use_and_a_forked_subagent_once(self, docker_bench, model):
        servers = {"my-tool": {"command": "python3", "args": ["server.py"]}}
        self.prepare(docker_bench, model)
        docker_bench.write({"app/server.py": SERVER})
        folder = {"agents_skills/tidy/SKILL.md": skill("tidy")}
        docker_bench.variant(agent="codex", model=CODE_MODE_MODEL, mcp_servers=servers, folder=folder)
        shout = "text(await tools.mcp__my_tool__shout({word: 'hi'}));"
        spawn = Call("spawn_agent", {"task_name": "helper", "message": "Help."})
        wait = Call("wait_agent", {"timeout_ms": 30000})
        model.script(UseSkill("tidy"), Call("exec", shout * 2), spawn, wait, Shell("touch done"), Say("Finished."))
        child = [Say("Helped."), Mcp("my-tool", "shout", {"word": "child"})]

        def respond(request):
            is_child = "helper" in json.loads(request.headers["x-codex-turn-metadata"]).get("agent_name", "")
            return child.pop() if is_child else None

        model.respond = respond
        result = docker_bench.run()
        assert (result.record.outcome, result.record.marks, result.record.agent.reply) == ("passed", {}, "Finished.")
        assert_counts_what_was_billed(result.record, model)
        assert {part.name: part.uses for part in result.record.treatment.parts} == {"tidy": 1, "my-tool": 3}
        assert [part.seen for part in result.record.treatment.parts if part.kind == "skill"] == ["name_only"]
        (subagent,) = result.trial.trajectory["subagent_trajectories"]
        assert [step["message"] for step in subagent["steps"]] == ["", "Helped."]
        assert subagent["trajectory_id"] in json.dumps(result.trial.trajectory["steps"])

    def test_it_searches_and_compacts_on_its_usual_host_without_a_network_or_a_ca_store(
        self, docker_bench, model, monkeypatch
    ):
        self.prepare(docker_bench, model).variant(agent="codex", model=CODE_MODE_MODEL)
        docker_bench.env = {"OPENAI_API_KEY": KEY, **model.as_hosts("api.openai.com")}
        docker_bench.task(agent={"network_mode": "no-network"}, files=image_where("RUN rm -rf /etc/ssl /usr/lib/ssl"))
        also_serve(model, "/alpha/search", {"output": "FOUND-IT", "encrypted_output": None})
        summary, message = Say("Summary."), openai_responses._message
        compacted = {"type": "compaction", "id": "cmp_1", "encrypted_content": "COMPACTED"}
        monkeypatch.setattr(openai_responses, "_message", lambda own: compacted if own is summary else message(own))
        item_events = openai_responses._item_events
        done = [{"type": "response.output_item.done", "item": compacted}]
        monkeypatch.setattr(
            openai_responses, "_item_events", lambda *own: done if summary in own else item_events(*own)
        )
        search = Call("exec", "text(await tools.web__run({search_query: [{q: 'pytest'}]}));")
        replies = [search, Shell("true", usage=Usage(input=990_000, output=7)), summary, Shell("touch done")]
        model.respond = lambda request: replies.pop(0) if replies else Say("Finished.")
        result = docker_bench.run()
        assert (result.record.outcome, result.record.marks) == ("passed", {}), result
        assert "FOUND-IT" in model.requests[1].text
        assert model.requests[2].body["input"][-1] == {"type": "compaction_trigger"}
        assert "COMPACTED" in model.requests[3].text
        assert_counts_what_was_billed(result.record, model)
        assert result.record.tokens.web_searches == 1
        assert [step["metrics"]["completion_tokens"] for step in result.trial.trajectory["steps"][1:]] == [
            50,
            7,
            50,
            50,
        ]
        assert "failed to refresh available models" not in (result.trial.folder / "agent/stderr.txt").read_text()

    def test_another_makers_model_and_a_provider_of_the_users_own_are_metered(self, bench, model):
        self.prepare(bench, model).variant("local", agent="codex", model="qwen3-coder")
        provider = {"name": "house", "base_url": f"{model.url}/house", "env_key": "HOUSE_KEY"}
        own = {"own.toml": {"model_provider": "house", "model_providers": {"house": provider}}}
        files, env = {"~/.codex/config.toml": "own.toml"}, {"HOUSE_KEY": "key-of-the-house"}
        bench.variant("own", agent="codex", model=MODEL, folder=own, files=files, env=env)
        model.script(Shell("env | grep -q key-of-the-hous[e] || touch done"))
        result = bench.run("local,own")
        assert [(trial.outcome, trial.record.gateway.not_used_because) for trial in result.trials] == [
            ("passed", None)
        ] * 2, result
        assert {(request.path, *request.keys) for request in model.requests} == {
            ("/v1/responses", KEY),
            ("/house/responses", "key-of-the-house"),
        }
        assert not any("version" in request.headers for request in model.requests), "the built-in provider sends it"

    def test_a_command_that_cannot_be_kept_is_named_in_a_mark(self, docker_bench, model):
        self.prepare(docker_bench, model)
        docker_bench.variant(agent="codex", model=CODE_MODE_MODEL)
        server, on_terminal = self.in_background("python3 web.py"), self.in_background("sleep 'inf'", tty=True)
        own_start = {"files": image_where("RUN echo FILE=web.py >/start\nENV BASH_ENV=/start")}
        cases = {
            "exec": (NEEDS_SERVER | own_start, self.in_background("exec python3 $FILE"), AWAIT_SERVER),
            "terminal": (
                own_start,
                on_terminal,
                self.in_background("[ $FILE ] && touch done", tty=True),
                Shell("true"),
            ),
            "both": (NEEDS_SERVER, server, on_terminal, AWAIT_SERVER),
            "reused-pid": ({}, Shell("touch /nasde/private/agent/commands/1 && touch done")),
            "no-bash": (NEEDS_SERVER | {"files": image_where("RUN rm /bin/bash")}, server, AWAIT_SERVER),
        }
        records = play_at_once(docker_bench, model, cases)
        assert endings(records) == {
            "exec": SERVER_KEPT,
            "terminal": ("passed", "background_stopped"),
            "both": ("passed", "background_stopped", "processes_left_running"),
            "reused-pid": ("passed",),
            "no-bash": ("failed", "background_stopped"),
        }
        named = [records[name].marks["background_stopped"] for name in ("terminal", "both", "no-bash")]
        assert named == ["sleep 'inf'", "sleep 'inf'", "python3 web.py"]
        assert records["reused-pid"].phases_sec["agent"] < 60, "the hook held Codex until its own limit"
        assert sum(record.tokens.output for record in records.values()) == model.total("output")

    def test_a_variants_own_stop_hook_may_still_make_the_turn_go_on(self, bench, model):
        command = "[ -e done ] || { echo Go on. >&2; exit 2; }"
        handler = {"async": False, "command": command, "timeout": 9, "type": "command"}
        identity = json.dumps({"event_name": "stop", "hooks": [handler]}, separators=(",", ":"))
        trust = {"trusted_hash": f"sha256:{hashlib.sha256(identity.encode()).hexdigest()}"}
        hooks = {"Stop": [{"hooks": [handler]}], "state": {"/nasde/private/agent/codex/config.toml:stop:0:0": trust}}
        self.prepare(bench, model, folder={"own.toml": {"hooks": hooks}}, files={"~/.codex/config.toml": "own.toml"})
        model.script(self.in_background("sleep 600"), Say("Finished."), Shell("touch done"))
        record = bench.run().record
        assert (record.outcome, record.marks) == ("passed", {"background_stopped": "sleep 600"}), record.error

    def test_lingering_after_the_last_turn_is_no_timeout(self, bench, model):
        saved = b"\n".join(request_lines(0)).decode()
        script = f"""#!/bin/sh
mkdir "$CODEX_HOME/sessions" && echo '{saved}' > "$CODEX_HOME/sessions/rollout-1.jsonl"
touch done; echo '{{"type": "turn.completed"}}'; sleep 60
"""
        bench.write({"lingers": script})
        record = self.prepare(bench, model, agent_path="../../lingers").run("arm", "--nasde-timeout=2").record
        assert (record.outcome, record.marks, record.tokens.input) == ("passed", {}, 100), record.error

    def test_tools_that_cannot_start_are_an_error(self, bench, model):
        self.prepare(bench, model)
        (tool,) = Codex().download(Codex.default_version, host_platform())
        bench.variant(agent="codex", model=CODE_MODE_MODEL, agent_path=str(tool.folder / "bin/codex"))
        record = bench.run().record
        assert (record.outcome, record.error.kind) == ("error", "agent")
        assert "could not start its tools" in record.error.message

    def test_a_subscription_enters_without_its_refresh_token_and_leaves_no_trace(self, bench, model, tmp_path):
        self.prepare(bench, model)
        routing = {"workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"}
        also_serve(model, "/accounts/check", {"accounts": [{"id": "account", **routing}]})
        home = saved_login(tmp_path / "codex-home", access := token(86400))
        before = (home / "auth.json").read_bytes()
        bench.env = {"CODEX_HOME": str(home), **model.as_hosts("chatgpt.com")}
        bench.task(test=passes_if('[ -s done ] && [ ! -e "$(cat done)" ]'))
        model.script(Shell('cat "$CODEX_HOME/auth.json" && echo "$CODEX_HOME/auth.json" > done'))
        result = bench.run("arm", "--nasde-timeout=25")
        assert_metered_with_a_login_inside(result, model)
        assert model.requests[0].headers["authorization"] == f"Bearer {access}"
        assert access in model.requests[-1].text
        assert "single-use" not in model.requests[-1].text
        assert not any(access.encode() in path.read_bytes() for path in result.trial.folder.rglob("*.*"))
        assert (home / "auth.json").read_bytes() == before

    def test_preflight_refuses_an_expired_login_and_a_broken_config(self, bench, model, tmp_path):
        self.prepare(bench, model)
        files = {"~/.codex/config.toml": "own.toml"}
        bench.variant(
            "bad", agent="codex", model=MODEL, env={"CODEX_API_KEY": KEY}, files=files, folder={"own.toml": "["}
        )
        bench.env = {"CODEX_HOME": str(saved_login(tmp_path / "codex-home", token(-1)))}
        result = bench.run("arm,bad")
        assert (result.code, model.requests) == (4, []), result
        assert "has expired; run `codex login`" in result.output
        assert "config.toml: is not valid TOML" in result.output


def test_the_variants_key_wins_and_a_subscription_never_goes_to_the_hosts_gateway(tmp_path):
    assert codex_login({"CODEX_API_KEY": "host"}, {"OPENAI_API_KEY": "own"}, "").env == {"CODEX_API_KEY": "own"}
    host = {"CODEX_HOME": str(tmp_path), "OPENAI_BASE_URL": "http://gateway.invalid"}
    with pytest.raises(ConfigError, match="has no login"):
        codex_login(host, {}, "")
    saved_login(tmp_path, token(86400))
    assert codex_login(host, {}, "").env == {}


def test_a_platform_without_a_build_is_refused():
    with pytest.raises(InfrastructureError, match="not made for linux on s390x"):
        Codex().download(Codex.default_version, Platform("linux", "s390x"))


def line(kind, **payload):
    return json.dumps({"timestamp": "2027-01-01T00:00:00Z", "type": kind, "payload": payload}).encode()


def request_lines(number):
    usage = {"input_tokens": 100, "output_tokens": 10}
    return [
        line("response_item", type="function_call", call_id=f"c{number}", name="run", arguments='{"cmd": "é"}'),
        line("token_usage_record", response_id=f"r{number}", model=MODEL, usage=usage),
        line("response_item", type="function_call_output", call_id=f"c{number}", output="ok"),
        b'{"type": "item.completed", "item": {"type": "agent_message"}}',
    ]


KINDS = st.sampled_from(["session_meta", "response_item", "token_usage_record", "event_msg", "turn.failed", "new"])
LEAVES = st.none() | st.integers() | st.sampled_from(["message", "x_call", "x_output", "reasoning", "item_completed"])
VALUES = LEAVES | st.lists(LEAVES) | st.dictionaries(st.sampled_from(["type", "item", "id", "usage", "role"]), LEAVES)
NOISE = st.binary() | st.builds(lambda kind, a, b: line(kind, type=a, item=b, id=b), KINDS, VALUES, VALUES)


@given(st.lists(st.tuples(st.integers(0, 12), NOISE), max_size=6), st.integers(0, 3000), st.integers(1, 200))
def test_every_whole_usage_record_counts_whatever_is_cut_or_mixed_in(noise, cut, chunk):
    lines = [text for number in range(3) for text in request_lines(number)]
    for place, text in noise:
        lines.insert(place, text)
    data = b"\n".join([*lines, b""])[:cut]
    rollouts, stream = Rollouts(Equipment()), CodexStream(Equipment(), lambda: None)
    for sink in (JsonLines(rollouts.handle), JsonLines(stream.handle)):
        for start in range(0, len(data), chunk):
            sink(data[start : start + chunk])
        sink.flush()
    run = stream.finish(Finished(1), rollouts)
    whole = sum(request_lines(number)[1] in data for number in range(3))
    assert sum(call.tokens.input for call in run.trajectory.calls) == 100 * whole
    assert run.fault or "agent_crashed" in run.marks
    json.dumps(run.trajectory.to_atif(AgentRecord(name="codex"), "Do it."))
