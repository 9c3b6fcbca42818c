"""Claude Code."""

import json
import shlex
import shutil
import sys
import tempfile
import zipfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from pytest_nasde.agents import install
from pytest_nasde.agents.base import AgentRun, BaseAgent, Plan, Session
from pytest_nasde.agents.claude_login import GOOGLE_LOGIN_FILE, claude_login
from pytest_nasde.agents.claude_stream import ClaudeStream
from pytest_nasde.agents.events import JsonLines, read_saved_events
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import Fault, Findings, InfrastructureError
from pytest_nasde.host.programs import run_program
from pytest_nasde.sandboxes.base import Platform, Tool

DEFAULT_VERSION = "2.1.358"
# The release of Anthropic's Python SDK that bundles DEFAULT_VERSION, for machines without npm.
_BUNDLING_SDK = "claude-agent-sdk==0.2.205"
_EFFORTS = ("low", "medium", "high", "xhigh", "max")

_SETTINGS = {
    "IS_SANDBOX": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_MAX_RETRIES": "8",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Claude(BaseAgent):
    def plan(self, task: Task, variant: Variant) -> Plan:
        plan, findings, config = super().plan(task, variant), Findings(), variant.config
        if not config.model:
            findings.problems.append(f"{variant.where}: model: is required; add it, or pass --nasde-model")
        if config.reasoning_effort not in (None, *_EFFORTS):
            findings.problems.append(f"{variant.where}: reasoning_effort: should be one of {', '.join(_EFFORTS)}")
        if variant.instructions.keys() == {"GEMINI.md"}:
            findings.problems.append(f"{variant.where}: Claude Code does not read GEMINI.md; rename it to CLAUDE.md")
        with findings.gathering():
            login = claude_login(variant.project.environ, plan.env, variant.where)
        with findings.gathering():
            version = _version(variant)
        findings.raise_problems()
        return replace(
            plan,
            version=version,
            needs_model=True,
            env={**_SETTINGS, **plan.env, **login.env},
            secrets=plan.secrets | login.secrets,
            logins=login.files,
            tools=lambda platform: [Tool("claude", _folder(variant, version, platform))],
        )

    def run(self, session: Session) -> AgentRun:
        config_dir = f"{session.private}/claude"
        env = {name: session.sandbox.reach(url) for name, url in session.plan.env.items() if name.endswith("_BASE_URL")}
        env["CLAUDE_CONFIG_DIR"] = config_dir
        if session.plan.logins:
            env["GOOGLE_APPLICATION_CREDENTIALS"] = f"{session.private}/{GOOGLE_LOGIN_FILE}"
        # A prompt that starts with a slash would be run as one of the CLI's own commands.
        prompt = session.task.instruction
        prompt = f" {prompt}" if prompt.startswith("/") else prompt

        stream = ClaudeStream(session.report_spending)
        done = session.exec(_command(session), stdin=prompt, env=env, stdout=JsonLines(stream.handle))
        read_saved_events(session.sandbox, f"{config_dir}/projects", "*.jsonl", stream.handle_saved)
        return stream.finish(done)


def claude_folder(version: str, platform: Platform) -> Path:
    if platform.os not in {"linux", "darwin"} or platform.arch not in {"x64", "arm64"}:
        raise InfrastructureError(Fault.SETUP, f"Claude Code is not made for {platform.os} on {platform.arch}")
    build = f"{platform.os}-{platform.arch}{'-musl' * platform.musl}"

    def fill(folder: Path) -> None:
        if not shutil.which("npm") and version == DEFAULT_VERSION and platform.os == "linux" and not platform.musl:
            _unpack_sdk(platform, folder)
        else:
            install.unpack_npm_package(f"@anthropic-ai/claude-code-{build}@{version}", folder)

    return install.downloaded(f"claude-{version}-{build}", fill)


def _version(variant: Variant) -> str:
    if variant.config.agent_path:
        return install.own_program(variant, "claude")[0].name
    version = install.pinned_version(variant, DEFAULT_VERSION)
    has_pip = version == DEFAULT_VERSION and find_spec("pip")
    if not has_pip:
        install.require_npm(variant, f"claude-{version}-")
    return version


def _folder(variant: Variant, version: str, platform: Platform) -> Path:
    return install.own_program(variant, "claude")[0] if variant.config.agent_path else claude_folder(version, platform)


def _unpack_sdk(platform: Platform, folder: Path) -> None:
    machine = {"x64": "x86_64", "arm64": "aarch64"}[platform.arch]
    with tempfile.TemporaryDirectory(prefix="nasde-") as scratch:
        options = ["--no-deps", "--only-binary=:all:", f"--platform=manylinux_2_17_{machine}", f"--dest={scratch}"]
        command = [sys.executable, "-m", "pip", "download", "--quiet", *options, _BUNDLING_SDK]
        run_program(command, fault=Fault.DOWNLOAD, timeout=install.DOWNLOAD_TIMEOUT_SEC)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            shutil.move(wheel.extract("claude_agent_sdk/_bundled/claude", scratch), folder / "claude")
    (folder / "claude").chmod(0o755)


def _command(session: Session) -> str:
    config, layout = session.variant.config, session.sandbox.layout
    program = install.own_program(session.variant, "claude")[1] if config.agent_path else "claude"
    arguments = [f"{layout.tools}/claude/{program}", "--print", "--output-format=stream-json", "--verbose"]
    arguments += ["--permission-mode=bypassPermissions", f"--model={(config.model or '').removeprefix('anthropic/')}"]
    if config.reasoning_effort:
        arguments.append(f"--effort={config.reasoning_effort}")
    if config.max_turns:
        arguments.append(f"--max-turns={config.max_turns}")
    # The CLI reads instructions from every folder above the working directory.
    names = ("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", ".claude/CLAUDE.md", ".claude/rules/**")
    above = [str(folder / name) for folder in PurePosixPath(layout.workdir).parents for name in names]
    arguments.append(f"--settings={json.dumps({'claudeMdExcludes': above})}")
    return f"exec {shlex.join(arguments)}"
