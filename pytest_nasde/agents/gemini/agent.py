"""Gemini CLI."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from shlex import join, quote
from typing import ClassVar

from pytest_nasde.agents import install
from pytest_nasde.agents.base import AgentRun, AgentSession, Plan
from pytest_nasde.agents.cli import MISSING_TOOL, REFUSE, CliAgent, Login, blame_shell, merged
from pytest_nasde.agents.credentials import GOOGLE_LOGIN_FILE
from pytest_nasde.agents.events import JsonLines, read_saved_events
from pytest_nasde.agents.gemini.login import AUTH_TYPE, SUBSCRIPTION_FILE, gemini_login
from pytest_nasde.agents.gemini.settings import (
    SETTINGS_FILE,
    THINKING_BUDGETS,
    model_name,
    server_settings,
    settings_for,
)
from pytest_nasde.agents.gemini.stream import GeminiStream
from pytest_nasde.agents.models import gemini_urls
from pytest_nasde.agents.observing import why_direct
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError
from pytest_nasde.sandboxes.base import Platform, Tool, administer

_LISTING_TIMEOUT_SEC = 120
_HOOK = Path(__file__).with_name("gemini_hook.cjs")
# The default version rewrites these names in the request itself. The gateway would show that only once it is paid for.
_SWAPPED_MODELS = {
    "gemini-3-flash": "gemini-3.8-flash",
    "gemini-3.5-flash": "gemini-3.8-flash",
    "gemini-3.1-flash-lite": "gemini-3.5-flash-lite",
}

_SHELL_CHECK = f"""{REFUSE}command -v bash >/dev/null || refuse "it needs bash on PATH; {MISSING_TOOL}"
BASH_ENV= bash -c : </dev/null >/dev/null || refuse "bash does not start; {MISSING_TOOL}"
set -- "${{TMPDIR:-${{TMP:-${{TEMP:-/tmp}}}}}}"
[ -d "$1" ] && [ -w "$1" ] || refuse "it cannot write to $1; make that folder in the task's image, or set TMPDIR"
"""


class Gemini(CliAgent):
    name = "gemini"
    default_version = "0.72.0"
    efforts = tuple(THINKING_BUDGETS)
    reads = ("GEMINI.md",)
    settings: ClassVar[Mapping[str, str]] = {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true"}
    skills_folder = "~/.gemini/skills"

    def model_urls(self, variant: Variant, env: Mapping[str, str]) -> Sequence[str]:
        return gemini_urls(env)

    def login(self, variant: Variant, host: Mapping[str, str], own: Mapping[str, str]) -> Login:
        return gemini_login(host, own, variant.where)

    def download(self, version: str, platform: Platform) -> Sequence[Tool]:
        runtime = install.node_runtime(self.name, platform)
        package = f"@google/gemini-cli@{version}"
        folder = install.downloaded(f"gemini-{version}", lambda into: install.unpack_npm_package(package, into))
        return [Tool(self.name, folder), runtime]

    def plan(self, task: Task, variant: Variant) -> Plan:
        plan = super().plan(task, variant)
        settings_for(variant, plan.outside, plan.env[AUTH_TYPE])
        if plan.version == self.default_version and (successor := _SWAPPED_MODELS.get(model_name(variant))):
            raise ConfigError(
                f"{variant.where}: model: Gemini CLI {plan.version} would run {successor} in its place; "
                "name that model, or set an older agent_version"
            )
        if any(file.path == f"~/{SUBSCRIPTION_FILE}" for file in plan.outside):
            raise ConfigError(
                f"{variant.where}: files: ~/{SUBSCRIPTION_FILE} would put a refresh token in the sandbox; "
                "remove it, as your login is found without it"
            )
        return plan

    def run(self, session: AgentSession) -> AgentRun:
        plan, private = session.plan, session.private
        program = [self.program(session, "bundle/gemini.js")]
        if not session.variant.config.agent_path:
            program.insert(0, f"{session.sandbox.layout.tools}/node/node")
        env = {"GEMINI_CLI_HOME": private}
        if any(file.path == GOOGLE_LOGIN_FILE for file in plan.logins):
            env["GOOGLE_APPLICATION_CREDENTIALS"] = f"{private}/{GOOGLE_LOGIN_FILE}"
        _link_staged_files(session)

        settings = settings_for(session.variant, plan.outside, plan.env[AUTH_TYPE])
        loaded = {}
        if plan.equipment.skills and why_direct(plan, session.sandbox):
            # Without the MCP servers, which would be started twice.
            session.write({f"{private}/{SETTINGS_FILE}": json.dumps(settings)})
            loaded = _loaded_skills(session, program, env)
            if not all(loaded.values()):
                return AgentRun(loaded=loaded)
        servers, variables = server_settings(session.servers())
        hook = f"{private}/{_HOOK.name}"
        settings = merged(settings, servers, join_lists=True)
        session.write({f"{private}/{SETTINGS_FILE}": json.dumps(settings), hook: _HOOK.read_text()})

        options = ["--approval-mode=yolo", "--output-format=stream-json", f"--model={model_name(session.variant)}"]
        preload = quote(f' --require="{hook}"')
        command = f'NODE_OPTIONS="${{NODE_OPTIONS-}}"{preload} {join([*program, *options])}'
        if plan.equipment.servers:
            command = _reporting_servers(command, plan.equipment.servers, f"{private}/debug")
        # A prompt that starts with a slash would be run as one of the CLI's own commands.
        prompt = session.task.instruction
        prompt = f" {prompt}" if prompt.startswith("/") else prompt
        stream = GeminiStream(plan.equipment, loaded)
        done = session.exec(
            _SHELL_CHECK + command,
            stdin=prompt,
            env=env | variables,
            stdout=JsonLines(stream.handle),
            stderr=stream.handle_stderr,
        )
        read_saved_events(session.sandbox, f"{private}/.gemini/tmp", "*.jsonl", stream.chats.handle)
        _remove_error_reports(session)
        run = stream.finish(done)
        blame_shell(run, done, "Gemini CLI")
        return run


def _link_staged_files(session: AgentSession) -> None:
    """The CLI's home is the private folder, so that its login and chats are gone before the tests."""
    staged = (re.match(r"~/(\.gemini/[^/]+|\.agents(?=/))", file.path) for file in session.plan.outside)
    if paths := sorted({found[1] for found in staged if found} - {SETTINGS_FILE, ".gemini/tmp"}):
        links = (join(["ln", "-s", f"{session.home}/{path}", path]) for path in paths)
        script = " && ".join([f"cd {quote(session.private)}", "mkdir -p .gemini", *links])
        administer(session.sandbox, script, user=session.task.config.agent.user)


