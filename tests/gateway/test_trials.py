"""What any agent gets from the gateway, shown with a `command` agent that knows nothing of it."""

import json
from dataclasses import replace

import pytest

from tests.agents.contract import assert_counts_what_was_billed
from tests.rig.bench import KEY, passes_if
from tests.rig.model import NO_CREDIT, OVERFLOW, USAGE_LIMIT, Call, Fail, MaxTokens, Refuse, Say, Stall, rate_limit

MODEL = "gpt-5.5"
# Runs each command that the model asks for, and ends at the first error.
AGENT = """
    import json, os, subprocess, sys, urllib.request

    messages = [{"role": "user", "content": sys.stdin.read()}]
    tools = [{"type": "function", "function": {"name": "sh"}}]
    while True:
        body = {"model": os.environ["NASDE_MODEL"], "messages": messages, "tools": tools}
        headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
        url = os.environ.get("FIXED_ADDRESS", os.environ["OPENAI_BASE_URL"]) + "/chat/completions"
        with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
            messages.append(json.load(response)["choices"][0]["message"])
        if not (calls := messages[-1].get("tool_calls")):
            sys.exit(print(messages[-1]["content"]))
        output = subprocess.getoutput(json.loads(calls[0]["function"]["arguments"])["command"])
        messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": output})
"""


def sh(command, **how):
    return Call("sh", {"command": command}, **how)


def prepared(bench, model, /, **variant):
    model.key = KEY
    bench.env |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"{model.url}/v1"}
    bench.write({"app/agent.py": AGENT})
    keys = {"command": "python3 agent.py", "model": MODEL, "api": "openai", **variant}
    bench.variant(**{name: value for name, value in keys.items() if value is not None})
    return bench


def test_a_command_agent_has_tokens_a_cost_and_a_trajectory(any_bench, model):
    prepared(any_bench, model).task(nasde={"check": [{"type": "tool_used", "tool": "sh"}]})
    model.script(sh("touch done; echo $OPENAI_API_KEY"), Say("Finished."))
    result = any_bench.run()
    record, steps = result.record, result.trial.trajectory["steps"]
    assert (record.outcome, record.marks, record.agent.answered_by) == ("passed", {}, [MODEL]), result
    assert_counts_what_was_billed(record, model)
    assert record.cost_usd > 0
    assert [(step["message"], "metrics" in step) for step in steps[1:]] == [("", True), ("Finished.", True)]
    assert "placeholder" in steps[1]["observation"]["results"][0]["content"]
    assert (record.gateway.not_used_because, record.gateway.credential_inside) == (None, False)
    assert "gateway" not in result.output


def test_an_agent_that_knows_only_the_makers_address_is_served_too(any_bench, model):
    prepared(any_bench, model, env={"FIXED_ADDRESS": "https://api.openai.com/v1"})
    any_bench.env |= {"OPENAI_BASE_URL": None, **model.as_hosts("api.openai.com")}
    any_bench.task(environment={"network_mode": "no-network"})
    model.script(sh("touch done"))
    result = any_bench.run()
    assert result.trial.passed, result
    assert {request.host for request in model.requests} == {"api.openai.com"}
    assert_counts_what_was_billed(result.record, model)


@pytest.mark.parametrize(
    ("api", "arguments"),
    [
        ("anthropic", "$ANTHROPIC_BASE_URL /v1/messages x-api-key $ANTHROPIC_API_KEY"),
        ("gemini", "$GOOGLE_GEMINI_BASE_URL /v1beta/models/m:generateContent x-goog-api-key $GEMINI_API_KEY"),
    ],
)
def test_each_api_has_its_usual_variables(bench, model, api, arguments):
    post = """
        import json, sys, urllib.request as web
        url, path, header, key = sys.argv[1:]
        body = {"model": "m", "messages": [{"role": "user", "content": "Hi."}], "contents": [{"parts": []}]}
        web.urlopen(web.Request(url + path, json.dumps(body).encode(), {header: key}))
    """
    prepared(bench, model, api=api, model=None, command=f"python3 post.py {arguments} && touch done").task()
    bench.write({"app/post.py": post})
    bench.env |= {"ANTHROPIC_API_KEY": KEY, "GOOGLE_API_KEY": KEY}
    bench.env |= {"ANTHROPIC_BASE_URL": model.url, "GOOGLE_GEMINI_BASE_URL": model.url}
    result = bench.run()
    assert result.trial.passed, result
    assert_counts_what_was_billed(result.record, model)


