"""Every problem is listed at once, before anything is paid for."""

import pytest

pytestmark = pytest.mark.parametrize("workers", ["-n0", "-n2"])


def assert_refused(result, *fragments):
    assert (result.code, result.trials) == (4, []), result
    assert [fragment for fragment in fragments if fragment not in result.output] == [], result
    assert "INTERNALERROR" not in result.output


def test_bad_files_and_settings(bench, workers):
    bench.task("good")
    bench.task("misspelt", agent={"timeout_secs": 2})
    bench.task("empty", instruction="")
    bench.write({"pytest.ini": "[pytest]\nnasde_progress_sec = often\nnasde_junit_properties = maybe\n"})
    settings = ["pytest.ini: nasde_progress_sec", "pytest.ini: nasde_junit_properties"]
    files = ["misspelt/task.toml", "timeout_sec", "empty/instruction.md"]
    assert_refused(bench.run("oracle,npo", workers), "no variant 'npo'", *files, *settings)
    bench.configure(defaults={"variant": "oracle"})
    assert_refused(bench.pytest(workers), *files, *settings)


def test_missing_key_engine_and_programs(bench, workers):
    bench.task()
    bench.variant("keyless", agent="claude", model="claude-sonnet-4-5")
    bench.variant("lost", agent="claude", model="claude-sonnet-4-5", agent_path="no-such-cli")
    bench.env = {"DOCKER_HOST": f"unix://{bench.root}/none.sock", "PATH": str(bench.root)}
    result = bench.run("oracle,keyless,lost", "--nasde-sandbox=docker", workers)
    assert_refused(result, "ANTHROPIC_API_KEY", "DOCKER_HOST", "no-such-cli", "git is not on PATH")
    assert not (bench.root / "jobs").exists()


def test_only_selected_trials_are_checked(bench, workers):
    bench.task()
    bench.variant("keyless", agent="claude", model="claude-sonnet-4-5")
    assert bench.run("oracle,keyless", "-k", "oracle", workers).code == 0


def test_bad_markers_and_modules(bench, workers):
    bench.task()
    bench.task("broken", files={"conftest.py": "import not_installed\n"})
    marks = ['tasks="task"', '"task"', 'task="tsak"', 'attempt="1"']
    tests = [f"@pytest.mark.nasde({mark})\ndef test_{n}(nasde_trial): ...\n" for n, mark in enumerate(marks)]
    bench.write({"test_it.py": "import pytest\n" + "".join(tests)})
    problems = ["no key 'tasks'", "only keywords", "no task 'tsak'", "whole number", "not_installed"]
    assert_refused(bench.run("oracle", workers), *problems)
