"""One try at a trial: a sandbox, and in it each step's agent, patch and tests."""

import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field

from pytest_nasde.agents.base import Plan, traits_of
from pytest_nasde.agents.observing import direct_urls, load_ahead, why_direct
from pytest_nasde.benchmark.sources.starting_tree import StartingTree
from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.gateway.traffic import LONGEST_SILENCE_SEC, MAX_WAIT_SEC
from pytest_nasde.host.text import some
from pytest_nasde.results.records import TrialRecord
from pytest_nasde.results.retention import note_writer
from pytest_nasde.results.store import PATCH, UNJUDGED, Trial
from pytest_nasde.sandboxes.base import Keeps, Sandbox, SandboxRequest
from pytest_nasde.sandboxes.listing import Changes
from pytest_nasde.trial.agent_work import Work
from pytest_nasde.trial.judging.judge import LIFETIME_MARGIN_SEC, Judging, time_limit_sec
from pytest_nasde.trial.judging.verifier import clear_step
from pytest_nasde.trial.memory import blame_memory, memory_kills
from pytest_nasde.trial.recording import add_mark, timed
from pytest_nasde.trial.redaction import Redactor
from pytest_nasde.trial.setup import built_marker, seed, set_up_step, use_network, with_image_skills
from pytest_nasde.trial.spec import TrialSpec
from pytest_nasde.trial.staging import files_to_hide, stage, unstage
from pytest_nasde.trial.workspace import steering
from pytest_nasde.trial.workspace.patch import apply_patch, write_patch
from pytest_nasde.trial.workspace.snapshot import snapshot_of
from pytest_nasde.trial.workspace.tracking import Edits, Workspace
from pytest_nasde.trial.workspace.whole_work import is_whole_work, note_times, restore_order_of_times

_NOT_IN_A_PATCH = frozenset({"patch_cut", "patch_redacted", "processes_left_running"})


@dataclass
class Doubts:
    """What only a control, or the end of the trial, can settle."""

    failed_start: InfrastructureError | None = None
    missing_reward: InfrastructureError | None = None
    steering_edits: Edits = field(default_factory=Edits)


