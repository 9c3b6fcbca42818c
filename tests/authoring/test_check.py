"""Each fault is planted in a copy of one of the example's tasks."""

import itertools
import re
import shutil
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.authoring.validation import leaked_lines
from tests.rig.bench import REPOSITORY, Bench, commit, git, merged, passes_if, write
from tests.rig.parts import BARE_IMAGE, IMAGE, require_sandbox
from tests.trial.test_harbor_format import steps

EXAMPLE = REPOSITORY / "example_benchmark"
ORIGINAL = EXAMPLE / "tasks/fix-reused-numbers"
HIDDEN_TESTS = (ORIGINAL / "tests/hidden_tests.py").read_bytes()
SOLVED_BOOK = (ORIGINAL / "solution/files/invoicer/book.py").read_bytes()
CRITERIA = (ORIGINAL / "assessment_criteria.md").read_text()
NEW_LINES = set(SOLVED_BOOK.decode().splitlines()) - set((EXAMPLE / "app/invoicer/book.py").read_text().splitlines())
NO_ENGINE = {"DOCKER_HOST": "unix:///nonexistent/docker.sock"}


class Copy(Bench):
    """The example without its tasks."""

    def __init__(self, root):
        super().__init__(root)
        shutil.copytree(
            EXAMPLE, root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tasks", "jobs", "__pycache__")
        )

    def plant(self, name, files=None, *, app=None, **tables):
        """`app` adds files to a starting tree of the task's own."""
        folder = shutil.copytree(ORIGINAL, self.root / "tasks" / name)
        config = tomllib.loads((folder / "task.toml").read_text())
        if app is not None:
            write(shutil.copytree(self.root / "app", self.root / f"apps/{name}"), app)
            config["nasde"]["source"]["path"] = f"../../apps/{name}"
        return write(folder, {"task.toml": merged(config, tables), **(files or {})})


def said(result, word):
    """The entries that start with `word`, by the task or variant that they are about."""
    entries = {}
    for name, text in re.findall(rf"^{word}: (?:tasks|variants)/([\w-]+)(.*(?:\n    .*)*)", result.output, re.M):
        entries[name] = entries.get(name, "") + text
    return entries


def assert_faults(result, expected):
    faults = said(result, "fault")
    assert (result.code, faults.keys()) == (1, expected.keys()), result
    for name, text in expected.items():
        assert text in faults[name], result


@pytest.fixture
def copy(tmp_path):
    return Copy(tmp_path / "bench")


@pytest.mark.parametrize("sandbox", ["local", "docker"])
def test_the_example_passes_and_nothing_is_left_in_it(tmp_path, sandbox):
    require_sandbox(sandbox)
    root = shutil.copytree(EXAMPLE, tmp_path / "example", ignore=shutil.ignore_patterns("jobs"))
    before = set(root.rglob("*"))
    repeats = 2 if sandbox == "local" else 1
    result = Bench(tmp_path / "elsewhere").nasde("check", root, "--sandbox", sandbox, "--repeats", repeats)
    assert result.code == 0, result
    row = rf"{sandbox} +passed {repeats}/{repeats} +failed {repeats}/{repeats} +clean"
    assert len(re.findall(row, result.output)) == len(list(root.glob("tasks/*"))), result
    assert "0 faults, 0 warnings" in result.output
    assert set(root.rglob("*")) == before


def test_faults_in_the_files_are_found_with_no_sandbox_and_no_key(copy):
    copy.env = NO_ENGINE
    repository = shutil.copytree(copy.root / "app", copy.root.parent / "repository")
    head = commit(repository, {})
    copy.plant("sound", nasde={"source": {"path": None, "git": str(repository), "ref": head[:12]}})
    copy.plant("branch", nasde={"source": {"path": None, "git": str(repository), "ref": "main"}})
    copy.plant("misspelt", agent={"timeout_secs": 5})
    copy.plant("no-source", nasde={"source": {"path": "../../gone"}})
    copy.plant("told", {"instruction.md": "Fix it so:\n" + "\n".join(NEW_LINES)})
    copy.plant("quotes-the-bug", {"instruction.md": (EXAMPLE / "app/invoicer/book.py").read_bytes()})
    copy.plant("thin-rubric", {"assessment_criteria.md": re.sub(r"## test_quality[^#]*", "", CRITERIA)})
    (copy.plant("no-rubric") / "assessment_criteria.md").unlink()
    copy.plant("staged", {"tests/more.py": "assert the_answer() == 'only in this task'\n"})
    copy.variant("nosy", command="true", files={"notes.py": "../../tasks/staged/tests/more.py"})
    copy.variant("bad-skill", agent="claude", model="m", folder={"skills/s/SKILL.md": "No frontmatter.\n"})
    copy.variant("keyed", agent="aider", model="deepseek/chat", env={"TOKEN": "${NOT_SET_HERE}"})
    copy.variant(
        "twin", agent="claude", model=tomllib.loads((EXAMPLE / "variants/vanilla/variant.toml").read_text())["model"]
    )

    result = copy.nasde("check", "--static", "--sandbox", "docker")
    expected = {
        "branch": f'is not pinned, so the task can change; write ref = "{head}"',
        "misspelt": "timeout_sec",
        "no-source": "is not a folder",
        "told": "of the solution",
        "thin-rubric": "no section for the dimension test_quality",
        "no-rubric": "nothing scores correctness",
        "staged": "the variant nosy gives the agent tests/more.py",
        "bad-skill": "frontmatter",
    }
    assert_faults(result, expected)
    assert "a run needs ${NOT_SET_HERE}" in said(result, "warning")["keyed"]
    assert "twin and vanilla are the same configuration" in result.output
    assert not (copy.root / "jobs").exists()


