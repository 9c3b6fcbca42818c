"""What reuse takes, what it runs again, and what it only judges again."""

import json
import os
import signal

import psutil
import pytest

from pytest_nasde.sandboxes.docker.engine import containers_of, engine
from tests.hazards.test_blame import CLONE
from tests.hazards.test_blame_runs import wait_for
from tests.reviewers.rubric import DIMENSIONS
from tests.rig.bench import KEY, passes_if, write
from tests.rig.model import Say, ScriptedModel, Shell
from tests.rig.parts import require_agent

TESTING = f"testing-{os.getpid()}"
REUSE = "--nasde-reuse"


def reused(result):
    return [trial.folder.name for trial in result.trials if trial.record.reused_from]


def test_running_the_failures_again_does_not_raise_what_reuse_reports(coins):
    coins.write({"script": "PFPFPF" + "PPF" + "P"})
    twice = ("current", "--nasde-attempts=2")
    first = coins.run(*twice)
    assert [coins.run(*twice, "--lf").code for _ in range(2)] == [1, 0]
    again = coins.run(*twice, REUSE)
    assert (len(reused(again)), again.outcomes, "50% (3/6)" in again.output) == (6, first.outcomes, True)
    coins.run("proposed", "--nasde-attempts=2")
    merged = coins.nasde("compare", *coins.root.glob("jobs/2*"), "--baseline=proposed")
    assert (merged.code, "ran only what had failed before" in merged.output) == (1, True), merged


def test_another_parameter_is_another_trial(bench):
    bench.task()
    conftest = "import pytest\n@pytest.fixture(params={})\ndef nasde_sandbox(nasde_sandbox): return nasde_sandbox\n"
    bench.write({"conftest.py": conftest.format(["fast", {"depth": 1}, {"depth": 2}])})
    bench.play("touch done")
    bench.write({"conftest.py": conftest.format(["slow", {"depth": 1}, {"depth": 3}])})
    result = bench.run("arm", REUSE)
    assert [trial.record.variant for trial in result.trials if trial.record.reused_from] == ["arm+nasde_sandbox1"]


@pytest.mark.parametrize("table", ["variant", "verifier"])
def test_another_value_of_a_variable_is_another_trial_but_another_key_is_not(bench, table):
    env = {"MODE": "${MODE}", "SERVICE_API_KEY": "${SERVICE_API_KEY}"}
    bench.task(verifier={"env": env} if table == "verifier" else None)
    bench.variant(command="touch done", **{"env": env} if table == "variant" else {})
    bench.env = {"MODE": "fast", "SERVICE_API_KEY": "first"}
    first = bench.run()
    bench.env["SERVICE_API_KEY"] = "second"
    assert reused(bench.run("arm", REUSE))
    bench.env["MODE"] = "slow"
    assert not reused(bench.run("arm", REUSE))
    # Whoever has the job but not the key gets another hash from the right guess.
    bench.env |= {"MODE": "fast", "NASDE_FINGERPRINT_KEY": "theirs"}
    assert bench.run().record.fingerprints.circumstances != first.record.fingerprints.circumstances


def test_another_script_on_the_host_is_another_trial(bench, tmp_path):
    tools = write(tmp_path / "tools", {"agent.sh": "touch done"})
    bench.configure(local={"read_only": [str(tools)]})
    bench.task()
    bench.play(f"sh {tools}/agent.sh")
    os.utime(tools / "agent.sh", (0, 0))
    assert reused(bench.run("arm", REUSE))
    write(tools, {"agent.sh": "touch wrong"})
    assert bench.run("arm", REUSE).record.outcome == "failed"


def test_another_class_of_the_same_name_is_another_trial(coins):
    coins.run("current")
    coins.write({"coin.py": (coins.root / "coin.py").read_text().replace("Tossed.", "Thrown.")})
    assert not reused(coins.run("current", REUSE))


def test_another_endpoint_is_another_trial(bench, model):
    require_agent("claude")
    bench.task()
    bench.variant(agent="claude", model="claude-sonnet-4-6")
    with ScriptedModel() as other:
        results = []
        for server in (model, model, other):
            server.script(Say("Finished."))
            bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": server.url}
            results.append(bool(reused(bench.run("arm", REUSE))))
    assert results == [False, True, False]


