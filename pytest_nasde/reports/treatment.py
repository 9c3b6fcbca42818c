"""What each variant put before the model, and what the agent made of it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from pytest_nasde.host.text import counted, some
from pytest_nasde.results.records import PARTS, Part, TrialRecord
from pytest_nasde.results.summary import grouped

Sizes = Mapping[str, Sequence[int | None]]
"""The tokens of each trial's first request, by task."""

_NAMES_SHOWN = 12
_SHORTFALLS = {
    "cut_short": "the model saw {} with a shortened description",
    "name_only": "the model saw {} by name only",
    "not_offered": "the first request did not offer {}",
}


def treatment_notes(records: Sequence[TrialRecord], reference: Sequence[TrialRecord]) -> Iterator[str]:
    """`reference` is the variant with which this one's size is compared."""
    yield from _size_notes(records, reference)
    parts = [part for record in records for part in record.treatment.parts if part.kind != "plugin"]
    offers = grouped(parts, lambda part: (PARTS[part.kind], part.name))
    yield from _shortfall_notes({name: own for (_, name), own in offers.items() if any(part.seen for part in own)})
    idle = [key for key, own in offers.items() if key[0] == "skill" and all(part.uses == 0 for part in own)]
    if len(idle) > _NAMES_SHOWN:
        offers = {key: own for key, own in offers.items() if key not in idle}
        yield f"no trial used {counted(len(idle), 'skill')}: {some([name for _, name in idle])}"
    for (noun, name), own in offers.items():
        uses = [part.uses for part in own if part.uses is not None]
        line = f"used in {sum(map(bool, uses))} of {counted(len(uses), 'trial')}" if uses else "was offered"
        if all(part.loaded == "on_demand" for part in own):
            line += "; it waits for the user to name it, or for certain files"
        elif all(part.loaded == "unknown" and not part.seen for part in own):
            line += "; the agent does not say whether it loaded"
        yield f"{noun} {name} {line}"
    if denied := [tool for record in records for tool in record.treatment.permission_denials]:
        yield f"{counted(len(denied), 'tool call')} denied permission: {some(denied)}"


def growth(before: Sizes, after: Sizes, baseline: str) -> str | None:
    """A task's instruction is part of the request, so only the same tasks can be compared."""
    pairs = [(_known(before[task]), _known(after[task])) for task in before.keys() & after.keys()]
    if not (differences := [fmean(new) - fmean(old) for old, new in pairs if old and new]):
        return None
    added = round(fmean(differences))
    amount = f"{counted(abs(added), 'token')} {'more' if added > 0 else 'fewer'} than" if added else "as many tokens as"
    return f"{amount} {baseline} (measured on {counted(len(differences), 'task')})"


def _size_notes(records: Sequence[TrialRecord], reference: Sequence[TrialRecord]) -> Iterator[str]:
    if measured := _known([record.treatment.first_request_tokens for record in records]):
        is_other = reference and reference[0].variant != records[0].variant
        compared = growth(_sizes(reference), _sizes(records), reference[0].variant) if is_other else None
        yield f"the first request had {_span(measured)} tokens" + (f", {compared}" if compared else "")
    elif estimates := [size for record in records if (size := record.treatment.context_tokens)]:
        yield f"instructions and skill descriptions add about {_span(estimates)} tokens up front (an estimate)"


def _shortfall_notes(skills: Mapping[str, Sequence[Part]]) -> Iterator[str]:
    for level, sentence in _SHORTFALLS.items():
        names = []
        for name, parts in skills.items():
            if count := sum(part.seen == level for part in parts):
                names.append(name if count == len(parts) else f"{name} (in {count} of {len(parts)} trials)")
        if names:
            listed = ", ".join(names) if len(names) <= _NAMES_SHOWN else some(names)
            share = f"{len(names):,} of {counted(len(skills), 'skill')}"
            yield f"{sentence.format(share)}: {listed}"


def _sizes(records: Sequence[TrialRecord]) -> Sizes:
    sizes = defaultdict(list)
    for record in records:
        sizes[record.task].append(record.treatment.first_request_tokens)
    return sizes


def _known(sizes: Sequence[int | None]) -> list[int]:
    return [size for size in sizes if size is not None]


def _span(sizes: Sequence[int]) -> str:
    return " to ".join(f"{size:,}" for size in dict.fromkeys((min(sizes), max(sizes))))
