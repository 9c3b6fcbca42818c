"""What the reviewers that run a coding-agent CLI share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

from pytest_nasde.agents.base import AgentRun, AgentSession, Plan
from pytest_nasde.agents.cli import CliAgent
from pytest_nasde.agents.observing import gateway_record, limits_of, observed
from pytest_nasde.benchmark.documents import read_document, shown
from pytest_nasde.benchmark.equipment.mcp import McpServer, servers_in
from pytest_nasde.benchmark.files import File, files_digest, read_file
from pytest_nasde.benchmark.project import Project
from pytest_nasde.benchmark.task import Task
from pytest_nasde.benchmark.variant import SkillReference, Variant
from pytest_nasde.errors import ConfigError, Fault, Findings, InfrastructureError
from pytest_nasde.gateway.traffic import Traffic
from pytest_nasde.host.clock import awake_time
from pytest_nasde.host.programs import last_lines
from pytest_nasde.results.records import PARTS, ModelCall
from pytest_nasde.reviewers.answers import correction, parsed
from pytest_nasde.reviewers.asking import answer_from, as_variant, check_for_refusal, objection_to
from pytest_nasde.reviewers.base import ASKS_AGAIN, WRAP_UP, Answer, Question, Setup
from pytest_nasde.reviewers.confinement import REVIEW_TIMEOUT_SEC, confined, place_for
from pytest_nasde.reviewers.logins import check_against_variants
from pytest_nasde.reviewers.workspace import INERT_SUFFIX
from pytest_nasde.sandboxes.base import Sandbox, SandboxFactory

READING_TOOLS = ("Read", "Grep", "Glob")

_NOTE = (
    "The workspace is your working directory; cite paths relative to it. Files that would configure a coding agent "
    f"have {INERT_SUFFIX} added to their names there; cite them without it."
)
_SERVER_FILES = "${HOME}/servers"


class CliReviewer(ABC):
    name: ClassVar[str]
    agent: CliAgent

    def __init__(self, project: Project) -> None:
        self.project, self.settings = project, project.config.evaluation
        self.model = self.settings.model or self.default_model
        self.where = f"{project.where}: evaluation"
        self.tools = list(self.settings.allowed_tools or READING_TOOLS)

    @property
    @abstractmethod
    def default_model(self) -> str: ...

    @property
    @abstractmethod
    def confines_itself(self) -> bool: ...

    @property
    @abstractmethod
    def has_shell(self) -> bool: ...

    @abstractmethod
    def problems(self) -> list[str]:
        """Settings that this CLI cannot honour."""

    @abstractmethod
    def with_skills(self, plan: Plan) -> Plan:
        """The plan with its skills among the private files, where this CLI finds them."""

    @abstractmethod
    def converse(self, session: AgentSession, question: Question, prompt: str, *, resume: bool) -> AgentRun:
        """Its `reply` is the answer, and its calls include those of the conversation that it resumes."""

    def prepare(self) -> Setup:
        sandboxes, task, _, plan = self._prepared
        servers = {name: server.to_json() for name, server in plan.equipment.servers.items()}
        identity = (plan.version, sorted(self.tools), self.settings.max_turns, servers, files_digest(plan.private))
        return Setup((*identity, _NOTE), plan.secrets, gateway_record(task, plan, sandboxes).note)

    def ask(self, question: Question) -> Answer:
        question = replace(question, system=f"{question.system}\n\n{_NOTE}")
        sandboxes, task, variant, plan = self._prepared

        def review(answer: Answer, traffic: Traffic) -> None:
            with confined(sandboxes, task, plan, question.workspace.folder(), question.run) as sandbox:
                self._review(sandbox, question, answer, traffic)

        return answer_from(review, limits_of(plan, variant, question.run), self.project.config.defaults)

    def tools_of(self, server: str) -> list[str]:
        """Those that `allowed_tools` limits the server to. Empty if all are allowed."""
        start = f"mcp__{server}__"
        named = [tool.removeprefix(start) for tool in self.tools if tool.startswith(start)]
        return [] if "*" in named else named

    def confinement(self) -> tuple[SandboxFactory, Task]:
        """Where the CLI runs. Without a shell, nothing but the user's own tools could use a network there."""
        uses_it = any(tool.startswith("WebFetch") for tool in self.tools)
        # `prepare` reports a broken file.
        with suppress(ConfigError):
            uses_it |= any(server.command for server in self._servers({}).values())
        wants_network = uses_it and not self.has_shell
        return place_for(self.project, confines_itself=self.confines_itself, wants_network=wants_network)

    def _review(self, sandbox: Sandbox, question: Question, answer: Answer, traffic: Traffic) -> None:
        errors = bytearray()

        def spend(calls: Sequence[ModelCall]) -> None:
            if len(calls) > len(answer.calls):
                answer.calls = list(calls)
                question.report(calls)

        # One `traffic` for every ask, so that each call of the conversation is counted once.
        session, prompt = replace(self._session(sandbox, errors.extend, spend), traffic=traffic), question.prompt
        for asked in range(1 + ASKS_AGAIN):
            if fault := question.over_budget():
                raise fault
            converse = partial(self.converse, question=question, prompt=prompt, resume=bool(asked))
            run = observed(converse, session, question.run, objection_to(question, traffic, self.model))
            answer.calls = run.trajectory.calls or answer.calls
            _check_loaded(run, session)
            check_for_refusal(traffic)
            data = parsed(run.reply)
            answer.data = answer.data if data is None else data
            answer.text = (run.reply or answer.text) if data is None else ""
            if run.fault:
                raise InfrastructureError(run.fault.kind, f"{run.fault}\n{last_lines(bytes(errors), 5)}".strip())
            question.report(answer.calls)
            if not (complaints := question.complaints(data)):
                return
            if session.timed_out or "agent_limit" in run.marks:
                reason = run.marks.get("agent_limit") or f"it took over {REVIEW_TIMEOUT_SEC} s"
                raise InfrastructureError(Fault.REVIEW, f"the reviewer stopped: {reason}")
            prompt = WRAP_UP if "max_turns" in run.marks else correction(complaints)
            # Enough to answer, but not to explore all over again.
            left = max(self.settings.max_turns - len(answer.calls), 2)
            config = session.variant.config.model_copy(update={"max_turns": left})
            session.variant = replace(session.variant, config=config)

    def _session(
        self, sandbox: Sandbox, errors: Callable[[bytes], object], spend: Callable[[Sequence[ModelCall]], None]
    ) -> AgentSession:
        _, task, variant, plan = self._prepared
        home = f"{sandbox.layout.private}/home"
        return AgentSession(
            task=task,
            variant=replace(variant, config=variant.config.model_copy(update={"max_turns": self.settings.max_turns})),
            attempt=1,
            plan=replace(plan, env={**plan.env, "HOME": home}),
            sandbox=sandbox,
            home=home,
            private=sandbox.layout.private,
            deadline=awake_time() + REVIEW_TIMEOUT_SEC,
            stdout_log=lambda data: None,
            stderr_log=errors,
            report_spending=spend,
            apply_patch=lambda patch: None,
        )

    @cached_property
    def _prepared(self) -> tuple[SandboxFactory, Task, Variant, Plan]:
        findings = Findings()
        findings.problems += [f"{self.where}.{problem}" for problem in self.problems()]
        given: dict[str, Any] = {}
        files: dict[str, File] = {}
        with findings.gathering():
            given["mcp_servers"] = self._servers(files)
        with findings.gathering():
            given["skill"] = self._skills()
        variant = as_variant(self.project, self.name, self.model, **given)
        with findings.gathering():
            sandboxes, task = self.confinement()
            plan = self.with_skills(self.agent.plan(task, variant))
            check_against_variants(plan.env, self.project, self.where)
        findings.raise_problems()
        return sandboxes, task, variant, replace(plan, private=[*plan.private, *files.values()])

    def _skills(self) -> list[SkillReference]:
        if not (written := self.settings.skills_dir):
            return []
        if not (self.project.root / written).expanduser().is_dir():
            raise ConfigError(f"{self.where}.skills_dir: {written} is not a folder; the path starts at nasde.toml")
        return [SkillReference(path=written)]

    def _servers(self, files: dict[str, File]) -> dict[str, McpServer]:
        """A file of the benchmark that a server's command line names is added to `files`."""
        if not (written := self.settings.mcp_config):
            return {}
        root = self.project.root.resolve()
        if not (path := root / written).is_file():
            raise ConfigError(f"{self.where}.mcp_config: {written} is not a file; the path starts at nasde.toml")
        if not (servers := servers_in(self.project.frozen(read_document, path), shown(path))):
            raise ConfigError(f"{shown(path)}: mcpServers: names no server; add one, or remove evaluation.mcp_config")

        def carried(word: str) -> str:
            source = root / word
            is_file = os.path.isfile(source)  # noqa: PTH113 - Path.is_file raises for a long argument
            if not (is_file and source.resolve().is_relative_to(root)):
                return word
            inner = source.resolve().relative_to(root).as_posix()
            files[inner] = self.project.frozen(read_file, source, f"home/servers/{inner}")
            return f"{_SERVER_FILES}/{inner}"

        return {name: server.rewritten(carried) for name, server in servers.items()}


def _check_loaded(run: AgentRun, session: AgentSession) -> None:
    if not (missing := [part for part, loaded in run.loaded.items() if not loaded]):
        return
    problem = "the reviewer did not load " + ", ".join(f"the {PARTS[kind]} {name!r}" for kind, name in missing)
    if session.task.config.environment.network != "public" and any(kind == "mcp_server" for kind, _ in missing):
        problem += "; if a server needs the network, set evaluation.network_mode"
    raise InfrastructureError(Fault.REVIEW, problem)