def test_a_class_that_calls_the_model_from_the_host_is_metered_and_judged(docker_bench, model):
    own = """
        import anthropic
        from pytest_nasde.agents.base import BaseAgent

        class Own(BaseAgent):
            def run(self, session):
                env, said = session.host_env, [{"role": "user", "content": session.task.instruction}]
                client = anthropic.Anthropic(api_key=env["ANTHROPIC_API_KEY"], base_url=env["ANTHROPIC_BASE_URL"])
                for _ in range(2):
                    reply = client.messages.create(model="claude-opus-4-6", max_tokens=9, messages=said).content[0].text
                    said += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Go on."}]
                    session.exec(reply)
    """
    prepared(docker_bench, model, agent="own:Own", command=None, model=None, api="anthropic").write({"own.py": own})
    docker_bench.env |= {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    for name, replies in {"solves": [Say("true"), Say("touch done")], "overflows": [Say("true"), OVERFLOW]}.items():
        docker_bench.task(name, instruction=f"CASE-{name}.")
        model.script(*replies, when=f"CASE-{name}.")
    result = docker_bench.run()
    endings = [(own.outcome, list(own.record.marks), len(own.record.calls)) for own in result.trials]
    assert endings == [("failed", ["agent_limit"], 1), ("passed", [], 2)], result


def test_the_model_the_service_and_the_agent_each_get_their_own_blame(bench, model):
    prepared(bench, model).configure(defaults={"retries": 1})
    begin = sh("true")
    cases = {
        "refuses": ([begin, Refuse()], ("failed", ["refused"])),
        "rambles": ([begin, MaxTokens()], ("failed", ["agent_limit"])),
        "overflows": ([begin, OVERFLOW], ("failed", ["agent_limit"])),
        "never-fits": ([OVERFLOW], ("error", "setup", 0)),
        "down": ([begin, Fail(503)], ("error", "model", 1)),
        "swapped": ([begin, sh("touch done", model="gpt-5-mini")], ("passed", ["other_model"])),
        "slow": ([sh("sleep 1.5"), Say("At last.", delay=3)], ("failed", ["timed_out"])),
        "hangs": ([begin, Stall()], ("error", "model", 1)),
    }
    for name, (replies, _) in cases.items():
        limit = {"timeout_sec": 4} if name in {"slow", "hangs"} else None
        bench.task(name, instruction=f"CASE-{name}.", agent=limit)
        model.script(*replies, when=f"CASE-{name}.")
    result = bench.run("arm", "-n3")

    def ending(record):
        if record.error:
            return "error", record.error.kind, len(record.discarded_tries)
        return record.outcome, list(record.marks)

    assert {trial.record.task: ending(trial.record) for trial in result.trials} == {
        name: own[1] for name, own in cases.items()
    }
    assert sum(trial.record.tokens.input for trial in result.trials if trial.record.tokens) == model.total("input")
    assert "answered by gpt-5.5 in" in result.output and "gpt-5-mini in 1 trial" in result.output
    [swapped] = [case for case in result.cases if "swapped" in case.name]
    assert swapped.properties["nasde.answered_by"] == "gpt-5.5,gpt-5-mini"


def test_a_last_call_on_the_side_decides_nothing_and_a_refused_route_is_an_error(bench, model):
    script = """
        import json, os, sys, urllib.request as web

        def ask(path, **body):
            headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
            web.urlopen(web.Request(os.environ["OPENAI_BASE_URL"] + path, json.dumps(body).encode(), headers))

        case = sys.stdin.read().strip()
        ask("/responses", model="gpt-5.5", input="Work.", background=case == "background")
        if case == "files":
            ask("/files")
        open("done", "w")
        try:
            ask("/responses", model="gpt-5-mini", input=case)
        except OSError:
            pass
    """
    prepared(bench, model).write({"app/agent.py": script})
    for name in ("403", "503", "background", "files"):
        bench.task(name, instruction=name)
    model.respond = lambda request: Fail(int(request.body["input"])) if request.model != MODEL else None
    result = bench.run()
    endings = [(own.outcome, own.record.marks, own.record.discarded_tries) for own in result.trials]
    assert endings == [("passed", {}, [])] * 2 + [("error", {}, [])] * 2, result
    for own, said in zip(result.trials[2:], ("background mode", "POST /v1/files"), strict=True):
        assert said in own.record.error.message and "gateway = false" in own.record.error.message


def test_a_budget_stops_an_agent_whose_service_names_no_usage(bench, model):
    prepared(bench, model).task()
    serve = model.serve

    def without_usage(*request):
        response = serve(*request)
        return replace(response, content=json.dumps(json.loads(response.content) | {"usage": None}).encode())

    model.serve, model.respond = without_usage, lambda request: sh("true")
    record = bench.run("arm", "--nasde-max-cost=1").record
    assert (record.error.kind, len(model.requests)) == ("budget", 3)


def test_the_hosts_key_does_not_follow_a_variants_address(bench, model):
    prepared(bench, model, env={"OPENAI_BASE_URL": f"{model.url}/v1"}).task()
    bench.variant("unnamed", command="true", env={"OPENAI_API_KEY": "${OPENAI_API_KEY}"})
    bench.env["OPENAI_BASE_URL"], model.key = None, None
    result = bench.run("arm,unnamed")
    assert [request.keys for request in model.requests] == [{"none"}]
    assert "unnamed: no gateway, as no api is named" in result.output and "credential is inside" in result.output


def test_the_wait_for_a_rate_limit_is_not_the_agents_time(bench, model):
    prepared(bench, model).task()
    model.fail_first(1, rate_limit(6))
    model.script(sh("sleep 1; touch done"))
    result = bench.run("arm", "--nasde-timeout=5")
    record = result.record
    assert (record.outcome, record.marks, record.discarded_tries) == ("passed", {}, []), result
    assert record.phases_sec["waiting"] >= 6 > 5 > record.phases_sec["agent"] >= 1
    assert "for the model's service" in result.output


def test_a_rate_limit_that_lasts_is_an_error(bench, model):
    prepared(bench, model, api=None, env={"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "${OPENAI_API_KEY}"})
    bench.task()
    model.script(Fail(429))
    record = bench.run().record
    assert (record.outcome, record.error.kind, record.marks) == ("error", "rate_limit", {})


@pytest.mark.parametrize("reply", [USAGE_LIMIT, NO_CREDIT])
def test_a_login_that_is_used_up_stops_and_the_run_can_be_resumed(bench, model, reply):
    prepared(bench, model).task()
    bench.variant("sibling", command="python3 agent.py", model="gpt-5-mini", api="openai")
    model.respond = lambda request: reply if len(model.requests) > 2 else None
    model.script(sh("touch done"))
    result = bench.run("arm,sibling", "--nasde-attempts=2")
    errors = [trial.record.error for trial in result.trials if trial.record.error]
    assert ([error.kind for error in errors], len(model.requests)) == (["quota"] * 3, 3), result
    assert all("--nasde-reuse" in error.message for error in errors)
    assert ("resets at" in result.output) == (reply is USAGE_LIMIT)

    model.respond = None
    resumed = bench.run("arm,sibling", "--nasde-attempts=2", "--nasde-reuse")
    assert (resumed.code, len(model.requests)) == (0, 3 + 3 * 2), resumed


def test_a_model_that_is_forbidden_stops_no_other(bench, model):
    prepared(bench, model).task()
    bench.variant("sibling", command="python3 agent.py", model="gpt-5-mini", api="openai")
    model.respond = lambda request: Fail(403) if request.model == MODEL else None
    model.script(sh("touch done"))
    result = bench.run("arm,sibling", "--nasde-attempts=2")
    assert list(result.outcomes.values()) == ["error", "error", "passed", "passed"], result
    assert [request.model for request in model.requests].count(MODEL) == 1


def test_without_the_gateway_the_header_and_the_record_say_so(docker_bench, model):
    prepared(docker_bench, model, gateway=False).task(test=passes_if("[ -e done ]"))
    model.script(sh(f'[ "$OPENAI_API_KEY" = {KEY} ] && touch done'))
    result = docker_bench.run("arm", "--nasde-max-cost=1")
    assert "counts only the usage that the agent reports" in result.output
    assert (result.record.outcome, result.record.tokens, result.record.gateway.credential_inside) == (
        "passed",
        None,
        True,
    )
    assert "arm: no gateway, as gateway = false is set" in result.output
    assert "credential is inside the sandbox" in result.output


def test_a_key_that_the_task_is_given_too_is_said_to_be_inside(bench, model):
    prepared(bench, model).task(environment={"env": {"FOR_THE_APP": "${OPENAI_API_KEY}"}})
    assert "arm: the model's credential is inside the sandbox" in bench.run().output


@pytest.mark.parametrize(
    ("variant", "env", "said"),
    [
        ({}, {"OPENAI_API_KEY": None, "OPENAI_BASE_URL": None}, "api: there is no key; set OPENAI_API_KEY"),
        ({"env": {"OPENAI_BASE_URL": "https://other.test/v1"}}, {}, "so it is not sent to other.test"),
        ({}, {"OPENAI_BASE_URL": "localhost:8080"}, "OPENAI_BASE_URL should start with http://"),
        ({"api": "OpenAI "}, {}, "api: "),
        ({"agent": "claude", "command": None}, {"ANTHROPIC_API_KEY": KEY}, "claude needs none"),
        ({"agent": "nop", "command": None}, {}, "api: would be ignored by nop"),
    ],
)
def test_what_cannot_work_is_said_before_any_trial(bench, model, variant, env, said):
    prepared(bench, model, **variant).task()
    bench.env |= env
    result = bench.run()
    assert (result.trials, model.requests, said in result.output) == ([], [], True), result