def _remove_error_reports(session: AgentSession) -> None:
    """They hold the conversation. Moving TMPDIR instead would also move what the agent's commands put there."""
    script = 'rm -f "${TMPDIR:-/tmp}"/gemini-client-error-*.json'
    session.sandbox.exec(script, user=session.task.config.agent.user, cwd="/", env=session.plan.env)


def _loaded_skills(
    session: AgentSession, program: Sequence[str], env: Mapping[str, str]
) -> dict[tuple[str, str], bool]:
    """For a run without the gateway. Empty if the CLI does not say."""
    # It exits without waiting for a pipe to drain.
    file = quote(f"{session.private}/skills.txt")
    done = session.sandbox.exec(
        f"{join(program)} skills list >{file} 2>&1 && cat {file}",
        user=session.task.config.agent.user,
        env={**session.plan.env, **env, "NO_COLOR": "1"},
        timeout=_LISTING_TIMEOUT_SEC,
    )
    listing = done.stdout.decode(errors="replace")
    if done.exit_code or not re.search("Discovered Agent Skills|No skills discovered", listing):
        return {}
    enabled = set(re.findall(r"^(.+) \[Enabled\]", listing, re.MULTILINE))
    return {
        ("skill", skill.full_name): re.sub(r'[:\\/<>*?"|]', "-", skill.declared_name) in enabled
        for skill in session.plan.equipment.skills
    }


def _reporting_servers(command: str, servers: Iterable[str], pipe: str) -> str:
    """Adds events for the MCP servers to the command's output.

    Only the CLI's debug log names them. It repeats the conversation for every tool call, so it is never stored.
    """

    def case(text: str, **event: object) -> str:
        return f"*{quote(text)}*) printf '\\n%s\\n' {quote(json.dumps(event))}"

    cases = []
    for name in servers:
        cases.append(case(f"handlers for server '{name}'.", type="mcp_server", name=name, connected=True))
        cases.append(case(f"discovery for MCP server '{name}':", type="mcp_server", name=name, connected=False))
    cases.append(case("StartupProfiler.flush()", type="mcp_settled") + "; break")
    reader = f"while read -r line; do case $line in {';; '.join(cases)};; esac; done; cat >/dev/null"
    return (
        f"mkfifo {quote(pipe)} || exit; {{ {reader}; }} <{quote(pipe)} & "
        f"{{ GEMINI_DEBUG_LOG_FILE={quote(pipe)} {command} 3>&-; code=$?; }} 3>{quote(pipe)}; wait $!; exit $code"
    )
