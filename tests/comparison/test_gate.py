"""The gate, reuse, the budget and ablation, through pytest and the nasde command."""

import os
import signal
import time

import pytest

from tests.agents.contract import plugin, skill
from tests.reviewers.rubric import REVIEWER, add_rubric, answer
from tests.rig.bench import KEY, passes_if, write
from tests.rig.model import Say, Shell, Usage
from tests.rig.parts import require_agent

TWICE = "--nasde-attempts=2"


@pytest.fixture
def suite(bench):
    """`good` and `same` solve three tasks out of four, and `bad` none."""
    for name, language in zip("abc", ("Go", "Go", "C"), strict=True):
        bench.task(name, metadata={"language": language})
    bench.task("d", test=passes_if("false"), metadata={"language": "C"})
    for name, command in (("good", "touch done"), ("same", "touch ./done"), ("bad", "true")):
        bench.variant(name, command=command)
    return bench


def gate_cases(result):
    return {case.name.partition("::")[2]: case for case in result.cases if "gate[" in case.name}


def test_a_worse_variant_exits_1_and_an_equal_one_0(suite):
    worse = suite.run("bad", "--nasde-baseline=good", TWICE, "-n", "2")
    assert (worse.code, len(worse.trials)) == (1, 16), worse
    case = gate_cases(worse)["gate[bad]"]
    assert (case.outcome, case.properties["nasde.gate.verdict"]) == ("failure", "worse")
    assert "Gate failed, bad against good: worse in pass rate" in case.text
    rows = [" ".join(line.split()) for line in worse.output.splitlines()]
    assert any(row.startswith("pass rate 75% 0% -75 points") and " worse " in row for row in rows)
    assert {"Go 2 100% -> 0% -", "all of 2 pass (pass^2) 75% 0%", "a pass rate 100% 0%"} <= set(rows)

    equal = suite.run("same", "--nasde-baseline=good", TWICE)
    assert equal.code == 0, equal
    assert [case.outcome for case in equal.cases].count("failure") == 4
    assert gate_cases(equal)["gate[same]"].outcome == "passed"
    assert "this run could catch" in equal.output
    order = [trial.record.variant for trial in sorted(equal.trials, key=lambda trial: trial.record.started_at)]
    assert order == ["good", "same"] * 8

    stored = suite.nasde("compare", worse.trials[0].folder.parent, "--baseline=good")
    assert (stored.code, stored.output.strip()) == (1, case.text.strip())
    assert suite.nasde("compare", worse.trials[0].folder.parent, "--baseline=good", "--tolerance=0.8").code == 0


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_gate_forgives_no_other_test(suite, workers):
    suite.write({"test_patch.py": "def test_size(nasde_trial):\n    assert nasde_trial.record.task != 'd'\n"})
    result = suite.run("same", "--nasde-baseline=good", TWICE, "-n", workers)
    assert (result.code, gate_cases(result)["gate[same]"].outcome) == (1, "passed")


def test_a_run_that_stopped_early_does_not_pass(suite):
    result = suite.run("same", "--nasde-baseline=good", TWICE, "-x")
    assert result.code == 1
    assert "9 trials did not run to the end" in gate_cases(result)["gate[same]"].text


def test_errors_fail_the_gate_when_they_could_hide_a_drop(suite):
    suite.task("e", instruction="Rare.\n")
    suite.variant("unlucky", command="grep -q Rare && exit 127; touch done")
    suite.variant("broken", command="exit 127")
    assert suite.run("unlucky", "--nasde-baseline=good", TWICE).code == 0
    suite.variant("broken", command="grep -q Rare || exit 127; touch done")
    result = suite.run("broken", "--nasde-baseline=good", TWICE)
    assert result.code == 1
    assert "8 errors (0 in the baseline) or missing reviews could hide a drop in pass rate" in result.output


