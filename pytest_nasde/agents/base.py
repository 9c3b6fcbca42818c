"""What every agent offers, and what it is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar, Protocol

from pytest_nasde.agents.apis import Access, access_of
from pytest_nasde.agents.models import named_urls
from pytest_nasde.agents.trajectory import Trajectory
from pytest_nasde.benchmark.equipment.gathering import Equipment, equip
from pytest_nasde.benchmark.equipment.mcp import McpServer
from pytest_nasde.benchmark.files import File
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variables import expand
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import ConfigError, Findings, InfrastructureError
from pytest_nasde.gateway.traffic import Traffic
from pytest_nasde.host.clock import awake_time
from pytest_nasde.results.records import ModelCall
from pytest_nasde.sandboxes.base import Finished, MovingLimit, Platform, Sandbox, Sink, Tool


@dataclass(frozen=True)
class Traits:
    """What is known of a kind of agent before it has a plan. A class that differs from these sets `traits`."""

    uses_model: bool = True
    """Otherwise it costs nothing, and takes no model, instructions, skills or servers."""
    is_control: bool = False
    """It shows what a task does by itself, so its work is reviewed only on request."""
    runs_solution: bool = False
    takes_steps: bool = True
    scratch: Sequence[str] = ()
    """Patterns for the paths that its program writes to for its own sake, outside the workspace."""


def traits_of(agent: object) -> Traits:
    return getattr(agent, "traits", Traits())


@dataclass(frozen=True)
class Plan:
    """What an agent needs in the sandbox. Made without one, so that preflight can check it."""

    version: str | None = None
    needs_model: bool = False
    trusted: bool = False
    """It runs only what the benchmark's authors wrote."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    workspace: Sequence[File] = ()
    outside: Sequence[File] = ()
    """Their paths are absolute or start with `~/`."""
    private: Sequence[File] = ()
    """Relative to `AgentSession.private`."""
    logins: Sequence[File] = ()
    """Like `private`, but no part of the fingerprint."""
    tools: Callable[[Platform], Sequence[Tool]] | None = None
    equipment: Equipment = field(default_factory=Equipment)
    context_tokens: int = 0
    loads_plugins: bool = False
    skill_switches: Sequence[str] = ()
    hides_tool_calls: bool = False
    max_attempts: int | None = None
    model_urls: Sequence[str] = ()
    """What the agent must reach however the task restricts the network."""
    gateway_urls: Sequence[str] = ()
    """Those of `model_urls` that it can reach through the gateway."""
    wants_gateway: bool = True
    keys: Sequence[str] = ()
    """The variables of `env` whose values stay on the host while it does."""
    key_urls: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For a key that may go to only some of `gateway_urls`."""
    holds_login: bool = False
    """It has a credential that has to be inside even then, such as a subscription's."""
    identity: object = None
    """Anything else, JSON-like, that makes this configuration differ from another."""

    @property
    def has_known_model(self) -> bool:
        return self.needs_model or self.holds_login or bool(self.gateway_urls)


@dataclass
class AgentSession:
    """One run of an agent, in a sandbox where its plan has been staged."""

    task: Task
    variant: Variant
    attempt: int
    plan: Plan
    sandbox: Sandbox
    home: str
    private: str
    """A folder of the agent's own, outside the workspace. It is removed before the tests."""
    deadline: float
    """On the clock `awake_time`, if the agent never has to wait for its model's service."""
    stdout_log: Sink
    stderr_log: Sink
    report_spending: Callable[[Sequence[ModelCall]], None]
    apply_patch: Callable[[Path], None]
    finished: list[Finished] = field(default_factory=list)
    host_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The plan's variables, for calls to the model from this machine."""
    traffic: Traffic = field(default_factory=Traffic)
    """What has passed the gateway so far."""

    def time_left(self) -> float:
        return 0 if self.traffic.halt else self.deadline + self.traffic.waited_sec - awake_time()

    def exec(
        self,
        command: str,
        *,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        stdout: Sink | None = None,
        stderr: Sink | None = None,
    ) -> Finished:
        """Runs as the task's agent user, with the plan's variables, until the deadline. The output is logged."""

        def follow(log: Sink, sink: Sink | None, data: bytes) -> None:
            log(data)
            if sink:
                sink(data)

        done = self.sandbox.exec(
            command,
            user=self.task.config.agent.user,
            env={**self.plan.env, **(env or {})},
            stdin=stdin.encode(),
            timeout=MovingLimit(self.time_left),
            stdout=partial(follow, self.stdout_log, stdout),
            stderr=partial(follow, self.stderr_log, stderr),
        )
        self.finished.append(done)
        return done

    def write(self, files: Mapping[str, str]) -> None:
        """For settings that are only known now. The paths are absolute, and the files belong to the agent's user."""
        self.sandbox.upload(
            [File(path, text.encode()) for path, text in files.items()], user=self.task.config.agent.user
        )

    @cached_property
    def server_variables(self) -> dict[str, str]:
        """What the `${VAR}` references in MCP servers stand for."""
        layout, equipment = self.sandbox.layout, self.plan.equipment
        own = {"HOME": self.home, "PWD": layout.workdir, "CLAUDE_PROJECT_DIR": layout.workdir, **layout.variables}
        if any("${PATH" in text for server in equipment.servers.values() for text in server.texts()):
            own["PATH"] = self.sandbox.exec('printf %s "$PATH"', env=self.plan.env).stdout.decode(errors="replace")
        return equipment.variables | own

    def servers(self) -> dict[str, McpServer]:
        """The MCP servers as the agent is to start or reach them, secrets included."""
        equipment, servers = self.plan.equipment, {}
        for name, declared in equipment.servers.items():
            server = declared.rewritten(
                lambda text: expand({"": text}, self.server_variables, "", inline=True).values[""]
            )
            if server.url and name in equipment.host_servers:
                server = server.model_copy(update={"url": self.sandbox.reach(server.url)})
            servers[name] = server
        return servers

    @property
    def timed_out(self) -> bool:
        return not self.traffic.halt and any(done.timed_out for done in self.finished)


