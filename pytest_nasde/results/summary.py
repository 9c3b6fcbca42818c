"""Figures over a group of trials."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from pytest_nasde.results.pricing import total_cost
from pytest_nasde.results.records import Tokens, TrialRecord
from pytest_nasde.results.store import Trial

Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def reviewed_alike(trials: Sequence[Trial]) -> list[Trial]:
    """Leaves out the trials whose scores come from another rubric or reviewer than their task's latest review."""
    reviewed = sorted((t for t in trials if t.assessment.reviews), key=lambda t: t.assessment.reviews[-1].started_at)
    latest = {trial.record.task: trial.assessment.fingerprint for trial in reviewed}
    return [trial for trial in trials if trial.assessment.fingerprint in (None, latest.get(trial.record.task))]


@dataclass(frozen=True)
class Summary:
    records: list[TrialRecord]

    @property
    def judged(self) -> list[TrialRecord]:
        return [record for record in self.records if record.outcome != "error"]

    @property
    def passed(self) -> int:
        return sum(record.outcome == "passed" for record in self.records)

    @property
    def errors(self) -> int:
        return len(self.records) - len(self.judged)

    @property
    def pass_rate(self) -> float | None:
        return self.passed / len(self.judged) if self.judged else None

    @property
    def lower_bound(self) -> float:
        """The pass rate if every error had been a failure."""
        return self.passed / len(self.records)

    @property
    def consistency(self) -> tuple[int, int]:
        """Of the tasks with two verdicts or more: how many always got the same one, and how many there are."""
        repeated = [tries for tries in grouped(self.judged, lambda record: record.task).values() if len(tries) > 1]
        return sum(len({record.outcome for record in tries}) == 1 for tries in repeated), len(repeated)

    @property
    def mean_agent_sec(self) -> float | None:
        """The agent's own time: a trial's whole duration also holds an image build, which only the first one pays."""
        return fmean(record.phases_sec.get("agent", 0) for record in self.judged) if self.judged else None

    @property
    def tokens(self) -> Tokens | None:
        known = [record.tokens for record in self.records if record.tokens]
        return Tokens.total(known) if known else None

    @property
    def cost_usd(self) -> float | None:
        return total_cost(record.cost_usd for record in self.records if record.tokens)

    @property
    def reward_means(self) -> dict[str, tuple[float, int]]:
        """Each key of reward.json: its mean over the trials that report it, and their number."""
        values = defaultdict(list)
        for record in self.judged:
            for key, value in record.rewards.items():
                values[key].append(value)
        return {key: (fmean(listed), len(listed)) for key, listed in values.items()}
