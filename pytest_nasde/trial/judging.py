"""Judges the finished workspace in its sandbox.

First come the checks that only read, then precheck.sh and `command` checks, and last test.sh, so that no check sees
what a test left behind.
"""

from dataclasses import dataclass, field
from pathlib import Path

from pytest_nasde.agents.base import AgentRun
from pytest_nasde.benchmark import checks
from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.text import some
from pytest_nasde.results.records import TrialRecord
from pytest_nasde.sandboxes.base import Finished, Sandbox
from pytest_nasde.trial.checks import precheck
from pytest_nasde.trial.checks.files import WorkspaceFiles, file_exists, grep
from pytest_nasde.trial.checks.findings import findings
from pytest_nasde.trial.checks.results import Observation, Unanswerable, apply_results, result_of
from pytest_nasde.trial.checks.tools import calls_in_order, tool_order, tool_used
from pytest_nasde.trial.logs import Log
from pytest_nasde.trial.memory import blame_memory
from pytest_nasde.trial.redaction import Redactor
from pytest_nasde.trial.reward import deciding_reward
from pytest_nasde.trial.snapshot import Snapshot
from pytest_nasde.trial.verifier import beyond_restoring, copy_logs, restore_protected, upload_tests, verify


def time_limit_sec(task: Task) -> float:
    """Of everything that runs in the sandbox after the agent."""
    own = task.config.verifier.timeout_sec
    commands = sum(check.timeout_sec or own for check in task.checks if isinstance(check, checks.CommandCheck))
    return own + commands + (precheck.TIMEOUT_SEC if task.precheck else 0)


@dataclass
class Judging:
    sandbox: Sandbox
    task: Task
    start: Snapshot
    work: AgentRun
    record: TrialRecord
    folder: Path
    redactor: Redactor
    _watch: bool = field(init=False, default=False)

    def run(self) -> None:
        task, record = self.task, self.record
        self._watch = "processes_left_running" in record.marks
        if changed := beyond_restoring(self.sandbox, task, self.start):
            record.marks.setdefault("test_setup_changed", some(changed))
        record.checks = [result_of(check, Observation.missing("not run"), self.redactor) for check in task.checks]
        files = WorkspaceFiles(self.sandbox, self.start)
        commands = [index for index, check in enumerate(task.checks) if check.type == "command"]
        reading = [index for index, check in enumerate(task.checks) if check.type not in {"command", "llm"}]
        for index in reading:
            self._check(index, files)
        if task.precheck:
            self._before_script()
            done = precheck.run_precheck(self.sandbox, task, task.precheck, record, self.folder, self.redactor)
            self._after_script(done)
        for index in commands:
            self._check(index, files)
        passed = self._test() if task.has_test_script else self._keep_logs()
        tampered = "tampered" in record.marks
        record.outcome = "passed" if passed and not tampered else "failed"
        results = [record.checks[index] for index in (*reading, *commands)]
        if not tampered and not (passed and all(result.passed for result in results if result.required)):
            blame_memory(self.sandbox, task)
        apply_results(record, results, Fault.SETUP, has_tests=task.has_test_script)

    def _test(self) -> bool:
        record = self.record
        verdict = verify(self.sandbox, self.task, self.folder, self.redactor, watch=self._watch)
        record.verifier, record.rewards = verdict.tests, verdict.rewards
        record.reward = deciding_reward(verdict.rewards) if verdict.rewards else None
        record.marks |= verdict.marks
        if verdict.fault:
            raise verdict.fault
        return verdict.passed

    def _keep_logs(self) -> bool:
        copy_logs(self.sandbox, self.sandbox.changes(self.sandbox.layout.logs).written, self.folder, self.redactor)
        return True

    def _check(self, index: int, files: WorkspaceFiles) -> None:
        check = self.task.checks[index]
        try:
            seen = self._observe(check, index, files)
        except Unanswerable as error:
            seen = Observation.missing(str(error))
        self.record.checks[index] = result_of(check, seen, self.redactor)

    def _observe(self, check: checks.Check, index: int, files: WorkspaceFiles) -> Observation:
        match check:
            case checks.CommandCheck():
                return self._command(check, index)
            case checks.GrepCheck():
                return grep(check, files, self.work.reply)
            case checks.FileExistsCheck():
                return file_exists(check, files)
            case checks.FindingsCheck(file=None):
                return findings(check, self.task.labels[check.labels], self.work.reply)
            case checks.FindingsCheck(file=str(file)):
                path = file.lstrip("/")
                if path not in files.sizes:
                    return Observation.of(False, f"{path} does not exist")
                return findings(check, self.task.labels[check.labels], dict(files.texts([path])).get(path, ""))
            case checks.ToolUsedCheck() | checks.ToolOrderCheck():
                return self._tools(check)
        raise NotImplementedError(check.type)

    def _tools(self, check: checks.ToolUsedCheck | checks.ToolOrderCheck) -> Observation:
        agent = self.record.agent.name
        if agent == "oracle":
            return Observation(True, None, "waived, as a reference solution calls no tools")
        if agent != "nop" and not self.work.shows_use:
            raise Unanswerable(f"the agent {agent} does not show its tool calls")
        calls = calls_in_order(self.work.trajectory)
        return tool_used(check, calls) if isinstance(check, checks.ToolUsedCheck) else tool_order(check, calls)

    def _command(self, check: checks.CommandCheck, index: int) -> Observation:
        settings = self.task.config.verifier
        timeout = check.timeout_sec or settings.timeout_sec
        self._before_script()
        with Log(self.folder / f"checks/{index}.txt", self.redactor) as log:
            done = self.sandbox.exec(
                f"exec 2>&1\n{check.command}",
                user=settings.user,
                env=self.task.variables("verifier").values,
                timeout=timeout,
                stdout=log,
                stderr=log,
            )
        self._after_script(done)
        if done.exit_code:
            try:
                blame_memory(self.sandbox, self.task)
            except InfrastructureError as error:
                raise Unanswerable(str(error)) from None
        ending = f"stopped after {timeout:g} s" if done.timed_out else f"exited {done.exit_code}"
        return Observation.of(not done.exit_code, f"{ending}\n{log.end}".strip())

    def _before_script(self) -> None:
        if written := upload_tests(self.sandbox, self.task, watch=self._watch):
            self.record.marks["tampered"] = self.redactor.text(", ".join(written[:5]))

    def _after_script(self, done: Finished) -> None:
        """It may have run the agent's code, which must gain nothing that the agent itself could not."""
        self._watch |= bool(done.left_running)
        if self.task.config.nasde.verifier.protect:
            changes = self.sandbox.changes(self.sandbox.layout.workdir, self.start.listing)
            restore_protected(self.sandbox, self.task, self.start, changes)
