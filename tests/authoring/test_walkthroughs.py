"""Runs each walkthrough's commands as the page gives them, with the real Claude Code and the scripted model."""

import json
import os
import re
import subprocess
import sysconfig
from collections import Counter

import pytest

from tests.rig.bench import KEY, REPOSITORY, commit, write
from tests.rig.model import Say, Shell
from tests.rig.parts import require_agent

HINT = "HINT-DOUBLE-IT"
SKILL = f"---\ndescription: {HINT}\n---\nMultiply by two.\n"
FIXED = "def double(number):\n    return number * 2\n"
TEST = """\
import unittest

from numbers_app import double


class Double(unittest.TestCase):
    def test_three(self):
        self.assertEqual(double(3), 6)
"""


def repository_with_a_fix(folder, **files):
    commit(folder, {"numbers_app.py": FIXED.replace("*", "+"), **files}, "Start")
    message = f"Fix double in {folder.name}\n\ndouble(3) gives 5, and it should give twice its argument."
    commit(folder, {"numbers_app.py": FIXED, "tests/test_numbers.py": TEST}, message)
    return folder


@pytest.fixture
def follow(bench, model):
    """Gives the output, and a count of each variant's outcomes. Only an agent that has the hint does the work."""
    require_agent("claude")
    model.script(Shell(f"printf '{FIXED}' > numbers_app.py"), Say("Fixed."), when=HINT)
    model.script(Say("No idea."))
    start = bench.root.parent / "start"

    def run(page):
        write(start, {"benchmark/nasde.toml": {"defaults": {"sandbox": "local"}}})
        text = (REPOSITORY / "docs/walkthroughs" / page).read_text()
        script = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
        env = {**os.environ, "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
        env["PATH"] = f"{sysconfig.get_path('scripts')}:{env['PATH']}"
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(["bash", "-exc", script], cwd=start, env=env, timeout=400, **options)
        assert done.returncode == 0, done.stdout
        records = [json.loads(path.read_text()) for path in start.glob("benchmark/jobs/*/*/result.json")]
        return done.stdout, Counter((record["variant"], record["outcome"]) for record in records)

    run.start = start
    return run


def test_your_own_repository(follow, model):
    repository_with_a_fix(follow.start, **{"CLAUDE.md": f"{HINT}\n"})
    output, outcomes = follow("own-repository.md")
    assert set(outcomes) == {("current", "passed"), ("vanilla", "failed")}, output
    # Vanilla answers in one request, and its second run is reused.
    assert sum(HINT not in request.text for request in model.requests) == 3
    assert "Run the tests before you finish." in model.requests[-1].text
    assert (follow.start / "report.html").exists()


def test_a_skill_across_many_repositories(follow, tmp_path):
    urls = "".join(f"{repository_with_a_fix(tmp_path / name).as_uri()}\n" for name in ("north", "south"))
    write(follow.start, {"repositories.txt": urls, "skills/my-skill/SKILL.md": SKILL})
    output, outcomes = follow("skill-across-repositories.md")
    assert outcomes == {("with-skill", "passed"): 6, ("vanilla", "failed"): 6}, output
    assert "south" in (follow.start / "report.html").read_text()


def test_a_plugin_against_vanilla(follow):
    plugin = {
        ".claude-plugin/plugin.json": {"name": "my-plugin"},
        "skills/double/SKILL.md": SKILL,
        "evals/double/prompt.md": "Write double() in numbers_app.py.\n",
        "evals/double/graders/written.md": "---\ntype: file_exists\npath: numbers_app.py\n---\n",
    }
    write(follow.start / "my-plugin", plugin)
    output, outcomes = follow("plugin-against-vanilla.md")
    assert outcomes == {("with-plugin", "passed"): 3, ("vanilla", "failed"): 3}, output
    assert "with-plugin" in (follow.start / "benchmark/baseline.json").read_text()
