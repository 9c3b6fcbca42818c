"""The real Claude Code, against the scripted model."""

import hmac
import json
import os
import re
import shutil
import subprocess
from hashlib import sha256
from urllib.parse import quote

import pytest

from pytest_nasde.agents.claude.agent import DEFAULT_VERSION, Claude
from pytest_nasde.agents.claude.background import REST_SEC
from pytest_nasde.sandboxes.local.sandbox import host_platform
from tests.agents.contract import (
    AWAIT_SERVER,
    NEEDS_SERVER,
    SERVER_ANSWERS,
    SERVER_KEPT,
    DirectCliContract,
    EquippedCliContract,
    assert_counts_what_was_billed,
    assert_metered_with_a_login_inside,
    at_vertex,
    endings,
    image_where,
    play_at_once,
    plugin,
    skill,
)
from tests.rig.bench import KEY, passes_if, write
from tests.rig.model import OVERFLOW, Call, Fail, Refuse, Say, Shell, Stall, Usage
from tests.rig.parts import require_agent

MODEL = "claude-sonnet-4-6"


@pytest.fixture
def claude(bench, model):
    require_agent("claude")
    bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    bench.task()
    bench.variant(agent="claude", model=MODEL)
    model.script(Shell("touch done"), Say("Finished."))
    return bench


class TestClaude(EquippedCliContract, DirectCliContract):
    agent, model_name, instruction_file, skills_folder = "claude", MODEL, "CLAUDE.md", "skills"
    needs_bash = True
    short_limit_sec = 10

    def login(self, url):
        return {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": url}

    def edit(self, path):
        return [Call("Write", {"file_path": path, "content": "yes\n"})]

    def in_background(self, command):
        return in_background(command)

    def stop_background(self, request):
        return Call("TaskStop", {"task_id": re.search(r"background with ID: (\w+)", request.text)[1]})

    def plugin_skill(self):
        return "kit:from-plugin"

    def plugin_server(self):
        return "plugin_kit_bundled"


def test_claude_gets_a_plugins_hooks_commands_and_subagents(claude, model):
    hook = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "echo HOOK-$((6 * 7))"}]}]}}
    extras = {
        "hooks/hooks.json": hook,
        "agents/checker.md": "---\nname: checker\ndescription: SUBAGENT-NOTE\n---\nCheck.\n",
        "commands/ship.md": "---\ndescription: COMMAND-NOTE\n---\nShip.\n",
    }
    write(claude.root / "kit", plugin(**extras))
    claude.variant(agent="claude", model=MODEL, plugin=[{"path": "../../kit", "build": "cp server.py built.py"}])
    result = claude.run()
    assert result.trial.passed, result
    assert [note for note in ("HOOK-42", "SUBAGENT-NOTE", "COMMAND-NOTE") if note not in model.requests[0].text] == []
    assert {(part.name, part.loaded) for part in result.record.treatment.parts} == {
        (name, "yes") for name in ("kit", "kit:from-plugin", "bundled")
    }
    assert "arm: skill kit:from-plugin used in 0 of 1 trial" in result.output


def test_what_claude_did_not_load_is_an_error_before_anything_is_paid(claude, model):
    write(claude.root / "kit", plugin(**{"hooks/hooks.json": "{broken", ".mcp.json": {}}))
    claude.variant("plugin", agent="claude", model=MODEL, plugin=[{"path": "../../kit"}])
    folder = {"skills/tidy/SKILL.md": skill("tidy"), "settings.json": {"skillOverrides": {"tidy": "off"}}}
    claude.variant(
        "skill", agent="claude", model=MODEL, folder=folder, files={".claude/settings.json": "settings.json"}
    )
    model.script(Stall())
    result = claude.run("plugin,skill", "--nasde-timeout=20")
    assert [trial.record.error.message.splitlines()[0] for trial in result.trials] == [
        "the agent did not load the plugin 'kit'",
        "the agent did not load the skill 'tidy'",
    ]


