"""What a check found."""

from dataclasses import dataclass
from typing import Self

from pytest_nasde.benchmark.checks import Check
from pytest_nasde.host.text import shortened
from pytest_nasde.results.records import CheckResult
from pytest_nasde.trial.redaction import Redactor

_MAX_DETAIL_CHARS = 2000


class Unanswerable(Exception):
    """The check could not run, which says nothing about the work."""


@dataclass(frozen=True)
class CheckAnswer:
    passed: bool
    fraction: float | None
    detail: str

    @classmethod
    def of(cls, holds: bool, detail: str) -> Self:
        return cls(holds, float(holds), detail)

    @classmethod
    def missing(cls, reason: str) -> Self:
        return cls(False, None, reason)


def result_of(check: Check, seen: CheckAnswer, redactor: Redactor) -> CheckResult:
    return CheckResult(
        name=redactor.text(check.title),
        type=check.type,
        fraction=seen.fraction,
        passed=seen.passed,
        required=check.is_required,
        dimension=check.dimension,
        points=check.points or 0,
        # Redacted first: half a secret would get past the redactor.
        detail=shortened(redactor.text(seen.detail), _MAX_DETAIL_CHARS),
    )
