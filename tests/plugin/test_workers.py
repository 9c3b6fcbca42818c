"""Scheduling, progress, dying workers and signals."""

import os
import signal
import uuid

import psutil
import pytest

from tests.rig.bench import Result


def test_no_trial_waits_behind_a_long_one_and_session_fixtures_last(bench):
    for name in "abcdef":
        bench.task(name)
    conftest = """
        import time, pytest

        @pytest.fixture(scope="session", autouse=True)
        def costly(worker_id):
            with open("log", "a") as log: print("up", worker_id, file=log)
            yield
            with open("log", "a") as log: print("down", worker_id, file=log)

        @pytest.fixture(autouse=True)
        def first_outlasts_the_others(nasde_task, pytestconfig):
            deadline = time.monotonic() + 120
            while nasde_task.name == "a" and len(list(pytestconfig.rootpath.glob("jobs/*/*/result.json"))) < 5:
                assert time.monotonic() < deadline, "a trial is waiting behind this one"
                time.sleep(0.05)
    """
    bench.write({"conftest.py": conftest})
    result = bench.run("oracle", "-n2")
    assert [case.outcome for case in result.cases] == ["passed"] * 6, result
    assert "[100%]" in result.output
    assert sorted((bench.root / "log").read_text().splitlines()) == ["down gw0", "down gw1", "up gw0", "up gw1"]


def test_a_killed_worker_leaves_a_stored_error_and_the_run_goes_on(bench):
    conftest = """
        import os, pytest
        from pytest_nasde.agents.base import BaseAgent

        class Fatal(BaseAgent):
            def run(self, session): os.kill(os.getpid(), 9)

        @pytest.fixture
        def nasde_agent(): return Fatal()
    """
    bench.task("a", files={"conftest.py": conftest})
    bench.task("b")
    bench.write({"test_it.py": "def test_it(nasde_trial): ...\n"})
    result = bench.run("oracle", "-n1")
    assert (result.code, result.outcomes) == (1, {"a__oracle__1": "error", "b__oracle__1": "passed"}), result
    assert [(case.properties["nasde.task"], case.outcome) for case in result.cases] == [
        *[("a", "error")] * 2,
        *[("b", "passed")] * 2,
    ]
    assert "worker died" in result.cases[0].text
    assert result.output.count("crashed while running") <= 1


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM), (os.kill, signal.SIGTERM)]
)
def test_progress_is_shown_and_a_signal_keeps_what_has_finished(bench, tmp_path, workers, send, number):
    token, junit = uuid.uuid4().hex, tmp_path / "junit.xml"
    bench.task("a")
    bench.task("b", solve=f"sh -c 'sleep 200; true' {token}\n")

    def agents():
        return [process for process in psutil.process_iter(["cmdline"]) if token in (process.info["cmdline"] or [])]

    def as_in_a_terminal():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    arguments = ["--nasde-variant=oracle", workers, "-v", "-o", "nasde_progress_sec=0.2", f"--junitxml={junit}"]
    with bench.start(*arguments, preexec_fn=as_in_a_terminal) as process:
        try:
            seen = ""
            for line in process.stdout:
                seen += line
                if all(part in seen for part in ("PASSED", "1 of 2 trials done", "  b__oracle__1: ")) and agents():
                    break
            send(process.pid, number)
            seen += process.communicate(timeout=60)[0]
        finally:
            process.kill()
    result = Result(process.returncode, seen, bench.stored(), junit)
    assert (result.code, result.outcomes) == (2, {"a__oracle__1": "passed"}), result
    assert [(case.name, case.outcome) for case in result.cases] == [("tasks.a.task.toml::trial[oracle]", "passed")]
    assert "100% (1/1)" in seen
    assert "1 of 2 trials did not finish" in seen
    assert "Traceback" not in seen
    assert agents() == []


def starting_order(result):
    return "".join(trial.record.task for trial in sorted(result.trials, key=lambda trial: trial.record.started_at))


def test_the_longest_known_task_starts_first_after_those_never_run(bench):
    bench.task("a")
    bench.task("b", solve="sleep 3; touch done")
    assert starting_order(bench.run("oracle", "-n1")) == "ab"
    bench.task("c")
    assert starting_order(bench.run("oracle", "-n1")) == "cba"


def test_no_worker_waits_for_another_workers_build_while_other_trials_are_ready(bench):
    bench.task("a", nasde={"local": {"setup": [f"sleep 3 # {uuid.uuid4()}"]}})
    bench.task("b")
    order = starting_order(bench.run("oracle", "--nasde-attempts=3", "-n2"))
    assert sorted(order[:2]) == ["a", "b"]
