"""Claude Code."""

import json
import shlex
import shutil
import sys
import zipfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import ClassVar

from pytest_nasde.agents import background, install
from pytest_nasde.agents.base import AgentRun, AgentSession, Traits
from pytest_nasde.agents.claude.background import Watch
from pytest_nasde.agents.claude.login import claude_login
from pytest_nasde.agents.claude.stream import ClaudeStream
from pytest_nasde.agents.cli import MISSING_TOOL, REFUSE, CliAgent, Login, blame_shell
from pytest_nasde.agents.credentials import GOOGLE_LOGIN_FILE
from pytest_nasde.agents.events import Event, JsonLines, read_saved_events
from pytest_nasde.agents.models import claude_urls
from pytest_nasde.benchmark.equipment.mcp import mcp_json
from pytest_nasde.benchmark.equipment.skills import FOR_PATHS, USER_ONLY
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.programs import run_program
from pytest_nasde.host.run_state import scratch_folder
from pytest_nasde.sandboxes.base import Platform, Tool

DEFAULT_VERSION = "2.1.358"
# The release of Anthropic's Python SDK that bundles DEFAULT_VERSION, for machines without npm.
_BUNDLING_SDK = "claude-agent-sdk==0.2.205"

# Claude Code takes the first of these that it can run, and no other kind of shell.
_SHELL_CHECK = f"""{REFUSE}claude_shell() {{
  for it in "${{CLAUDE_CODE_SHELL-}}" "${{SHELL-}}" bash /bin/bash /usr/bin/bash /usr/local/bin/bash \\
    zsh /bin/zsh /usr/bin/zsh /usr/local/bin/zsh; do
    case $it in *bash*|*zsh*) ;; *) continue;; esac
    case $it in */*) [ -f "$it" ] && [ -x "$it" ];; *) command -v "$it" >/dev/null;; esac || continue
    BASH_ENV= "$it" -c 'builtin cd / && : >/dev/null' </dev/null >/dev/null && return
    refuse "$it does not work as bash; install bash in the task's image, or point SHELL at it"
  done
  refuse "it needs bash; {MISSING_TOOL}"
}}; claude_shell
"""


