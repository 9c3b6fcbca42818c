"""Adds the reviews, and the answers to `llm` checks, that a stored trial lacks."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial

from pytest_nasde.agents.registry import traits_named
from pytest_nasde.benchmark.checks import LlmCheck
from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.cache import digest, machine_lock
from pytest_nasde.host.run_state import RunState
from pytest_nasde.host.text import some
from pytest_nasde.results.pricing import price
from pytest_nasde.results.records import CheckResult, ModelCall, ReviewRecord, TrialRecord
from pytest_nasde.results.store import Trial
from pytest_nasde.reviewers import brief
from pytest_nasde.reviewers.answers import Reading, answer_schema
from pytest_nasde.reviewers.base import Answer, Question, Reviewer, Setup
from pytest_nasde.trial.judging.checks import llm
from pytest_nasde.trial.judging.checks.results import CheckAnswer, result_of
from pytest_nasde.trial.judging.outcome import conclude, mark_unanswered
from pytest_nasde.trial.recording import failure_of
from pytest_nasde.trial.redaction import Redactor
from pytest_nasde.trial.status import over_budget

ReportCalls = Callable[[Sequence[ModelCall]], None]


def repetitions_for(task: Task, agent: str, asked: int | None) -> int:
    """A reference solution, or no work at all, is reviewed only on request."""
    if not task.rubric.for_model:
        return 0
    return asked or (0 if traits_named(agent).is_control else task.project.config.evaluation.eval_repetitions)


def has_work_for_a_reviewer(task: Task, repetitions: int, asks_scored_checks: bool) -> bool:
    return bool(repetitions or llm.required_questions(task) or (asks_scored_checks and llm.scored_questions(task)))


@dataclass(frozen=True)
class Reviewing:
    """How the trials of one task are reviewed."""

    task: Task
    reviewer: Reviewer
    repetitions: int
    run: RunState
    asks_scored_checks: bool = True

    @property
    def has_work(self) -> bool:
        return has_work_for_a_reviewer(self.task, self.repetitions, self.asks_scored_checks)

    @cached_property
    def setup(self) -> Setup:
        return self.reviewer.prepare()

    @cached_property
    def fingerprint(self) -> str:
        rubric = self.task.rubric
        standard = ([d.model_dump() for d in rubric.for_model], rubric.maxima, rubric.criteria, rubric.ground_truth)
        return self._fingerprint_of(standard)

    def _fingerprint_of(self, standard: object) -> str:
        settings, reviewer = self.task.project.config.evaluation, self.reviewer
        prompt = (brief.PROMPT_FINGERPRINT, settings.append_system_prompt, settings.include_trajectory)
        return digest(standard, prompt, reviewer.name, reviewer.model, self.setup.identity)

    def _answerer_of(self, check: LlmCheck) -> str:
        alike = (llm.required_questions if check.is_required else llm.scored_questions)(self.task)
        return self._fingerprint_of([(own.prompt, own.reply) for own in alike.values()])

    @property
    def system_prompt(self) -> str:
        return "\n\n".join(filter(None, (brief.SYSTEM, self.task.project.config.evaluation.append_system_prompt)))

    def open_material(self, trial: Trial) -> AbstractContextManager[brief.Material]:
        return brief.open_material(trial, with_trajectory=self.task.project.config.evaluation.include_trajectory)

    def add_prices(self, calls: Sequence[ModelCall]) -> None:
        for call in calls:
            call.cost_usd = price(call, self.task.project.prices, asked_for=self.reviewer.model)

    def ask(self, question: Question) -> Answer:
        if fault := over_budget(self.run):
            return Answer(fault=fault)
        return self.reviewer.ask(replace(question, over_budget=partial(over_budget, self.run)))

    def missing(self, trial: Trial) -> int:
        """How many reviews and answers are still to be paid for."""
        keys = (f"{self._answerer_of(check)}-{index}" for index, check in self._unanswered(trial).items())
        unanswered = (key for key in keys if key not in trial.record.earlier_answers)
        return 0 if trial.unseen_files else len(self._unsettled(trial)) + len(list(unanswered))

    def promise(self, trial: Trial) -> None:
        """Before the record is saved, so that a trial whose reviews are cut off shows that it lacks them."""
        if trial.outcome != "error" and self.repetitions:
            trial.choose_reviews(self.fingerprint)
        record = trial.record
        for index, check in self._unanswered(trial).items():
            if (before := record.checks[index]).fraction is not None:
                record.earlier_answers[f"{before.reviewer}-{index}"] = before
            pending = result_of(check, CheckAnswer.missing("not run"), Redactor([]))
            pending.reviewer = self._answerer_of(check)
            self._enter(record, index, record.earlier_answers.pop(f"{pending.reviewer}-{index}", pending))

    def _enter(self, record: TrialRecord, index: int, answer: CheckResult) -> None:
        """The outcome stays until every required check is answered. An error would have the agent paid again."""
        record.checks[index] = answer
        mark_unanswered(record)
        if answer.required and all(own.fraction is not None for own in record.checks if own.required):
            conclude(record, self.task)

    def complete(self, trial: Trial, report: ReportCalls = lambda calls: None) -> Trial:
        """The trial with its reviews and answers. One that fails is stored as such, and changes nothing else."""
        if trial.outcome == "error" or not (self.repetitions or self._unanswered(trial)):
            return trial
        report([])
        with machine_lock("review", str(trial.folder.resolve())):
            trial = Trial.load(trial.folder)
            was_unanswered, earlier = bool(self._unanswered(trial)), list(trial.record.check_calls)
            self.promise(trial)

            def spend(calls: Sequence[ModelCall]) -> None:
                trial.record.check_calls = [*earlier, *calls]
                report(calls)

            if was_unanswered:
                trial.save()
            for index, answer in self.answers(trial, self._unanswered(trial), Redactor(self.setup.secrets), spend):
                self._enter(trial.record, index, answer)
                trial.save()
            if numbers := self._unsettled(trial):
                spent = trial.record.check_calls[len(earlier) :]
                _Round(self, trial, lambda calls: report([*spent, *calls])).run(numbers)
        return Trial(trial.folder, trial.record)

    def answers(
        self, trial: Trial, questions: Mapping[int, LlmCheck], redactor: Redactor, report: ReportCalls
    ) -> Iterator[tuple[int, CheckResult]]:
        calls: dict[int, Sequence[ModelCall]] = {}
        for index, check in questions.items():

            def spend(own: Sequence[ModelCall], index: int = index) -> None:
                self.add_prices(own)
                calls[index] = own
                report([call for each in calls.values() for call in each])

            try:
                seen = self._answer(trial, check, spend)
            except Exception as error:
                seen = CheckAnswer.missing(failure_of(error, redactor).message)
            yield index, result_of(check, seen, redactor).model_copy(update={"reviewer": self._answerer_of(check)})

    def _answer(self, trial: Trial, check: LlmCheck, spend: ReportCalls) -> CheckAnswer:
        if check.is_required and trial.unseen_files:
            # It is the agent's own work that cannot be shown, so this is no error to try again.
            return CheckAnswer.of(
                False, f"the reviewer cannot be shown it, as the patch lacks {some(trial.unseen_files)}"
            )
        with self.open_material(trial) as work:
            prompt = llm.prompt_for(check, work, trial.record.agent.reply)
            question = Question(self.system_prompt, prompt, llm.SCHEMA, work.workspace, self.run, llm.complaints, spend)
            answer = self.ask(question)
        spend(answer.calls)
        return llm.read_answer(answer)

    def _unanswered(self, trial: Trial) -> dict[int, LlmCheck]:
        """The checks that this reviewer has not answered, where the stored trial has a place for them."""
        scored = llm.scored_questions(self.task) if self.asks_scored_checks else {}
        questions = {} if trial.outcome == "error" else llm.required_questions(self.task) | scored
        return {
            index: check
            for index, own in enumerate(trial.record.checks)
            if (check := questions.get(index))
            and (own.type, own.required, own.dimension, own.points)
            == ("llm", check.is_required, check.dimension, check.points or 0)
            and (own.fraction is None or own.reviewer not in {None, self._answerer_of(check)})
        }

    def _unsettled(self, trial: Trial) -> list[int]:
        """A failed review is tried again, unless it is of work that no try could see."""
        if trial.outcome == "error" or not self.repetitions:
            return []
        own = (review for review in trial.reviews if review.fingerprint == self.fingerprint)
        done = {review.number for review in own if not review.error or trial.unseen_files}
        return [number for number in range(1, self.repetitions + 1) if number not in done]


class _Round:
    def __init__(self, reviewing: Reviewing, trial: Trial, report: ReportCalls) -> None:
        self.reviewing, self.trial, self.task = reviewing, trial, reviewing.task
        self.redactor = Redactor(reviewing.setup.secrets)
        self._report = report
        self._calls: dict[int, list[ModelCall]] = {}
        self._cache_is_filled = threading.Event()
        self._unsaved: list[OSError] = []

    def run(self, numbers: list[int]) -> None:
        self._calls = {number: [] for number in numbers}
        try:
            with self.reviewing.open_material(self.trial) as work:
                # Daemons, so that Ctrl-C does not wait for the model.
                threads = [threading.Thread(target=self._one, args=(n, work), daemon=True) for n in numbers]
                for thread in threads:
                    thread.start()
                    self._cache_is_filled.wait()
                for thread in threads:
                    thread.join()
        except (InfrastructureError, OSError) as error:
            failure = failure_of(error, self.redactor)
            for number in numbers:
                self.trial.save_review(self._blank(number).model_copy(update={"error": failure}))
        if self._unsaved:
            raise self._unsaved[0]

    def _one(self, number: int, work: brief.Material) -> None:
        record, began = self._blank(number), time.monotonic()
        try:
            record.cut = work.cut
            self._ask(record, work)
        except Exception as error:
            record.error = failure_of(error, self.redactor)
        self._cache_is_filled.set()
        record.calls, record.duration_sec = self._calls[number], round(time.monotonic() - began, 3)
        try:
            self.trial.save_review(ReviewRecord.model_validate(self.redactor.json(record.model_dump())))
        except OSError as error:
            self._unsaved.append(error)

    def _ask(self, record: ReviewRecord, work: brief.Material) -> None:
        reviewing, rubric, workspace = self.reviewing, self.task.rubric, work.workspace

        def complaints(data: object) -> list[str]:
            reading = Reading(data, rubric.for_model, workspace)
            return reading.faults + reading.doubts

        def spend(calls: Sequence[ModelCall]) -> None:
            reviewing.add_prices(calls)
            self._calls[record.number] = list(calls)
            self._cache_is_filled.set()
            self._report([call for own in self._calls.values() for call in own])

        schema = answer_schema(rubric.for_model)
        prompt = brief.scoring_prompt(rubric, work, schema)
        question = Question(reviewing.system_prompt, prompt, schema, workspace, reviewing.run, complaints, spend)
        answer = reviewing.ask(question)
        spend(answer.calls)
        reading = Reading(answer.data, rubric.for_model, workspace)
        if reading.faults:
            record.answer = answer.as_given
            raise answer.fault or InfrastructureError(Fault.REVIEW, "; ".join(reading.faults))
        record.scores, record.summary = reading.scores, reading.summary

    def _blank(self, number: int) -> ReviewRecord:
        reviewer = self.reviewing.reviewer
        return ReviewRecord(
            fingerprint=self.reviewing.fingerprint,
            number=number,
            backend=reviewer.name,
            model=reviewer.model,
            maxima=self.task.rubric.maxima,
            started_at=datetime.now(UTC),
        )
