"""Ids, and pytest's own ways of choosing tests."""

import pytest

from tests.rig.bench import Bench, passes_if, write

SERIAL_AND_PARALLEL = pytest.mark.parametrize("workers", ["-n0", "-n2"])


def ids(result):
    assert result.code == 0, result
    return [line for line in result.output.splitlines() if "::" in line]


def test_listing_needs_no_key_or_engine_and_writes_no_job(bench):
    bench.task("add-retry")
    bench.variant("current", agent="claude", model="claude-sonnet-4-5")
    bench.env["DOCKER_HOST"] = f"unix://{bench.root}/none.sock"
    assert ids(bench.run("current", "--co", "-q", "--nasde-sandbox=docker")) == [
        "tasks/add-retry/task.toml::trial[current]"
    ]
    assert ids(bench.run("current,nop", "--co", "-q", "--nasde-attempts=2")) == [
        f"tasks/add-retry/task.toml::trial[{name}]" for name in ("current-1", "nop-1", "current-2", "nop-2")
    ]
    assert bench.run("current", "--setup-plan").code == 0
    assert not (bench.root / "jobs").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-k", "retry and nop"], ["retry/task.toml::trial[nop]", "retry-v2/task.toml::trial[nop]"]),
        (["-m", 'nasde(task="retry", variant="oracle")'], ["retry/task.toml::trial[oracle]"]),
        (["tasks/other/task.toml::trial[nop]"], ["other/task.toml::trial[nop]"]),
        (["tasks/other"], ["other/task.toml::trial[oracle]", "other/task.toml::trial[nop]"]),
    ],
)
def test_trials_are_selected_like_any_test(bench, arguments, expected):
    for name in ("retry", "retry-v2", "other"):
        bench.task(name)
    assert ids(bench.run("oracle,nop", "--co", "-q", *arguments)) == [f"tasks/{name}" for name in expected]


@SERIAL_AND_PARALLEL
def test_last_failed_reruns_only_what_failed(bench, workers):
    bench.task("good")
    bench.task("bad", solve="true\n")
    assert len(bench.run("oracle", workers).trials) == 2
    assert bench.run("oracle", workers, "--lf").outcomes == {"bad__oracle__1": "failed"}


@pytest.mark.parametrize(("workers", "most"), [("-n0", 1), ("-n2", 2)])
def test_exit_first_starts_no_further_trial(bench, workers, most):
    bench.task()
    result = bench.run("nop", "--nasde-attempts=8", "-x", workers)
    assert result.code != 0
    assert 1 <= len(result.trials) <= most, result
    assert len(result.cases) == len(result.trials)
    assert f"{8 - len(result.trials)} of 8 trials did not finish" in result.output


def test_the_hidden_layout_keeps_results_inside_it(bench):
    bench.task(nasde={"source": {"path": "../../../app"}})
    (bench.root / ".nasde").mkdir()
    (bench.root / "tasks").rename(bench.root / ".nasde/tasks")
    result = bench.run("oracle")
    assert [case.outcome for case in result.cases] == ["passed"], result
    assert len(list(bench.root.glob(".nasde/jobs/*/task__oracle__1/result.json"))) == 1


def test_harbor_task_folders_need_no_project_file(bench, tmp_path):
    folder = tmp_path / "harbor"
    task = {"task.toml": "[nasde.local]\n", "instruction.md": "Do it.", "solution/solve.sh": "touch done\n"}
    write(folder / "hello", {**task, "tests/test.sh": passes_if("[ -e done ]")})
    result = bench.pytest("--nasde-variant=oracle,nop", "--nasde-sandbox=local", cwd=folder)
    assert [case.outcome for case in result.cases] == ["passed", "failure"], result


def test_benchmarks_with_equal_ids_each_run_once_into_their_own_jobs(bench, tmp_path):
    other = Bench(tmp_path / "other")
    bench.task()
    other.task(solve="true\n")
    elsewhere = write(tmp_path / "elsewhere", {"pytest.ini": ""})
    result = bench.pytest("--nasde-variant=oracle", "-n2", "-c", "pytest.ini", bench.root, other.root, cwd=elsewhere)
    assert [trial.outcome for trial in bench.stored() + other.stored()] == ["passed", "failed"], result
    assert "1 failed, 1 passed" in result.output
    assert result.output.count("pass rate") == 2


def test_the_marker_narrows_a_python_test(bench):
    bench.task("a")
    bench.task("b")
    tests = """
        import pytest
        pytestmark = pytest.mark.nasde(task="a")

        @pytest.mark.nasde(variant="nop", attempt=2)
        def test_one(nasde_trial): ...

        @pytest.mark.nasde(task=["a", "b"])
        def test_task(nasde_task): ...
    """
    bench.write({"test_it.py": tests})
    assert ids(bench.run("oracle,nop", "test_it.py", "--co", "-q", "--nasde-attempts=2")) == [
        f"test_it.py::{name}" for name in ("test_one[a-nop-2]", "test_task[a]", "test_task[b]")
    ]


def test_a_scope_skips_other_tasks_and_naming_only_those_is_an_error(bench):
    bench.task("inside")
    bench.task("outside")
    result = bench.play("touch done", tasks=["inside"])
    assert (result.code, [case.outcome for case in result.cases]) == (0, ["passed", "skipped"])
    refused = bench.run("arm", "tasks/outside")
    assert refused.code == 4
    assert "covers only inside, and you selected outside" in refused.output
