from tests.rig.bench import passes_if

OWN_FILES = {
    "CLAUDE.md": "The repository's own.\n",
    "lib/AGENTS.md": "Nested.\n",
    ".claude/skills/own/SKILL.md": "A skill.\n",
    ".mcp.json": "{}\n",
}
LOOK = "find . -name .git -prune -o -type f -print | sort; cat CLAUDE.md; echo status; git status --porcelain"


def with_own_files(bench):
    bench.write({f"app/{path}": text for path, text in OWN_FILES.items()})


def test_the_variant_replaces_the_repositorys_agent_files_until_the_tests(any_bench):
    with_own_files(any_bench)
    any_bench.task(test=passes_if('grep -q own CLAUDE.md && [ ! -e GEMINI.md ] && [ "$(git status -s)" = "?? done" ]'))
    staged = {"CLAUDE.md": "The variant's.\n", "GEMINI.md": "Also staged.\n"}
    result = any_bench.play(f"{LOOK}; touch done", folder=staged)
    assert result.record.agent.reply == "./CLAUDE.md\n./GEMINI.md\n./README.md\nThe variant's.\nstatus\n"
    assert result.trial.passed, result
    assert result.trial.changed_files == ["done"]
    assert result.record.hidden_files == sorted(OWN_FILES)
    assert "hid the repository's own .claude/skills/own/SKILL.md" in result.output


def test_repo_config_keep_hides_only_what_the_variant_replaces(bench):
    with_own_files(bench)
    bench.task()
    result = bench.play(LOOK, repo_config="keep", folder={"CLAUDE.md": "The variant's.\n"})
    assert result.record.hidden_files == ["CLAUDE.md"]
    assert "./lib/AGENTS.md\nThe variant's.\nstatus\n" in result.record.agent.reply
    assert result.trial.changed_files == []


def test_staged_files_survive_the_agents_git_commands_and_stay_out_of_the_patch(bench):
    with_own_files(bench)
    bench.task()
    tidy = "git stash -uq; git reset -q --hard; git clean -fdq; git checkout -q ."
    work = "echo more >> CLAUDE.md; echo new > lib/AGENTS.md; touch done; git add -A; git commit -qm work"
    result = bench.play(
        f"{tidy}; cat CLAUDE.md GEMINI.md; ls -A lib; {work}", folder={"CLAUDE.md": "a", "GEMINI.md": "b"}
    )
    assert result.record.agent.reply.startswith("ab")
    assert "AGENTS.md" not in result.record.agent.reply
    assert result.trial.changed_files == ["done", "lib/AGENTS.md"]
