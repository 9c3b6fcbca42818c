"""What each real CLI tells its model of a variant's skills, and what that costs."""

import pytest

from tests.agents import test_claude, test_codex, test_gemini
from tests.rig.bench import write
from tests.rig.model import Say, Usage, UseSkill

CLIS = {"claude": test_claude.TestClaude(), "codex": test_codex.TestCodex(), "gemini": test_gemini.TestGemini()}
USER_ONLY = "disable-model-invocation: true\n"
MANIFEST = {".claude-plugin/plugin.json": {"name": "kit"}}


def skill(name, description, more=""):
    return {f"skills/{name}/SKILL.md": f"---\nname: {name}\ndescription: {description}\n{more}---\nBody of {name}.\n"}


def many(count, letters):
    """Their descriptions differ only at the end."""
    filler = ("Use it when the work calls for it. " * 20)[: letters - 10]
    return {path: text for n in range(count) for path, text in skill(f"s{n}", f"{filler} End {n}.").items()}


def variant(bench, name, agent, **keys):
    bench.variant(name, agent=agent, model=CLIS[agent].model_name, **keys)


def skills_of(trial):
    return {part.name: part for part in trial.record.treatment.parts if part.kind == "skill"}


def test_claude_describes_only_some_of_six_long_skills(bench, model):
    last = many(6, 400)["skills/s5/SKILL.md"].splitlines()[2].removeprefix("description: ")
    CLIS["claude"].prepare(bench, model, folder={**many(6, 400), "CLAUDE.md": f"Our skills:\n\n- s5: {last}\n"})
    result = bench.run("arm", "--nasde-markdown=report.md")
    assert result.trial.passed, result
    bare = [f"s{n}" for n in range(6) if f"\n- s{n}\n" in model.requests[0].text]
    assert "s5" in bare and "s0" not in bare
    assert {name: part.seen for name, part in skills_of(result.trial).items()} == {
        f"s{n}": "name_only" if f"s{n}" in bare else "described" for n in range(6)
    }
    line = f"the model saw {len(bare)} of 6 skills by name only: {', '.join(bare)}"
    assert line in result.output and line in (bench.root / "report.md").read_text()


@pytest.mark.parametrize("agent", CLIS)
def test_descriptions_are_found_as_each_cli_writes_them(bench, model, agent):
    folder = {
        **skill("folded", ">\n  The first line\n  and the second.\n\n  A paragraph."),
        **skill("listed", "|\n  Use it for:\n  - one\n  - two"),
        **skill("escaped", r'"Use <b> & \"q\" in a caf\u00e9,\nthen stop"'),
        **skill("quoted", "'It''s for quotes' # a comment"),
        **skill("manual", "Only for the user.", USER_ONLY),
        **skill("scoped", "Only for C files.", "paths: '*.c'\n"),
        **skill("named", "Only when named."),
        "skills/named/agents/openai.yaml": "policy:\n  allow_implicit_invocation: false\n",
        "skills/folder/SKILL.md": skill("declared", "Has two names.")["skills/declared/SKILL.md"],
    }
    CLIS[agent].prepare(bench, model, **CLIS[agent].describing_skills(folder))
    bench.task(instruction="Do without these:\n- scoped\n- named: Only when named.\n")
    model.script(UseSkill("manual"), Say("Finished."))
    result = bench.run()
    parts = skills_of(result.trial)
    hidden = {"claude": {"manual", "scoped"}, "codex": {"named"}, "gemini": set()}[agent]
    assert {name: (part.loaded, part.seen) for name, part in parts.items()} == {
        name: ("on_demand", "not_offered") if name in hidden else ("yes", "described") for name in parts
    }, result
    assert (len(parts), result.record.error) == (8, None)
    assert parts["manual"].uses == ("Body of manual." in model.requests[-1].text) == (agent != "claude")
    warning = f"claude does not offer the skill 'manual' ({USER_ONLY.strip()}) to the model"
    assert (warning in result.output) == (agent == "claude")


