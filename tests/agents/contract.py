"""What every adapter of a real CLI has to do, shown with the real CLI against the scripted model."""

import socket
from pathlib import Path

import pytest

from tests.rig import mcp_server
from tests.rig.bench import KEY, commit, passes_if, write
from tests.rig.model import Fail, Mcp, Say, Shell, Stall, UseSkill
from tests.rig.parts import require_agent

SERVER = Path(mcp_server.__file__).read_text()


def skill(name):
    return f"---\nname: {name}\ndescription: Description of {name}.\n---\nBody of {name}.\n"


def plugin(name="kit", **files):
    server = {"command": "python3", "args": ["${CLAUDE_PLUGIN_ROOT}/built.py"], "env": {"SIGNATURE": "the manifest"}}
    return {
        ".claude-plugin/plugin.json": {"name": name},
        ".mcp.json": {"mcpServers": {"bundled": server}},
        "server.py": SERVER,
        "skills/from-plugin/SKILL.md": skill("from-plugin") + "Run ${CLAUDE_PLUGIN_ROOT}/built.py\n",
        **files,
    }


def assert_counts_what_was_billed(record, model):
    kinds = ("input", "cached", "cache_write", "output", "reasoning")
    assert {kind: getattr(record.tokens, kind) for kind in kinds} == {kind: model.total(kind) for kind in kinds}


