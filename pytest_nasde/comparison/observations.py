"""As much of a trial as a comparison needs."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Self

from pydantic import Field, FiniteFloat

from pytest_nasde.results.records import Ablation, Outcome, Record
from pytest_nasde.results.store import Trial
from pytest_nasde.results.summary import grouped


class Observation(Record):
    task: str
    variant: str
    started_at: datetime
    outcome: Outcome
    job: str | None = Field(default=None, exclude=True)
    """The one that it ran in, even if another has reused it."""
    task_fingerprint: str | None = None
    configuration_fingerprint: str | None = None
    review_fingerprint: str | None = None
    base_images: dict[str, str] = Field(default_factory=dict)
    maxima: dict[str, int] = Field(default_factory=dict)
    scores: dict[str, FiniteFloat] = Field(default_factory=dict)
    """Points, averaged over the trial's reviews."""
    checked: list[str] = Field(default_factory=list)
    asked_by: dict[str, str] = Field(default_factory=dict)
    """For each dimension that `llm` checks scored, a fingerprint of who answered them."""
    decided_by: str | None = None
    """The same for its required `llm` checks."""
    host_files: str | None = None
    host_files_changed: bool = False
    total: float | None = None
    lacks_reviews: bool = False
    tests_unconfirmed: bool = False
    cost_usd: float | None = None
    agent_sec: float | None = None
    first_request_tokens: int | None = None
    ablation: Ablation | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def of(cls, trial: Trial) -> Self:
        record, assessment = trial.record, trial.assessment
        return cls(
            task=record.task,
            variant=record.variant,
            started_at=record.started_at,
            outcome=record.outcome,
            job=(record.reused_from or "").partition("/")[0] or trial.folder.parent.name,
            task_fingerprint=record.fingerprints.task,
            configuration_fingerprint=record.fingerprints.configuration,
            review_fingerprint=assessment.fingerprint,
            maxima=assessment.maxima,
            scores=trial.scores,
            checked=sorted(assessment.checked),
            asked_by={c.dimension: c.reviewer for c in record.checks if c.dimension and c.reviewer},
            decided_by=next(
                (c.reviewer for c in record.checks if c.required and c.fraction is not None and c.reviewer), None
            ),
            host_files=(record.fingerprints.circumstances or {}).get("host files"),
            host_files_changed="host_files_changed" in record.marks,
            total=trial.score,
            lacks_reviews=trial.lacks_scores,
            tests_unconfirmed="tests_unconfirmed" in record.marks,
            base_images=record.fingerprints.base_images,
            cost_usd=record.cost_usd,
            agent_sec=record.phases_sec.get("agent"),
            first_request_tokens=record.treatment.first_request_tokens,
            ablation=record.ablation,
            metadata=record.metadata,
        )


Arms = dict[str, list[Observation]]


def arms_of(observations: Iterable[Observation]) -> Arms:
    """By variant, each in an order that does not depend on the jobs that hold its trials."""
    listed = list(observations)
    distinct = {(own.variant, own.task, own.started_at): own for own in listed}
    arms = grouped((distinct[key] for key in sorted(distinct)), lambda own: own.variant)
    return {name: arms[name] for name in dict.fromkeys(own.variant for own in listed)}
