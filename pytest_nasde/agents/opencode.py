"""OpenCode."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pytest_nasde.agents import install
from pytest_nasde.agents.base import AgentSession, Traits
from pytest_nasde.agents.observed_cli import ObservedCli, Unseen
from pytest_nasde.agents.providers import Model
from pytest_nasde.agents.trajectory import ToolCall
from pytest_nasde.benchmark.equipment.mcp import McpServer
from pytest_nasde.benchmark.equipment.skills import Skill
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.sandboxes.base import Finished, Platform, Stop, Tool

_SERVER_FAILED = re.compile(r'message="server unavailable" key="?(.+?)"? type=')
# With these in its folder, it takes the package for plugins as installed, and does not fetch it in every trial.
_INSTALLED = {
    "node_modules/.keep": "",
    "package-lock.json": '{"packages":{"":{"dependencies":{"@opencode-ai/plugin":"*"}}}}',
}


class OpenCode(ObservedCli):
    name = "opencode"
    traits = Traits(scratch=("~/.*/opencode", "/tmp/opencode", "/tmp/.bun-*"))
    default_version = "1.19.5"
    reads = ("AGENTS.md", "CLAUDE.md")
    settings: ClassVar[Mapping[str, str]] = {
        f"OPENCODE_DISABLE_{what}": "1" for what in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD")
    }

    def download(self, version: str, platform: Platform) -> Sequence[Tool]:
        system = f"{platform.os}-{platform.arch}"
        build = system + "-baseline" * (platform.arch == "x64") + "-musl" * platform.musl
        # Its tools for searching and for skills need ripgrep, which it would fetch from GitHub.
        packages = {"": f"opencode-{build}@{version}", "ripgrep": f"@vscode/ripgrep-{system}@1.18.0"}
        return [Tool(self.name, install.npm_packages(f"opencode-{version}-{build}", packages))]

    def tool_prefix(self, server: str) -> str:
        return re.sub(r"[^\w-]", "_", server, flags=re.ASCII) + "_"

    def loads(self, call: ToolCall, skill: Skill) -> bool:
        return call.name == "skill" and f'<skill_content name="{skill.declared_name}">' in (call.result or "")

    def work(self, session: AgentSession, unseen: Unseen) -> Finished:
        plan, config, file = session.plan, session.variant.config, f"{session.private}/opencode.json"
        program, (model, settings) = self.program(session, "bin/opencode"), _model_settings(session)
        settings |= {"mcp": {name: _server(server) for name, server in session.servers().items()}, "snapshot": False}
        session.write({file: json.dumps(settings)})
        if not any(own.path.startswith("~/.config/opencode/") for own in plan.outside):
            session.write({f"{session.home}/.config/opencode/{path}": text for path, text in _INSTALLED.items()})
        env = {"OPENCODE_CONFIG": file, "OPENCODE_DB": f"{session.private}/opencode.db"}
        # Short of instructions, it would take the repository's CONTEXT.md for them.
        env |= {} if plan.workspace or config.repo_config == "keep" else {"OPENCODE_DISABLE_PROJECT_CONFIG": "1"}
        # Without a title it asks a second model for one.
        command = [program, "run", "--format=json", "--auto", "--title=Task", f"--model={model}"]
        command += ["--print-logs", "--log-level=WARN"]
        ripgrep = shlex.quote(f"{session.sandbox.layout.tools}/{self.name}/ripgrep/bin")
        if effort := config.reasoning_effort:
            _check_effort(session, program, model, effort, env)
            command.append(f"--variant={effort}")

        def watch(log: bytes) -> None:
            if failed := plan.equipment.servers.keys() & _SERVER_FAILED.findall(log.decode(errors="replace")):
                unseen.started |= dict.fromkeys(failed, False)
                raise Stop

        script = f'PATH="$PATH":{ripgrep} exec {shlex.join(command)}'
        done = session.exec(script, stdin=session.task.instruction, env=env, stderr=watch)
        # Its note of the project's id would pass for work that the patch lacks.
        session.sandbox.exec("rm -f .git/opencode", user=session.task.config.agent.user)
        return done


def _model_settings(session: AgentSession) -> tuple[str, dict[str, Any]]:
    model, effort = Model.of(session.variant), session.variant.config.reasoning_effort
    name, options = model.catalogue_provider, {"apiKey": f"{{env:{model.key_variable}}}"}
    if url := model.own_url(session.plan.env):
        options["baseURL"] = url + "/v1" * (name == "anthropic")
    provider: dict[str, Any] = {"options": options, "models": {model.name: {}}}
    if model.is_hosted_elsewhere(session.plan.env):
        name, provider["npm"] = "compatible", "@ai-sdk/openai-compatible"
        provider["models"][model.name] = {"variants": {effort: {"reasoningEffort": effort}} if effort else {}}
    full_name = f"{name}/{model.name}"
    return full_name, {"provider": {name: provider}, "enabled_providers": [name], "small_model": full_name}


def _check_effort(session: AgentSession, program: str, model: str, effort: str, env: Mapping[str, str]) -> None:
    """It would pass over one that the model lacks, in silence."""
    command, user = shlex.join([program, "models", "--verbose"]), session.task.config.agent.user
    done = session.sandbox.exec(command, user=user, env={**session.plan.env, **env}, timeout=session.time_left())
    if not (entry := re.search(rb"(?ms)^%s\n(.+?^})" % re.escape(model.encode()), done.stdout)):
        raise InfrastructureError(Fault.AGENT, f"OpenCode did not list {model}: {done.stderr.decode(errors='replace')}")
    if effort not in (efforts := json.loads(entry[1]).get("variants", {})):
        raise InfrastructureError(
            Fault.SETUP, f"reasoning_effort: {model} has {', '.join(efforts) or 'none'} in OpenCode"
        )


def _server(server: McpServer) -> dict[str, Any]:
    if server.command:
        return {"type": "local", "command": [server.command, *server.args], "environment": server.env}
    return {"type": "remote", "url": server.url, "headers": server.headers, "oauth": False}
