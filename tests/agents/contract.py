"""What every adapter of a real CLI has to do, shown with the real CLI against the scripted model."""

import json
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from pytest_nasde.agents.registry import traits_named
from tests.rig import mcp_server
from tests.rig.bench import KEY, commit, passes_if, write
from tests.rig.model import (
    NO_CREDIT,
    OVERFLOW,
    USAGE_LIMIT,
    Break,
    Fail,
    MaxTokens,
    Mcp,
    Refuse,
    Say,
    Shell,
    Stall,
    Usage,
    UseSkill,
    rate_limit,
)
from tests.rig.model.wire import as_json
from tests.rig.parts import IMAGE, require_agent

SERVER = Path(mcp_server.__file__).read_text()
# For each request it prints more than a pipe holds.
WEB_SERVER = """
    import http.server, sys

    class Loud(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            for stream in (sys.stdout, sys.stderr):
                print("request " * 50_000, file=stream, flush=True)
            self.send_response(204)
            self.end_headers()

    server = http.server.HTTPServer(("127.0.0.1", 0), Loud)
    open("/tmp/port", "w").write(str(server.server_port))
    server.serve_forever()
"""
AWAIT_SERVER = Shell("until [ -s /tmp/port ]; do sleep 0.1; done")
SERVER_ANSWERS = (
    "python3 -c \"import urllib.request as web; web.urlopen('http://127.0.0.1:' + open('/tmp/port').read(), None, 20)\""
)
CLI_IS_GONE = "! ps -eo args | grep -e '^[^ ]*/nasde/tool[s]/' -e 'shouter[.]py'"
NEEDS_SERVER = {"test": passes_if(f"{SERVER_ANSWERS} && {SERVER_ANSWERS}")}
SERVER_KEPT = ("passed", "processes_left_running")
NOTES_WHAT_IT_TOUCHED = """
    import json, pathlib, pytest

    @pytest.fixture
    def nasde_agent(nasde_agent):
        class Watched(type(nasde_agent)):
            def run(self, session):
                run, layout = super().run(session), session.sandbox.layout
                ours = tuple(f"{folder}/" for folder in (layout.workdir, layout.private, layout.logs))
                paths = [path for path, kind in session.sandbox.touched().items() if kind != "d" and path != "/tmp"]
                outside = [path for path in paths if not f"{path}/".startswith(ours)]
                pathlib.Path(__file__).with_name("touched.json").write_text(json.dumps([session.home, outside]))
                return run

        return Watched()
"""


def play_at_once(bench, model, cases, *arguments):
    """Each case is a task's tables and the model's replies. They mostly wait, so they share a run."""
    shutil.rmtree(bench.root / "tasks")
    bench.write({"app/web.py": WEB_SERVER})
    for name, (tables, *replies) in cases.items():
        bench.task(name, instruction=f"CASE-{name}.", **tables)
        model.script(*replies, when=f"CASE-{name}.")
    result = bench.run("arm", "-n3", *arguments)
    assert len(result.trials) == len(cases), result
    return {trial.folder.name.partition("__")[0]: trial.record for trial in result.trials}


def endings(records):
    """These tasks' reference solutions start no server, and the mark which says so is beside the point."""
    return {
        name: (record.outcome, *sorted({*record.marks} - {"tests_unconfirmed"})) for name, record in records.items()
    }


def image_where(change):
    """A task's files."""
    return {"environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\nCOPY . .\n{change}\n"}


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
    assert_all_count_what_was_billed([record], model)


def assert_all_count_what_was_billed(records, model):
    kinds = ("input", "cached", "cache_write", "output", "reasoning")
    counted = {kind: sum(getattr(own.tokens, kind) for own in records if own.tokens) for kind in kinds}
    assert counted == {kind: model.total(kind) for kind in kinds}


def assert_metered_with_a_login_inside(result, model):
    record = result.record
    assert (record.outcome, record.marks) == ("passed", {}), result
    assert (record.gateway.not_used_because, record.gateway.credential_inside) == (None, True)
    assert re.search("credential.* inside.*arm|arm.*credential.* inside", result.output), result
    assert_counts_what_was_billed(record, model)