def test_a_variant_that_would_be_vanilla_is_refused_unless_the_task_asks_for_its_skill(bench, model):
    CLIS["codex"].prepare(bench, model)
    logins = bench.env
    CLIS["claude"].prepare(bench, model, folder=skill("manual", "Only for the user.", USER_ONLY))
    bench.env = logins | bench.env
    write(bench.root / "kit", {**MANIFEST, "hooks/hooks.json": {"hooks": {}}, "commands/ship.md": "Ship.\n"})
    variant(bench, "hooks", "codex", plugin=[{"path": "../../kit"}])
    result = bench.run("arm,hooks")
    assert (result.code, model.requests) == (4, []), result
    assert "claude does not offer the skill 'manual'" in result.output
    assert "codex gets nothing of the plugin 'kit': it has no skills or MCP servers" in result.output

    bench.task(instruction="Run /manual now.\n")
    model.script(UseSkill("manual"), Say("Finished."))
    part = skills_of(bench.run().trial)["manual"]
    assert (part.loaded, part.seen, part.uses) == ("yes", "not_offered", 1)


def test_a_skill_that_the_request_lacks_costs_nothing(bench, model):
    folder = {**skill("tidy", "Tidies the code up."), "settings.json": {"skills": {"disabled": ["tidy"]}}}
    folder["GEMINI.md"] = "- tidy: Tidies the code up.\n"
    CLIS["gemini"].prepare(bench, model, folder=folder, files={"~/.gemini/settings.json": "settings.json"})
    error = bench.run().record.error
    assert (error.kind, error.message.splitlines()[0]) == ("treatment", "the agent did not load the skill 'tidy'")
    assert model.requests == []


@pytest.mark.parametrize(("agent", "seen"), [("claude", "name_only"), ("codex", "cut_short"), ("gemini", "described")])
def test_what_230_skills_add_is_what_was_billed(bench, model, agent, seen):
    CLIS[agent].prepare(bench, model)
    write(bench.root / "kit", MANIFEST | many(230, 240))
    variant(bench, "big", agent, plugin=[{"path": "../../kit"}], **CLIS[agent].describing_skills({}))
    model.respond = lambda request: Say("Finished.", usage=Usage(input=len(request.text) // 4))
    result = bench.run("arm,big")
    plain, big = (len(request.text) // 4 for request in model.requests)
    assert [trial.record.treatment.first_request_tokens for trial in result.trials] == [plain, big], result
    assert [part.seen for part in skills_of(result.trials[1]).values()] == [seen] * 230
    added = f"{big - plain:,} tokens more than arm (measured on 1 task)"
    assert f"big: the first request had {big:,} tokens, {added}" in result.output
    assert "an estimate" not in result.output and "no trial used 230 skills" in result.output
    assert f"The first request of big had {added}" in bench.nasde("compare", "latest", "--baseline=arm").output


def test_without_the_gateway_the_cli_is_believed_and_the_size_is_an_estimate(bench, model):
    CLIS["gemini"].prepare(bench, model, folder=many(230, 240), gateway=False)
    result = bench.run()
    assert {(part.loaded, part.seen) for part in skills_of(result.trial).values()} == {("yes", None)}, result
    assert f"add about {result.record.treatment.context_tokens:,} tokens up front (an estimate)" in result.output


def test_a_vanilla_arm_that_only_the_first_request_shows_costs_nothing(bench, model):
    CLIS["claude"].prepare(bench, model)
    mine = "from pytest_nasde.agents.claude.agent import Claude\nclass Mine(Claude): skill_switches = ()\n"
    bench.write({"mine.py": mine})
    bench.variant(agent="mine:Mine", model=CLIS["claude"].model_name, folder=skill("manual", "For users.", USER_ONLY))
    error = bench.run().record.error
    assert (error.kind, model.requests) == ("treatment", [])
    assert "does not offer the skill 'manual'" in error.message


def test_instructions_that_are_staged_twice_do_not_cancel_a_skill(bench, model):
    folder = {**skill("tidy", "Tidies the code up."), "AGENTS.md": "Use these skills:\n- `tidy`: before each commit\n"}
    test_codex.TestCodex().prepare(bench, model, folder=folder, files={".claude/CLAUDE.md": "AGENTS.md"})
    record = bench.run().record
    assert (record.outcome, [part.seen for part in record.treatment.parts]) == ("passed", ["name_only"]), record.error


def test_an_ordinary_word_does_not_ask_for_a_skill(bench, model):
    test_claude.TestClaude().prepare(bench, model, folder=skill("release", "Only for the user.", USER_ONLY))
    bench.task(instruction="Fix the crash in the last release.\n")
    result = bench.run()
    assert (result.code, model.requests, "does not offer the skill 'release'" in result.output) == (4, [], True), result
