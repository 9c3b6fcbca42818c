"""Runs a trial: retries what is transient, settles what is in doubt, stores the record, and has it reviewed."""

import time
from collections.abc import Sequence
from itertools import count

from pytest_nasde.agents.base import Plan
from pytest_nasde.agents.observing import limits_of
from pytest_nasde.agents.registry import agent_name
from pytest_nasde.benchmark.sources.starting_tree import pin_source
from pytest_nasde.errors import Fault, Findings, InfrastructureError
from pytest_nasde.host.retries import with_retries
from pytest_nasde.host.threads import heed_interrupt, pause
from pytest_nasde.results.records import Failure, Fingerprints, ModelCall, TrialRecord
from pytest_nasde.results.store import RESULT, UNJUDGED, Trial
from pytest_nasde.trial.blame import Blame
from pytest_nasde.trial.controls import Controls
from pytest_nasde.trial.identity import fingerprints_of, mark_changed_host_files, task_variables
from pytest_nasde.trial.judging.checks.llm import required_questions
from pytest_nasde.trial.judging.outcome import conclude, require_answers
from pytest_nasde.trial.phases import Try
from pytest_nasde.trial.preflight import check_agent, check_task, sandbox_problems
from pytest_nasde.trial.recording import add_up_usage, failure_of, new_record, timed
from pytest_nasde.trial.redaction import Redactor
from pytest_nasde.trial.spec import TrialSpec
from pytest_nasde.trial.status import Status, over_budget

_FROM_THE_TESTS = ("verifier", "checks", "controls", "artifacts")