@pytest.fixture
def alternating():
    """A server that says yes to every other request."""
    codes = itertools.cycle([200, 404])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(next(codes))
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_wrong_verdicts_are_faults_and_only_their_trials_are_kept(copy, alternating):
    require_sandbox("local")
    copy.configure(local={"host_ports": [int(alternating.rpartition(":")[2])]})
    always = {"tests/test.sh": passes_if("true")}
    asks = f"[ -e done ] && python3 -c 'import urllib.request as r; r.urlopen(\"{alternating}\")'"
    copy.plant("unsolved", {"solution/solve.sh": "exit 3\n"})
    copy.plant("trivial", always)
    copy.plant("refactor", always, nasde={"nop_passes": True})
    copy.plant("flaky", {"solution/solve.sh": "touch done\n", "tests/test.sh": passes_if(asks)})
    copy.plant("no-reward", {"tests/test.sh": "true\n"})
    copy.plant("judged", always, nasde={"check": [{"type": "llm", "prompt": "Is it good?"}]})
    copy.plant("keyed", verifier={"env": {"KEY": "${NOT_SET_HERE}"}})
    shutil.rmtree(copy.plant("open", {"tests/test.sh": passes_if("false")}) / "solution")

    result = copy.nasde("check", "--sandbox", "local", "--variant", "vanilla")
    expected = {
        "unsolved": "solve.sh exited 3",
        "trivial": "nop passes",
        "flaky": "the verdict does not repeat",
        "no-reward": "got no verdict",
    }
    assert_faults(result, expected)
    unchecked = said(result, "unchecked")
    assert unchecked.keys() == {"open", "judged", "keyed"}, result
    assert "no solution/solve.sh" in unchecked["open"]
    pointed_at = {copy.root / path for path in re.findall(r"^    see (.*)", result.output, re.M)}
    assert {trial.folder for trial in result.trials} == pointed_at
    assert {trial.record.task for trial in result.trials} == expected.keys()


def test_the_kept_trials_are_neither_the_latest_job_nor_reused(bench):
    bench.task(test=passes_if("false"))
    run = bench.run("nop")
    assert [trial.record.variant for trial in bench.nasde("check").trials] == ["oracle"]
    assert bench.nasde("report", "latest").code == 0
    assert list(bench.root.glob("jobs/*/report.html")) == [run.trial.folder.with_name("report.html")]
    assert bench.run("oracle", "--nasde-reuse").record.reused_from is None


def test_answers_in_the_starting_tree_are_faults_but_shared_helpers_are_not(copy):
    require_sandbox("local")
    shared = {
        "tests/builders.py": (EXAMPLE / "app/tests/builders.py").read_bytes(),
        "solution/files/invoicer/money.py": (EXAMPLE / "app/invoicer/money.py").read_bytes(),
        "solution/solve.sh": (ORIGINAL / "solution/solve.sh").read_text() + "mv README.md ABOUT.md\n",
    }
    copy.plant("shares", shared)
    copy.plant("tests", app={"docs/renamed.txt": HIDDEN_TESTS})
    copy.plant("solution", app={"old/book.py": SOLVED_BOOK})
    copy.plant("rubric", app={"NOTES.md": CRITERIA})
    stored = "A patch that an agent once made for this task.\n"
    copy.plant("jobs", app={"last.diff": stored})
    copy.write({"jobs/earlier/jobs__current__1/changes.patch": stored})

    expected = {
        "tests": "tests/hidden_tests.py is at docs/renamed.txt",
        "solution": "solution/files/invoicer/book.py is at old/book.py",
        "rubric": "assessment_criteria.md is at NOTES.md",
        "jobs": "changes.patch is at last.diff",
    }
    assert_faults(copy.nasde("check", "--sandbox", "local", "--repeats", 1, "--variant", "vanilla"), expected)