@pytest.fixture
def asked(bench, model):
    """A dimension that an llm check scores, and which `messy` loses."""
    bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    bench.write({"assessment_dimensions.json": {"dimensions": DIMENSIONS["dimensions"][:1]}})
    bench.task(nasde={"check": [{"type": "llm", "prompt": "Is it tidy?", "dimension": "clarity", "points": 10}]})
    bench.variant("tidy", command="touch done")
    bench.variant("messy", command="touch done; echo MESS > notes")
    model.respond = lambda r: Say(json.dumps({"explanation": "So.", "answer": "no" if "MESS" in r.text else "yes"}))
    return bench


def test_reuse_asks_the_scored_checks_that_were_left_out(asked, model):
    gated = ("messy", "--nasde-baseline=tidy", "--nasde-attempts=4")
    assert (asked.run(*gated, "--nasde-without-eval").code, model.requests) == (0, [])
    for _ in range(2):
        result = asked.run(*gated, REUSE)
        assert (result.code, len(reused(result)), len(model.requests)) == (1, 8, 8), result
        assert "worse in score, clarity" in result.output


def test_eval_asks_them_under_each_reviewer_once_and_the_gate_keeps_reviewers_apart(asked, model):
    job = asked.run("tidy", "--nasde-without-eval").trial.folder.parent
    for reviewer, requests in (("claude-opus-4-6", 1), ("claude-haiku-4-5", 2), ("claude-opus-4-6", 2)):
        assert asked.nasde("eval", job, f"--eval-model={reviewer}").code == 0
        assert (asked.stored()[0].scores, len(model.requests)) == ({"clarity": 10}, requests)
    asked.configure(evaluation={"model": "claude-haiku-4-5"})
    other = asked.run("messy").trial.folder.parent
    assert "had another rubric or reviewer" in asked.nasde("compare", other, "--baseline", job).output


def test_a_required_check_is_asked_again_by_another_reviewer_and_the_agent_is_not_run_again(asked, model):
    asked.task(nasde={"check": [{"type": "llm", "prompt": "Is it tidy?"}]})
    (asked.root / "assessment_dimensions.json").unlink()
    first = asked.run("tidy")
    asked.configure(evaluation={"model": "claude-haiku-4-5"})
    model.respond = lambda r: Say("Who can say?")
    silent = asked.run("tidy", REUSE)
    assert (silent.code, silent.record.outcome, list(silent.record.marks)) == (1, "passed", ["check_could_not_run"])
    model.respond = lambda r: Say(json.dumps({"explanation": "So.", "answer": "no"}))
    strict = asked.run("tidy", REUSE)
    assert (first.record.outcome, strict.record.outcome, strict.record.marks) == ("passed", "failed", {}), strict
    assert (strict.code, strict.record.started_at) == (1, first.record.started_at)

    before, after = first.trial.folder.parent, asked.run("messy").trial.folder.parent
    assert "llm checks had another reviewer in task" in asked.nasde("compare", after, "--baseline", before).output
    assert asked.nasde("eval", before).code == 0
    assert "another reviewer" not in asked.nasde("compare", after, "--baseline", before).output
    assert {trial.outcome for trial in asked.stored() if trial.folder.parent == before} == {"failed"}


def stop_during_the_tests(bench, *arguments):
    with bench.start("--nasde-variant=arm", *arguments) as process:
        wait_for(is_testing, process)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=60)


def is_testing():
    return any(TESTING in (process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))


def slow_tests(condition):
    """They hang unless $QUICK_TOKEN is set, which by its name is no part of what reuse compares."""
    return f"""[ "$QUICK_TOKEN" ] || sh -c 'sleep 200; true' {TESTING}\n{passes_if(condition)}"""


QUICK = {"env": {"QUICK_TOKEN": "${QUICK_TOKEN:-}"}}
BEYOND_A_PATCH = {
    "outside": "touch ~/installed",
    "ignored": "echo built > .gitignore; touch built",
    "committed": "git add -A; git commit -qm Work",
    "untracked": "git rm -q --cached README.md",
    "pipe": "mkfifo pipe",
    "link": "ln done same",
    "server": "sleep 100 >/dev/null 2>&1 &",
    "folder": "mkdir empty",
    "mode": "touch key; chmod 600 key",
}