def test_skills_that_claude_lists_differently_still_count_as_loaded(claude):
    extras = {"quiet": "user-invocable: false", "manual": "disable-model-invocation: true", "scoped": "paths: '*.c'"}
    folder = {
        f"skills/{name}/SKILL.md": skill(name).replace("---\nBody", f"{line}\n---\nBody")
        for name, line in extras.items()
    }
    folder |= {"skills/renamed/SKILL.md": skill("other-name"), "skills/group/inner/SKILL.md": skill("inner")}
    claude.variant(agent="claude", model=MODEL, folder=folder)
    result = claude.run()
    assert result.trial.passed, result


def test_permission_denials_are_recorded(claude, model):
    folder = {"settings.json": {"permissions": {"deny": ["Bash(touch:*)"]}}}
    claude.variant(agent="claude", model=MODEL, folder=folder, files={"~/.claude/settings.json": "settings.json"})
    result = claude.run()
    assert (result.record.outcome, result.record.treatment.permission_denials) == ("failed", ["Bash"])
    assert "1 tool call denied permission: Bash" in result.output


def test_model_effort_and_trajectory(claude, model):
    result = claude.run("arm", "--nasde-model=claude-opus-4-7", "--nasde-effort=low")
    assert result.trial.passed, result
    assert {request.model for request in model.requests} == {"claude-opus-4-7"}
    assert model.requests[0].body["output_config"]["effort"] == "low"
    assert model.requests[0].headers["x-api-key"] == KEY
    assert (result.record.agent.version, result.record.agent.reply) == (DEFAULT_VERSION, "Finished.")
    assert result.record.marks == {}
    prompt, work, reply = result.trial.trajectory["steps"]
    assert (prompt["message"], reply["message"]) == ("Do it.\n", "Finished.")
    assert work["tool_calls"][0]["arguments"]["command"] == "touch done"
    assert work["observation"]["results"][0]["source_call_id"] == work["tool_calls"][0]["tool_call_id"]
    assert work["metrics"]["completion_tokens"] == 50


def test_a_subscription_token_from_dotenv_reaches_the_agent_alone(claude, model):
    claude.env = model.as_hosts("api.anthropic.com")
    claude.write({".env": f"CLAUDE_CODE_OAUTH_TOKEN={KEY}\nOPENAI_API_KEY=other-key\n"})
    claude.task(test=passes_if("[ -e done ] && ! env | grep -i -e anthropic -e claude"))
    model.script(Shell("env | grep OPENAI || touch done"))
    result = claude.run()
    assert result.trial.passed, result
    assert model.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert_metered_with_a_login_inside(result, model)


def test_a_variants_gateway_token_keeps_the_hosts_key_out(claude, model):
    claude.env["GATEWAY_TOKEN"] = "token-for-the-gateway"
    claude.variant(agent="claude", model=MODEL, env={"ANTHROPIC_AUTH_TOKEN": "${GATEWAY_TOKEN}"})
    assert claude.run().trial.passed
    assert model.requests[0].headers["authorization"] == "Bearer token-for-the-gateway"
    assert KEY not in json.dumps(model.requests[0].headers)


def test_bedrock_is_billed_at_its_own_price(claude, model):
    name = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    claude.env |= {"CLAUDE_CODE_USE_BEDROCK": "1", "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1", "AWS_REGION": "us-east-1"}
    claude.env["ANTHROPIC_BEDROCK_BASE_URL"] = model.url
    result = claude.run("arm", f"--nasde-model={name}")
    assert result.trial.passed, result
    assert model.requests[0].path.startswith("/model/")
    assert KEY not in json.dumps(model.requests[0].headers)
    assert_counts_what_was_billed(result.record, model)
    assert result.record.cost_usd == pytest.approx(0.00402 * 1.1)