class Claude(CliAgent):
    name = "claude"
    # Not all of its folder in /tmp, where the model may keep files too.
    traits = Traits(
        scratch=("/tmp/cc-socks", *(f"/tmp/claude-[0-9]*/{own}" for own in ("*/started", "*/tasks", "fswatch-probe-*")))
    )
    default_version = DEFAULT_VERSION
    efforts = ("low", "medium", "high", "xhigh", "max")
    reads = ("CLAUDE.md", "AGENTS.md")
    settings: ClassVar[Mapping[str, str]] = {
        "IS_SANDBOX": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": "8",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    config_folder = ".claude"
    skills_folder = ".claude/skills"
    loads_plugins = True
    skill_switches = (USER_ONLY, FOR_PATHS)

    def model_urls(self, variant: Variant, env: Mapping[str, str]) -> Sequence[str]:
        return claude_urls(env)

    def login(self, variant: Variant, host: Mapping[str, str], own: Mapping[str, str]) -> Login:
        return claude_login(host, own, variant.where)

    def check_download(self, variant: Variant, version: str) -> None:
        if version != DEFAULT_VERSION or not find_spec("pip"):
            super().check_download(variant, version)

    def download(self, version: str, platform: Platform) -> Sequence[Tool]:
        if platform.os not in {"linux", "darwin"} or platform.arch not in {"x64", "arm64"}:
            raise InfrastructureError(Fault.SETUP, f"Claude Code is not made for {platform.os} on {platform.arch}")
        build = f"{platform.os}-{platform.arch}{'-musl' * platform.musl}"

        def fill(folder: Path) -> None:
            if not shutil.which("npm") and version == DEFAULT_VERSION and build in {"linux-x64", "linux-arm64"}:
                _unpack_sdk(platform, folder)
            else:
                install.unpack_npm_package(f"@anthropic-ai/claude-code-{build}@{version}", folder)

        return [Tool(self.name, install.downloaded(f"claude-{version}-{build}", fill))]

    def run(self, session: AgentSession) -> AgentRun:
        equipment, layout = session.plan.equipment, session.sandbox.layout
        arguments = ["--permission-mode=bypassPermissions"]
        arguments += [f"--plugin-dir={plugin.root}" for plugin in equipment.plugins]
        if servers := {name: server for name, server in session.servers().items() if not equipment.plugin_of(name)}:
            session.write({f"{session.private}/mcp.json": mcp_json(servers)})
            arguments.append(f"--mcp-config={session.private}/mcp.json")
        if equipment.claude_config:
            session.write({f"{session.private}/claude/.claude.json": json.dumps(equipment.claude_config)})
        # The CLI reads instructions from every folder above the working directory.
        names = ("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", ".claude/**")
        above = [str(folder / name) for folder in PurePosixPath(layout.workdir).parents for name in names]
        arguments.append(f"--settings={json.dumps({'claudeMdExcludes': above})}")
        run, _ = self.converse(session, session.task.instruction, arguments, check=_SHELL_CHECK)
        blame_shell(run, session.finished[-1], "Claude Code")
        return run

    def converse(
        self, session: AgentSession, prompt: str, arguments: Sequence[str], *, check: str = ""
    ) -> tuple[AgentRun, Event]:
        """Also gives the CLI's last `result` event. `check` is a script that runs first."""
        config, config_dir = session.variant.config, f"{session.private}/claude"
        command = [self.program(session, "claude"), "--print", "--output-format=stream-json", "--verbose", *arguments]
        command.append(f"--model={(config.model or '').removeprefix('anthropic/')}")
        command += [f"--effort={config.reasoning_effort}"] if config.reasoning_effort else []
        command += [f"--max-turns={config.max_turns}"] if config.max_turns else []

        # The CLI fills in the references in a plugin's servers from its own variables.
        env = {**(session.server_variables if session.plan.equipment.plugins else {}), "CLAUDE_CONFIG_DIR": config_dir}
        if session.plan.logins:
            env["GOOGLE_APPLICATION_CREDENTIALS"] = f"{session.private}/{GOOGLE_LOGIN_FILE}"
        # A prompt that starts with a slash would be run as one of the CLI's own commands.
        prompt = f" {prompt}" if prompt.startswith("/") else prompt

        stream = ClaudeStream(session.plan.equipment, session.report_spending)
        script = check + background.findable(session, shlex.join(command))
        with Watch(session) as watch:
            done = session.exec(script, stdin=prompt, env=env, stdout=JsonLines(stream.handle, watch.handle))
        if watch.idle_sec is not None and not done.timed_out:
            done = background.ended_by_us(session)
        if (done.timed_out or not stream.result) and not session.traffic.calls:
            read_saved_events(session.sandbox, f"{config_dir}/projects", "*.jsonl", stream.handle_saved)
        run = stream.finish(done)
        run.marks |= background.stopped_mark(watch.tasks.stopped_by_cli)
        run.idle_sec = watch.idle_sec or 0
        return run, stream.result


def _unpack_sdk(platform: Platform, folder: Path) -> None:
    machine = {"x64": "x86_64", "arm64": "aarch64"}[platform.arch]
    with scratch_folder() as scratch:
        options = ["--no-deps", "--only-binary=:all:", f"--platform=manylinux_2_17_{machine}", f"--dest={scratch}"]
        command = [sys.executable, "-m", "pip", "download", "--quiet", *options, _BUNDLING_SDK]
        run_program(command, fault=Fault.DOWNLOAD, timeout=install.DOWNLOAD_TIMEOUT_SEC)
        with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
            shutil.move(wheel.extract("claude_agent_sdk/_bundled/claude", scratch), folder / "claude")
    (folder / "claude").chmod(0o755)
