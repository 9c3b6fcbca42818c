"""aider."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from pytest_nasde.agents import install
from pytest_nasde.agents.aider import install as aider_install
from pytest_nasde.agents.aider.stream import AiderStream
from pytest_nasde.agents.base import AgentRun, AgentSession, Plan
from pytest_nasde.agents.events import JsonLines
from pytest_nasde.agents.observing import why_direct
from pytest_nasde.agents.providers import AnyModelAgent, Model
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.benchmark.files import read_file
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError
from pytest_nasde.sandboxes.base import Platform, Tool

_CONVENTIONS = "CONVENTIONS.md"
_SETTINGS_FILES = (".aider.conf.yml", ".aider.model.settings.yml", ".aider.model.metadata.json")
_OPTIONS = (
    "--yes-always",
    "--no-auto-commits",
    "--no-dirty-commits",
    "--no-gitignore",
    "--no-analytics",
    "--no-check-update",
    "--no-show-release-notes",
    "--no-show-model-warnings",
    "--no-check-model-accepts-settings",
    "--no-pretty",
    "--no-fancy-input",
    "--no-detect-urls",
)


class Aider(AnyModelAgent):
    name = "aider"
    hides_tool_calls = True
    default_version = "0.86.2"
    reads = ("AGENTS.md", "CLAUDE.md", _CONVENTIONS)
    settings: ClassVar[Mapping[str, str]] = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}
    skills_folder = None
    transports = ()
    has_turn_limit = False

    def plan(self, task: Task, variant: Variant) -> Plan:
        plan = super().plan(task, variant)
        workspace = list(plan.workspace)
        conventions = variant.host_path(_CONVENTIONS)
        if variant.folder and conventions.is_file() and all(file.path != _CONVENTIONS for file in workspace):
            workspace.append(variant.project.frozen(read_file, conventions, _CONVENTIONS))
        read = [replace(file, path=self.reads[0]) for file in workspace if file.path in self.reads]
        moved = [file for file in plan.outside if file.path.startswith("~/.aider")]
        return replace(
            plan,
            workspace=workspace,
            outside=[file for file in plan.outside if file not in moved],
            private=[replace(file, path=f"{self.name}/{file.path[2:]}") for file in moved],
            context_tokens=Equipment(read).context_tokens(),
        )

    def check_download(self, variant: Variant, version: str) -> None:
        if not aider_install.installer() and not install.is_downloaded(f"aider-{version}-"):
            raise ConfigError(f"{variant.where}: {aider_install.NO_INSTALLER}")

    def download(self, version: str, platform: Platform) -> Sequence[Tool]:
        key = f"aider-{version}-{aider_install.build_name(platform)}"
        return [Tool(self.name, install.downloaded(key, partial(aider_install.install_aider, version, platform)))]

    def run(self, session: AgentSession) -> AgentRun:
        config, home, model = session.variant.config, f"{session.private}/aider", Model.of(session.variant)
        prompt, staged = session.task.instruction, [file.path for file in session.plan.workspace]
        session.write(
            {
                f"{home}/hook/sitecustomize.py": Path(__file__).with_name("hook.py").read_text(),
                # A prompt that starts with one of these would be run as a command.
                f"{home}/prompt": f" {prompt}" if prompt.startswith(("/", "!")) else prompt,
            }
        )
        given = [name for name in _SETTINGS_FILES if name in staged or config.repo_config == "keep"]
        env = {"HOME": home, "PYTHONPATH": f"{home}/hook", "NASDE_AIDER_SETTINGS": json.dumps(given)}

        command = [self.program(session, aider_install.PYTHON)]
        if not config.agent_path:
            # -P, so that no module of the workspace takes the place of one of aider's.
            command += ["-P", "-X", "utf8", "-m", "aider"]
            env |= {"GIT_PYTHON_GIT_EXECUTABLE": self.program(session, aider_install.GIT), "PYTHONHOME": ""}
            # This git would look for its system files at the host path where it was installed.
            env |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
        command += [*_OPTIONS, f"--model={model}", f"--weak-model={model}", f"--message-file={home}/prompt"]
        command += [f"--{kind}-history-file={home}/{kind}-history" for kind in ("input", "chat")]
        command += [f"--read={name}" for name in self.reads if name in staged]
        command += [f"--reasoning-effort={config.reasoning_effort}"] if config.reasoning_effort else []
        # Of a streamed reply, aider only estimates the tokens.
        command += ["--no-stream"] if why_direct(session.plan, session.sandbox) else []

        stream = AiderStream(session.report_spending)
        return stream.finish(session.exec(f"exec {shlex.join(command)}", env=env, stdout=JsonLines(stream.handle)))

    def _setting_problems(self, variant: Variant) -> list[str]:
        problems = super()._setting_problems(variant)
        if variant.config.reasoning_effort and (provider := Model.of(variant).provider) in {"anthropic", "gemini"}:
            problems.append(
                f"{variant.where}: reasoning_effort: aider cannot pass it to {provider}; "
                "set AIDER_THINKING_TOKENS in [env] instead"
            )
        return problems

    def _equipment_problems(self, equipment: Equipment, variant: Variant) -> list[str]:
        refused = [f"{variant.where}: aider cannot use the plugin {plugin.name!r}" for plugin in equipment.plugins]
        return super()._equipment_problems(equipment, variant) + refused
