"""What the adapters of real coding-agent CLIs share."""

import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from pytest_nasde.agents import install
from pytest_nasde.agents.apis import Access
from pytest_nasde.agents.base import AgentRun, AgentSession, BaseAgent, Plan
from pytest_nasde.agents.models import named_urls
from pytest_nasde.benchmark.documents import parse_document
from pytest_nasde.benchmark.equipment.gathering import Equipment
from pytest_nasde.benchmark.files import File
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError, Fault, Findings, InfrastructureError
from pytest_nasde.sandboxes.base import Finished, Platform, Tool

# EX_CONFIG. None of the CLIs exits with it.
UNUSABLE = 78
# For a check in front of a CLI's command line. Without one it would work on, at full price, with no shell.
REFUSE = f'refuse() {{ printf "%s\\n" "$1" >&2; exit {UNUSABLE}; }}\n'
# A subscription's token is left out on purpose, and so are keys that sign a request.
_KEY_VARIABLE = re.compile(r"_API_KEY$|^ANTHROPIC_(AUTH_TOKEN|CUSTOM_HEADERS)$|^AWS_BEARER_TOKEN_BEDROCK$")
MISSING_TOOL = "install it in the task's image"


@dataclass(frozen=True)
class Login:
    env: dict[str, str] = field(repr=False)
    secrets: frozenset[str] = field(repr=False)
    files: list[File] = field(default_factory=list)
    """Relative to `AgentSession.private`."""


