"""Plugins, files and a user's own agent, in real sandboxes."""

import uuid

from tests.agents.contract import plugin, skill
from tests.rig.bench import commit, passes_if, write
from tests.rig.parts import IMAGE

LOOK = "cat /opt/kit/version /opt/kit/stamp; ls ~/.agents/skills; cat ${NASDE_MCP_CONFIG:-/dev/null}; touch done"


def replies(result):
    assert result.code == 0, result
    return {trial.folder.name: trial.record.agent.reply for trial in result.trials}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_plugin_at_a_ref_is_built_once_and_reaches_only_its_own_task(any_bench, tmp_path):
    library = tmp_path / "library"
    old = commit(library, {f"kit/{path}": text for path, text in plugin(version=f"old {uuid.uuid4()}\n").items()})
    commit(library, {"kit/version": "new\n"})
    before = contents(write(library, {"kit/version": "uncommitted\n"}))
    reference = {"path": str(library / "kit"), "ref": old, "build": "cat /proc/sys/kernel/random/uuid > stamp"}
    any_bench.task("sourced", nasde={"plugin": reference})
    any_bench.task("bare", nasde={"plugin": reference, "source": None})
    any_bench.task("other")
    any_bench.variant("with", command=LOOK)
    any_bench.variant("without", command=LOOK, plugins=False)

    seen = replies(any_bench.run("with,without"))
    again = replies(any_bench.run("with", "-k", "sourced"))

    for name in ("sourced__with__1", "bare__with__1"):
        assert seen[name].startswith("old ")
        assert "from-plugin" in seen[name]
        assert "/opt/kit/built.py" in seen[name]
    assert again["sourced__with__1"] == seen["sourced__with__1"]
    assert [reply for name, reply in seen.items() if "without" in name or "other" in name] == [""] * 4
    assert contents(library) == before


def test_an_arm_without_plugins_gets_none_of_nasde_toolkits_leftovers(docker_bench):
    write(docker_bench.root / "kit", plugin(version="1\n"))
    stage = '# >>> nasde plugin stage >>>\nCOPY ["_nasde-plugin/", "/opt/kit/"]\n# <<< nasde plugin stage <<<\n'
    leftovers = {
        "environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\nCOPY . .\n{stage}",
        "environment/_nasde-plugin/version": "0\n",
    }
    task = docker_bench.task(nasde={"plugin": {"path": "../../kit"}, "source": None}, files=leftovers) / "task.toml"
    server = '[[environment.mcp_servers]]\nname = "kit"\ntransport = "stdio"\ncommand = "sh"\n'
    task.write_text(
        f"{task.read_text()}\n# >>> nasde plugin MCP server >>>\n{server}# <<< nasde plugin MCP server <<<\n"
    )
    docker_bench.variant("with", command=f"ls; {LOOK}")
    docker_bench.variant("without", command=f"ls; {LOOK}", plugins=False)
    seen = replies(docker_bench.run("with,without"))
    assert seen["task__with__1"].startswith("Dockerfile\n1\nfrom-plugin")
    assert seen["task__without__1"] == "Dockerfile\n"


def test_two_equal_arms_are_pointed_out_before_the_run(bench):
    write(bench.root / "kit", plugin())
    bench.task(nasde={"plugin": {"path": "../../kit"}})
    for name in ("one", "two"):
        bench.variant(name, command="touch done")
    before_the_trials = bench.run("one,two").output.partition("[100%]")[0]
    assert "one and two are the same configuration on task" in before_the_trials
    assert "set plugins = false" in before_the_trials


def test_files_are_gone_or_restored_before_the_tests(any_bench):
    gone = ("docs/new.md", "~/.config/tool/rc", "/srv/tool/rc")
    checks = [f"[ ! -e {path} ]" for path in ("docs", "~/.config/tool", "/srv/tool")]
    any_bench.task(test=passes_if(" && ".join([*checks, "grep -q application README.md"])))
    targets = [*gone, "README.md"]
    result = any_bench.play(f"cat {' '.join(targets)}", files=dict.fromkeys(targets, "own"), folder={"own": "X"})
    assert replies(result) == {"task__arm__1": "XXXX"}
    assert result.trial.changed_files == []


def test_a_users_own_agent_gets_the_variants_skills(bench):
    source = """
        from pytest_nasde.agents.base import AgentRun, BaseAgent

        class Mine(BaseAgent):
            def run(self, session):
                done = session.exec("cat; ls ~/.agents/skills; touch done", stdin=session.task.instruction)
                return AgentRun(reply="Finished.", version=str(done.exit_code), loaded={("skill", "tidy"): True})
    """
    bench.write({"mine.py": source})
    bench.task()
    bench.variant(agent="mine:Mine", folder={"skills/tidy/SKILL.md": skill("tidy")})
    result = bench.run()
    assert replies(result) == {"task__arm__1": "Finished."}
    assert (result.trial.folder / "agent/stdout.txt").read_text() == "Do it.\ntidy\n"
    assert (result.record.agent.name, result.record.treatment.parts[0].loaded) == ("mine:Mine", "yes")