@pytest.mark.parametrize("also", ["", *BEYOND_A_PATCH])
def test_after_a_signal_the_agent_runs_again_only_if_its_patch_is_not_all_of_its_work(any_bench, also):
    any_bench.task(test=slow_tests("[ done -nt source ] && [ ! -e README.md ]"), verifier=QUICK)
    work = "touch source; sleep 0.1; mkdir __pycache__; touch __pycache__/x.pyc done; rm README.md; git status >&2"
    work += "; echo Said."
    any_bench.variant(command=f"{work}; {BEYOND_A_PATCH.get(also, '')}")
    stop_during_the_tests(any_bench)
    assert any_bench.stored() == []
    any_bench.env["QUICK_TOKEN"] = "1"
    record = any_bench.run("arm", REUSE).record
    assert (record.outcome, record.agent.reply, bool(record.reused_from)) == ("passed", "Said.\n", not also)
    assert list(any_bench.root.glob("jobs/*/*/unjudged.json"))[1:] == []


def test_claude_is_paid_once_though_its_tests_were_interrupted(any_bench, model):
    require_agent("claude")
    any_bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    used = {"check": [{"type": "tool_used", "tool": "Bash"}]}
    any_bench.task(test=slow_tests("[ -e done ]"), verifier=QUICK, nasde=used)
    any_bench.variant(agent="claude", model="claude-sonnet-4-6")
    model.script(Shell("touch done"), Say("Finished."))
    stop_during_the_tests(any_bench)
    any_bench.env["QUICK_TOKEN"], paid = "1", len(model.requests)
    result = any_bench.run("arm", REUSE, "--nasde-max-cost=0.000001")
    assert (result.code, len(model.requests), result.record.tokens.output) == (0, paid, model.total("output")), result
    assert reused(any_bench.run("arm", REUSE))
    merged = any_bench.nasde("report", *any_bench.root.glob("jobs/2*"))
    assert merged.output.startswith("1 of 1 trial passed\n")


def test_a_container_that_dies_during_the_tests_is_replaced_and_the_agent_is_not_run_again(docker_bench):
    docker_bench.task(test=f"sh -c 'sleep 4; true' {TESTING}\n{passes_if('[ -e done ]')}")
    docker_bench.variant(command="touch done; cat /proc/sys/kernel/random/uuid")
    with docker_bench.start("--nasde-variant=arm") as process:
        wait_for(is_testing, process)
        (unjudged,) = docker_bench.root.glob("jobs/*/*/unjudged.json")
        reply = json.loads(unjudged.read_bytes())["agent"]["reply"]
        run = json.loads((unjudged.parents[1] / ".nasde-job").read_bytes()).rpartition("/")[2]
        with engine() as api:
            api.kill(containers_of(run)[0]["Id"])
        output = process.communicate(timeout=120)[0]
    (record,) = (trial.record for trial in docker_bench.stored())
    assert (record.outcome, record.agent.reply) == ("passed", reply), output
    assert [failure.kind for failure in record.discarded_tries] == ["engine"]


BREAKING = """
    import os
    from pytest_nasde.errors import Fault, InfrastructureError
    from pytest_nasde.sandboxes.local.sandbox import Local, LocalSandbox

    def once(kind, name, fault):
        usual = getattr(kind, name)

        def broken(*arguments, **keywords):
            setattr(kind, name, usual)
            raise InfrastructureError(fault, "it broke")

        setattr(kind, name, broken)

    faults = {"build": (Local, "start", Fault.BUILD), "engine": (LocalSandbox, "download", Fault.ENGINE)}
    once(*faults[os.environ["FAULT"]])
"""


@pytest.mark.parametrize("fault", ["build", "engine"])
def test_a_fault_while_judging_again_costs_neither_the_patch_nor_the_agent(bench, fault):
    bench.task(test=slow_tests("[ -e done ]"), verifier=QUICK)
    bench.variant(command="touch done")
    stop_during_the_tests(bench)
    bench.env |= {"QUICK_TOKEN": "1", "FAULT": fault}
    bench.write({"conftest.py": BREAKING})
    for _ in range(2):
        assert bench.run("arm", REUSE).record.outcome == {"build": "error", "engine": "passed"}[fault]
    (bench.root / "conftest.py").unlink()
    trial = bench.run("arm", REUSE).trial
    assert (trial.outcome, "done" in trial.patch, bool(trial.record.reused_from)) == ("passed", True, True)


