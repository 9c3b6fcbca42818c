from pytest_nasde import __version__
from tests.rig.bench import REWARD, commit, passes_if


def test_what_a_trial_stores(bench, tmp_path):
    revision = commit(tmp_path / "repo", {"a.txt": "a\n"})
    source = {"path": None, "git": str(tmp_path / "repo"), "ref": "main"}
    test = f"echo checking $LEVEL; echo detail > $NASDE_LOGS/verifier/detail.txt; echo 0.5 > {REWARD}"
    nasde = {"source": source, "pass_threshold": 0.5}
    bench.task(test=test, nasde=nasde, verifier={"env": {"LEVEL": "${LEVEL:-two}"}}, metadata={"language": "C"})
    result = bench.play("cat; echo oops >&2; echo b >> a.txt; exit 3")

    record, folder = result.record, result.trial.folder
    assert (record.outcome, record.reward, record.source_commit) == ("passed", 0.5, revision)
    assert (record.agent.exit_code, record.tokens, record.cost_usd) == (3, None, None)
    assert (record.versions["pytest-nasde"], record.metadata) == (__version__, {"language": "C"})
    assert list(record.phases_sec) == ["sandbox", "staging", "agent", "changes", "verifier", "cleanup"]
    assert result.trial.patch.endswith(" a\n+b\n")
    logs = ("agent/stdout.txt", "agent/stderr.txt", "verifier/test-stdout.txt", "verifier/detail.txt")
    assert [(folder / name).read_text() for name in logs] == ["Do it.\n", "oops\n", "checking two\n", "detail\n"]
    assert (bench.root / "jobs/.gitignore").read_text() == "*\n"


def test_fingerprints_follow_content_and_not_names_or_secrets(bench):
    bench.task("first")
    bench.task("twin", metadata={"note": "differs"}, solve="true\n")
    bench.task("other-test", test=passes_if("true"))
    bench.task("other-limit", agent={"timeout_sec": 99})
    bench.variant("a", command="true", env={"TOKEN": "${TOKEN}"})
    bench.variant("b", command="true", env={"TOKEN": "${TOKEN}"}, folder={"CLAUDE.md": "Be brief.\n"})
    prints = []
    for token in ("the-first-token", "the-second-token"):
        bench.env = {"TOKEN": token}
        prints.append({(t.record.task, t.record.variant): t.record.fingerprints for t in bench.run("a,b").trials})
    assert prints[0] == prints[1]
    assert prints[0]["first", "a"] == prints[0]["twin", "a"]
    assert len({fingerprints.task for fingerprints in prints[0].values()}) == 3
    assert len({fingerprints.configuration for fingerprints in prints[0].values()}) == 2


def test_a_command_that_cannot_start_is_an_error(bench):
    bench.task()
    result = bench.play("no-such-agent --go")
    assert (result.record.outcome, result.record.error.kind) == ("error", "agent")
    assert "no-such-agent: command not found" in result.cases[0].text


def test_no_network_is_refused_for_an_agent_that_needs_a_model_without_the_gateway(bench):
    bench.env = {"ANTHROPIC_API_KEY": "dummy-key"}
    bench.task(environment={"allow_internet": False})
    bench.variant(agent="claude", model="claude-sonnet-4-6", gateway=False)
    result = bench.run()
    assert (result.code, result.trials) == (4, [])
    assert "cannot honour no-network for an agent that has to reach its model" in result.output
