"""The summary at the end of a run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pytest_nasde.benchmark.documents import shown
from pytest_nasde.comparison.observations import Observation, arms_of
from pytest_nasde.host.text import age, compact, counted, dollars, duration, one_line, percent, some, table
from pytest_nasde.reports.scores import score_lines
from pytest_nasde.reports.treatment import treatment_notes
from pytest_nasde.results.records import MARKS, TrialRecord
from pytest_nasde.results.store import Trial
from pytest_nasde.results.summary import Summary, grouped

if TYPE_CHECKING:
    from pytest_nasde.comparison.gate import Comparison

HEADINGS = ("variant", "pass rate", "errors", "consistent", "agent time", "tokens in / out", "cost")


def job_lines(trials: Sequence[Trial]) -> list[str]:
    variants = summaries(trials)
    rows = [variant_row(name, summary) for name, summary in variants.items()]
    lines = [*table(HEADINGS, rows), *map(one_line, notes(variants)), *score_lines(trials)]
    if any(trial.record.ablation for trial in trials):
        from pytest_nasde.reports.comparison import ablation_lines

        lines += ["", *ablation_lines(arms_of(map(Observation.of, trials)))]
    return [*lines, one_line(f"results: {shown(trials[0].folder.parent)}")]


def gate_lines(comparison: "Comparison", by: Sequence[str]) -> list[str]:
    # It brings numpy, which a run without a baseline has no use for.
    from pytest_nasde.reports import comparison as words

    lines = [one_line(comparison.headline)]
    for own in words.tables(comparison, by):
        lines += ["", *table(own.headings, own.rows)]
    return [*lines, "", *map(one_line, words.notes(comparison))]


def summaries(trials: Sequence[Trial]) -> dict[str, Summary]:
    records = grouped((trial.record for trial in trials), lambda record: record.variant)
    return {name: Summary(own) for name, own in records.items()}


def variant_row(name: str, summary: Summary) -> list[str]:
    rate = (
        "-" if summary.pass_rate is None else f"{percent(summary.pass_rate)} ({summary.passed}/{len(summary.judged)})"
    )
    if summary.errors and summary.judged:
        rate += f", at least {percent(summary.lower_bound)}"
    agreeing, repeated = summary.consistency
    tokens, seconds = summary.tokens, summary.mean_agent_sec
    return [
        name,
        rate,
        str(summary.errors),
        f"{agreeing}/{counted(repeated, 'task')}" if repeated else "-",
        "-" if seconds is None else duration(seconds),
        f"{compact(tokens.input)} / {compact(tokens.output)}" if tokens else "-",
        dollars(summary.cost_usd) if summary.cost_usd is not None else "unknown" if tokens else "-",
    ]


def notes(variants: dict[str, Summary]) -> Iterator[str]:
    for name, summary in variants.items():
        records = summary.records
        yield from (f"{name}: {line}" for line in (*_agent_notes(records), *_model_notes(records)))
        for key, (mean, count) in summary.reward_means.items():
            if key != "reward" or any(record.reward not in {0, 1, None} for record in records):
                yield f"{name}: mean {key} {mean:.3g} over {counted(count, 'trial')}"
        for mark in dict.fromkeys(mark for record in records for mark in record.marks):
            marked = [record.task for record in records if mark in record.marks]
            yield f"{name}: in {counted(len(marked), 'trial')}, {MARKS.get(mark, mark)}: {some(marked)}"
        yield from (f"{name}: {line}" for line in treatment_notes(summary.judged, next(iter(variants.values())).judged))
        if reused := [record for record in records if record.reused_from]:
            oldest = age(min(record.started_at for record in reused))
            yield f"{name}: reused {counted(len(reused), 'trial')}, up to {oldest} old, paid for in earlier jobs"
        if unchecked := sum(record.fingerprints.circumstances is None for record in reused):
            yield f"{name}: {unchecked:,} of those were judged without controls; delete their job to run them again"
        if unpriced := [call.model for record in records for call in record.calls if call.cost_usd is None]:
            yield f"{name}: no price is known for {some(unpriced)}; add it to pricing.toml"
        if hidden := [path for record in records for path in record.hidden_files]:
            yield f"{name}: hid the repository's own {some(hidden)}"
        if len(kinds := {record.sandbox for record in records if record.sandbox}) > 1:
            yield f"{name}: these trials ran on different sandboxes: {some(sorted(kinds))}"


def _agent_notes(records: Sequence[TrialRecord]) -> Iterator[str]:
    """A fixture can put any class in the place of the agent that the variant names."""
    for agent, own in grouped(records, lambda record: record.agent.name).items():
        if ":" in agent:
            share = f" in {len(own)} of {counted(len(records), 'trial')}" if len(own) < len(records) else ""
            yield f"the agent was {agent}{share}"


def _model_notes(records: Sequence[TrialRecord]) -> Iterator[str]:
    if any("other_model" in record.marks for record in records):
        counts = Counter(model for record in records for model in record.agent.answered_by)
        yield "answered by " + some([f"{model} in {counted(n, 'trial')}" for model, n in counts.most_common()])
    if (waited := sum(record.phases_sec.get("waiting", 0) for record in records)) >= 1:
        yield f"waited {duration(waited)} for the model's service, which is not counted as agent time"
