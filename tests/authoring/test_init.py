import tomllib

import pytest

from pytest_nasde.cli import main
from tests.rig.bench import KEY, REPOSITORY, commit, write
from tests.rig.model import Call, Mcp, Say, Shell
from tests.rig.parts import require_agent


def skill(note):
    return f"---\ndescription: {note}\n---\nDo it well.\n"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def emptied(bench):
    (bench.root / "nasde.toml").unlink()
    (bench.root / "app/README.md").unlink()
    return bench


@pytest.fixture(autouse=True)
def away_from_this_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def variant(root, name):
    return tomllib.loads((root / "variants" / name / "variant.toml").read_text())


def test_a_new_benchmark_runs_at_once(any_bench):
    made = emptied(any_bench).nasde("init", ".")
    assert made.code == 0 and "nasde check ." in made.output, made
    result = any_bench.run("oracle,nop", f"--nasde-sandbox={any_bench.sandbox}")
    assert sorted((t.record.variant, t.outcome) for t in result.trials) == [("nop", "failed"), ("oracle", "passed")]
    assert "warning" not in result.output.lower()
    checked = any_bench.nasde("check", f"--sandbox={any_bench.sandbox}", "--repeats=1")
    assert checked.code == 0, checked


def test_nothing_is_overwritten(tmp_path, capsys):
    root = tmp_path / "Café bench"
    assert main(["init", str(root)]) == 0
    write(root, {"nasde.toml": "# mine\n", "variants/vanilla/variant.toml": "# mine\n"})
    (root / "tasks/sample-parse-duration/solution/solve.sh").unlink()
    before = contents(root)
    assert main(["init", str(root)]) == 0
    assert contents(root) == before
    assert "kept Café bench/nasde.toml" in capsys.readouterr().out


def test_a_folder_that_cannot_become_a_benchmark_is_refused(tmp_path, capsys):
    before = contents(write(tmp_path, {"file": "", "project/jobs/nightly.py": ""}))
    assert (main(["init", "file"]), main(["init", "project"])) == (4, 4)
    assert contents(tmp_path) == before
    assert "project/jobs: is not part of a benchmark" in capsys.readouterr().err


def test_current_takes_a_linked_skill_once_and_no_other_benchmarks_files(tmp_path):
    other = {"old/nasde.toml": "", "old/variants/terse/CLAUDE.md": "Be terse."}
    commit(tmp_path, {"AGENTS.md": "Rules.", ".agents/skills/tidy/SKILL.md": skill("Tidies"), **other})
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/skills").symlink_to("../.agents/skills")
    assert main(["init", "bench", "--no-sample", "--model=small"]) == 0
    assert variant(tmp_path / "bench", "current") == {
        "agent": "codex",
        "model": "small",
        "files": {"AGENTS.md": "../../../AGENTS.md"},
        "skill": [{"path": "../../../.codex/skills/tidy"}],
    }
    assert variant(tmp_path / "bench", "vanilla") == {"agent": "codex", "model": "small", "plugins": False}
    assert not (tmp_path / "bench/tasks").exists()


def test_the_repositorys_agent_files_reach_the_model_in_current_alone(bench, model):
    require_agent("claude")
    hook = {"SessionStart": [{"hooks": [{"type": "command", "command": "sh .claude/hooks/start.sh"}]}]}
    shared = {
        ".gitignore": "mine.md\n",
        "CLAUDE.md": "NOTE-ROOT\n\nSee @docs/style.md and @README.md\n",
        "README.md": "PRIVATE-README",
        "docs/style.md": "NOTE-IMPORT",
        "lib/CLAUDE.md": "NOTE-NESTED",
        ".claude/rules/style.md": "NOTE-RULE",
        ".claude/agents/checker.md": "---\nname: checker\ndescription: NOTE-SUBAGENT\n---\nCheck.\n",
        ".claude/commands/ship.md": skill("NOTE-COMMAND"),
        ".claude/settings.json": {"hooks": hook},
        ".claude/hooks/start.sh": "echo NOTE-HOOK",
        ".claude/skills/tidy/SKILL.md": skill("NOTE-SKILL"),
        ".claude/server.py": (REPOSITORY / "example_benchmark/plugins/invoicer-kit/server.py").read_bytes(),
        ".mcp.json": {"mcpServers": {"sums": {"command": "python3", "args": [".claude/server.py"]}}},
    }
    repository = bench.root.parent
    commit(repository, shared)
    write(repository, {"CLAUDE.local.md": "PRIVATE-LOCAL", ".claude/rules/mine.md": "PRIVATE-RULE"})
    assert emptied(bench).nasde("init", "bench", cwd=repository).code == 0
    write(repository, {".claude/commands/later.md": skill("NOTE-LATER")})

    lines = [{"quantity": 2, "unit_cents": 105, "tax_percent": 10}]
    model.script(
        Shell("touch lib/new.py"),
        Call("Read", {"file_path": "/app/lib/new.py"}),
        Mcp("sums", "invoice_totals", {"lines": lines}),
        Say("Finished."),
    )
    bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    parts = ("ROOT", "IMPORT", "NESTED", "RULE", "SUBAGENT", "COMMAND", "HOOK", "SKILL", "LATER")
    notes = [*(f"NOTE-{part}" for part in parts), "total 231"]
    for name, expected in (("current", notes), ("vanilla", [])):
        result = bench.run(name, "--nasde-sandbox=local", "--nasde-without-eval")
        assert result.record.error is None, result
        assert [note for note in [*notes, "PRIVATE-"] if note in model.requests[-1].text] == expected
