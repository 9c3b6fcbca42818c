"""The summary at the end of a run."""

from collections.abc import Iterator, Sequence

from pytest_nasde.reports.text import compact, counted, dollars, duration, one_line, percent
from pytest_nasde.results.records import MARKS, TrialRecord
from pytest_nasde.results.summary import Summary, grouped

_HEADINGS = ("variant", "pass rate", "errors", "consistent", "agent time", "tokens in / out", "cost")


def summary_lines(records: Sequence[TrialRecord]) -> list[str]:
    variants = {name: Summary(own) for name, own in grouped(records, lambda record: record.variant).items()}
    rows = [variant_row(name, summary) for name, summary in variants.items()]
    return [*table(_HEADINGS, rows), *map(one_line, notes(variants))]


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[one_line(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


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
        for key, (mean, count) in summary.reward_means.items():
            if key != "reward" or any(record.reward not in {0, 1, None} for record in records):
                yield f"{name}: mean {key} {mean:.3g} over {counted(count, 'trial')}"
        for mark in dict.fromkeys(mark for record in records for mark in record.marks):
            marked = [record.task for record in records if mark in record.marks]
            yield f"{name}: in {counted(len(marked), 'trial')}, {MARKS.get(mark, mark)}: {_some(marked)}"
        if unpriced := [call.model for record in records for call in record.calls if call.cost_usd is None]:
            yield f"{name}: no price is known for {_some(unpriced)}; add it to pricing.toml"
        if hidden := [path for record in records for path in record.hidden_files]:
            yield f"{name}: hid the repository's own {_some(hidden)}"
        if len(kinds := {record.sandbox for record in records if record.sandbox}) > 1:
            yield f"{name}: these trials ran on different sandboxes: {_some(sorted(kinds))}"


def _some(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:5]) + (f" and {len(distinct) - 5:,} more" if distinct[5:] else "")
