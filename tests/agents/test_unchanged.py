"""A CLI sends its usual host the same first request through us as it does by itself."""

import json
import os
import re
import subprocess
from dataclasses import dataclass, field

import pytest

from pytest_nasde.agents.claude.agent import Claude
from pytest_nasde.agents.codex.agent import Codex
from pytest_nasde.agents.gemini.agent import Gemini
from pytest_nasde.sandboxes.local.sandbox import host_platform
from tests.rig.bench import KEY, commit
from tests.rig.parts import require_agent

IDS = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{40,64}\b|\b1\d{9}(\d{3}|\.\d+)\b")
# The first two are about one connection, and the gateway asks for replies without compression.
TRANSPORT_HEADERS = {"connection", "content-length", "accept-encoding"}


@dataclass
class Bare:
    """The least that makes the CLI work unattended."""

    agent: type
    model: str
    host: str
    key_variable: str
    command: str
    """`{0}` and `{1}` are the folders of its tools."""
    env: dict = field(default_factory=dict)
    may_differ: tuple = ()
    """Patterns."""
    keeps_order: bool = True


CLIS = [
    Bare(
        Claude,
        "claude-sonnet-4-6",
        "api.anthropic.com",
        "ANTHROPIC_API_KEY",
        "{0}/claude --print --output-format=stream-json --verbose --permission-mode=bypassPermissions",
        {"IS_SANDBOX": "1"},
        may_differ=(
            # A checksum of the request, and the git history that we stage.
            r"cch=\w+|Git user: nasde\n\n|(?<=Recent commits:\n)\w+",
            # Its feature flags stay at their built-in values, as they come with its telemetry.
            r" - Text inside <pasted_content> tags.*\n|You must treat information you learn about the user.*\n\n",
        ),
    ),
    Bare(
        Codex,
        "gpt-5.5",
        "api.openai.com",
        "CODEX_API_KEY",
        "{0}/bin/codex exec --json --dangerously-bypass-approvals-and-sandbox",
        # Its telemetry is off.
        may_differ=(r"analytics_enabled\W+\w+",),
    ),
    Bare(
        Gemini,
        "gemini-3.8-flash",
        "generativelanguage.googleapis.com",
        "GEMINI_API_KEY",
        "{1}/node {0}/bundle/gemini.js --approval-mode=yolo --output-format=stream-json",
        {"GEMINI_CLI_TRUST_WORKSPACE": "true"},
        # Its telemetry is off, and it lists its built-in skills in whatever order it finds them.
        may_differ=(r' *"x-gemini-api-privileged-user-id".*\n', "skill-creator|antigravity-support"),
        keeps_order=False,
    ),
]


def lines_of(request, places, may_differ):
    headers = {name: value for name, value in request.headers.items() if name not in TRANSPORT_HEADERS}
    text = json.dumps([request.path, headers, request.body], indent=1, sort_keys=True).replace("\\n", "\n")
    for path, name in places.items():
        text = text.replace(path, name)
    for pattern in (IDS, *may_differ):
        text = re.sub(pattern, "", text)
    return text.splitlines()


@pytest.mark.parametrize("bare", CLIS, ids=lambda bare: bare.agent.name)
def test_the_first_request_is_that_of_the_bare_cli(bench, model, tmp_path, bare):
    require_agent(bare.agent.name)
    bench.env = {bare.key_variable: KEY, **model.as_hosts(bare.host)}
    bench.task()
    bench.variant(agent=bare.agent.name, model=bare.model)
    result = bench.run()
    assert (result.record.marks, result.record.gateway.not_used_because) == ({}, None), result
    ours = model.requests[0]
    model.requests.clear()

    home, app = tmp_path / "home", tmp_path / "app"
    home.mkdir()
    commit(app, {"README.md": "An application.\n"}, "Initial commit")
    tools = [tool.folder for tool in bare.agent().download(bare.agent.default_version, host_platform())]
    command = [*(part.format(*tools) for part in bare.command.split()), f"--model={bare.model}"]
    env = {"PATH": os.environ["PATH"], "HOME": str(home), **bench.env, **bare.env}
    subprocess.run(command, input=b"Do it.\n", cwd=app, env=env, check=True, capture_output=True, timeout=120)

    name, private = bare.agent.name, "/nasde/private/agent"
    places = {
        str(app): "/app",
        re.sub(r"[^a-zA-Z0-9]", "-", str(app)): "-app",
        str(tools[0]): f"/nasde/tools/{name}",
        f"{home}/.{name}": f"{private}/.gemini" if name == "gemini" else f"{private}/{name}",
    }
    arranged = list if bare.keeps_order else sorted
    through, alone = lines_of(ours, {}, bare.may_differ), lines_of(model.requests[0], places, bare.may_differ)
    assert arranged(through) == arranged(alone)