def also_serve(model, path_end, body):
    """For what a CLI asks beside its calls to the model."""
    serve = model.serve
    model.serve = lambda method, path, *rest: as_json(body) if path.endswith(path_end) else serve(method, path, *rest)


def at_vertex(bench, model):
    """The variables of a service account, which the scripted Google gives the token `KEY`."""
    key = rsa.generate_private_key(65537, 2048).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    account = {"type": "service_account", "client_email": "ci@team.example", "private_key": key.decode()}
    also_serve(model, "/token", {"access_token": KEY, "expires_in": 3600, "token_type": "Bearer"})
    model.key = KEY
    hosts = model.as_hosts("us-east5-aiplatform.googleapis.com", "oauth2.googleapis.com", "www.googleapis.com")
    return {"GOOGLE_APPLICATION_CREDENTIALS": str(bench.write({"account.json": account}) / "account.json"), **hosts}


def once_each(**replies):
    """For `model.respond`: a case of `play_at_once` gets its reply at its first request, and then its script."""

    def respond(request):
        return next((replies.pop(name) for name in list(replies) if f"CASE-{name}." in request.opening), None)

    return respond


class CliContract:
    agent: str
    model_name: str
    instruction_file: str
    needs_bash = False
    retries_a_broken_reply = True
    short_limit_sec = 15
    """Enough for the CLI to start and do two turns on a busy machine."""

    def login(self, url):
        """The host's variables that point the CLI at `url` with `KEY`."""
        raise NotImplementedError

    def solve(self):
        """Replies that make a file `done`."""
        return [Shell("touch done"), Say("Finished.")]

    def go_on(self):
        """A reply after which the CLI asks again."""
        return Shell("true")

    def edit(self, path):
        """Replies that write a file with the CLI's own tool, if `solve` does not."""
        return []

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
        steps = result.trial.trajectory["steps"][1:]
        assert [step["metrics"]["completion_tokens"] for step in steps] == [bill.output for bill in model.billed]

    def test_what_it_leaves_outside_the_workspace_is_its_scratch(self, any_bench, model):
        self.prepare(any_bench, model).write({"conftest.py": NOTES_WHAT_IT_TOUCHED})
        edit = self.edit("/app/edited")
        model.script(*edit, *self.solve())
        result = any_bench.run()
        assert result.trial.changed_files == ["done", "edited"][: 1 + len(edit)], result
        home, paths = json.loads((any_bench.root / "touched.json").read_text())
        patterns = [home + own[1:] if own[0] == "~" else own for own in traits_named(self.agent).scratch]
        patterns += [f"{own}/*" for own in patterns]
        work = [f"{home}/.bashrc", "/tmp/made", "/var/tmp/made", "/tmp/claude-0/-app/id/scratchpad/notes"]
        assert [path for path in paths + work if not any(fnmatch(path, own) for own in patterns)] == work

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

    def test_a_login_that_is_refused_or_used_up_is_an_error_and_stops_its_other_trials(self, bench, model):
        self.prepare(bench, model)
        troubles = {"empty": NO_CREDIT, "limited": USAGE_LIMIT, "refused": Fail(401)}
        variable = next(name for name, value in bench.env.items() if value == KEY)
        for name in troubles:
            bench.variant(name, agent=self.agent, model=self.model_name, env={variable: f"{name}-{KEY}"})
        model.respond = lambda request: troubles[min(request.keys).partition("-")[0]]
        result = bench.run(",".join(troubles), "--nasde-attempts=2")
        records = [trial.record for trial in result.trials]
        assert [record.error.kind for record in records] == ["quota"] * 4 + ["login"] * 2, result
        assert ["agent" in record.phases_sec for record in records] == [True, False] * 3
        assert [case.outcome for case in result.cases] == ["error"] * 6
        assert [text for text in ("It resets at", "--nasde-reuse") if text not in records[2].error.message] == []

    def test_what_the_cli_makes_of_its_models_troubles_spoils_no_verdict(self, bench, model):
        self.prepare(bench, model).configure(defaults={"retries": 0})
        limit, first = self.short_limit_sec, self.go_on()
        short = {"agent": {"timeout_sec": limit}}
        cases = {
            "hang": (short, first, Stall()),
            "slow": (short, Say(" ".join(map(str, range(3000))), trickle=300, usage=Usage(input=1, output=1))),
            "refusal": ({}, first, *[Refuse()] * 9),
            "cut": ({}, *[MaxTokens()] * 20),
            "overflow": ({}, first, OVERFLOW),
            "too-big": ({}, OVERFLOW),
            "outage": ({}, first, Fail(529)),
            "broken": ({}, *self.solve()),
            # The last to start, as the others would wait with it.
            "waits": (short, *self.solve()),
        }
        # For a conversation that a CLI has summarised, and that names its case no more.
        model.script(*[OVERFLOW] * 9)
        model.respond = once_each(waits=rate_limit(limit), broken=Say("To be cut off.", midway=Break()))
        records = play_at_once(bench, model, cases)
        # Its reply is never read to the end, where some APIs first name their usage.
        slow = records.pop("slow")
        assert (slow.outcome, {*slow.marks} - {"usage_incomplete"}) == ("failed", {"timed_out"}), slow.error
        model.billed = [bill for bill in model.billed if bill.input > 1]
        # Whether a reply that broke off had any words yet differs by API.
        records["broken"].marks.pop("usage_incomplete", None)
        kinds = {name: record.error.kind for name, record in records.items() if record.error}
        assert {name: kinds.get(name, ending) for name, ending in endings(records).items()} == {
            "hang": "model",
            "refusal": ("failed", "refused"),
            "cut": ("failed", "agent_limit"),
            "overflow": ("failed", "agent_limit"),
            "too-big": "setup",
            "outage": "model",
            "broken": ("passed",) if self.retries_a_broken_reply else "model",
            "waits": ("passed",),
        }, {name: (record.error, record.marks) for name, record in records.items()}
        assert records["waits"].phases_sec["waiting"] >= limit > records["waits"].phases_sec["agent"]
        assert_all_count_what_was_billed(records.values(), model)

    def test_a_cli_that_never_asks_the_model_is_an_error(self, bench, model):
        bench.write({"idle": "#!/bin/sh\ncat >/dev/null; touch done\n"})
        self.prepare(bench, model, agent_path="../../idle")
        record = bench.run().record
        assert (record.outcome, record.error.kind) == ("error", "agent")

    def test_an_image_without_bash_works_or_is_an_error_that_names_it(self, docker_bench, model):
        self.prepare(docker_bench, model)
        docker_bench.task(files=image_where("RUN rm /bin/bash\nENV SHELL=/bin/bash"))
        record = docker_bench.run().record
        if self.needs_bash:
            assert (record.outcome, record.error.kind, model.requests) == ("error", "setup", [])
            assert "needs bash" in record.error.message
        else:
            assert (record.outcome, record.marks) == ("passed", {}), record.error


