"""GitHub Copilot CLI, with the user's own model provider. It then needs no GitHub login."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import ClassVar

from pytest_nasde.agents import install
from pytest_nasde.agents.base import AgentSession, Traits
from pytest_nasde.agents.cli import MISSING_TOOL, REFUSE
from pytest_nasde.agents.events import Event, JsonLines
from pytest_nasde.agents.observed_cli import ObservedCli, Unseen
from pytest_nasde.agents.providers import Model
from pytest_nasde.agents.trajectory import ToolCall
from pytest_nasde.benchmark.equipment.mcp import mcp_json
from pytest_nasde.benchmark.equipment.skills import USER_ONLY, Skill
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.sandboxes.base import Finished, Platform, Stop, Tool

_SHELL_CHECK = f'{REFUSE}command -v bash >/dev/null || refuse "it needs bash on PATH; {MISSING_TOOL}"\n'
_OPTIONS = ("--output-format=json", "--allow-all", "--trust-folder", "--no-ask-user", "--no-auto-update")
# It fills in `$NAME` anywhere in a server's settings, and has no escape for the sign.
_DOLLAR = "${NASDE_UNSET:-$}"


class Copilot(ObservedCli):
    name = "copilot"
    traits = Traits(scratch=("~/.cache/Microsoft", "/tmp/node-compile-cache"))
    default_version = "1.0.102"
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    reads = ("AGENTS.md", "CLAUDE.md", "GEMINI.md")
    # A login shell would replace the image's PATH.
    settings: ClassVar[Mapping[str, str]] = {"COPILOT_OFFLINE": "true", "COPILOT_DISABLE_LOGIN_SHELL_ENV": "1"}
    skill_switches = (USER_ONLY,)
    config_folder = ".copilot"

    def download(self, version: str, platform: Platform) -> Sequence[Tool]:
        build = f"{platform.os}{'musl' * platform.musl}-{platform.arch}"
        return [
            Tool(
                self.name,
                install.npm_packages(f"copilot-{version}-{build}", {"": f"@github/copilot-{build}@{version}"}),
            )
        ]

    def tool_prefix(self, server: str) -> str:
        return re.sub(r"[^\w-]", "-", server, flags=re.ASCII) + "-"

    def loads(self, call: ToolCall, skill: Skill) -> bool:
        return call.name == "skill" and f'"{skill.declared_name}" loaded successfully' in (call.result or "")

    def work(self, session: AgentSession, unseen: Unseen) -> Finished:
        plan, model, home = session.plan, Model.of(session.variant), f"{session.private}/copilot"
        servers = {
            name: own.rewritten(lambda text: text.replace("$", _DOLLAR)) for name, own in session.servers().items()
        }
        session.write({f"{home}/servers.json": mcp_json(servers)})
        has_responses = model.provider == "openai" and not model.is_hosted_elsewhere(plan.env)
        env = {
            "COPILOT_PROVIDER_TYPE": "anthropic" if model.provider == "anthropic" else "openai",
            "COPILOT_PROVIDER_WIRE_API": "responses" if has_responses else "completions",
            "COPILOT_PROVIDER_BASE_URL": model.own_url(plan.env) or model.usual_url,
            "COPILOT_PROVIDER_API_KEY": plan.env[model.key_variable],
            "COPILOT_SKILLS_DIRS": f"{session.home}/.agents/skills",
            **dict.fromkeys(("COPILOT_HOME", "COPILOT_CACHE_HOME", "COPILOT_PKG_CACHE_HOME"), home),
        }
        command = [self.program(session, "copilot"), *_OPTIONS, f"--model={model.name}"]
        command += [f"--additional-mcp-config=@{home}/servers.json"] if servers else []
        command += [f"--reasoning-effort={effort}"] if (effort := session.variant.config.reasoning_effort) else []

        def watch(event: Event) -> None:
            if event["type"] == "session.mcp_servers_loaded" and not unseen.started:
                states = {own["name"]: own["status"] for own in event["data"]["servers"] if own["status"] != "pending"}
                unseen.started = {name: states[name] == "connected" for name in servers if name in states}
                if not all(unseen.started.values()):
                    raise Stop

        script = f"{_SHELL_CHECK}exec {shlex.join(command)}"
        return session.exec(script, stdin=session.task.instruction, env=env, stdout=JsonLines(watch))

    def _setting_problems(self, variant: Variant) -> list[str]:
        problem = f"{variant.where}: model: copilot does not speak Gemini's API; use openai/ and set OPENAI_API_BASE"
        return super()._setting_problems(variant) + [problem] * (Model.of(variant).provider == "gemini")
