"""One try at a trial: sandbox, agent, patch, tests."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from pytest_nasde.agents.base import AgentRun, Plan, Session
from pytest_nasde.agents.scripts import MAX_REPLY_BYTES, Oracle
from pytest_nasde.benchmark.sources import StartingTree
from pytest_nasde.benchmark.task_file import Healthcheck
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import write_atomically
from pytest_nasde.host.programs import last_lines
from pytest_nasde.host.text import some
from pytest_nasde.results.pricing import price
from pytest_nasde.results.records import ModelCall, TrialRecord
from pytest_nasde.results.store import PATCH, TRAJECTORY, Job
from pytest_nasde.sandboxes.base import Keeps, Sandbox, SandboxRequest
from pytest_nasde.trial import suspicion
from pytest_nasde.trial.judging import Judging, time_limit_sec
from pytest_nasde.trial.logs import Log
from pytest_nasde.trial.memory import blame_memory
from pytest_nasde.trial.patch import apply_patch, write_patch
from pytest_nasde.trial.redaction import Redactor
from pytest_nasde.trial.snapshot import Snapshot, snapshot_of
from pytest_nasde.trial.spec import TrialSpec, check_keeping
from pytest_nasde.trial.staging import Staged, files_to_hide, stage, unstage
from pytest_nasde.trial.treatment import missing_treatment, treatment_of
from pytest_nasde.trial.verifier import copy_logs, restore_protected

_LIFETIME_MARGIN_SEC = 1800


class Try:
    """Fills in `record` as it goes, so that whatever is known survives a fault."""

    def __init__(
        self,
        spec: TrialSpec,
        plan: Plan,
        source: StartingTree | None,
        record: TrialRecord,
        redactor: Redactor,
        report: Callable[[str], None],
    ) -> None:
        self.spec, self.plan, self.source, self.record = spec, plan, source, record
        self.task, self.redactor, self.report = spec.task, redactor, report
        self.agent_has_finished = False

    def run(self) -> None:
        if self.spec.keep_failed:
            check_keeping(self.spec.sandboxes)
        config = self.task.config
        lifetime = self.spec.timeout_sec + time_limit_sec(self.task) + config.environment.build_timeout_sec
        request = SandboxRequest(
            self.task,
            self.source,
            self.spec.run,
            lifetime + _LIFETIME_MARGIN_SEC,
            self.plan.tools,
            self.report,
            self.plan.equipment.plugins,
            job=self.spec.folder.parent,
            may_be_kept=self.spec.keep_failed,
        )
        # Tells `nasde clean`, also one with another cache, whom to ask whether the job is still being written.
        write_atomically(self.spec.folder.parent / ".nasde-job", json.dumps(str(self.spec.run.folder)))
        with self._phase("sandbox", "starting the sandbox"):
            sandbox = self.spec.sandboxes.start(request)
        try:
            self._run_in(sandbox)
        except InfrastructureError:
            blame_memory(sandbox, self.task)
            self._keep(sandbox)
            raise
        else:
            if self.record.outcome != "passed":
                self._keep(sandbox)
        finally:
            # The run's last sweep gets another go at it, and a verdict must not be lost to tidying up.
            with self._phase("cleanup", "removing the sandbox"), suppress(InfrastructureError, OSError):
                sandbox.close()

    def _keep(self, sandbox: Sandbox) -> None:
        # Until the changes are collected, the agent's logins are still in it.
        if not (self.spec.keep_failed and "verifier" in self.record.phases_sec):
            return
        assert isinstance(self.spec.sandboxes, Keeps)
        name = secrets.token_hex(10)
        with self._phase("keeping", "keeping the sandbox"):
            try:
                self.spec.sandboxes.keep(sandbox, name, self.redactor)
                self.record.kept_sandbox = name
            except Exception as error:
                # Whatever it is, it must not cost the verdict.
                self.record.not_kept_because = self.redactor.text(str(error))

    def _run_in(self, sandbox: Sandbox) -> None:
        with self._phase("staging", "staging the variant"):
            sandbox.upload((file.under(sandbox.layout.workdir) for file in self.task.seed_files), user=None)
            if healthcheck := self.task.config.environment.healthcheck:
                _wait_until_healthy(sandbox, healthcheck)
            start = snapshot_of(sandbox, self.task.seed_files)
            Job(self.spec.folder.parent).keep_tree(start.tree, start.pack)
            hidden = files_to_hide(start, self.plan, keep_repo_config=self.spec.variant.config.repo_config == "keep")
            staged = stage(sandbox, self.plan, hidden, self.task.config.agent.user)
            self.record.hidden_files, self.record.starting_tree = hidden, start.tree
        with self._phase("agent", "the agent is working"):
            work = self._run_agent(sandbox, staged, start)
        self.agent_has_finished = True
        with self._phase("changes", "collecting the changes"):
            unstage(sandbox, staged)
            self._capture(sandbox, start)
        with self._phase("verifier", "running the tests"):
            Judging(sandbox, self.task, start, work, self.record, self.spec.folder, self.redactor).run()

    def _run_agent(self, sandbox: Sandbox, staged: Staged, start: Snapshot) -> AgentRun:
        record, folder = self.record, self.spec.folder
        with (
            Log(folder / "agent/stdout.txt", self.redactor) as out,
            Log(folder / "agent/stderr.txt", self.redactor) as err,
        ):
            deadline = time.monotonic() + self.spec.timeout_sec
            session = Session(
                task=self.task,
                variant=self.spec.variant,
                attempt=self.spec.attempt,
                plan=self.plan,
                sandbox=sandbox,
                home=staged.home,
                private=staged.private,
                deadline=deadline,
                stdout_log=out,
                stderr_log=err,
                report_spending=self._spend,
                apply_patch=lambda patch: apply_patch(sandbox, start, patch, self.task.config.agent.user),
            )
            run = self.spec.agent.run(session) or AgentRun()
        if isinstance(self.spec.agent, Oracle) and (printed := folder / "agent/stdout.txt").exists():
            # So that a reference solution can satisfy checks on the reply.
            run.reply = printed.read_bytes()[-MAX_REPLY_BYTES:].decode(errors="replace")
        self._spend(run.trajectory.calls, final=True)
        record.agent.version = run.version or record.agent.version
        record.agent.reply, record.replay_of = run.reply, run.replayed
        record.treatment = treatment_of(self.plan, run)
        record.agent.exit_code = session.finished[-1].exit_code if session.finished and not session.timed_out else None
        record.marks |= run.marks
        if session.timed_out:
            record.marks["timed_out"] = f"{self.spec.timeout_sec:g} s"
        elif left := sorted({name for done in session.finished for name in done.left_running}):
            record.marks["processes_left_running"] = ", ".join(left[:5])
        urls = self.source.public_urls if self.source else []
        if suspicion.fetches_source(urls, run.trajectory.tool_calls, self.spec.variant.config.command):
            record.marks["fetched_source"] = ""

        document = self.redactor.json(run.trajectory.to_atif(record.agent, self.task.instruction))
        (folder / TRAJECTORY).parent.mkdir(exist_ok=True)
        (folder / TRAJECTORY).write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding="utf-8")
        if fault := missing_treatment(record.treatment) or run.fault:
            with suppress(InfrastructureError):
                copy_logs(sandbox, sandbox.changes(sandbox.layout.logs).written, folder, self.redactor)
            raise InfrastructureError(fault.kind, f"{fault}\n{err.end}".strip())
        return run

    def _spend(self, calls: Sequence[ModelCall], *, final: bool = False) -> None:
        for call in (call for call in calls if final or call.cost_usd is None):
            call.cost_usd = price(call, self.task.project.prices)
        self.record.calls = list(calls)
        if calls and not final:
            self.report(f"the agent is working, on request {len(calls)}")

    def _capture(self, sandbox: Sandbox, start: Snapshot) -> None:
        record = self.record
        changes = sandbox.changes(sandbox.layout.workdir, start.listing)
        patch = write_patch(sandbox, start, changes, self.spec.folder / PATCH, self.redactor)
        record.changes = patch.files
        suspects = suspicion.changed_test_setup(sandbox, start, patch.files, changes.added)
        restored = restore_protected(sandbox, self.task, start, changes)
        record.restored_files = sorted(restored.intersection([*suspects, *(file.path for file in patch.files)]))
        for mark, paths in (
            ("patch_cut", [file.path for file in patch.files if not file.in_patch]),
            ("patch_redacted", patch.redacted),
            ("test_setup_changed", [path for path in suspects if path not in restored]),
        ):
            if paths:
                record.marks[mark] = some(paths)

    @contextmanager
    def _phase(self, name: str, activity: str) -> Iterator[None]:
        self.report(activity)
        began = time.monotonic()
        try:
            yield
        finally:
            self.record.phases_sec[name] = round(time.monotonic() - began, 3)


def _wait_until_healthy(sandbox: Sandbox, check: Healthcheck) -> None:
    grace_ends, failures = time.monotonic() + check.start_period_sec, 0
    while (done := sandbox.exec(check.command, timeout=check.timeout_sec)).exit_code:
        starting = time.monotonic() < grace_ends
        failures += not starting
        if failures >= check.retries:
            said = last_lines(done.stdout + done.stderr, 5)
            raise InfrastructureError(Fault.SETUP, f"environment.healthcheck: `{check.command}` kept failing\n{said}")
        time.sleep(check.start_interval_sec if starting else check.interval_sec)