def test_answers_are_found_anywhere_in_an_image_and_in_git_history(docker_bench, tmp_path):
    answer = "the whole answer, which only the solution writes\n"
    helper = "a hidden test, long enough to be told from others\n"
    history = tmp_path / "history"
    commit(history, {"answer.txt": answer})
    git(history, "rm", "--quiet", "answer.txt")
    commit(history, {})
    git(history, "gc", "--quiet")
    for name, image, leak in [
        ("clean", BARE_IMAGE, ""),
        ("outside", BARE_IMAGE, "COPY helper /usr/share/x"),
        ("history", IMAGE, "COPY objects /srv/old/.git"),
        ("history-without-git", BARE_IMAGE, "COPY objects /srv/old/.git"),
    ]:
        dockerfile = f"FROM {image}\nWORKDIR /app\n{leak}\n"
        files = {"environment/Dockerfile": dockerfile, "environment/helper": helper, "tests/helper": helper}
        solve, test = f"#!/bin/sh\necho '{answer.strip()}' > done\n", "#!/bin/sh\n" + passes_if("[ -e done ]")
        folder = docker_bench.task(name, solve=solve, test=test, files=files, nasde=None)
        shutil.copytree(history / ".git", folder / "environment/objects")

    in_history = "the solved done is at the git history in /srv/old/.git"
    expected = {"outside": "tests/helper is at /usr/share/x", "history": in_history, "history-without-git": in_history}
    assert_faults(docker_bench.nasde("check", "--repeats", 1), expected)


def test_the_tables_give_coverage_gaps_and_context(copy):
    copy.plant("labelled", metadata={"language": "Go", "size": "large", "category": "feature"})
    copy.plant("inferred", metadata={"language": None, "category": None})
    copy.variant("wordy", agent="claude", model="m", folder={"CLAUDE.md": "x" * 8000})
    result = copy.nasde("check", "--static")
    rows = [line.split() for line in result.output.splitlines()]
    assert ["go", "large", "-", "1", "-", "-", "-"] in rows, result
    assert ["python", "small", "-", "-", "-", "-", "1"] in rows
    assert ["wordy", "2,000", "0", "0", "0"] in rows
    assert "gap: go has no bugfix or refactor or testing task" in result.output
    assert "gap: set metadata.category in inferred" in result.output
    assert "1 task" in copy.nasde("check", "--static", "tasks/inferred").output


def test_a_benchmark_without_tasks_does_not_pass(copy):
    result = copy.nasde("check", "--static")
    assert (result.code, "has no task" in result.output) == (1, True), result


@pytest.mark.parametrize(
    ("line", "leaks"),
    [
        ("return sum(line.net for line in lines)", True),
        ("if count > limit and not force:", True),
        ("total := price * quantity", True),
        ("def total(lines: list[Line], tax: bool = True) -> Money:", False),
        ("func Total(lines []Line) (int, error) {", False),
        ("public static int total(List<Line> lines) {", False),
        ("export function total(lines: Line[]): number {", False),
        ("from invoicer.totals import (net, gross)", False),
        ("paid: list[Payment]", False),
        ('raise BookError("no such invoice")', False),
        ("# keep the highest = last number", False),
    ],
)
def test_logic_leaks_but_names_and_signatures_do_not(line, leaks):
    assert leaked_lines(f"Please: `{line}`", f"+++ b/code\n+    {line}\n") == [line] * leaks


@given(st.lists(st.sampled_from([" ", "  ", "\n", "\t"]), min_size=6, max_size=6))
def test_a_leak_is_found_however_it_is_spaced_unless_the_line_was_there_before(spaces):
    line = "total = price * quantity + tax"
    instruction = "".join(word + space for word, space in zip(line.split(), [*spaces, ""], strict=True))
    assert leaked_lines(instruction, f"+{line}\n") == [line]
    assert leaked_lines(instruction, f"-{line}\n+    {line}\n") == []


def test_the_tests_and_solutions_of_steps_are_answers_too(bench):
    test, solve = passes_if("[ -e done ]"), "touch done  # as long as a real solution is\n"
    for name, leak in {"clean": "nothing", "tests": test, "solution": solve}.items():
        bench.write({f"apps/{name}/notes": leak})
        steps(bench, name, ({"name": "one"}, solve, test), nasde={"source": {"path": f"../../apps/{name}"}})
        bench.write({f"tasks/{name}/steps/one/instruction.md": "Do it.\n"})
    expected = {"tests": "steps/one/tests/test.sh is at notes", "solution": "steps/one/solution/solve.sh is at notes"}
    assert_faults(bench.nasde("check", "--repeats", 1), expected)