class DirectCliContract(CliContract):
    """For the CLIs that also run without the gateway."""

    def test_without_the_gateway_its_totals_count_and_an_outage_is_no_failure(self, bench, model):
        self.prepare(bench, model, gateway=False).configure(defaults={"retries": 0})
        cases = {
            "works": ({}, *self.solve()),
            "down": ({"agent": {"timeout_sec": self.short_limit_sec}}, self.go_on(), Fail(503)),
            "rejected": ({}, Fail(400)),
            "slow": ({"agent": {"timeout_sec": self.short_limit_sec}}, self.go_on(), Stall()),
        }
        works, down, rejected, slow = map(play_at_once(bench, model, cases).get, cases)
        assert (slow.tokens.input, slow.tokens.output) == (model.billed[0].input, model.billed[0].output)
        assert (works.outcome, works.marks, works.gateway.credential_inside) == ("passed", {}, True), works.error
        assert works.tokens.output == model.billed[0].output * len(self.solve())
        assert works.tokens.input == model.billed[0].input * len(self.solve())
        assert works.cost_usd > 0
        for record, kind in ((down, "model"), (rejected, "agent")):
            assert (record.outcome, record.error and record.error.kind) == ("error", kind), record.error
            assert "says that its model failed" in record.error.message

        model.script(Fail(401), when="CASE-works.")
        refused = bench.run("arm", "-k", "works", "--nasde-attempts=2").trials
        assert [(own.record.error.kind, "agent" in own.record.phases_sec) for own in refused] == [
            ("login", True),
            ("login", False),
        ]


