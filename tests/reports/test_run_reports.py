"""What a run says in JUnit, in the terminal and by its exit status."""

import re
from pathlib import Path

import pytest

from tests.rig.bench import REWARD


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_junit_has_properties_and_plain_explanations(bench, workers):
    hostile = r"printf '\033[31m<script>]]>\001\377 the end\n'"
    bench.task("a-pass")
    bench.task("b-fail", test=f"{hostile}; echo 0.5 > {REWARD}\n")
    bench.task("c-error", test=f"{hostile}; exit 3\n")
    result = bench.play(r"""touch done "$(printf '<b>\033[2J\377')" """, workers)
    passed, failed, error = sorted(result.cases, key=lambda case: case.name)
    assert (result.code, passed.outcome, failed.outcome, error.outcome) == (1, "passed", "failure", "error"), result
    assert float(passed.properties.pop("nasde.duration_sec")) > 0
    assert (Path(passed.properties.pop("nasde.trial_dir")) / "result.json").exists()
    expected = {"task": "a-pass", "variant": "arm", "attempt": "1", "agent": "command", "reward": "1.0"}
    assert passed.properties == {f"nasde.{name}": value for name, value in expected.items()}
    assert error.properties["nasde.task"] == "c-error"
    assert "nasde.reward" not in error.properties
    assert failed.text.startswith("reward 0.5, and 1 is needed")
    assert re.search(r"added +done", failed.text)
    for case in (failed, error):
        assert "<script>]]>\\x01" in case.text
        assert "Trial folder: jobs/" in case.text
    assert not re.search(r"\x1b|\x01|Traceback|pytest_nasde/", result.output + failed.text + error.text)
    assert "50% (1/2), at least 33%" in result.output


def test_the_summary_lists_variants_as_they_were_given(bench):
    bench.task("a", solve=None)
    bench.task("b")
    bench.variant("zed", command="touch done")
    result = bench.run("oracle,zed", "--nasde-variant=nop", "--nasde-attempts=2")
    rows = result.output.partition("pass rate")[2].splitlines()[1:4]
    assert [re.split(r"  +", row)[:4] for row in rows] == [
        ["oracle", "100% (2/2)", "0", "1/1 task"],
        ["zed", "100% (4/4)", "0", "2/2 tasks"],
        ["nop", "0% (0/4)", "0", "2/2 tasks"],
    ], result
    assert "10 trials of 2 tasks" in result.output


@pytest.mark.parametrize(
    ("task", "arguments", "code"),
    [
        ({"solve": None}, [], 5),
        ({"solve": None}, ["-n2"], 5),
        ({}, ["-k", "nothing", "-n2"], 5),
        ({"files": {"conftest.py": "import pytest\ndef pytest_runtest_setup(): pytest.skip()\n"}}, [], 5),
        ({"test": "true\n"}, [], 1),
    ],
)
def test_a_run_without_a_verdict_does_not_pass(bench, task, arguments, code):
    bench.task(**task)
    result = bench.run("oracle", *arguments)
    assert result.code == code, result