def test_a_class_that_is_edited_during_a_run_is_recorded_as_it_was_loaded(coins):
    edit = "from pathlib import Path\ndef pytest_nasde_trial_finished():\n    path = Path('coin.py')\n"
    coins.write({"conftest.py": edit + "    path.write_text(path.read_text().replace('touch done', 'touch nothing'))"})
    assert coins.run("current").code == 0
    assert not reused(coins.run("current", REUSE))


def test_work_is_judged_again_for_as_long_as_the_tests_cannot_connect_but_a_failure_never_is(bench):
    test = passes_if(f'{{ [ "$QUICK_TOKEN" ] || {CLONE}; }} && [ -e done ]')
    bench.task("error", test=test, verifier=QUICK)
    bench.task("unconfirmed", test=test, verifier=QUICK, solve=None)
    bench.variant(command="touch done")
    assert [list(bench.run("arm", REUSE).outcomes.values()) for _ in range(3)] == [["error", "failed"]] * 3
    bench.env["QUICK_TOKEN"] = "1"
    result = bench.run("arm", REUSE)
    assert (list(result.outcomes.values()), len(reused(result))) == (["passed", "failed"], 2), result


def test_a_host_file_that_changes_during_a_run_is_marked_and_reuse_tells_the_trials_apart(bench, tmp_path):
    script = write(tmp_path / "tools", {"agent.sh": "touch done"}) / "agent.sh"
    bench.configure(local={"read_only": [str(script)]})
    bench.task()
    bench.write({"conftest.py": f"def pytest_nasde_trial_finished(): open({str(script)!r}, 'w').write('true')"})
    first = bench.play(f"sh {script}", "--nasde-attempts=2")
    assert [list(trial.record.marks) for trial in first.trials] == [[], ["host_files_changed"]]
    (bench.root / "conftest.py").unlink()
    script.write_text("touch done")
    again = bench.run("arm", "--nasde-attempts=2", REUSE)
    assert (again.code, len(reused(again))) == (0, 1)


def test_the_gate_does_not_pool_trials_from_before_and_after_a_host_file_changed(bench, tmp_path):
    script = write(tmp_path / "tools", {"agent.sh": "touch done"}) / "agent.sh"
    bench.configure(local={"read_only": [str(script)]})
    bench.task()
    bench.variant("base", command=f"sh {script}")
    bench.write({"conftest.py": f"def pytest_nasde_trial_finished(): open({str(script)!r}, 'w').write('>done')"})
    gated = ("--nasde-baseline=base", "--nasde-attempts=4")
    mixed = bench.play(f"sh {script}", *gated)
    assert (mixed.code, "local.read_only changed during the run of task" in mixed.output) == (1, True), mixed
    again = bench.run("arm", *gated, REUSE)
    assert (again.code, len(reused(again))) == (0, 7), again


def test_with_reuse_the_host_files_are_walked_once_for_a_trial(bench, tmp_path):
    bench.configure(local={"read_only": [str(write(tmp_path / "tools", {"tool": ""}))]})
    bench.task()
    counting = """
        from pytest_nasde.trial import identity
        walk = identity.walk
        identity.walk = lambda path: print("WALKED") or walk(path)
    """
    bench.write({"conftest.py": counting})
    assert bench.play("touch done", REUSE, "-s").output.count("WALKED") == 1


@pytest.mark.parametrize("given", ['params=[pytest.param(KEY, id="staging")]', 'params=[KEY], ids=["staging"]'])
def test_a_parameter_with_an_id_is_in_no_result(bench, given):
    bench.task()
    fixture = f"@pytest.fixture({given})\ndef nasde_sandbox(nasde_sandbox): return nasde_sandbox"
    bench.write({"conftest.py": f"import pytest\nKEY = 'hunter2'\n{fixture}"})
    result = bench.play("touch done")
    stored = "".join(f"{path}{path.read_text()}" for path in bench.root.glob("jobs/2*/**/*.json"))
    assert (result.record.variant, "hunter2" in stored + result.output) == ("arm+staging", False)
