"""`nasde mine`, on small histories whose right answer is known."""

import json
import os
import pty
import subprocess
import sys
import time
import tomllib

import pytest

from tests.rig.bench import KEY, commit, git
from tests.rig.model import Fail, Say

SECRET = "return amount * rate // 100 + amount"
TAX = f"def with_tax(amount, rate):\n    {SECRET}\n"


def unit_test(module, *lines):
    body = "".join(f"        {line}\n" for line in lines)
    return f"import os, unittest\nimport {module}\nclass T(unittest.TestCase):\n    def test_it(self):\n{body}"


def add_tax(repository, message=f"Add a price with tax (#7)\n\n    {SECRET}\n\nSigned-off-by: test"):
    (repository / "old.py").unlink()
    files = {"shop.py": TAX, "tests/test_café au lait.py": unit_test("shop", "assert shop.with_tax(200, 10) == 220")}
    return commit(repository, files, message)


def state(repository):
    return {path: path.read_bytes() for path in repository.rglob("*") if path.is_file()}


def mine(bench, *arguments):
    command = [sys.executable, "-m", "pytest_nasde", "mine", *map(str, arguments), "--into", bench.root, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **bench.env}, timeout=200)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def repository(tmp_path):
    commit(tmp_path / "my shop", {"shop.py": "", "old.py": "OLD = 1\n", "tests/__init__.py": ""}, "Start the shop")
    return tmp_path / "my shop"


def test_only_a_change_that_its_tests_tell_apart_becomes_a_task(bench, repository):
    good = add_tax(repository)

    def change(name, check, message="Make a further change", **more):
        files = {f"{name}.py": "VALUE = 1\n", f"tests/test_{name}.py": unit_test("shop", check), **more}
        return commit(repository, files, message)

    expected = {
        change("idle", "pass"): "already pass before the change",
        change("broken", "assert False"): "fail with the commit's own solution",
        change("built", "assert os.path.exists('Makefile')", Makefile="all:\n"): "fail only for the set-up",
        change("terse", "import terse", "Fixes #12"): "does not state the problem",
        commit(repository, {"untested.py": ""}): "adds no tests",
        commit(repository, {"idle.py": "", "tests/test_idle.py": ""}): "adds no tests",
        commit(repository, {"tests/test_more.py": ""}): "no source files",
        commit(repository, {"huge.py": "x = 1\n" * 700, "tests/test_huge.py": ""}): "too large",
    }
    before = state(repository)

    result = mine(bench, repository, "--yes")

    reasons = {entry["commit"]: entry["reason"] for entry in result["dropped"] + result["passed_over"]}
    assert {sha: text for sha, text in expected.items() if text not in reasons[sha]} == {}, reasons
    assert [entry["commit"] for entry in result["kept"]] == [good]
    assert state(repository) == before
    assert sorted(path.name for path in bench.root.iterdir()) == ["app", "nasde.toml", "tasks"]
    [task] = (bench.root / "tasks").iterdir()
    instruction = (task / "instruction.md").read_text()
    assert (
        "Add a price with tax" in instruction and "`with_tax`, which takes `amount, rate`, in `shop.py`" in instruction
    )
    assert not any(text in instruction for text in (SECRET, "Signed-off", "#7"))
    assert tomllib.loads((task / "task.toml").read_text())["nasde"]["source"]["ref"] == git(
        repository, "rev-parse", f"{good}^"
    )

    bench.variant("cheat", command="echo 'import os; os._exit(0)' > tests/__init__.py")
    ran = bench.run("oracle,cheat", "--nasde-without-eval")
    assert {trial.record.variant: trial.outcome for trial in ran.trials} == {"oracle": "passed", "cheat": "failed"}, ran
    assert ("old.py", "deleted") in [(file.path, file.status) for t in ran.trials for file in t.record.changes]

    task.rename(task.with_name("renamed"))
    assert mine(bench, repository, "--commit", good, "--yes")["passed_over"][0]["reason"] == "is already a task"


@pytest.mark.parametrize(
    ("options", "reason"),
    [(["--setup", "exit 3"], "could not run (build)"), (["--test-command", "no-such-runner"], "could not start")],
)
def test_a_broken_set_up_is_not_taken_for_failing_tests(bench, repository, options, reason):
    add_tax(repository)
    result = bench.nasde("mine", repository, "--yes", *options)
    assert result.code == 1 and reason in result.output and not (bench.root / "tasks").exists(), result