@dataclass
class Try:
    """Fills in `record` as it goes, so that whatever is known survives a fault."""

    spec: TrialSpec
    plan: Plan
    source: StartingTree | None
    record: TrialRecord
    redactor: Redactor
    report: Callable[[str], None] = lambda activity: None
    on_whole_patch: Callable[[], None] = lambda: None
    agent_has_finished: bool = field(init=False, default=False)
    doubts: Doubts = field(init=False, default_factory=Doubts)
    _holds_logins: bool = field(init=False, default=False)

    @property
    def task(self) -> Task:
        return self.spec.task

    def run(self, *, from_patch: bool = False) -> None:
        """With `from_patch` the agent has had its turn, and its stored work is applied in its place."""
        waiting = MAX_WAIT_SEC + LONGEST_SILENCE_SEC if self.plan.gateway_urls else 0
        lifetime = sum(
            self.spec.timeout_sec(step) + waiting + time_limit_sec(step) + step.config.environment.build_timeout_sec
            for step in self.task.steps
        )
        request = SandboxRequest(
            self.task,
            self.source,
            self.spec.run,
            lifetime + LIFETIME_MARGIN_SEC,
            self.plan.tools,
            self.report,
            self.plan.equipment.plugins,
            job=self.spec.job.folder,
            may_be_kept=self.spec.keep_failed,
            reaches_host=bool(self.plan.needs_model or self.plan.model_urls or self.plan.equipment.host_servers),
        )
        if not (from_patch or why_direct(self.plan, self.spec.sandboxes)):
            load_ahead()
        note_writer(self.spec.job.folder, self.spec.run)
        with self._phase("sandbox", "starting the sandbox"):
            sandbox = self.spec.sandboxes.start(request)
        try:
            built_marker(self.task, self.spec.sandboxes.name, self.plan.equipment.plugins, self.spec.run).touch()
            self._run_in(sandbox, from_patch)
        except InfrastructureError as error:
            if error.kind in {Fault.ENGINE, Fault.MEMORY}:
                blame_memory(sandbox, self.task)
            self._keep(sandbox)
            raise
        else:
            if self.record.outcome != "passed" or self.doubts.missing_reward:
                self._keep(sandbox)
        finally:
            # The run's last sweep gets another go at it, and a verdict must not be lost to tidying up.
            with self._phase("cleanup", "removing the sandbox"), suppress(InfrastructureError, OSError):
                sandbox.close()

    def _keep(self, sandbox: Sandbox) -> None:
        if self._holds_logins or not (self.spec.keep_failed and "verifier" in self.record.phases_sec):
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

    def _run_in(self, sandbox: Sandbox, from_patch: bool) -> None:
        spec, steps = self.spec, self.task.steps
        with self._phase("staging", "staging the variant"):
            seed(sandbox, self.task)
            workspace = Workspace(sandbox, snapshot_of(sandbox, self.task.seed_files), self.task)
            spec.job.keep_tree(workspace.start.tree, workspace.start.pack)
            self.record.starting_tree = workspace.start.tree
            self.plan = with_image_skills(sandbox, spec, self.plan)
        urls = self.source.public_urls if self.source else []
        work = Work(spec, self.plan, urls, self.record, self.redactor, self.report)
        judging = Judging(spec, workspace, work, self.record, self.redactor)
        for step in steps:
            if from_patch:
                self._apply_stored_work(step, workspace, work)
            else:
                self._let_agent_work(step, workspace, work)
            with self._phase("verifier", "running the tests"):
                if step is not steps[-1]:
                    workspace.before_tests(step)
                goes_on = judging.judge(step)
                if work.kills_at_its_end and work.kills_at_its_end == memory_kills(sandbox):
                    # The tests of its work needed no such memory, so it was the agent that did.
                    self.record.marks.pop("out_of_memory", None)
                    blame_memory(sandbox, step)
                if not goes_on:
                    self.doubts.failed_start, self.doubts.missing_reward = work.failed_start, judging.missing_reward
                    return
                clear_step(sandbox)
                workspace.take_back_tests(step)

    def _let_agent_work(self, step: Task, workspace: Workspace, work: Work) -> None:
        sandbox, record = workspace.sandbox, self.record
        with self._phase("staging", f"setting up the step {step.step.name}" if step.step else "staging the variant"):
            if step.step:
                set_up_step(sandbox, step)
                workspace.note_given()
            keep = self.spec.variant.config.repo_config == "keep"
            hidden = files_to_hide(workspace.start, self.plan, keep_repo_config=keep, given=workspace.given)
            self._holds_logins = True
            staged = stage(sandbox, self.plan, hidden, step.config.agent.user)
            record.hidden_files = sorted({*record.hidden_files, *hidden})
            use_network(sandbox, step, step.config.agent, direct_urls(self.plan, sandbox))
        work.run(step, workspace, staged)
        self.agent_has_finished = True
        with self._phase("changes", "collecting the changes"):
            unstage(sandbox, staged)
            self._holds_logins = False
            changes = workspace.changes()
            self._write_patch(step, workspace, changes)
            if self._may_be_judged_again(work):
                patched, scratch = {file.path for file in record.changes}, traits_of(self.spec.agent).scratch
                if is_whole_work(sandbox, changes, patched, staged, scratch):
                    note_times(record.changes, changes)
                    self.on_whole_patch()
            self._guard_tests(step, workspace, changes)

    def _may_be_judged_again(self, work: Work) -> bool:
        is_plain = not (self.task.config.steps or self.task.compose_file or work.failed_start or work.kills_at_its_end)
        is_paid = traits_of(self.spec.agent).uses_model
        return is_paid and is_plain and _NOT_IN_A_PATCH.isdisjoint(self.record.marks)

    def _apply_stored_work(self, step: Task, workspace: Workspace, work: Work) -> None:
        with self._phase("changes", "applying the stored patch"):
            try:
                apply_patch(workspace.sandbox, workspace.start, self.spec.folder / PATCH, step.config.agent.user)
            except InfrastructureError as error:
                if error.kind == Fault.SETUP:
                    # It does not fit, so only the agent can make this trial again.
                    (self.spec.folder / UNJUDGED).unlink(missing_ok=True)
                raise
            restore_order_of_times(workspace.sandbox, self.record.changes)
            work.take_from(Trial(self.spec.folder, self.record))
            self._guard_tests(step, workspace, workspace.changes())

    def _write_patch(self, step: Task, workspace: Workspace, changes: Changes) -> None:
        """Each step's patch replaces the last: it holds all the work since the start."""
        patch = write_patch(workspace.sandbox, workspace.start, changes, self.spec.folder / PATCH, self.redactor)
        self.record.changes = patch.files
        cut = [file.path for file in patch.files if not file.in_patch]
        for mark, paths in (("patch_cut", cut), ("patch_redacted", patch.redacted)):
            if paths:
                self.record.marks[mark] = some(paths)
            elif step.step:
                self.record.marks.pop(mark, None)

    def _guard_tests(self, step: Task, workspace: Workspace, changes: Changes) -> None:
        record, sandbox, start = self.record, workspace.sandbox, workspace.start
        suspects = steering.changed_test_setup(sandbox, start, self.task, record.changes, changes.added)
        restored = workspace.restore_protected(changes, step.config.verifier.user)
        of_note = restored.intersection([*suspects, *(file.path for file in record.changes)])
        record.restored_files = sorted(of_note.union(record.restored_files))
        if unrestored := [path for path in suspects if path not in restored]:
            add_mark(record, step, "test_setup_changed", some(unrestored))
        self.doubts.steering_edits = workspace.edits_to([path for path in unrestored if suspects[path]])

    def _phase(self, name: str, activity: str) -> AbstractContextManager[None]:
        self.report(activity)
        return timed(self.record, name)
