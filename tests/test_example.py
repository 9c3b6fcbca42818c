import json
import shutil

import pytest

from tests.reviewers.rubric import REVIEWER, answer, reviews_among
from tests.rig.bench import KEY, REPOSITORY, Bench
from tests.rig.model import Say, Shell
from tests.rig.parts import require_agent, require_sandbox

EXAMPLE = REPOSITORY / "example_benchmark"
TASKS = sorted(path.parent.name for path in EXAMPLE.glob("tasks/*/task.toml"))


@pytest.fixture
def at_root(tmp_path):
    """Runs pytest in this repository's root, with the results kept out of it."""
    bench = Bench(tmp_path / "bench")
    options = (f"--nasde-jobs-dir={bench.root}/jobs", "-p", "no:cacheprovider")
    bench.at_root = lambda *arguments: bench.pytest(*arguments, *options, cwd=REPOSITORY)
    return bench


@pytest.mark.parametrize("sandbox", ["docker", "local"])
def test_oracle_passes_and_nop_fails_every_task(at_root, sandbox):
    require_sandbox(sandbox)
    result = at_root.at_root("example_benchmark", "--nasde-variant=oracle,nop", f"--nasde-sandbox={sandbox}")
    expected = {f"{task}__oracle__1": "passed" for task in TASKS} | {f"{task}__nop__1": "failed" for task in TASKS}
    assert len(TASKS) >= 4
    assert result.outcomes == expected, result
    assert {trial.record.sandbox for trial in result.trials} == {sandbox}
    for trial in result.trials:
        assert trial.scores["house_rules"] in ({5} if trial.record.variant == "oracle" else {0, 1}), trial.record.checks
    assert "house_rules" in result.output


def test_the_demo_needs_neither_docker_nor_bubblewrap(at_root, tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    needed = "bash cat chmod cp date dirname find git head id mkdir mktemp mv rm rmdir sh stat tar xargs"
    for name in needed.split():
        (tools / name).symlink_to(shutil.which(name))
    at_root.env = {"PATH": str(tools), "DOCKER_HOST": f"unix://{tmp_path}/no-engine"}
    result = at_root.at_root("example_benchmark", "--nasde-variant=oracle")
    assert result.code == 0, result
    assert [trial.record.sandbox for trial in result.trials] == ["local-unconfined"] * len(TASKS)


def test_a_bare_pytest_at_the_root_collects_no_trial(at_root):
    result = at_root.at_root("--collect-only", "--quiet")
    assert "tests/test_example.py::test_a_bare_pytest" in result.output
    assert "example_benchmark/" not in result.output


def test_real_claude_code_solves_the_example_in_docker(at_root, model):
    require_sandbox("docker")
    require_agent("claude")
    for task in TASKS:
        folder = EXAMPLE / "tasks" / task
        files = [path for path in (folder / "solution/files").rglob("*.*") if path.suffix != ".pyc"]
        edits = [
            f"cat > {path.relative_to(folder / 'solution/files')} <<'END'\n{path.read_text()}END" for path in files
        ]
        marker = max((folder / "instruction.md").read_text().splitlines(), key=len)
        model.script(Shell("\n".join(edits)), Say("Finished."), when=marker)
    dimensions = json.loads((EXAMPLE / "assessment_dimensions.json").read_text())["dimensions"]
    model.script(answer(**{dimension["name"]: 1 for dimension in dimensions}), when=REVIEWER)
    at_root.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}

    result = at_root.at_root("--nasde-variant=current", "-n", "2")

    assert result.code == 0, result
    assert [case.outcome for case in result.cases] == ["passed"] * len(TASKS)
    instructions = (EXAMPLE / "variants/current/CLAUDE.md").read_text().strip()
    reviews = reviews_among(model)
    assert (len(model.requests), len(reviews)) == (5 * len(TASKS), 3 * len(TASKS))
    assert all((instructions in request.text) == (request not in reviews) for request in model.requests)
    assert all(float(case.properties["nasde.score"]) > 0 for case in result.cases)
    assert all(trial.changed_files and "CLAUDE.md" not in trial.patch for trial in result.trials)

    def total(name):
        return sum(float(case.properties[f"nasde.{name}"]) for case in result.cases)

    def billed(kind):
        return sum(getattr(bill, kind) for bill in model.billed if bill.model == "claude-sonnet-4-6")

    for kind in ("input", "cached", "output"):
        assert total(f"tokens.{kind}") == billed(kind)
    fresh = billed("input") - billed("cached") - billed("cache_write")
    list_price = 3 * fresh + 0.3 * billed("cached") + 3.75 * billed("cache_write") + 15 * billed("output")
    assert total("cost_usd") == pytest.approx(list_price / 1e6)
