"""Nobody pays by accident, and nothing meant for a sandbox runs on the host."""

import pytest

from tests.rig.bench import write

ORDINARY = "def test_ordinary(): ...\n"


@pytest.fixture
def bench(bench):
    bench.configure(defaults={"variant": "oracle"})
    bench.task()
    return bench


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_the_default_variant_runs_only_without_ordinary_tests(bench, workers):
    assert bench.pytest(workers).outcomes == {"task__oracle__1": "passed"}
    bench.write({"tests/test_app.py": ORDINARY + "def test_trial(nasde_trial): ...\n"})
    usual = bench.pytest(workers)
    assert (usual.code, usual.trials, len(usual.cases)) == (0, [], 1), usual
    assert "ask with --nasde-variant" in usual.output


def test_filters_do_not_turn_a_usual_run_into_a_paid_one(bench):
    bench.task(solve="true\n")
    bench.write({"tests/test_app.py": ORDINARY})
    asked = bench.run("oracle")
    assert [case.outcome for case in asked.cases] == ["failure"]
    assert bench.pytest("--lf").trials == []
    assert bench.pytest("-k", "not ordinary").trials == []


def test_a_broken_benchmark_leaves_the_usual_run_alone(bench):
    bench.write({"tasks/task/task.toml": "[broken", "test_app.py": ORDINARY})
    assert bench.pytest().code == 0


def test_ordinary_tests_that_cannot_be_imported_still_count(bench):
    bench.write({"test_app.py": "import not_installed\n"})
    result = bench.pytest("-n2")
    assert (result.code, result.trials) == (1, []), result


@pytest.mark.parametrize("project_is_benchmark", [True, False])
def test_testpaths_hide_the_benchmark_until_a_variant_is_named(bench, project_is_benchmark):
    project = bench.root if project_is_benchmark else bench.root.parent
    write(project, {"pytest.ini": "[pytest]\ntestpaths = tests\n", "tests/test_app.py": ORDINARY})
    usual = bench.pytest(cwd=project)
    assert (usual.code, usual.trials) == (0, [])
    asked = bench.pytest("--nasde-variant=oracle", "-n2", cwd=project)
    assert (asked.outcomes, len(asked.cases)) == ({"task__oracle__1": "passed"}, 1), asked


def test_a_run_above_the_benchmark_starts_no_trial_and_loads_nothing_heavy(bench):
    test = """
        import sys
        def test_light():
            assert not {"pydantic", "docker", "requests", "filelock"} & set(sys.modules)
    """
    result = bench.pytest(cwd=write(bench.root.parent, {"test_light.py": test}))
    assert (result.code, result.trials, len(result.cases)) == (0, [], 1), result


def test_a_misspelt_path_in_a_task_starts_nothing(bench):
    result = bench.pytest("tasks/task/tsak.toml")
    assert (result.code, result.trials) == (4, [])


@pytest.mark.parametrize(
    ("start", "arguments", "code"),
    [
        (".", [], 0),
        (".", ["tasks/task"], 0),
        (".", ["tasks/task/tests/test_it.py"], 0),
        (".", ["-o", "testpaths=tasks/*"], 0),
        ("tasks/task", ["-n2"], 0),
        ("tasks/task/tests", [], 0),
        (".", ["jobs"], 5),
        (".", ["jobs/old/trial"], 4),
        ("variants/arm", [], 4),
    ],
)
def test_sandbox_code_is_never_imported(bench, tmp_path, start, arguments, code):
    witness = tmp_path / "imported"
    folders = ["tasks/task/tests", "tasks/task/environment", "variants/arm", "variants/arm/tests", "jobs/old/trial"]
    files = {
        f"{folder}/{name}": f"open({str(witness)!r}, 'w')\n"
        for folder in folders
        for name in ("conftest.py", "test_it.py")
    }
    bench.write({**files, "jobs/old/.nasde-job": "", "pytest.ini": ""})
    result = bench.pytest(*arguments, cwd=bench.root / start)
    assert not witness.exists()
    assert (result.code, len(result.trials)) == (code, int(code == 0)), result