class CliAgent(BaseAgent, ABC):
    name: ClassVar[str]
    program_name: ClassVar[str | None] = None
    """What `agent_path` holds, if that is not `name`."""
    default_version: ClassVar[str]
    efforts: ClassVar[Sequence[str] | None] = None
    """None if the CLI decides what is valid."""
    reads: ClassVar[Sequence[str]]
    """The instruction files that it looks for. It takes the first that exists."""
    settings: ClassVar[Mapping[str, str]] = {}
    """Variables that a variant's `[env]` may override."""
    config_folder: ClassVar[str | None] = None
    """The CLI's folder in the user's home, if `run` points it at `AgentSession.private`/`name` instead."""
    transports: ClassVar[Sequence[str]] = ("stdio", "http", "sse")
    has_turn_limit: ClassVar[bool] = True
    hides_tool_calls: ClassVar[bool] = False
    uses_gateway: ClassVar[bool] = True
    """False if it speaks none of the APIs that the gateway reads."""

    @abstractmethod
    def login(self, variant: Variant, host: Mapping[str, str], own: Mapping[str, str]) -> Login:
        """Picks this CLI's credentials out of the host's variables and the variant's `own`, or raises ConfigError."""

    def model_urls(self, variant: Variant, env: Mapping[str, str]) -> Sequence[str]:
        """Where the CLI finds its model, given the variables of its login."""
        return named_urls(env)

    @abstractmethod
    def download(self, version: str, platform: Platform) -> Sequence[Tool]:
        """The CLI, as the tool `name`, and any runtime that it needs."""

    @abstractmethod
    def run(self, session: AgentSession) -> AgentRun: ...

    def check_download(self, variant: Variant, version: str) -> None:
        install.require_npm(variant, f"{self.name}-{version}")

    def plan(self, task: Task, variant: Variant) -> Plan:
        findings = Findings()
        findings.problems += self._setting_problems(variant)
        with findings.gathering():
            plan = super().plan(task, variant)
            findings.problems += self._equipment_problems(plan.equipment, variant)
        with findings.gathering():
            login = self.login(variant, variant.project.environ, variant.variables().values)
        with findings.gathering():
            version = self._version(variant)
        findings.raise_problems()

        def tools(platform: Platform) -> Sequence[Tool]:
            own = variant.config.agent_path
            return [Tool(self.name, self._own_program(variant)[0])] if own else self.download(version, platform)

        moved = [
            file for file in plan.outside if self.config_folder and file.path.startswith(f"~/{self.config_folder}/")
        ]
        first_read = next((name for name in self.reads if name in plan.equipment.instruction_files), None)
        urls, keys = self.model_urls(variant, login.env), list(filter(_KEY_VARIABLE.search, login.env))
        holds_login = any(all(secret not in login.env[name] for name in keys) for secret in login.secrets)
        return replace(
            plan,
            version=version,
            needs_model=True,
            hides_tool_calls=self.hides_tool_calls,
            env={**self.settings, **plan.env, **login.env},
            secrets=plan.secrets | login.secrets,
            outside=[file for file in plan.outside if file not in moved],
            private=[replace(file, path=posixpath.join(self.name, file.path.split("/", 2)[2])) for file in moved],
            logins=login.files,
            model_urls=urls,
            gateway_urls=urls if self.uses_gateway else (),
            # A signature covers the headers as they were sent.
            keys=[name for name in keys if not (holds_login and name.endswith("_HEADERS"))],
            holds_login=holds_login,
            tools=tools,
            context_tokens=plan.equipment.context_tokens(set(plan.equipment.instruction_files) - {first_read}),
        )

    def program(self, session: AgentSession, downloaded: str) -> str:
        """The CLI's path in the sandbox. `downloaded` is its path inside the tool that `download` gives."""
        own = session.variant.config.agent_path
        inner = self._own_program(session.variant)[1] if own else downloaded
        return f"{session.sandbox.layout.tools}/{self.name}/{inner}"

    def _access(self, variant: Variant, own: Mapping[str, str]) -> Access:
        """Its `login` decides."""
        return Access()

    def _own_program(self, variant: Variant) -> tuple[Path, str]:
        return install.own_program(variant, self.program_name or self.name)

    def _version(self, variant: Variant) -> str:
        if variant.config.agent_path:
            return self._own_program(variant)[0].name
        version = install.pinned_version(variant, self.default_version)
        self.check_download(variant, version)
        return version

    def _setting_problems(self, variant: Variant) -> list[str]:
        config, problems = variant.config, []
        if not config.model:
            problems.append("model: is required; add it, or pass --nasde-model")
        if config.reasoning_effort and self.efforts is not None and config.reasoning_effort not in self.efforts:
            choices = (
                f"should be one of {', '.join(self.efforts)}" if self.efforts else f"{self.name} has no such setting"
            )
            problems.append(f"reasoning_effort: {choices}")
        if config.api:
            problems.append(f'api: is for agent = "command" and for your own classes; {self.name} needs none')
        if config.max_turns and not self.has_turn_limit:
            problems.append(f"max_turns: {self.name} has no such limit; remove it")
        return [f"{variant.where}: {problem}" for problem in problems]

    def _equipment_problems(self, equipment: Equipment, variant: Variant) -> list[str]:
        """Whatever the CLI would pass over in silence, leaving the arm without its treatment."""
        problems = []
        if (given := equipment.instruction_files) and not set(given) & set(self.reads):
            problems.append(f"{self.name} does not read {given[0]}; rename it to {self.reads[0]}")
        for name, server in equipment.servers.items():
            if server.kind not in self.transports:
                problems.append(f"{self.name} cannot use the {server.kind} MCP server {name!r}")
        if equipment.claude_config and self.name != "claude":
            problems.append(f"claude_config.json holds settings that {self.name} would not read")
        return [f"{variant.where}: {problem}" for problem in problems]


def blame_shell(run: AgentRun, done: Finished, cli: str) -> None:
    """The reason is the end of the command's error output, which every fault is shown with."""
    if done.exit_code == UNUSABLE and not run.trajectory.calls:
        run.fault = InfrastructureError(Fault.SETUP, f"{cli}'s bash tool cannot start in this sandbox")


def staged_settings(content: bytes, path: str, variant: Variant) -> Any:
    """A settings file of the CLI's that the variant's `files` put at `path`."""
    try:
        return parse_document(content.decode("utf-8-sig", "replace"), Path(path))
    except ConfigError as error:
        raise ConfigError(f"{variant.where}: files: {error}") from None


def merged(*layers: Mapping[str, Any], join_lists: bool = False) -> dict[str, Any]:
    """Of settings. A later layer wins, table by table."""
    result: dict[str, Any] = {}
    for key, value in (item for layer in layers for item in layer.items()):
        if isinstance(old := result.get(key), Mapping) and isinstance(value, Mapping):
            value = merged(old, value, join_lists=join_lists)
        elif join_lists and isinstance(old, list) and isinstance(value, list):
            value = old + value
        result[key] = value
    return result