class Runner:
    def __init__(
        self, spec: TrialSpec, unjudged: TrialRecord | None = None, prints: Fingerprints | None = None
    ) -> None:
        """With `unjudged`, the agent's work is in the trial's folder already, paid for by an earlier run.

        `prints` were just taken, and serve the first try. A retry starts later, so it takes its own.
        """
        self.spec, self.unjudged, self._prints = spec, unjudged, prints
        self.record = unjudged.model_copy(deep=True) if unjudged else new_record(spec.task, spec.variant, spec.attempt)
        self.record.agent.name = agent_name(spec.variant, spec.agent)
        self.redactor = Redactor([])
        self._began = time.monotonic() - self.record.duration_sec
        self._discarded_calls: list[ModelCall] = []
        self._paid_before = len(self.record.calls)
        self._status = Status(spec.run, spec.folder)

    def run(self) -> Trial:
        """If the record cannot be stored, the trial is an error that says so."""
        spec = self.spec
        try:
            spec.folder.mkdir(parents=True, exist_ok=True)
            self._settle(self._try_until_fair(self._plan()))
            self._ask_required_questions()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            heed_interrupt()
            # Also `sys.exit` in an agent's class, or another plugin's `pytest.fail`: what was spent must be stored.
            self.record.error = failure_of(error, self.redactor)
        trial = self._storable(self.record.error)
        try:
            self._store(trial)
        except OSError as error:
            failure = failure_of(error, self.redactor)
            failure.message += f"\nthe trial's record could not be stored in {trial.folder}"
            trial = self._storable(failure)
        return reviewed(trial, spec, [*trial.record.calls[self._paid_before :], *trial.record.check_calls])

    def _plan(self) -> Plan:
        """Repeats preflight, which could not see what a fixture has replaced."""
        spec, findings = self.spec, Findings()
        check_task(spec.task, spec.run, findings)
        findings.raise_problems()
        planned = check_agent(spec.task, spec.variant, lambda *pair: (spec.agent, spec.agent.plan(*pair)), findings)
        plan = planned[1] if planned else Plan(trusted=True)
        self.redactor = Redactor(plan.secrets.union(*(own.from_host for own in task_variables(spec))))
        if spec.reviewing and spec.reviewing.has_work:
            self.redactor = self.redactor.including(spec.reviewing.setup.secrets)
        elif required_questions(spec.task):
            findings.problems.append(f"{spec.task.where}: a required llm check needs a reviewer, and there is none")
        findings.problems += sandbox_problems(spec.task, plan, spec.sandboxes, keeps=spec.keep_failed)
        findings.raise_problems()
        return plan

    def _try_until_fair(self, plan: Plan) -> Try:
        spec, tries = self.spec, list[Try]()
        source = pin_source(spec.task, spec.run)
        if self.unjudged:
            self._discard(self.unjudged, Failure(kind=Fault.TESTS, message="an earlier run did not get to a verdict"))
        else:
            self.record.sandbox, self.record.agent.version = spec.sandboxes.name, plan.version
            self.record.source_commit = source.commit if source else None
        blank = self.record.model_copy(deep=True)
        limits = limits_of(plan, spec.variant, spec.run)

        def once() -> Try:
            if not self.unjudged and (stopped := limits.stopped()):
                raise stopped
            if not self.unjudged and (wait := limits.wait_sec(limits.model)):
                # An agent that gives up on a slow call would spend its tries inside this one wait.
                self._report("waiting for the model's rate limit")
                with timed(self.record, "waiting"):
                    pause(wait)
            own = Try(spec, plan, source, self.record, self.redactor, self._report, self._keep_unjudged)
            tries.append(own)
            try:
                self.record.fingerprints, self._prints = self._prints or fingerprints_of(spec, plan), None
                mark_changed_host_files(spec, self.record)
                own.run(from_patch=bool(self.unjudged))
            except InfrastructureError as error:
                if error.kind == Fault.LOGIN and not limits.stopped():
                    limits.stop(InfrastructureError(error.kind, self.redactor.text(str(error))), whole_login=False)
                raise
            return own

        def ready(error: InfrastructureError) -> bool:
            """An agent that has finished is never run again: that could erase a failure."""
            if tries[-1].agent_has_finished and not self.unjudged:
                return False
            self._discarded_calls = [] if self.unjudged else self._discarded_calls + self.record.calls
            failure = failure_of(error, self.redactor)
            self._discard(self.unjudged or blank, failure)
            self._report(f"waiting to retry after: {failure.message.splitlines()[0]}")
            return True

        return with_retries(once, spec.task.project.config.defaults, ready)

    def _keep_unjudged(self) -> None:
        self.unjudged = self._save_unconfirmed(Fault.TESTS, "the tests did not finish", UNJUDGED).record

    def _discard(self, back_to: TrialRecord, failure: Failure) -> None:
        discarded = [*self.record.discarded_tries, failure]
        self.record = back_to.model_copy(update={"discarded_tries": discarded, "error": None}, deep=True)
        places = (self.spec.folder / "discarded" / str(number) for number in count(len(discarded)))
        aside = next(place for place in places if not place.exists())
        for path in list(self.spec.folder.iterdir()):
            is_void = path.name in _FROM_THE_TESTS if self.unjudged else path.name != "discarded"
            if is_void:
                aside.mkdir(parents=True, exist_ok=True)
                path.rename(aside / path.name)

    def _settle(self, last: Try) -> None:
        record, doubts = self.record, last.doubts

        def before_control(activity: str) -> None:
            self._report(activity)
            self._save_unconfirmed(Fault.TESTS, "the controls did not finish")

        try:
            if not last.plan.trusted:
                Blame(self.spec, record, doubts, Controls(self.spec, record, self.redactor, before_control)).settle()
            elif doubts.missing_reward:
                raise doubts.missing_reward
        except InfrastructureError:
            record.reward, record.rewards = None, {}
            record.marks.pop("stopped_early", None)
            raise

    def _ask_required_questions(self) -> None:
        if not (self.spec.reviewing and (questions := required_questions(self.spec.task))):
            return
        trial, record = self._save_unconfirmed(Fault.REVIEW, "llm checks did not finish"), self.record

        def report(calls: Sequence[ModelCall]) -> None:
            record.check_calls = list(calls)
            self._report("being checked by the reviewer")

        for index, answer in self.spec.reviewing.answers(trial, questions, self.redactor, report):
            record.checks[index] = answer
        kind = Fault.BUDGET if over_budget(self.spec.run) else Fault.REVIEW
        require_answers((record.checks[index] for index in questions), kind)

    def _save_unconfirmed(self, kind: Fault, message: str, name: str = RESULT) -> Trial:
        """So that an interruption can neither lose the agent's work nor leave an outcome that nobody confirmed."""
        trial = self._storable(Failure(kind=kind, message=message))
        trial.save(name)
        return trial

    def _store(self, trial: Trial) -> None:
        if self.spec.reviewing:
            self.spec.reviewing.promise(trial)
        trial.save()
        if trial.outcome != "error":
            (trial.folder / UNJUDGED).unlink(missing_ok=True)

    def _report(self, activity: str) -> None:
        heed_interrupt()
        calls = [*self._discarded_calls, *self.record.calls][self._paid_before :]
        self._status.update(activity, calls + self.record.check_calls)

    def _storable(self, error: Failure | None) -> Trial:
        # Only what came out of the sandbox is redacted: a task's name must survive being some variable's value.
        from_sandbox = {"rewards", "marks", "treatment", "verifier", "changes", "hidden_files", "restored_files"}
        data = self.record.model_dump()
        data |= {key: self.redactor.json(data[key]) for key in from_sandbox}
        for step in data["steps"]:
            step["rewards"] = self.redactor.json(step["rewards"])
        data["agent"] |= {key: self.redactor.json(data["agent"][key]) for key in ("reply", "answered_by")}
        data |= {"duration_sec": round(time.monotonic() - self._began, 3), "error": error}
        record = TrialRecord.model_validate(data)
        add_up_usage(record, self._discarded_calls + self.record.calls)
        conclude(record, self.spec.task)
        return Trial(self.spec.folder, record)


def reviewed(trial: Trial, spec: TrialSpec, spent: Sequence[ModelCall] = ()) -> Trial:
    """The stored trial, with the reviews that it lacked. `spent` is what it has cost this run so far."""
    status, calls = Status(spec.run, spec.folder), list(spent)

    def report(own: Sequence[ModelCall]) -> None:
        calls[len(spent) :] = own
        status.update("being reviewed", calls)

    try:
        return spec.reviewing.complete(trial, report) if spec.reviewing else trial
    finally:
        status.update(None, calls)