def test_a_request_signed_with_access_keys_arrives_as_it_was_signed(claude, model):
    host, secret, seen = "bedrock-runtime.us-east-1.amazonaws.com", "dummy-secret-access-key", []
    claude.env = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "us-east-1", **model.as_hosts(host)}
    claude.env |= {"AWS_ACCESS_KEY_ID": "AKIDDUMMYDUMMY", "AWS_SECRET_ACCESS_KEY": secret}
    serve = model.serve
    model.serve = lambda *request: seen.append(request) or serve(*request)
    result = claude.run("arm", "--nasde-model=us.anthropic.claude-sonnet-4-5-20250929-v1:0")
    assert_metered_with_a_login_inside(result, model)

    method, path, headers, content = next(request for request in seen if "/invoke" in request[1])
    scope, names, signature = re.search(
        r"/(\S+), SignedHeaders=(\S+), Signature=(\w+)", headers["authorization"]
    ).groups()
    signed = "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in names.split(";"))
    canonical = "\n".join([method, quote(path), "", signed, names, sha256(content).hexdigest()])
    key = f"AWS4{secret}".encode()
    text = "\n".join(["AWS4-HMAC-SHA256", headers["x-amz-date"], scope, sha256(canonical.encode()).hexdigest()])
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    assert (headers["host"], key.hex()) == (host, signature)


def test_finishing_on_another_model_after_a_refusal_is_marked_and_shown(claude, model):
    named = "claude-opus-5-5"
    refusal = Refuse(stop_details={"type": "refusal", "category": "cyber", "explanation": None})
    replies = [Say("Finished."), Shell("touch done")]
    model.respond = lambda request: refusal if request.model == named else replies.pop()
    result = claude.run("arm", f"--nasde-model={named}")
    other = model.requests[-1].model
    assert (result.record.outcome, result.record.marks.get("other_model")) == ("passed", other), result
    assert result.cases[0].properties["nasde.answered_by"] == f"{named},{other}"
    assert other in result.output
    assert_counts_what_was_billed(result.record, model)


def test_an_overflow_that_claude_mends_with_a_summary_leaves_no_mark(claude, model):
    replies = [Shell("true"), Shell("true"), OVERFLOW, Say("<summary>Nothing yet.</summary>"), Shell("touch done")]
    model.respond = lambda request: replies.pop(0) if replies else Say("Finished.")
    result = claude.run()
    assert (result.record.outcome, result.record.marks) == ("passed", {}), result
    assert "Nothing yet." in model.requests[-1].text
    assert_counts_what_was_billed(result.record, model)
    assert all("metrics" in step for step in result.trial.trajectory["steps"][1:])


def test_vertex(claude, model):
    claude.env |= {"CLAUDE_CODE_USE_VERTEX": "1", "CLAUDE_CODE_SKIP_VERTEX_AUTH": "1", "CLOUD_ML_REGION": "us-east5"}
    claude.env |= {"ANTHROPIC_VERTEX_PROJECT_ID": "team", "ANTHROPIC_VERTEX_BASE_URL": f"{model.url}/v1"}
    result = claude.run()
    assert result.trial.passed, result
    assert "/projects/team/locations/us-east5/" in model.requests[0].path
    assert_counts_what_was_billed(result.record, model)


