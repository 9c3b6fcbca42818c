"""What every agent offers, and what it is given."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pytest_nasde.agents.trajectory import Trajectory
from pytest_nasde.benchmark.files import File
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import Variant
from pytest_nasde.errors import InfrastructureError
from pytest_nasde.results.records import ModelCall
from pytest_nasde.sandboxes.base import Finished, Platform, Sandbox, Sink, Tool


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
    home: Sequence[File] = ()
    private: Sequence[File] = ()
    """Relative to `Session.private`."""
    logins: Sequence[File] = ()
    """Like `private`, but no part of the fingerprint."""
    tools: Callable[[Platform], Sequence[Tool]] | None = None
    identity: object = None
    """Anything else, JSON-like, that makes this configuration differ from another."""


@dataclass
class Session:
    """One run of an agent, in a sandbox where its plan has been staged."""

    task: Task
    variant: Variant
    plan: Plan
    sandbox: Sandbox
    home: str
    private: str
    """A folder of the agent's own, outside the workspace. It is removed before the tests."""
    deadline: float
    stdout_log: Sink
    stderr_log: Sink
    report_spending: Callable[[Sequence[ModelCall]], None]
    finished: list[Finished] = field(default_factory=list)

    def exec(
        self, command: str, *, stdin: str = "", env: Mapping[str, str] | None = None, stdout: Sink | None = None
    ) -> Finished:
        """Runs as the task's agent user, with the plan's variables, until the deadline. The output is logged."""

        def follow(data: bytes) -> None:
            self.stdout_log(data)
            if stdout:
                stdout(data)

        done = self.sandbox.exec(
            command,
            user=self.task.config.agent.user,
            env={**self.plan.env, **(env or {})},
            stdin=stdin.encode(),
            timeout=max(self.deadline - time.monotonic(), 0.001),
            stdout=follow,
            stderr=self.stderr_log,
        )
        self.finished.append(done)
        return done

    @property
    def timed_out(self) -> bool:
        return any(done.timed_out for done in self.finished)


@dataclass
class AgentRun:
    trajectory: Trajectory = field(default_factory=Trajectory)
    reply: str = ""
    version: str | None = None
    marks: dict[str, str] = field(default_factory=dict)
    fault: InfrastructureError | None = None
    """Returned instead of raised, so that what was spent before it still counts."""


class Agent(Protocol):
    def plan(self, task: Task, variant: Variant) -> Plan:
        """Raises ConfigError for whatever would keep the agent from running, such as a missing key."""

    def run(self, session: Session) -> AgentRun: ...


class BaseAgent:
    """Plans what every variant carries. A subclass adds `run`."""

    def plan(self, task: Task, variant: Variant) -> Plan:
        variables = variant.variables()
        workspace = [File(name, text.encode()) for name, text in variant.instructions.items()]
        return Plan(env=variables.values, secrets=variables.from_host, workspace=workspace)
