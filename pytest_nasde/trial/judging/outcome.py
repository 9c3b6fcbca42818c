"""A trial's outcome follows from its record. Nothing else sets it."""

from collections.abc import Iterable

from pytest_nasde.benchmark.task import Task
from pytest_nasde.errors import Fault, InfrastructureError
from pytest_nasde.host.text import some
from pytest_nasde.results.records import FAILING_MARKS, CheckResult, Outcome, TrialRecord


def outcome_of(record: TrialRecord, *, has_tests: bool) -> Outcome:
    """An `llm` check counts once it has been asked, which is after the controls."""
    if record.error:
        return "error"
    decided = (check for check in record.checks if check.required and not (check.type == "llm" and _is_open(check)))
    is_enough = not has_tests or (record.reward is not None and record.reward >= record.pass_threshold)
    holds = is_enough and all(check.passed for check in decided) and FAILING_MARKS.isdisjoint(record.marks)
    return "passed" if holds else "failed"


def conclude(record: TrialRecord, task: Task) -> None:
    has_tests = not record.checks or task.has_test_script
    record.outcome = outcome_of(record, has_tests=has_tests)
    if not has_tests:
        record.reward = None if record.error else float(record.outcome == "passed")


def require_answers(results: Iterable[CheckResult], fault: Fault) -> None:
    """Whatever the others say: were only passes to become errors, the pass rate would lean."""
    if blocking := next((result for result in results if result.required and _is_open(result)), None):
        raise InfrastructureError(fault, f"the required check '{blocking.name}' could not run: {blocking.detail}")


def mark_unanswered(record: TrialRecord) -> None:
    """An `llm` check that no reviewer was to answer is not missed."""
    due = (check for check in record.checks if (check.reviewer if check.type == "llm" else not check.required))
    record.marks.pop("check_could_not_run", None)
    if names := [check.name for check in due if _is_open(check)]:
        record.marks["check_could_not_run"] = some(names)


def _is_open(check: CheckResult) -> bool:
    return check.fraction is None and not check.passed
