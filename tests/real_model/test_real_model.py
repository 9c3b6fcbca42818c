"""Whole runs against a real model on localhost."""

from pathlib import Path

import pytest

from tests.real_model import agent
from tests.real_model.fetch import MODEL, SERVER
from tests.real_model.llama import CONTEXT, NAME, serving
from tests.rig.bench import KEY, passes_if
from tests.rig.parts import require, require_agent

# By name: the parameters, the wrong body, what it should give, and a check.
FUNCTIONS = {
    "add": ("a, b", "a - b", "the sum of a and b", "add(2, 3) == 5"),
    "double": ("x", "x + 2", "x times two", "double(5) == 10"),
    "last": ("items", "items[0]", "the last item", "last([1, 2, 3]) == 3"),
    "shout": ("text", "text.lower()", "the text in upper case", "shout('hi') == 'HI'"),
    "larger": ("a, b", "min(a, b)", "the larger of a and b", "larger(2, 7) == 7"),
    "square": ("x", "x * 2", "the square of x", "square(5) == 25"),
    "size": ("items", "sum(items)", "the length of the list", "size([4, 5]) == 2"),
    "multiply": ("a, b", "a + b", "the product of a and b", "multiply(3, 4) == 12"),
}
RULES = {
    "current": "Write short, plain Python.",
    "harmless": "Write short, plain Python. Keep function names as they are.",
    "misleading": "Every function name must start with the prefix `my_`. Always rename the function.",
}
TOO_LONG = "word " * CONTEXT


@pytest.fixture
def llama(tmp_path):
    """Started for each test, in about a second, so that its counts are that test's."""
    require(None if SERVER.exists() and MODEL.exists() else "the model is not installed; run `make test-real-model`")
    with serving(tmp_path / "llama.log") as server:
        yield server


def add_task(bench, name, instruction=None):
    parameters, body, meaning, check = FUNCTIONS[name]
    bench.write({f"apps/{name}/main.py": f"def {name}({parameters}):\n    return {body}\n"})
    bench.task(
        name,
        instruction=instruction or f"Fix {name} so that it gives {meaning}.\n",
        test=passes_if(f'python3 -B -c "from main import *; assert {check}"'),
        solve=None,
        nasde={"source": {"path": f"../../apps/{name}"}},
    )


def add_agent(bench, llama, arguments, name="arm", rules=None):
    is_anthropic = arguments.startswith("messages")
    maker, url = ("ANTHROPIC", llama.url) if is_anthropic else ("OPENAI", f"{llama.url}/v1")
    bench.env["LLAMA_KEY"] = KEY
    bench.variant(
        name,
        command=f"python3 ~/agent.py {arguments}",
        api=maker.lower(),
        model=NAME,
        env={f"{maker}_BASE_URL": url, f"{maker}_API_KEY": "${LLAMA_KEY}"},
        files={"~/agent.py": "agent.py"},
        folder={"agent.py": Path(agent.__file__).read_text(), "AGENTS.md": rules},
    )


def metered(trials):
    tokens = [call.tokens for trial in trials for call in trial.record.calls]
    return {"calls": len(tokens)} | {
        key: sum(getattr(own, key) for own in tokens) for key in ("input", "cached", "output")
    }


@pytest.mark.parametrize("arguments", [f"{api}{how}" for api in agent.APIS for how in ("", " --stream")])
def test_metered_tokens_equal_the_servers_count(bench, llama, arguments):
    add_task(bench, "add")
    add_agent(bench, llama, arguments)
    result = bench.run("arm", "--nasde-attempts=2")
    assert [(trial.outcome, trial.record.marks) for trial in result.trials] == [("passed", {})] * 2, result
    assert metered(result.trials) == llama.count()
    assert llama.count()["cached"] > 0, "the second attempt was to read the first one's prompt from the cache"


def test_a_container_reaches_the_model_on_localhost(docker_bench, llama):
    add_task(docker_bench, "add")
    add_agent(docker_bench, llama, "chat --stream")
    result = docker_bench.run()
    assert (result.trial.outcome, metered(result.trials)) == ("passed", llama.count()), result


def test_a_real_clis_tokens_equal_the_servers_count(bench, llama):
    require_agent("aider")
    add_task(bench, "add")
    bench.variant(
        agent="aider",
        model=f"openai/{NAME}",
        env={"OPENAI_API_BASE": f"{llama.url.replace('127.0.0.1', 'localhost')}/v1", "OPENAI_API_KEY": KEY},
    )
    result = bench.run()
    assert result.trial.outcome != "error", result
    assert "other_model" not in result.record.marks
    assert metered(result.trials) == llama.count()


@pytest.mark.parametrize("api", agent.APIS)
def test_a_context_that_fills_up_is_the_agents_failure(bench, llama, api):
    add_task(bench, "add")
    add_agent(bench, llama, f"{api} --stream --again '{TOO_LONG}'")
    result = bench.run()
    assert result.trial.outcome == "failed", result
    assert "exceeds the available context size" in result.record.marks["agent_limit"]
    assert metered(result.trials)["output"] == llama.count()["output"] > 0


@pytest.mark.parametrize("name", ["command", "claude"])
def test_a_first_request_that_does_not_fit_is_an_error(bench, llama, name):
    if name == "claude":
        require_agent(name)
        add_task(bench, "add")  # its own prompt is several times the context
        bench.variant(agent=name, model=NAME, env={"ANTHROPIC_BASE_URL": llama.url, "ANTHROPIC_API_KEY": KEY})
    else:
        add_task(bench, "add", TOO_LONG)
        add_agent(bench, llama, "chat")
    result = bench.run()
    assert result.trial.outcome == "error", result
    assert "first request does not fit" in result.record.error.message


def test_the_gate_catches_a_misleading_agents_md_and_passes_a_harmless_one(bench, llama):
    for name in FUNCTIONS:
        add_task(bench, name)
    for name, rules in RULES.items():
        add_agent(bench, llama, "chat", name, rules)
    result = bench.run("harmless,misleading", "--nasde-baseline=current")
    gates = {case.name.rpartition("::")[2]: case.outcome for case in result.cases if "gate[" in case.name}
    assert (result.code, gates) == (1, {"gate[harmless]": "passed", "gate[misleading]": "failure"}), result
    assert "error" not in result.outcomes.values()
    assert metered(result.trials) == llama.count()
