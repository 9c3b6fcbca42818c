import csv
import json

import pytest

from pytest_nasde.errors import ConfigError
from pytest_nasde.reports.export import export
from pytest_nasde.results.records import Failure
from pytest_nasde.results.store import Job
from tests.reports.stored import review, store
from tests.rig.bench import Bench, write


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "jobs" / "first")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def tables(out):
    with (out / "trials.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return rows, [json.loads(line) for line in (out / "trials.jsonl").read_text().splitlines()]


def test_the_command_copies_the_essence_and_leaves_the_unknown_empty(job, out, tmp_path):
    trial = store(job, "a", outcome="failed", reward=0)
    review(trial, "rubric", "clarity", 4, 8)
    write(trial.folder, {"agent/stdout.txt": "noise"})
    store(job, "b", outcome="error", reward=None, error=Failure(kind="build", message="no image"))
    bench = Bench(tmp_path / "bench")
    assert bench.nasde("export", job.folder).code == 4
    assert bench.nasde("export", job.folder, job.folder, "--to", out).code == 0

    rows, lines = tables(out)
    columns = ("reward", "score.clarity", "cost_usd", "tokens.input")
    assert [[row[name] for name in columns] for row in rows] == [["0.0", "6.0", "", ""], ["", "", "", ""]]
    assert [[line[name] for name in columns] for line in lines] == [[0, 6, None, None], [None] * 4]
    copy = Job(out / "first").trials()[0]
    assert (copy.patch, copy.instruction, copy.score) == ("+done\n", "Do it.", pytest.approx(0.6))
    assert not (copy.folder / "agent/stdout.txt").exists()


def test_text_stays_text_in_a_spreadsheet(job, out):
    guarded, plain = ["=cmd()", " +1", "-x", "@a", "\n=1", "007", "1-2"], ['zażółć, "gęślą"\njaźń', "3 ways"]
    for number, text in enumerate(guarded + plain):
        review(store(job, f"t{number}"), "rubric", "clarity", 1, reasoning=text)
    export(job.trials(), out)
    rows, lines = tables(out)
    assert [row["reasoning.clarity"] for row in rows] == [f"'{text}" for text in guarded] + plain
    assert [line["reasoning.clarity"] for line in lines] == guarded + plain
    assert (out / "trials.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_later_exports_add_jobs_and_refresh_scores(job, out, tmp_path):
    trial = store(job)
    export(job.trials(), out)
    review(trial, "rubric", "clarity", 7)
    export(job.trials(), out)
    export([store(Job(tmp_path / "second"))], out)
    assert [(line["job"], line["score"]) for line in tables(out)[1]] == [("first", 0.7), ("second", None)]
    with pytest.raises(ConfigError, match="different jobs with one name"):
        export([store(Job(tmp_path / "elsewhere" / "first"))], out)


@pytest.mark.parametrize("exported_before", [False, True])
def test_a_file_that_is_not_ours_stops_the_export(job, out, exported_before):
    if exported_before:
        export([store(job, "a")], out)
    write(out, {"trials.csv": "mine"})
    with pytest.raises(ConfigError, match=r"would overwrite trials\.csv"):
        export([store(job, "b")], out)
    assert (out / "trials.csv").read_text() == "mine"
    assert not list(out.glob("first/b*"))
