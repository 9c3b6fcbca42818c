"""OpenCode, pi and Copilot CLI. They take seconds to start, so each runs only a part of the contract."""

import json
from fnmatch import fnmatch

import pytest

from pytest_nasde.agents.registry import traits_named
from tests.agents import contract
from tests.agents.contract import NOTES_WHAT_IT_TOUCHED, SERVER, assert_counts_what_was_billed, skill
from tests.rig.bench import KEY, passes_if
from tests.rig.model import Call, Say
from tests.rig.parts import require_agent

SHARED = {
    "test_instructions_reach_the_model_and_usage_is_what_was_billed",
    "test_skills_and_servers_from_every_source_are_used",
    "test_a_server_that_does_not_start_is_an_error_that_names_it",
}
OF_THE_REPOSITORY = {
    "CONTEXT.md": "REPOSITORY-NOTE\n",
    ".github/copilot-instructions.md": "REPOSITORY-NOTE\n",
    ".github/instructions/all.instructions.md": "REPOSITORY-NOTE\n",
    ".pi/APPEND_SYSTEM.md": "REPOSITORY-NOTE\n",
    "opencode.json": {"instructions": ["CONTEXT.md"]},
    **{f"{home}/skills/kept/SKILL.md": skill("REPOSITORY-NOTE") for home in (".github", ".opencode", ".pi")},
}


class ObservedContract(contract.EquippedCliContract):
    model_name = "openai/deepseek-chat"
    instruction_file = "AGENTS.md"
    skills_folder = "skills"
    also: tuple = ()
    """The other tests of the contract that it runs."""

    def __init_subclass__(cls):
        for name in {*dir(contract.EquippedCliContract)} - SHARED - {*cls.also}:
            if name.startswith("test_"):
                setattr(cls, name, None)

    def login(self, url):
        return {"OPENAI_API_KEY": KEY, "OPENAI_API_BASE": f"{url}/v1"}

    def at_anthropic(self, bench, model, name="claude-sonnet-4-6", **variant):
        require_agent(self.agent)
        bench.env |= {"ANTHROPIC_API_KEY": KEY, **model.as_hosts("api.anthropic.com")}
        bench.task()
        bench.variant(agent=self.agent, model=name, **variant)

    def test_on_the_makers_usual_host_it_gets_the_variant_and_nothing_else(self, bench, model):
        server = {"command": "python3", "args": ["server.py"], "env": {"SIGNATURE": "!a$HOME"}}
        self.at_anthropic(bench, model, reasoning_effort="high", mcp_servers={"my.tools": server})
        bench.write({f"app/{path}": text for path, text in {"server.py": SERVER, **OF_THE_REPOSITORY}.items()})
        bench.write({"conftest.py": NOTES_WHAT_IT_TOUCHED})
        instruction = "/mcp -v " + " ".join(f"word{number}" for number in range(15_000))
        bench.task(
            instruction=instruction,
            test=passes_if("[ -e done ] && ps -eo args | grep -x 'sleep 600' && [ ! -e .git/opencode ]"),
        )
        command = "touch done; env; nohup sleep 600 >/dev/null 2>&1 &"
        model.script(self.shout, Call("bash", {"command": command, "description": "Run it"}), Say("Finished."))
        result = bench.run()

        record, last = result.record, model.requests[-1]
        assert (record.outcome, result.trial.changed_files, record.agent.reply) == ("passed", ["done"], "Finished."), (
            result
        )
        assert [(part.name, part.loaded, part.uses) for part in record.treatment.parts] == [("my.tools", "yes", 1)]
        assert {(own.headers["host"], own.headers["x-api-key"], own.model) for own in model.requests} == {
            ("api.anthropic.com", KEY, "claude-sonnet-4-6")
        }
        assert (len(model.requests), set(model.proxied)) == (3, {"api.anthropic.com:443"})
        assert last.body["output_config"]["effort"] == "high"
        texts = (instruction, "HI from !a$HOME", "REPOSITORY-NOTE", KEY)
        assert [any(text in own.text for own in model.requests) for text in texts] == [True, True, False, False]
        assert_counts_what_was_billed(record, model)
        home, paths = json.loads((bench.root / "touched.json").read_text())
        patterns = [own.replace("~", home) + end for own in traits_named(self.agent).scratch for end in ("", "/*")]
        assert [path for path in paths if not any(fnmatch(path, own) for own in patterns)] == []


class TestOpenCode(ObservedContract):
    agent = "opencode"
    shout = Call("my_tools_shout", {"word": "hi"})

    def test_an_effort_that_the_model_lacks_is_refused(self, bench, model):
        self.at_anthropic(bench, model, reasoning_effort="xhigh")
        error = bench.run().record.error
        assert (error.kind, model.requests) == ("setup", [])
        assert "has low, medium, high, max" in error.message


class TestPi(ObservedContract):
    agent = "pi"
    also = (
        "test_nothing_of_the_users_own_set_up_reaches_the_model",
        "test_a_login_that_is_refused_or_used_up_is_an_error_and_stops_its_other_trials",
        "test_a_cli_that_never_asks_the_model_is_an_error",
        "test_a_cli_that_is_killed_shows_it_in_its_exit_code",
    )
    shout = Call("codemode", {"code": 'return await tools.mcp__my_tools__shout({word: "hi"})'})

    @pytest.mark.parametrize(
        ("name", "effort", "taken"),
        [("claude-sonnet-4", None, "claude-sonnet-4-"), ("claude-haiku-4-5", "max", "high")],
    )
    def test_it_may_not_take_the_nearest_model_or_effort(self, bench, model, name, effort, taken):
        self.at_anthropic(bench, model, name, **({"reasoning_effort": effort} if effort else {}))
        error = bench.run().record.error
        assert (error.kind, model.requests) == ("setup", [])
        assert f"pi would use {taken}" in error.message


class TestCopilot(ObservedContract):
    agent = "copilot"
    needs_bash = True
    also = ("test_an_image_without_bash_works_or_is_an_error_that_names_it",)
    shout = Call("my-tools-shout", {"word": "hi"})


def test_what_they_cannot_do_is_refused_before_paying(bench):
    bench.env |= {"ANTHROPIC_API_KEY": KEY, "GEMINI_API_KEY": KEY, "XAI_API_KEY": None}
    bench.task()
    bench.write({"broken.json": "{"})
    refused = {
        "opencode needs the gateway": {"agent": "opencode", "gateway": False},
        "opencode has no such limit": {"agent": "opencode", "max_turns": 3},
        "opencode has no login; set XAI_API_KEY": {"agent": "opencode", "model": "xai/grok-4"},
        "should start with one of openai/": {"agent": "pi", "model": "sonnet"},
        "pi cannot use the sse": {"agent": "pi", "mcp_servers": {"old": {"url": "http://localhost:1", "type": "sse"}}},
        "files: ~/.pi/agent/models.json": {"agent": "pi", "files": {"~/.pi/agent/models.json": "../../broken.json"}},
        "copilot does not speak Gemini's API": {"agent": "copilot", "model": "gemini-3.8-flash"},
    }
    for number, keys in enumerate(refused.values()):
        bench.variant(f"arm{number}", **{"model": "claude-sonnet-4-6", **keys})
    result = bench.run(",".join(f"arm{number}" for number in range(len(refused))))
    assert ([problem for problem in refused if problem not in result.output], result.trials) == ([], []), result
