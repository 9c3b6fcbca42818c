"""Copies the essence of trials to a folder, with a table of them as CSV and as JSON Lines."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_nasde.benchmark.documents import shown
from pytest_nasde.errors import ConfigError
from pytest_nasde.host.cache import machine_lock, write_atomically
from pytest_nasde.host.text import printable, some
from pytest_nasde.results.store import PATCH, RESULT, REVIEWS, TEST_OUTPUT, TRAJECTORY, Trial

CSV, JSON_LINES = "trials.csv", "trials.jsonl"
MANIFEST = ".nasde-export.json"

Row = dict[str, object]

# The record comes last, as in a job.
_ESSENCE = (PATCH, TRAJECTORY, TEST_OUTPUT, f"{REVIEWS}/*.json", f"{REVIEWS}/current", RESULT)
_FORMULA_OR_NUMBER = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|\t|\d[\d\s.,:/eE%+-]*\Z")
_LONGEST_CELL = 32_000


def export(trials: Sequence[Trial], folder: Path) -> int:
    """Returns the number of rows, which includes the trials that earlier exports left in the folder."""
    with machine_lock("export", str(folder.resolve())):
        owned = _read_manifest(folder)
        earlier = [folder / name for name in owned if Path(name).name == RESULT and (folder / name).exists()]
        listed = _by_name([*(Trial.load(path.parent) for path in earlier), *trials])
        rows = [_row(trial) for _, trial in sorted(listed.items())]
        files: dict[str, Path | bytes] = {name: path for trial in trials for name, path in _essence(trial)}
        files |= _tables(rows)
        if foreign := [name for name in files if not _is_free(folder, name, owned.get(name, []))]:
            raise ConfigError(
                f"{shown(folder)}: nothing was exported, because it would overwrite {some(foreign)}, which "
                "`nasde export` did not write or which changed since; move that away or choose another folder"
            )
        folder.mkdir(parents=True, exist_ok=True)
        new = {name: [_checksum(source)] for name, source in files.items()}
        # Old and new content both count as ours until the end, so that an interrupted export can be repeated.
        _write_manifest(folder, owned | {name: owned.get(name, []) + new[name] for name in new})
        for name, source in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, source.read_bytes() if isinstance(source, Path) else source)
        _write_manifest(folder, owned | new)
    return len(rows)


def _name(trial: Trial) -> str:
    return f"{trial.folder.parent.name}/{trial.folder.name}"


def _by_name(trials: Sequence[Trial]) -> dict[str, Trial]:
    named: dict[str, Trial] = {}
    for trial in trials:
        other = named.get(_name(trial), trial)
        if other.record.started_at != trial.record.started_at:
            places = " and ".join(shown(one.folder.parent) for one in (other, trial))
            raise ConfigError(f"{places}: are different jobs with one name; rename one of them")
        named[_name(trial)] = trial
    return named


def _essence(trial: Trial) -> Iterator[tuple[str, Path]]:
    for pattern in _ESSENCE:
        for path in sorted(trial.folder.glob(pattern)):
            yield f"{_name(trial)}/{path.relative_to(trial.folder).as_posix()}", path


def _row(trial: Trial) -> Row:
    record, tokens, assessment = trial.record, trial.record.tokens, trial.assessment
    row: Row = {
        "job": trial.folder.parent.name,
        **record.model_dump(include={"benchmark", "task", "variant", "attempt"}),
        "agent": record.agent.name,
        "agent_version": record.agent.version,
        "model": record.agent.model,
        "effort": record.agent.effort,
        "outcome": record.outcome,
        "reward": record.reward,
        "score": trial.score,
        "score_std": assessment.total and assessment.total.spread,
        "reviews": len(assessment.reviews),
        "failed_reviews": len(assessment.failed_reviews),
        "tokens.input": tokens and tokens.input,
        "tokens.cached": tokens and tokens.cached,
        "tokens.output": tokens and tokens.output,
        "cost_usd": record.cost_usd,
        "review_cost_usd": assessment.cost_usd,
        "started_at": record.started_at.isoformat(),
        "duration_sec": record.duration_sec,
        "error_kind": record.error and record.error.kind,
        "error": record.error and record.error.message,
        "marks": ",".join(record.marks) or None,
        "sandbox": record.sandbox,
        "fingerprint.task": record.fingerprints.task,
        "fingerprint.configuration": record.fingerprints.configuration,
        "fingerprint.review": assessment.fingerprint,
        "trial_dir": _name(trial),
    }
    for name, maximum in assessment.maxima.items():
        score = assessment.dimensions.get(name)
        row[f"score.{name}"], row[f"max.{name}"] = score and score.mean, maximum
        row[f"std.{name}"], row[f"reasoning.{name}"] = score and score.spread, score and score.reasoning
    return row


def _tables(rows: Sequence[Row]) -> dict[str, bytes]:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    full, table = [{column: row.get(column) for column in columns} for row in rows], io.StringIO()
    csv.writer(table).writerows(map(_cell, cells) for cells in [columns, *(row.values() for row in full)])
    return {
        # Excel reads a file as UTF-8 only if it starts with the byte order mark.
        CSV: table.getvalue().encode("utf-8-sig"),
        JSON_LINES: "".join(json.dumps(row) + "\n" for row in full).encode(),
    }


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    text = f"{text[:_LONGEST_CELL]} [cut]" if len(text) > _LONGEST_CELL else text
    return f"'{text}" if _FORMULA_OR_NUMBER.match(text) else text


def _is_free(folder: Path, name: str, checksums: Sequence[str]) -> bool:
    path, parents = folder / name, [folder / parent for parent in Path(name).parents[:-1]]
    if any(part.is_symlink() for part in (path, *parents)) or any(parent.is_file() for parent in parents):
        return False
    return not path.exists() or (path.is_file() and _checksum(path) in checksums)


def _checksum(source: Path | bytes) -> str:
    return hashlib.sha256(source.read_bytes() if isinstance(source, Path) else source).hexdigest()


def _read_manifest(folder: Path) -> dict[str, list[str]]:
    if folder.is_file():
        raise ConfigError(f"{shown(folder)}: is a file; give --to a folder")
    path = folder / MANIFEST
    try:
        return dict(json.loads(path.read_bytes())["files"]) if path.exists() else {}
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{shown(path)}: is damaged; export to another folder") from None


def _write_manifest(folder: Path, files: dict[str, list[str]]) -> None:
    write_atomically(folder / MANIFEST, json.dumps({"files": files}, indent=1, sort_keys=True) + "\n")