def test_a_service_account_gets_its_token_and_is_metered(claude, model):
    claude.env = {"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "us-east5", "ANTHROPIC_VERTEX_PROJECT_ID": "team"}
    claude.env |= at_vertex(claude, model)
    assert_metered_with_a_login_inside(claude.run(), model)


def test_each_request_is_priced_at_its_own_rate(claude, model):
    """Together the two are over the 200,000 tokens above which this model costs double."""
    usage = Usage(input=120_000, output=1000)
    model.script(Shell("touch done", usage=usage), Say("Finished.", usage=usage))
    assert claude.run("arm", "--nasde-model=claude-sonnet-4-5").record.cost_usd == pytest.approx(2 * (0.36 + 0.015))


def test_an_unknown_model_has_no_cost_until_it_is_priced(claude):
    result = claude.run("arm", "--nasde-model=house-model")
    assert result.record.cost_usd is None
    assert "nasde.cost_usd" not in result.cases[0].properties
    assert "no price is known for house-model" in result.output
    claude.write({"pricing.toml": {"models": {"house-model": {"input_per_1m": 1, "output_per_1m": 10}}}})
    assert claude.run("arm", "--nasde-model=house-model").record.cost_usd == pytest.approx(0.003)


@pytest.mark.parametrize("background", [False, True])
def test_a_subagents_tokens_count_once(claude, model, background):
    arguments = {"description": "help", "prompt": "CHILD-TASK", "model": "haiku", "run_in_background": background}
    model.script(Call("Agent", {**arguments, "subagent_type": "general-purpose"}), Say("Finished."))
    model.script(Shell("touch done"), Say("Helped."), when="CHILD-TASK")
    result = claude.run()
    assert result.trial.passed, result
    assert_counts_what_was_billed(result.record, model)
    assert {call.model for call in result.record.calls} == {request.model for request in model.requests}
    (child,) = result.trial.trajectory["subagent_trajectories"]
    assert all("haiku" in step["model_name"] for step in child["steps"])
    assert child["steps"][0]["tool_calls"][0]["arguments"]["command"] == "touch done"


def in_background(command):
    return Call("Bash", {"command": command, "run_in_background": True})


def subagent(prompt, background):
    arguments = {"description": "help", "prompt": prompt, "subagent_type": "general-purpose"}
    return Call("Agent", {**arguments, "run_in_background": background})


def test_claude_gets_the_results_that_it_waits_for_beside_a_server(claude, model):
    server, slow, wake = in_background("python3 web.py"), REST_SEC + 3, Shell("touch done")
    both = {"test": passes_if(f"[ -e done ] && {SERVER_ANSWERS}")}
    model.script(Shell(f"sleep {slow}"), Say("Helped."), when="CHILD-TASK")
    cases = {
        "command": (both, server, in_background(f"python3 -c 'import time; time.sleep({slow})'"), Say("Wait."), wake),
        "subagent": (both, server, subagent("CHILD-TASK", True), Say("Wait."), wake),
        "listening": ({}, in_background(f"python3 web.py & sleep {slow}; kill $!"), Say("Wait."), wake),
    }
    records = play_at_once(claude, model, cases, "--nasde-timeout=100")
    assert endings(records) == {"command": SERVER_KEPT, "subagent": SERVER_KEPT, "listening": ("passed",)}
    assert sum(record.tokens.output for record in records.values()) == model.total("output")


def test_claude_leaves_behind_whatever_will_not_end(claude, model):
    beats = {"test": passes_if("rm /tmp/beat; sleep 2; [ -e /tmp/beat ]")}
    worker = "import time\nwhile not time.sleep(0.2): open('/tmp/beat', 'w').close()\n"
    claude.write({"app/worker.py": worker})
    model.script(in_background("python3 web.py"), AWAIT_SERVER, Say("Helped."), when="CHILD-TASK")
    short = {"agent": {"timeout_sec": 12}}
    cases = {
        "moved": (NEEDS_SERVER, Call("Bash", {"command": "python3 web.py", "timeout": 1000}), AWAIT_SERVER),
        "redirected": (NEEDS_SERVER, in_background("exec python3 web.py >/dev/null 2>&1"), AWAIT_SERVER),
        "detached": (NEEDS_SERVER, in_background("python3 web.py &"), AWAIT_SERVER),
        "loop": (beats, in_background("while true; do touch /tmp/beat; sleep 0.5; done")),
        "worker": (beats | short, in_background("python3 worker.py")),
        "too-slow": (short, in_background("sleep 60; touch done")),
        "subagents": (NEEDS_SERVER, subagent("CHILD-TASK", False)),
    }
    records = play_at_once(claude, model, cases)
    assert endings(records) == {
        **dict.fromkeys(("moved", "redirected", "detached", "loop", "worker"), SERVER_KEPT),
        "too-slow": ("failed", "timed_out"),
        "subagents": ("failed", "background_stopped"),
    }
    assert records["loop"].phases_sec["idle"] >= REST_SEC
    assert (
        records["worker"].phases_sec["agent"] + records["worker"].phases_sec["idle"] <= records["worker"].duration_sec
    )
    assert records["subagents"].marks["background_stopped"] == "python3 web.py"
    assert sum(record.tokens.output for record in records.values()) == model.total("output")


def test_a_bash_that_claude_cannot_use_is_an_error_before_anything_is_paid(docker_bench, model):
    TestClaude().prepare(docker_bench, model)
    cases = {
        "dash": ({"files": image_where("RUN ln -sf dash /bin/bash")},),
        "restricted": ({"files": image_where("ENV SHELL=/bin/rbash")},),
        "no-tmp": ({"files": image_where("RUN chmod 755 /tmp"), "agent": {"user": "nobody"}},),
    }
    records = play_at_once(docker_bench, model, cases)
    assert (set(endings(records).values()), model.requests) == ({("error",)}, [])
    assert "bash does not work as bash" in records["dash"].error.message
    assert "/bin/rbash does not work as bash" in records["restricted"].error.message
    assert "/tmp" in records["no-tmp"].error.message


def test_running_out_of_turns_is_a_fair_try(claude, model):
    model.script(Shell("true"), Shell("touch done"))
    claude.variant(agent="claude", model=MODEL, max_turns=1)
    result = claude.run()
    assert (result.record.outcome, list(result.record.marks)) == ("failed", ["max_turns"]), result


def test_a_try_lost_to_the_model_is_repeated_and_still_costs(claude, model):
    tries = 9
    model.respond = lambda request: Fail(429) if 1 < len(model.requests) <= 1 + tries else None
    result = claude.run()
    assert result.trial.passed, result
    assert [failure.kind for failure in result.record.discarded_tries] == ["rate_limit"]
    assert len(model.billed) == 3
    assert_counts_what_was_billed(result.record, model)
    assert (result.trial.folder / "discarded/1/agent/trajectory.json").exists()


def test_a_machine_without_npm_plans_the_default_version_and_refuses_another(claude, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    claude.env["PATH"] = str(tmp_path / "bin")
    claude.variant("pinned", agent="claude", model=MODEL, agent_version="2.1.1")
    claude.variant("floating", agent="claude", model=MODEL, agent_version="latest")
    result = claude.run("arm,pinned,floating", "--nasde-allow-unconfined")
    assert result.code == 4
    assert "variants/pinned/variant.toml: npm is needed" in result.output
    assert "variants/floating/variant.toml: agent_version: should be one exact release" in result.output
    assert "variants/arm" not in result.output


def test_agent_path_runs_the_users_own_program(claude, tmp_path):
    claude.env["NASDE_CACHE_DIR"] = str(tmp_path / "cache")
    real = Claude().download(DEFAULT_VERSION, host_platform())[0].folder
    claude.configure(local={"read_only": [str(real)]})
    claude.write({"wrapper": f'#!/bin/sh\ntouch wrapped\nexec {real}/claude "$@"\n'})
    claude.variant(agent="claude", model=MODEL, agent_path="../../wrapper")
    result = claude.run()
    assert result.trial.changed_files == ["done", "wrapped"], result
    assert [path.name[:4] for path in (tmp_path / "cache/agents").iterdir()] == ["own-"]


def test_the_key_is_in_no_container_setting_or_command_line(docker_bench, model):
    require_agent("claude")
    docker_bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    marker = os.urandom(8).hex()
    docker_bench.task(agent={"user": "nobody"}, environment={"env": {"MARKER": marker}})
    docker_bench.variant(agent="claude", model=MODEL)
    model.script(Shell("touch done"))
    seen = []

    def look(request):
        names = subprocess.check_output(["docker", "ps", "--quiet"], text=True).split()
        seen.append(subprocess.run(["docker", "inspect", *names], capture_output=True, text=True).stdout)
        seen.append(subprocess.check_output(["ps", "-eww", "-o", "args"], text=True))

    model.respond = look
    result = docker_bench.run()
    assert result.trial.passed, result
    assert marker in seen[0]
    assert "--permission-mode" in seen[1]
    assert KEY not in "".join(seen)
