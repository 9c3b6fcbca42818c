"""Decides what of two arms can be compared, and says what cannot."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pytest_nasde.comparison.observations import Observation
from pytest_nasde.host.text import some
from pytest_nasde.results.summary import grouped

PASS_RATE, TOTAL, COST, TIME = "pass rate", "score", "cost", "agent time"


@dataclass(frozen=True)
class Metric:
    name: str
    kind: str
    """`pass`, `total`, `dimension`, `cost` or `time`."""

    @property
    def is_gated(self) -> bool:
        """Such a metric is a fraction of its full scale, and higher is better."""
        return self.kind not in {"cost", "time"}

    def value(self, own: Observation) -> float:
        found: float | None = None
        if own.outcome != "error":
            match self.kind:
                case "pass":
                    found = own.outcome == "passed"
                case "dimension" if self.name in own.scores:
                    found = own.scores[self.name] / own.maxima[self.name]
                case "total" | "cost" | "time":
                    found = {"total": own.total, "cost": own.cost_usd, "time": own.agent_sec}[self.kind]
        return math.nan if found is None else float(found)

    def standard(self, own: Observation) -> object:
        """Values can be compared only if this is equal."""
        if self.kind == "total":
            return own.review_fingerprint, tuple(sorted(own.maxima.items()))
        if self.kind == "dimension":
            return None if self.name in own.checked else own.review_fingerprint, own.maxima[self.name]
        return None


@dataclass(frozen=True)
class TaskPair:
    name: str
    baseline: list[Observation]
    candidate: list[Observation]
    unlike: frozenset[Metric] = frozenset()
    """The metrics that were not measured the same way in all of these trials."""

    @property
    def arms(self) -> tuple[list[Observation], list[Observation]]:
        return self.baseline, self.candidate


@dataclass
class Pairing:
    tasks: list[TaskPair] = field(default_factory=list)
    metrics: list[Metric] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    """What was left out and must keep the gate from passing."""


def pair_up(baseline: Sequence[Observation], candidate: Sequence[Observation]) -> Pairing:
    before, after = (grouped(arm, lambda own: own.task) for arm in (baseline, candidate))
    names = dict.fromkeys(name for own in (*candidate, *baseline) for name in own.maxima)
    scores = [Metric(TOTAL, "total"), *(Metric(name, "dimension") for name in names)]
    pairing = Pairing(metrics=[Metric(PASS_RATE, "pass"), *scores, Metric(COST, "cost"), Metric(TIME, "time")])
    changed, rebased, mixed, other_reviewer = [], [], [], []
    unsteady = _on_changed_host_files(baseline, candidate)
    for name in sorted(before.keys() & after.keys()):
        arms = before[name], after[name]
        if _differ([*arms[0], *arms[1]], lambda own: own.task_fingerprint):
            changed.append(name)
        elif _moved_images([*arms[0], *arms[1]]):
            rebased.append(name)
        elif any(_differ(arm, lambda own: own.configuration_fingerprint) for arm in arms):
            mixed.append(name)
        elif _differ([*arms[0], *arms[1]], lambda own: None if own.outcome == "error" else own.decided_by):
            other_reviewer.append(name)
        elif name not in unsteady:
            pairing.tasks.append(TaskPair(name, *arms, frozenset(m for m in scores if _is_unlike(m, *arms))))

    if new := sorted(after.keys() - before.keys()):
        pairing.left_out.append(f"not in the baseline: {some(new)}")
    if absent := sorted(before.keys() - after.keys()):
        pairing.left_out.append(f"only in the baseline: {some(absent)}")
    if changed:
        pairing.losses.append(f"the task or its sandbox changed since the baseline ran: {some(changed)}; run it again")
    if rebased:
        images = some([image for name in rebased for image in _moved_images([*before[name], *after[name]])])
        pairing.losses.append(
            f"the image {images} changed between the trials of {some(rebased)}; run the baseline again, or pin a digest"
        )
    if doubtful := [pair.name for pair in pairing.tasks if _is_unconfirmed(pair)]:
        pairing.losses.append(
            f"nothing shows that the tests of {some(doubtful)} worked; try `nasde check`, and do not reuse this job"
        )
    if mixed:
        pairing.losses.append(f"one variant's trials have different configurations in {some(mixed)}")
    if unsteady:
        pairing.losses.append(f"files under local.read_only changed during the run of {some(sorted(unsteady))}")
    if other_reviewer:
        pairing.losses.append(
            f"required llm checks had another reviewer in {some(other_reviewer)}; run `nasde eval` on both jobs"
        )
    if unlike := [pair for pair in pairing.tasks if pair.unlike]:
        lost = some([metric.name for metric in scores if any(metric in pair.unlike for pair in unlike)])
        tasks = some([pair.name for pair in unlike])
        pairing.losses.append(f"{lost} had another rubric or reviewer in {tasks}; run `nasde eval` on both jobs")
    return pairing


def _differ(trials: Sequence[Observation], fingerprint: Callable[[Observation], str | None]) -> bool:
    """A trial that ended in an error before it had a fingerprint differs from none."""
    return len({fingerprint(own) for own in trials} - {None}) > 1


def _on_changed_host_files(*arms: Sequence[Observation]) -> set[str]:
    """The tasks with a marked trial, if its variant or its job also has trials that saw other files.

    Without the mark, other files may only mean another machine.
    """
    judged = [[own for own in arm if own.outcome != "error"] for arm in arms]
    jobs = grouped((own for arm in judged for own in arm if own.job), lambda own: own.job).values()
    mixed = (group for group in (*judged, *jobs) if _differ(group, lambda own: own.host_files))
    return {own.task for group in mixed for own in group if own.host_files_changed}


def _moved_images(trials: Sequence[Observation]) -> list[str]:
    known = grouped({entry for own in trials for entry in own.base_images.items()}, lambda entry: entry[0])
    return sorted(name for name, contents in known.items() if len(contents) > 1)


def _is_unconfirmed(pair: TaskPair) -> bool:
    """A pass in the other arm is proof only for its own job: on another day the tests may have been down."""
    proven = {own.job for own in (*pair.baseline, *pair.candidate) if own.outcome == "passed"} - {None}
    unproven = (arm for arm in pair.arms if not any(own.outcome == "passed" for own in arm))
    return any(own.tests_unconfirmed and own.job not in proven for arm in unproven for own in arm)


def _is_unlike(metric: Metric, baseline: list[Observation], candidate: list[Observation]) -> bool:
    trials = [*baseline, *candidate]
    reviewed = {own.review_fingerprint for own in trials} - {None}
    scored = [own for own in trials if not math.isnan(metric.value(own))]
    # A dimension that was renamed or removed has values on one side only, under another fingerprint.
    dropped = len(reviewed) > 1 and any(metric.name not in own.checked for own in scored)
    asked = [
        entry for own in scored for entry in own.asked_by.items() if metric.kind == "total" or entry[0] == metric.name
    ]
    return dropped or len(set(asked)) > len(dict(asked)) or len({metric.standard(own) for own in scored}) > 1