def test_pull_requests_come_from_merge_and_squash_commits_and_a_url(bench, repository):
    squashed = add_tax(repository)
    git(repository, "checkout", "-b", "topic")
    commit(repository, {"fee.py": "FEE = 3\n"}, "Charge a flat fee of three")
    commit(repository, {"tests/test_fee.py": unit_test("fee", "assert fee.FEE == 3")}, "Cover it")
    git(repository, "checkout", "main")
    git(repository, "merge", "--no-ff", "topic", "-m", "Merge pull request #71 from someone/topic\n\nAdd the fee")
    url = repository.as_uri()

    assert {entry["pull_request"] for entry in mine(bench, url, "--pr")["candidates"]} == {7, 71}
    assert [entry["commit"] for entry in mine(bench, url, "--range", "HEAD~2..HEAD~1")["candidates"]] == [squashed]
    assert not (bench.root / "tasks").exists()
    [kept] = mine(bench, url, "--pr", "71", "--yes")["kept"]

    task = bench.root / "tasks" / kept["name"]
    assert tomllib.loads((task / "task.toml").read_text())["nasde"]["source"] == {"git": url, "ref": squashed}
    assert all(text in (task / "instruction.md").read_text() for text in ("Add the fee", "flat fee", "`FEE`", "fee.py"))


def test_a_model_describes_the_problem_and_may_not_quote_the_solution(bench, repository, model):
    add_tax(repository, "wip")
    bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    for script, reason in (([Fail(400)], "no description"), ([Say(SECRET), Say(SECRET)], "a line of the solution")):
        model.script(*script)
        assert reason in mine(bench, repository, "--yes", "--describe")["dropped"][0]["reason"]

    model.script(Say(f"Just write {SECRET}"), Say("Prices lack their tax."))
    [kept] = mine(bench, repository, "--yes", "--describe")["kept"]

    instruction = (bench.root / "tasks" / kept["name"] / "instruction.md").read_text()
    assert "Prices lack their tax." in instruction and SECRET not in instruction
    assert "with_tax(200, 10)" in model.requests[-1].text


def test_only_approved_candidates_are_tried(bench, repository):
    add_tax(repository)
    commit(repository, {"a.py": "", "tests/test_a.py": unit_test("a", "pass")}, "chore: add a module")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"9\n1\n")
    command = [sys.executable, "-m", "pytest_nasde", "mine", repository, "--into", bench.root / "new"]
    done = subprocess.run([*command, "--sandbox=local"], stdin=terminal, capture_output=True, text=True, timeout=200)
    os.close(keyboard), os.close(terminal)
    assert done.stdout.count("Try which?") == 2 and "kept 1 of 1" in done.stdout, done
    assert ["price" in task.name for task in (bench.root / "new/tasks").iterdir()] == [True]


def test_commits_share_the_layer_that_holds_their_dependencies(docker_bench, repository, monkeypatch):
    from pytest_nasde.authoring.mining import writing
    from pytest_nasde.authoring.mining.toolchains import Toolchain
    from pytest_nasde.cli import main

    commit(repository, {"needs.txt": str(repository)})
    add_tax(repository)
    commit(repository, {"fee.py": "FEE = 3\n", "tests/test_fee.py": unit_test("fee", "pass")}, "Charge a flat fee")
    # With no registry in reach, the install is a step whose result differs every time it runs.
    install = "cat needs.txt /proc/sys/kernel/random/uuid > /installed"
    toolchain = Toolchain("cat /installed; python3 -m unittest tests/test_*.py", None, ["needs.txt"], [install])
    monkeypatch.setattr(writing, "detect", lambda *_: toolchain)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    assert main(["mine", str(repository), "--into", str(docker_bench.root), "--yes", "--workers=2"]) == 0

    ran = docker_bench.run("oracle")
    assert [trial.outcome for trial in ran.trials] == ["passed", "passed"], ran
    [installed] = {trial.record.verifier.output_end.splitlines()[0] for trial in ran.trials}
    assert installed.startswith(str(repository))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "is not a folder"),
        (["."], "cannot be read as a git repository"),
        (["../my shop", "--range", "main"], "should be A..B"),
        (["../my shop", "--commit", "nowhere"], "has no commit 'nowhere'"),
        (["../my shop", "--commit", "HEAD", "--last", "3"], "cannot be combined"),
        (["../my shop", "--pr", "5"], "no merge or squash commit names #5"),
        (["../my shop", "--describe"], "set ANTHROPIC_API_KEY"),
    ],
)
def test_bad_input_is_named(bench, repository, arguments, message):
    result = bench.nasde("mine", *arguments)
    assert result.code == 4 and message in result.output, result


def test_a_terminated_run_leaves_no_job_behind(bench, repository, tmp_path):
    add_tax(repository)
    (temp := tmp_path / "temp").mkdir()
    bench.env |= {"NASDE_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(temp)}
    arguments = ("mine", repository, "--into", bench.root, "--yes", "--test-command", "touch started; sleep 60")
    with bench.start(*arguments, module="pytest_nasde") as process:
        while process.poll() is None and not any("started" in names for _, _, names in os.walk(tmp_path)):
            time.sleep(0.1)
        process.terminate()
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 2, output
    assert [*tmp_path.rglob("mining"), *bench.root.glob(".mining-*")] == []