def test_a_design_that_cannot_be_significant_is_refused(suite):
    result = suite.run("bad", "--nasde-baseline=good", "-n", "2")
    assert (result.code, result.trials) == (4, [])
    assert "pass --nasde-attempts=2 or more" in result.output
    suite.run("good,bad")
    stored = suite.nasde("compare", "latest", "--baseline=good")
    assert stored.code == 1
    assert "can't tell, because no result of so few trials could be significant" in stored.output
    assert "did you mean 'good'" in suite.run("bad", "--nasde-baseline=god").output


def test_a_committed_baseline_file(suite):
    suite.run("good", TWICE)
    assert suite.nasde("compare", "latest", "--save=baseline.json").code == 0
    assert (suite.root / "baseline.json").stat().st_size < 4000
    assert suite.nasde("compare", "latest", "--save=nasde.toml").code == 4
    suite.configure(defaults={"variant": "good"})

    suite.task("new")
    result = suite.pytest("--nasde-baseline=baseline.json", TWICE, "--nasde-reuse")
    assert result.code == 0, result
    assert "Left out, not in the baseline: new" in result.output
    assert not any(trial.record.reused_from for trial in result.trials)
    assert suite.run("bad", "--nasde-baseline=baseline.json", TWICE).code == 1

    suite.task("a", instruction="Reworded.\n")
    result = suite.pytest("--nasde-baseline=baseline.json", TWICE)
    assert result.code == 1
    assert "changed since the baseline ran: a" in gate_cases(result)["gate[good]"].text


def test_a_drop_in_a_reviewed_dimension_fails_the_gate(suite, model):
    suite.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    for name in "abcd":
        add_rubric(suite, name)
    suite.variant("messy", command="touch done; echo MESS > notes")
    model.respond = lambda request: answer(clarity=4 if "MESS" in request.text else 9, scope=20)
    result = suite.run("messy", "--nasde-baseline=good", TWICE, "--nasde-eval-repetitions=1")
    assert result.code == 1
    assert "worse in score, clarity\n" in result.output


def test_a_killed_run_is_resumed_without_repeating_a_trial(suite):
    suite.variant("slow", command="sleep 0.2; touch done")
    with suite.start("--nasde-variant=slow", "--nasde-attempts=3", start_new_session=True) as process:
        while len(suite.stored()) < 5:
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
    finished = {trial.record.started_at for trial in suite.stored()}

    resumed = suite.run("slow", "--nasde-attempts=3", "--nasde-reuse", "-n", "2")
    assert 5 <= len(finished) < len(resumed.trials) == 12
    assert sorted(trial.record.started_at for trial in resumed.trials if trial.record.reused_from) == sorted(finished)
    assert f"slow: reused {len(finished)} trials, up to 1 minute old" in resumed.output

    more = suite.run("slow", "--nasde-attempts=4", "--nasde-reuse")
    assert len({trial.record.started_at for trial in more.trials}) == 16
    reused = [trial for trial in more.trials if trial.record.reused_from]
    assert (len(reused), [trial.outcome for trial in reused].count("failed")) == (12, 3)
    assert all(trial.changed_files == ["done"] and "done" in trial.patch for trial in reused)


def test_reuse_needs_equal_fingerprints_and_uses_a_trial_once(suite):
    suite.variant("twin", command="touch done")
    suite.variant("broken", command="exit 127")
    suite.run("good,broken")
    suite.task("a", instruction="Reworded.\n")
    result = suite.run("good,twin,same,broken", "--nasde-reuse")
    assert [trial.folder.name for trial in result.trials if trial.record.reused_from] == [
        f"{t}__good__1" for t in "bcd"
    ]


@pytest.fixture
def paid(bench, model):
    """Each trial costs $0.60 for the agent, and each review $0.40."""
    require_agent("claude")
    bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    bench.configure(evaluation={"eval_repetitions": 1})
    bench.task()
    add_rubric(bench)
    bench.variant(agent="claude", model="claude-sonnet-4-6")
    model.script(Shell("touch done", usage=Usage(input=100_000)), Say("Finished.", usage=Usage(input=100_000)))
    model.script(Say(answer(clarity=5, scope=15).text, usage=Usage(input=100_000)), when=REVIEWER)
    return bench