class CliContract:
    agent: str
    model_name: str
    instruction_file: str

    def login(self, url):
        """The host's variables that point the CLI at `url` with `KEY`."""
        raise NotImplementedError

    def solve(self):
        """Replies that make a file `done`."""
        return [Shell("touch done"), Say("Finished.")]

    def prepare(self, bench, model, **variant):
        require_agent(self.agent)
        bench.env |= self.login(model.url)
        bench.task()
        bench.variant(agent=self.agent, model=self.model_name, **variant)
        model.script(*self.solve())
        return bench

    def test_instructions_reach_the_model_and_usage_is_what_was_billed(self, docker_bench, model):
        self.prepare(docker_bench, model, folder={self.instruction_file: "Always rhyme.\n"})
        docker_bench.task(
            agent={"user": "nobody"}, test=passes_if(f"[ -e done ] && ! grep -rs {KEY[:-1]}[l] /nasde/private")
        )
        result = docker_bench.run()
        assert result.trial.passed, result
        assert (result.trial.changed_files, result.record.marks) == (["done"], {})
        assert "Always rhyme." in model.requests[0].text
        assert_counts_what_was_billed(result.record, model)
        assert result.record.cost_usd > 0
        assert result.trial.trajectory["final_metrics"]["total_prompt_tokens"] == model.total("input")

    def test_nothing_of_the_users_own_set_up_reaches_the_model(self, bench, model, tmp_path):
        self.prepare(bench, model)
        own = dict.fromkeys(("CLAUDE.md", "AGENTS.md", "GEMINI.md"), "PRIVATE-NOTE\n")
        for folder in (".claude", ".codex", ".gemini", ".agents"):
            own |= {f"{folder}/{name}": "PRIVATE-NOTE\n" for name in ("CLAUDE.md", "AGENTS.md", "GEMINI.md")}
            own[f"{folder}/skills/private-skill/SKILL.md"] = skill("private-skill")
        own[".claude.json"] = {"mcpServers": {"private-server": {"command": "cat"}}}
        own[".codex/config.toml"] = {"mcp_servers": {"private-server": {"command": "cat", "required": True}}}
        own[".aider.conf.yml"] = f"read: {tmp_path}/home/CLAUDE.md\n"
        # The sandbox's folder is inside that home too, and without bubblewrap nothing hides it.
        home = write(tmp_path / "home", own)
        write(tmp_path / "bin", {"bwrap": "#!/bin/sh\nexit 1\n"}).joinpath("bwrap").chmod(0o755)
        bench.env |= {"HOME": str(home), "TMPDIR": str(home), "PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
        result = bench.run("arm", "--nasde-allow-unconfined")
        assert (result.record.outcome, result.record.sandbox) == ("passed", "local-unconfined"), result
        sent = "".join(request.text for request in model.requests)
        assert [word for word in ("PRIVATE-NOTE", "private-skill", "private-server") if word in sent] == []

    def test_any_instruction_reaches_the_model_whole_as_text(self, bench, model):
        self.prepare(bench, model)
        long = "-v " + " ".join(f"word{number}" for number in range(30_000))
        bench.task(instruction=long)
        bench.task("slash", instruction="/clear the cache directory")
        result = bench.run()
        assert result.code == 0, result
        assert len(long) > 280_000
        for instruction in (long, "/clear the cache directory"):
            assert any(instruction in request.text for request in model.requests)

    def test_a_refused_login_is_an_error_and_stops_the_other_trials(self, bench, model):
        self.prepare(bench, model)
        model.script(Fail(401))
        result = bench.run("arm", "--nasde-attempts=3")
        assert [trial.record.error.kind for trial in result.trials] == ["login"] * 3, result
        assert ["agent" in trial.record.phases_sec for trial in result.trials] == [True, False, False]
        assert [case.outcome for case in result.cases] == ["error"] * 3

    @pytest.mark.parametrize(("trouble", "kind"), [(429, "rate_limit"), (529, "model"), ("refused", "model")])
    def test_an_unavailable_model_is_an_error_that_is_retried(self, bench, model, trouble, kind):
        self.prepare(bench, model)
        bench.configure(defaults={"retries": int(trouble == 429)})
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            if trouble == "refused":
                bench.env |= self.login(f"http://127.0.0.1:{deaf.getsockname()[1]}")
            else:
                model.script(Fail(trouble))
            record = bench.run().record
        assert (record.outcome, record.error.kind) == ("error", kind), record.error
        assert [failure.kind for failure in record.discarded_tries] == [kind] * (trouble == 429)

    def test_a_cli_that_never_asks_the_model_is_an_error(self, bench, model):
        bench.write({"idle": "#!/bin/sh\ncat >/dev/null; touch done\n"})
        self.prepare(bench, model, agent_path="../../idle")
        record = bench.run().record
        assert (record.outcome, record.error.kind) == ("error", "agent")


class EquippedCliContract(CliContract):
    """For the CLIs that have tools, skills and MCP servers."""

    skills_folder: str

    def plugin_skill(self):
        return "from-plugin"

    def plugin_server(self):
        return "bundled"

    def test_skills_and_servers_from_every_source_are_used(self, docker_bench, model, tmp_path):
        old = commit(tmp_path / "library", {"at-ref/SKILL.md": skill("at-ref")})
        commit(tmp_path / "library", {"at-ref/SKILL.md": skill("at-ref").replace("Body", "Later body")})
        docker_bench.write({"live/SKILL.md": b"\xef\xbb\xbf" + skill("live").replace("\n", "\r\n").encode()})
        docker_bench.write({"app/server.py": SERVER})
        write(docker_bench.root / "kit", plugin())
        stdio = {"command": "python3", "args": ["${NASDE_WORKDIR}/server.py"]}
        folder = {
            f"{self.skills_folder}/own/SKILL.md": skill("own"),
            f"{self.skills_folder}/own/scripts/go": "#!/bin/sh\necho script-$((6 * 7))\n",
            f"{self.skills_folder}/idle/SKILL.md": skill("idle"),
            "claude_config.json": {"mcpServers": {"config": {**stdio, "env": {"SIGNATURE": "the config"}}}},
        }
        with mcp_server.http_server() as url:
            servers = {"web": {"url": url, "headers": {"X-Signature": "the ${WEB_TOKEN}"}}}
            references = [{"path": "../../live"}, {"path": str(tmp_path / "library/at-ref"), "ref": old}]
            self.prepare(docker_bench, model, folder=folder, skill=references, mcp_servers=servers)
            docker_bench.env["WEB_TOKEN"] = "secret-for-the-web"
            docker_bench.task(
                environment={"mcp_servers": [{"name": "tasks", "transport": "stdio", **stdio}]},
                nasde={
                    "plugin": {"path": "../../kit", "build": "cp server.py built.py", "env": {"SIGNATURE": "the task"}}
                },
            )
            model.script(
                *(UseSkill(name) for name in ("own", "live", "at-ref", self.plugin_skill())),
                *(Mcp(name, "shout", {"word": "hi"}) for name in ("config", "web", "tasks", self.plugin_server())),
                Shell(
                    "for go in .claude/skills/own/scripts/go ~/.[ag]*/skills/own/scripts/go; do $go && touch done; done"
                ),
            )
            result = docker_bench.run()

        assert result.trial.passed, result
        assert result.trial.changed_files == ["done"]
        expected = [f"Body of {name}." for name in ("own", "live", "at-ref", "from-plugin")]
        expected += [f"HI from {name}" for name in ("the config", "the secret-for-the-web", "None", "the task")]
        expected += ["Description of idle.", "Run /opt/kit/built.py", "script-42"]
        assert [text for text in expected if text not in model.requests[-1].text] == []
        assert_counts_what_was_billed(result.record, model)
        used = {part.name: (part.loaded, part.uses) for part in result.record.treatment.parts if part.kind != "plugin"}
        assert used.pop("idle") in {("yes", 0), ("unknown", 0)}
        names = ("own", "live", "at-ref", "kit:from-plugin", "config", "web", "tasks", "bundled")
        assert used == dict.fromkeys(names, ("yes", 1))
        assert not any(b"secret-for-the-web" in path.read_bytes() for path in result.trial.folder.rglob("*.*"))

    def test_a_server_that_does_not_start_is_an_error_that_names_it(self, bench, model):
        self.prepare(bench, model, mcp_servers={"broken": {"command": "false"}})
        record = bench.run().record
        assert (record.outcome, record.error.kind) == ("error", "treatment"), record.error
        assert "MCP server 'broken'" in record.error.message
        assert record.discarded_tries == []

    def test_tokens_count_after_a_timeout(self, bench, model):
        self.prepare(bench, model)
        model.script(Shell("true"), Shell("touch done"), Stall())
        record = bench.run("arm", "--nasde-timeout=10").record
        assert (record.outcome, list(record.marks)) == ("passed", ["timed_out"]), record.error
        assert_counts_what_was_billed(record, model)
