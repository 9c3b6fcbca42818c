"""Runs the agent on each step, and records what it was given, did and spent."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pytest_nasde.agents.base import AgentRun, AgentSession, Plan
from pytest_nasde.agents.observing import gateway_record, observed, why_direct
from pytest_nasde.agents.trajectory import Step, ToolCall, Trajectory
from pytest_nasde.benchmark.sources.repositories import address
from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import FailedStart, Fault, InfrastructureError
from pytest_nasde.gateway.traffic import Exchange, Traffic
from pytest_nasde.host.clock import awake_time
from pytest_nasde.results.pricing import price, total_cost
from pytest_nasde.results.records import ModelCall, StepRecord, TrialRecord
from pytest_nasde.results.store import TRAJECTORY, Trial
from pytest_nasde.sandboxes.base import KILLED
from pytest_nasde.trial.judging.verifier import copy_logs
from pytest_nasde.trial.logs import Log
from pytest_nasde.trial.memory import blame_memory, memory_kills
from pytest_nasde.trial.recording import add_mark, add_time, timed
from pytest_nasde.trial.redaction import Redactor
from pytest_nasde.trial.spec import TrialSpec
from pytest_nasde.trial.staging import Staged
from pytest_nasde.trial.status import over_budget
from pytest_nasde.trial.treatment import missing_treatment, objection_to, treatment_of
from pytest_nasde.trial.workspace.patch import apply_patch
from pytest_nasde.trial.workspace.tracking import Workspace

_FETCH = re.compile(r"\b(curl|wget|gh|clone|fetch|pull|ls-remote|remote add|install|urlopen)\b")


@dataclass
class Work:
    spec: TrialSpec
    plan: Plan
    source_urls: Sequence[str]
    record: TrialRecord
    redactor: Redactor
    report: Callable[[str], None]
    so_far: AgentRun = field(default_factory=lambda: AgentRun(shows_use=True))
    failed_start: FailedStart | None = None
    kills_at_its_end: int = 0
    """Set if a command ended as a killed one does. It may only have passed on the fate of the code that it ran last."""
    _first_call: Exchange | None = None

    def take_from(self, stored: Trial) -> None:
        """For work that is judged again."""
        trajectory, record = Trajectory.from_atif(stored.trajectory), stored.record
        self.so_far = AgentRun(trajectory, record.agent.reply, shows_use=record.treatment.shows_use)

    def run(self, task: Task, workspace: Workspace, staged: Staged) -> None:
        spec, record, sandbox = self.spec, self.record, workspace.sandbox
        folder = spec.folder / task.own_part
        with (
            Log(folder / "agent/stdout.txt", self.redactor) as out,
            Log(folder / "agent/stderr.txt", self.redactor) as err,
        ):
            session = AgentSession(
                task=task,
                variant=spec.variant,
                attempt=spec.attempt,
                plan=self.plan,
                sandbox=sandbox,
                home=staged.home,
                private=staged.private,
                deadline=awake_time() + spec.timeout_sec(task),
                stdout_log=out,
                stderr_log=err,
                report_spending=self._spend,
                apply_patch=lambda patch: apply_patch(sandbox, workspace.start, patch, task.config.agent.user),
            )
            self.report("the agent is working")
            work = self._run_by_its_own_account if why_direct(self.plan, sandbox) else self._timed_run
            run = observed(work, session, spec.run, partial(self._objection, session.traffic))
        self._note_traffic(session, run)
        self._spend(run.trajectory.calls, final=True)
        self._add(run, task)
        record.agent.version = run.version or record.agent.version
        record.agent.reply, record.replay_of = run.reply, run.replayed
        record.treatment = treatment_of(spec.task, self.plan, self.so_far, self._first_call)
        was_ended = any(done.timed_out for done in session.finished)
        record.agent.exit_code = session.finished[-1].exit_code if session.finished and not was_ended else None
        for mark, details in self._marks(run, session).items():
            add_mark(record, task, mark, details)
        self._store(self.so_far.trajectory, spec.task.instruction, spec.folder)
        if task.step:
            cost = total_cost(call.cost_usd for call in run.trajectory.calls)
            record.steps.append(StepRecord(name=task.step.name, cost_usd=cost))
            self._store(run.trajectory, task.instruction, folder)
        fault = missing_treatment(record.treatment) or run.fault
        # With any other fault it was we who stopped it.
        if record.agent.exit_code == KILLED and not self.plan.trusted and (not fault or fault.kind == Fault.AGENT):
            try:
                if self.plan.needs_model:
                    blame_memory(sandbox, task)
                self.kills_at_its_end = memory_kills(sandbox)
            except InfrastructureError as error:
                fault = error
        if isinstance(fault, FailedStart):
            self.failed_start = FailedStart(f"{fault}\n{err.end}".strip())
        elif fault:
            with suppress(InfrastructureError):
                copy_logs(sandbox, sandbox.changes(sandbox.layout.logs).written, folder, self.redactor)
            last_words = "" if fault is session.traffic.halt else err.end
            raise InfrastructureError(fault.kind, f"{fault}\n{last_words}".strip())

    def _timed_run(self, session: AgentSession) -> AgentRun:
        run = AgentRun()
        try:
            with timed(self.record, "agent"):
                run = self.spec.agent.run(session) or run
        finally:
            for phase, seconds in (("idle", run.idle_sec), ("waiting", session.traffic.waited_sec)):
                if seconds:
                    add_time(self.record, "agent", -seconds)
                    add_time(self.record, phase, seconds)
        return run

    def _run_by_its_own_account(self, session: AgentSession) -> AgentRun:
        """With no gateway to refuse its next call, the budget can only end its commands."""

        def report(calls: Sequence[ModelCall]) -> None:
            session.report_spending(calls)
            if fault := over_budget(self.spec.run):
                session.traffic.stop(fault)

        run = self._timed_run(replace(session, report_spending=report))
        was_cut = session.traffic.halt and any(done.timed_out for done in session.finished)
        return replace(run, fault=session.traffic.halt, marks={}) if was_cut else run

    def _objection(self, traffic: Traffic, call: Exchange) -> InfrastructureError | None:
        """Asked before each call is sent. Only the first of the main conversation has a `text`."""
        uncounted = sum(own.is_answered and not (own.is_open or own.calls) for own in traffic.exchanges)
        return over_budget(self.spec.run, uncounted) or objection_to(call, self.spec.task, self.spec.variant, self.plan)

    def _note_traffic(self, session: AgentSession, run: AgentRun) -> None:
        traffic, plan, record = session.traffic, self.plan, self.record
        self._first_call = self._first_call or next(iter(traffic.main), None)
        record.agent.answered_by = list(dict.fromkeys([*record.agent.answered_by, *traffic.answered_by()]))
        if plan.has_known_model:
            record.gateway = gateway_record(session.task, plan, session.sandbox)
            if run.trajectory.calls and not (traffic.calls or record.gateway.not_used_because):
                record.gateway.not_used_because = "it saw no usage"

    def _marks(self, run: AgentRun, session: AgentSession) -> dict[str, str]:
        marks = dict(run.marks)
        if session.timed_out:
            marks["timed_out"] = f"{self.spec.timeout_sec(session.task):g} s"
        elif left := sorted({name for done in session.finished for name in done.left_running}):
            marks["processes_left_running"] = ", ".join(left[:5])
        if _fetches_source(self.source_urls, run.trajectory.tool_calls, self.spec.variant.config.command):
            marks["fetched_source"] = ""
        return marks

    def _add(self, run: AgentRun, task: Task) -> None:
        before, own = self.so_far, run.trajectory
        if task.step:
            # Two sessions may give their subagents the same name.
            names = {name: f"{task.step.name}/{name}" for name in own.subagents}
            own = Trajectory(
                [*before.trajectory.steps, Step("user", task.instruction), *_renamed(own.steps, names)],
                before.trajectory.subagents
                | {names[key]: _renamed(steps, names) for key, steps in own.subagents.items()},
                [*before.trajectory.other_calls, *own.other_calls],
            )
        self.so_far = replace(
            run,
            trajectory=own,
            loaded=before.loaded | run.loaded,
            shows_use=before.shows_use and run.shows_use,
            permission_denials=[*before.permission_denials, *run.permission_denials],
        )

    def _spend(self, calls: Sequence[ModelCall], *, final: bool = False) -> None:
        for call in (call for call in calls if final or call.cost_usd is None):
            call.cost_usd = price(call, self.spec.task.project.prices)
        self.record.calls = [*self.so_far.trajectory.calls, *calls]
        if calls and not final:
            self.report(f"the agent is working, on request {len(self.record.calls)}")

    def _store(self, trajectory: Trajectory, instruction: str, folder: Path) -> None:
        document = self.redactor.json(trajectory.to_atif(self.record.agent, instruction))
        (folder / TRAJECTORY).parent.mkdir(parents=True, exist_ok=True)
        (folder / TRAJECTORY).write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding="utf-8")


def _renamed(steps: list[Step], names: dict[str, str]) -> list[Step]:
    return [
        replace(step, tool_calls=[replace(call, subagent=names.get(call.subagent or "")) for call in step.tool_calls])
        for step in steps
    ]


def _fetches_source(urls: Iterable[str], calls: Iterable[ToolCall], command: str | None) -> bool:
    """A sign that the agent looked the answer up. It marks a trial and never changes its outcome."""
    # The repository's path on any host, since code hosts serve it under several names.
    names = [re.escape(address(url).partition("/")[2]) for url in urls if address(url).partition("/")[2]]
    if not names:
        return False
    repository = re.compile(rf"(?<![\w-])(?:{'|'.join(names)})(?![\w-])", re.IGNORECASE)
    requests = [command or ""]
    for call in calls:
        if re.search("fetch|web|brows|github", call.name, re.IGNORECASE):
            requests.append(f"fetch {json.dumps(call.arguments)}")
        elif re.search("bash|shell|exec|command", call.name, re.IGNORECASE):
            requests.append(json.dumps(call.arguments))
    return any(repository.search(request) and _FETCH.search(request) for request in requests)
