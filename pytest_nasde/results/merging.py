"""The trials of several jobs as one body of results: each trial once, whatever order the jobs come in."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from pytest_nasde.errors import Fault
from pytest_nasde.results.plan import JobPlan, PlannedTrial
from pytest_nasde.results.store import Job, Trial
from pytest_nasde.results.summary import grouped

_NEVER = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Merged:
    trials: list[Trial]
    missing: list[PlannedTrial]
    """Wanted, and made up for by no later job."""
    not_needed: list[PlannedTrial]
    plans: dict[Job, JobPlan]
    """Oldest first."""
    variants: list[str]


def merge(jobs: Iterable[Job]) -> Merged:
    held = {job: job.trials(figures_only=True) for job in jobs}
    found = ((job, job.plan() or _implied_plan(trials)) for job, trials in held.items())
    plans = dict(sorted(found, key=lambda own: (own[1].started_at, own[0].folder)))
    copies = grouped(
        (trial for job in plans for trial in held[job]),
        lambda trial: (trial.record.variant, trial.record.task, trial.record.started_at),
    )
    distinct = grouped((_most_complete(own) for own in copies.values()), lambda t: (t.record.variant, t.record.task))

    places, unfilled, declined = Counter[tuple[str, str, int]](), list[PlannedTrial](), list[PlannedTrial]()
    for job, plan in plans.items():
        stored = {trial.folder: trial.record for trial in held[job]}
        absent = [own for own in plan.trials if job.trial_folder(own.task, own.variant, own.attempt) not in stored]
        lacking = [trial for trial in absent if trial.is_wanted]
        unfilled += lacking
        if plan.reuse:
            declined.clear()
        declined += [trial for trial in absent if trial.skipped == "not_needed"]
        own = Counter((trial.variant, trial.task, trial.attempt) for trial in lacking)
        own.update((record.variant, record.task, record.attempt) for record in stored.values())
        # A run with reuse fills the places of the earlier ones. Any other adds its own.
        places = places | own if plan.reuse else places + own
    wanted = Counter((variant, task) for variant, task, _ in places.elements())

    trials = [trial for pair, own in distinct.items() for trial in _without_mended_errors(own, wanted[pair])]
    missing = [
        trial
        for pair, own in grouped(reversed(unfilled), lambda trial: (trial.variant, trial.task)).items()
        for trial in own[: max(0, wanted[pair] - len(distinct.get(pair, [])))]
    ]
    # The budget cuts the longest trials, so leaving them out like other errors would flatter the rest.
    cut = [
        PlannedTrial(task=own.task, variant=own.variant, attempt=own.attempt, skipped="budget", reason=reason)
        for own in (trial.record for trial in trials)
        if own.error and own.error.kind == Fault.BUDGET and (reason := own.error.message.partition("\n")[0])
    ]
    planned = (name for plan in plans.values() for name in plan.variants)
    variants = list(dict.fromkeys([*planned, *(trial.record.variant for trial in trials)]))
    trials.sort(key=lambda trial: variants.index(trial.record.variant))
    return Merged(trials, [*cut, *missing[::-1]], declined, plans, variants)


def _implied_plan(trials: Sequence[Trial]) -> JobPlan:
    """For a job that stored none: it is taken to be whole."""
    records = [trial.record for trial in trials]
    return JobPlan(
        started_at=max((record.started_at for record in records), default=_NEVER),
        tasks=[],
        variants=list(dict.fromkeys(record.variant for record in records)),
        ablated=list({record.variant for record in records if record.ablation}),
        trials=[],
        reuse=any(record.reused_from for record in records),
    )


def _most_complete(copies: list[Trial]) -> Trial:
    """Of a trial that was reused. Scores by the latest rubric count, as they do within one copy."""
    if len(copies) == 1:
        return copies[0]
    latest = max(copies, key=lambda t: max((review.started_at for review in t.assessment.reviews), default=_NEVER))

    def completeness(trial: Trial) -> tuple[object, ...]:
        is_current = trial.assessment.fingerprint == latest.assessment.fingerprint
        return (
            trial.outcome != "error",
            is_current,
            len(trial.scores),
            len(trial.assessment.reviews),
            len(trial.record.check_calls),
        )

    return max(reversed(copies), key=completeness)


def _without_mended_errors(trials: list[Trial], wanted: int) -> list[Trial]:
    """An error is left out once a later run has put another trial in its place, the oldest first."""
    errors = sorted((t for t in trials if t.outcome == "error"), key=lambda trial: trial.record.started_at)
    mended = {trial.folder for trial in errors[: max(0, len(trials) - wanted)]}
    return [trial for trial in trials if trial.folder not in mended]