class EquippedCliContract(CliContract):
    """For the CLIs that have tools, skills and MCP servers."""

    skills_folder: str

    def in_background(self, command):
        """The reply that starts `command` in the CLI's own background mode."""
        raise NotImplementedError

    def stop_background(self, request):
        """The reply that stops the one background command that the conversation has started."""
        raise NotImplementedError

    def describing_skills(self, folder):
        """A variant's keys, with `folder`, under which the CLI shows the model its skills' descriptions."""
        return {"folder": folder}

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
            self.prepare(docker_bench, model, skill=references, mcp_servers=servers, **self.describing_skills(folder))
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

    def test_a_server_in_the_clis_background_mode_is_up_for_the_tests(self, any_bench, model):
        self.prepare(any_bench, model, mcp_servers={"shouter": {"command": "python3", "args": ["shouter.py"]}})
        # It would outlive the CLI, as it ignores the end of its input.
        stubborn = SERVER + "    import time; time.sleep(600)\n"
        any_bench.write({"app/web.py": WEB_SERVER, "app/shouter.py": stubborn})
        user = {"user": "nobody"} if any_bench.sandbox == "docker" else None
        any_bench.task(agent=user, test=passes_if(f"{SERVER_ANSWERS} && {SERVER_ANSWERS} && {CLI_IS_GONE}"))
        shout = Mcp("shouter", "shout", {"word": "hi"})
        model.script(shout, self.in_background("python3 web.py"), AWAIT_SERVER, Say("It is up."))
        result = any_bench.run("arm", "--nasde-timeout=200")
        record = result.record
        assert (record.outcome, list(record.marks)) == ("passed", ["processes_left_running"]), result
        assert "python3" in record.marks["processes_left_running"]
        assert (record.agent.exit_code, record.agent.reply, len(model.requests)) == (0, "It is up.", 4)
        assert record.phases_sec["agent"] < 150
        assert_counts_what_was_billed(record, model)

    def test_a_background_command_that_ended_or_was_stopped_leaves_nothing(self, bench, model):
        self.prepare(bench, model, env={"NODE_OPTIONS": "--no-warnings", "SHELL": "/bin/false"})
        bench.write({"app/web.py": WEB_SERVER})
        bench.task(test=passes_if(f"[ -s /tmp/port ] && ! {SERVER_ANSWERS}"))
        finite = self.in_background("sleep 1; touch /tmp/slept")
        look = Shell("until [ -e /tmp/slept ]; do sleep 0.1; done; sleep 1; env")
        model.script(self.in_background("python3 web.py"), AWAIT_SERVER, None, finite, look)
        model.respond = lambda request: self.stop_background(request) if request.turn == 2 else None
        result = bench.run()
        assert (result.record.outcome, result.record.marks) == ("passed", {}), result
        seen = model.requests[-1].text
        assert "NODE_OPTIONS=--no-warnings\n" in seen
        assert [word for word in ("bash-env", "gemini_hook") if word in seen] == []

    def test_a_cli_that_is_killed_shows_it_in_its_exit_code(self, bench, model):
        self.prepare(bench, model, mcp_servers={"shouter": {"command": "python3", "args": ["shouter.py"]}})
        bench.write({"app/shouter.py": SERVER})
        model.script(Shell("sleep 0.5; kill -KILL $PPID"), Say("Too late.", delay=5))
        record = bench.run().record
        assert record.agent.exit_code == 137, record.error
