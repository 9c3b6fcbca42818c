"""A comparison in words and tables, for every report to lay out in its own way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_nasde.comparison.ablation import contributions
from pytest_nasde.comparison.breakdown import USUAL_KEYS, common_attempts, groups_by, reliability
from pytest_nasde.comparison.estimates import MAX_ATTEMPTS
from pytest_nasde.comparison.gate import Comparison, Finding
from pytest_nasde.comparison.observations import Arms
from pytest_nasde.comparison.pairing import Metric
from pytest_nasde.host.text import counted, dollars, duration, percent, table
from pytest_nasde.reports.treatment import growth

_MAX_GROUPS = 30


@dataclass(frozen=True)
class ReportTable:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def tables(comparison: Comparison, by: Sequence[str] = ()) -> list[ReportTable]:
    """The first holds the differences. Without `by`, the usual metadata keys are shown if tasks differ in them."""
    arms = ("baseline", "candidate")
    rows = [_finding_row(finding) for finding in comparison.findings]
    found = [ReportTable("Differences", ("metric", *arms, "difference", "95% interval", "verdict", "can catch"), rows)]
    moved = [
        (m.task, m.metric.name, level(m.metric, m.baseline), level(m.metric, m.candidate)) for m in comparison.movers
    ]
    found.append(ReportTable("Tasks that moved most", ("task", "metric", *arms), moved))
    found.append(ReportTable("Over several attempts", ("chance that", *arms), list(_reliability_rows(comparison))))
    for key in by or USUAL_KEYS:
        groups = groups_by(key, comparison.pairs)
        if by or 1 < len(groups) < len(comparison.pairs):
            rates = [
                (group.value, str(group.tasks), _arrow(group.pass_rate, "pass"), _arrow(group.score, "total"))
                for group in groups[: None if by else _MAX_GROUPS]
            ]
            found.append(ReportTable(f"By {key}", (key, "tasks", "pass rate", "score"), rates))
    return [own for own in found if own.rows]


def notes(comparison: Comparison) -> list[str]:
    lines = [f"Too little to pass on: {doubt}" for doubt in comparison.doubts[not comparison.regressions :]]
    lines += [f"Left out, {reason}" for reason in comparison.left_out]
    if any(comparison.errors):
        lines.append(
            "Errors, which count in no figure: {} in the baseline, {} in the candidate".format(*comparison.errors)
        )
    before = {pair.name: [own.first_request_tokens for own in pair.baseline] for pair in comparison.pairs}
    after = {pair.name: [own.first_request_tokens for own in pair.candidate] for pair in comparison.pairs}
    if added := growth(before, after, comparison.baseline):
        lines.append(f"The first request of {comparison.candidate} had {added}")
    return [*lines, *sensitivity(comparison)]


def sensitivity(comparison: Comparison) -> Iterator[str]:
    target = comparison.rules.target_drop
    for finding in (finding for finding in comparison.findings if finding.metric.kind in {"pass", "total"}):
        metric = finding.metric
        drop = "no drop reliably"
        if finding.smallest_drop is not None:
            drop = f"a drop of {_catchable(finding)} or more, 4 times in 5"
        if finding.attempts_needed:
            more = f"catching {size(metric, target)} takes {counted(finding.attempts_needed, 'attempt')} a task"
        elif target > finding.baseline:
            more = f"the baseline is too low to drop by {size(metric, target)}"
        else:
            more = f"not even {MAX_ATTEMPTS:,} attempts a task are known to catch {size(metric, target)}"
        yield f"In {metric.name} this run could catch {drop}; {more}"


def ablation_table(arms: Arms) -> ReportTable:
    rows = []
    for own in contributions(arms):
        by_kind = {finding.metric.kind: finding for finding in own.comparison.findings}
        cells = [_added(by_kind.get(kind)) for kind in ("pass", "total", "cost")]
        rows.append([own.ablation.of, own.ablation.part, *cells, own.comparison.verdict])
    return ReportTable(
        "What each part adds", ("variant", "part", "pass rate", "score", "cost a trial", "with it"), rows
    )


def ablation_lines(arms: Arms) -> list[str]:
    parts = ablation_table(arms)
    return [f"{parts.title}, with 95% intervals:", *table(parts.headings, parts.rows)] if parts.rows else []


def level(metric: Metric, value: float) -> str:
    return percent(value) if metric.kind == "pass" else size(metric, value)


def size(metric: Metric, amount: float) -> str:
    """Scores are fractions of their full scale."""
    if metric.kind == "pass":
        return f"{100 * amount:.0f} points"
    return {"cost": dollars, "time": duration}.get(metric.kind, "{:.2f}".format)(amount)


def signed(metric: Metric, amount: float) -> str:
    text = size(metric, abs(amount))
    return text if text == size(metric, 0) else f"{'-' if amount < 0 else '+'}{text}"


def interval_text(finding: Finding) -> str:
    return (
        " to ".join(signed(finding.metric, end) for end in finding.interval or ()).replace(" points to", " to") or "-"
    )


def _catchable(finding: Finding) -> str:
    return "-" if finding.smallest_drop is None else size(finding.metric, max(finding.smallest_drop, 0.01))


def _added(finding: Finding | None) -> str:
    return f"{signed(finding.metric, finding.difference)} ({interval_text(finding)})" if finding else "-"


def _finding_row(finding: Finding) -> list[str]:
    metric = finding.metric
    return [
        metric.name,
        level(metric, finding.baseline),
        level(metric, finding.candidate),
        signed(metric, finding.difference),
        interval_text(finding),
        finding.verdict,
        _catchable(finding) if metric.is_gated else "",
    ]


def _reliability_rows(comparison: Comparison) -> Iterator[list[str]]:
    arms = (
        [own for pair in comparison.pairs for own in pair.baseline],
        [o for p in comparison.pairs for o in p.candidate],
    )
    most = common_attempts(*arms)
    for k in sorted({min(most, 3), most} - {0, 1}):
        found = [own for arm in arms if (own := reliability(arm, k))]
        if len(found) == 2:
            yield [f"one of {k} passes (pass@{k})", *(percent(own.any_passes) for own in found)]
            yield [f"all of {k} pass (pass^{k})", *(percent(own.all_pass) for own in found)]


def _arrow(values: tuple[float, float] | None, kind: str) -> str:
    return " -> ".join(level(Metric("", kind), value) for value in values) if values else "-"