def test_the_budget_counts_agent_and_reviewer_and_reuse_pays_only_for_the_rest(paid, model):
    result = paid.run("arm", "--nasde-attempts=4", "--nasde-max-cost=2.7")
    assert (result.code, [case.outcome for case in result.cases]) == (1, ["passed"] * 2 + ["skipped"] * 2), result
    assert "$2.70 has too little left for the next trial, at about $1.00; the run cost $2.00." in result.output
    assert "about $3.00 and" in paid.run("arm", "--nasde-attempts=3", "--co").output

    before = len(model.requests)
    result = paid.run("arm", "--nasde-attempts=3", "--nasde-max-cost=3", "--nasde-reuse", "--nasde-eval-repetitions=2")
    assert (result.code, len(model.requests) - before) == (0, 1 + 1 + (2 + 2)), result
    assert [len(trial.assessment.reviews) for trial in result.trials] == [2, 2, 2]


def test_the_budget_holds_across_workers(paid):
    result = paid.run("arm", "--nasde-attempts=8", "--nasde-max-cost=0.95", "-n", "2")
    assert result.code == 1
    assert [trial.score for trial in result.trials] == [0.5]
    assert "the budget of $0.95 is spent; the run cost $1.00, $0.0500 over it" in result.output


def test_a_budget_refuses_a_model_without_a_price(paid):
    paid.configure(evaluation={"model": "house-reviewer"})
    result = paid.run("arm", "--nasde-max-cost=5", "--nasde-model=sonnet")
    assert (result.code, result.trials) == (4, [])
    assert all(f"the price of {name!r} is unknown" in result.output for name in ("sonnet", "house-reviewer"))


def test_ablation_says_what_each_part_adds(bench):
    for name in "abc":
        bench.task(name)
    write(bench.root / "kit", plugin())
    bench.task("d", nasde={"plugin": {"path": "../../kit"}})
    folder = {"CLAUDE.md": "Rules.\n", "skills/vital/SKILL.md": skill("vital"), "skills/idle/SKILL.md": skill("idle")}
    look = "ls -d CLAUDE.md ~/.agents/skills/* /opt/kit 2>/dev/null | xargs -n1 basename"
    look += '; grep -so tools "$NASDE_MCP_CONFIG"'
    command = f"{look}; [ -d ~/.agents/skills/vital ] && touch done"
    bench.variant(command=command, folder=folder, mcp_servers={"tools": {"command": "cat"}})
    result = bench.run("arm", "--nasde-ablate", TWICE)

    seen = {t.record.variant: set(t.record.agent.reply.split()) for t in result.trials if t.record.task == "d"}
    assert {name: seen["arm"] - parts for name, parts in seen.items()} == {
        "arm": set(),
        "arm-no-instructions": {"CLAUDE.md"},
        "arm-no-skill-vital": {"vital"},
        "arm-no-skill-idle": {"idle"},
        "arm-no-mcp-tools": {"tools"},
        "arm-no-plugin-kit": {"kit", "from-plugin"},
    }
    assert {t.record.task for t in result.trials if t.record.variant == "arm-no-plugin-kit"} == {"d"}
    for output in (result.output, bench.nasde("compare", "latest").output):
        rows = {tuple(line.split()[1:3]): line for line in output.splitlines() if line.startswith("arm ")}
        assert "+100 points" in rows["skill", "vital"]
        assert rows["skill", "vital"].endswith("better")
        assert rows["skill", "idle"].endswith("can't tell")


def test_shards_merge_into_one_verdict(suite):
    shards = [suite.run("good,bad", TWICE, *(f"tasks/{name}" for name in names)) for names in ("a", "bcd")]
    jobs = [shard.trials[0].folder.parent for shard in shards]
    assert "so few trials" in suite.nasde("compare", jobs[0], "--baseline=good").output
    merged = suite.nasde("compare", *jobs, jobs[0], "--baseline=good")
    assert merged.code == 1
    assert "pass rate 75% 0%" in " ".join(merged.output.split())