@dataclass
class AgentRun:
    trajectory: Trajectory = field(default_factory=Trajectory)
    reply: str = ""
    version: str | None = None
    marks: dict[str, str] = field(default_factory=dict)
    loaded: dict[tuple[str, str], bool] = field(default_factory=dict)
    """By kind (`skill`, `mcp_server` or `plugin`) and name, as far as the CLI says."""
    shows_use: bool = False
    """Whether the trajectory's tool calls name the skills and servers that they use."""
    permission_denials: list[str] = field(default_factory=list)
    replayed: str | None = None
    idle_sec: float = 0
    """How long the CLI lingered after the agent's work was done. It is not counted as the agent's time."""
    fault: InfrastructureError | None = None
    """Returned instead of raised, so that what was spent before it still counts."""


class Agent(Protocol):
    def plan(self, task: Task, variant: Variant) -> Plan:
        """Raises ConfigError for whatever would keep the agent from running, such as a missing key."""

    def run(self, session: AgentSession) -> AgentRun: ...


class BaseAgent:
    """Plans what every variant carries. A subclass adds `run`."""

    skills_folder: ClassVar[str | None] = "~/.agents/skills"
    """None if the agent has no skills."""
    loads_plugins: ClassVar[bool] = False
    """Otherwise a plugin's skills are staged like any other."""
    skill_switches: ClassVar[Sequence[str]] = ()
    """Those of `Skill.switches` that it is known to obey."""

    def plan(self, task: Task, variant: Variant) -> Plan:
        findings = Findings()
        with findings.gathering():
            variables = variant.variables()
            access = self._access(variant, variables.values)
        with findings.gathering():
            equipment = equip(task, variant)
        findings.raise_problems()
        files = [*equipment.files, *self._skill_files(equipment, variant)]
        outside = [file for file in files if file.path.startswith(("~/", "/"))]
        return Plan(
            env=variables.values | access.env,
            secrets=variables.from_host.union(equipment.variables.values(), access.secrets),
            workspace=[file for file in files if not file.path.startswith(("~/", "/"))],
            outside=outside,
            model_urls=named_urls(variables.values | access.env),
            gateway_urls=access.urls,
            wants_gateway=variant.config.gateway,
            keys=list(access.keys),
            key_urls=access.keys,
            holds_login=access.holds_other_key,
            equipment=equipment,
            context_tokens=equipment.context_tokens(),
            loads_plugins=self.loads_plugins,
            skill_switches=self.skill_switches,
        )

    def _access(self, variant: Variant, own: Mapping[str, str]) -> Access:
        return access_of(variant, own)

    def _skill_files(self, equipment: Equipment, variant: Variant) -> list[File]:
        skills = [skill for skill in equipment.skills if not (skill.plugin and self.loads_plugins)]
        if skills and self.skills_folder is None:
            raise ConfigError(
                f"{variant.where}: {variant.config.agent} cannot use skills, such as {skills[0].full_name!r}"
            )
        for names in ([skill.name for skill in skills], [skill.declared_name for skill in skills]):
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise ConfigError(
                    f"{variant.where}: two skills are named {twice!r}, and only one would load; rename one"
                )
        return [file.under(f"{self.skills_folder}/{skill.name}") for skill in skills for file in skill.files]
