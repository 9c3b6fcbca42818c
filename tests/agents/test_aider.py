import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_nasde.agents.aider.agent import Aider
from pytest_nasde.agents.aider.stream import AiderStream
from pytest_nasde.agents.events import JsonLines
from pytest_nasde.errors import InfrastructureError
from pytest_nasde.sandboxes.base import Finished, Platform
from tests.agents.contract import SERVER, DirectCliContract, skill
from tests.rig.bench import KEY, commit, passes_if, write
from tests.rig.model import Say
from tests.rig.parts import IMAGE


def edit(path, old, new):
    return Say(f"{path}\n```\n<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n```\n")


class TestAider(DirectCliContract):
    agent = "aider"
    model_name = "gpt-4o"
    instruction_file = "AGENTS.md"
    short_limit_sec = 25

    def login(self, url):
        return {"OPENAI_API_KEY": KEY, "OPENAI_API_BASE": f"{url}/v1"}

    def go_on(self):
        return Say("Show me README.md")

    def solve(self):
        return [edit("done", "", "yes\n")]

    def test_it_sees_the_repository_and_leaves_only_its_edits(self, bench, model, tmp_path):
        self.prepare(bench, model, reasoning_effort="high", folder={"CONVENTIONS.md": "Always rhyme.\n"})
        own = {".env": "OPENAI_API_KEY=wrong\n", ".aider.conf.yml": "dry-run: true\n", "aider.py": "raise SystemExit\n"}
        ref = commit(tmp_path / "repo", {"shapes.py": "def perimeter():\n    return 1\n", **own})
        untouched = '[ -z "$(git diff --cached)" ] && [ "$(echo .aider*)" = .aider.conf.yml ]'
        source = {"path": None, "git": str(tmp_path / "repo"), "ref": ref}
        bench.task(instruction="!touch ran", nasde={"source": source}, test=passes_if(f"[ -e done ] && {untouched}"))
        result = bench.run()
        assert result.trial.passed, result
        assert result.trial.changed_files == ["done"]
        expected = ("Always rhyme.", "def perimeter", "!touch ran")
        assert [text for text in expected if text not in model.requests[0].text] == []
        assert model.requests[0].body["reasoning_effort"] == "high"

    def test_an_image_needs_neither_python_nor_git(self, docker_bench, model):
        self.prepare(docker_bench, model)
        recipe = f"FROM {IMAGE}-slim\nRUN rm -rf /usr/local/bin/* /usr/local/lib/*python*\n"
        recipe += "WORKDIR /app\nRUN echo 'def area(): pass' >a.py\n"
        docker_bench.task(nasde=None, files={"environment/Dockerfile": recipe})
        result = docker_bench.run()
        assert result.trial.passed, result
        assert "def area" in model.requests[0].text

    def test_other_providers_are_counted_as_billed(self, bench, model):
        self.prepare(bench, model)
        bench.env |= {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
        bench.env |= {"GEMINI_API_KEY": KEY, "GEMINI_API_BASE": f"{model.url}/v1beta"}
        bench.variant("a", agent="aider", model="claude-sonnet-4-5")
        bench.variant("g", agent="aider", model="gemini-2.5-pro")
        result = bench.run("a,g")
        assert [trial.record.error for trial in result.trials] == [None, None], result
        for kind in ("input", "cached", "cache_write", "output", "reasoning"):
            assert sum(getattr(trial.record.tokens, kind) for trial in result.trials) == model.total(kind), kind


def test_what_aider_cannot_use_is_refused_by_name(bench):
    bench.task()
    bench.env["OPENAI_API_KEY"] = KEY
    write(bench.root / "kit", {".claude-plugin/plugin.json": json.dumps({"name": "kit"}), "server.py": SERVER})
    arms = {
        "'tidy'": {"folder": {"skills/tidy/SKILL.md": skill("tidy")}},
        "plugin 'kit'": {"plugin": [{"path": "../../kit"}]},
        "server 'web'": {"mcp_servers": {"web": {"command": "cat"}}},
        "DEEPSEEK_API_KEY": {"model": "deepseek/deepseek-chat"},
        "should start with one of": {"model": "sonnet"},
        "AIDER_THINKING_TOKENS": {"model": "claude-sonnet-4-5", "reasoning_effort": "high"},
    }
    for number, keys in enumerate(arms.values()):
        bench.variant(f"v{number}", **{"agent": "aider", "model": "gpt-4o", **keys})
    result = bench.pytest("--nasde-all-variants")
    assert (result.code, [text for text in arms if text not in result.output]) == (4, []), result


def test_a_musl_image_is_refused():
    with pytest.raises(InfrastructureError, match="musl"):
        Aider().download(Aider.default_version, Platform("linux", "x64", musl=True))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(cut=st.integers(0, 300), noise=st.binary(max_size=30), unknown=st.sampled_from(["new", "reply", "edit"]))
def test_a_damaged_stream_keeps_exactly_its_whole_replies(cut, noise, unknown):
    event = {"type": "reply", "text": "Zażółć", "reasoning": "", "failure": ""}
    data = ((json.dumps(event, ensure_ascii=False) + "\n").encode() * 3)[:cut]
    stream = AiderStream(lambda calls: None)
    lines = JsonLines(stream.handle)
    for part in (b"\xff" + noise + b"\n", json.dumps({"type": unknown}).encode() + b"\n", data[:99], data[99:]):
        lines(part)
    run = stream.finish(Finished(0))
    assert [step.message for step in run.trajectory.steps] == ["Zażółć"] * data.count(b"\n")
    assert (run.fault is None) == (b"\n" in data)
