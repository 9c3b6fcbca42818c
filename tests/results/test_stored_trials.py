import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.errors import ConfigError
from pytest_nasde.results.records import AgentRecord, Tokens, TrialRecord
from pytest_nasde.results.store import Job, Trial
from pytest_nasde.results.summary import Summary
from tests.rig.bench import commit, git, write


def record(outcome="passed", task="t", **fields):
    about = {"benchmark": "b", "variant": "v", "attempt": 1, "started_at": datetime.now(UTC)}
    return TrialRecord(task=task, outcome=outcome, agent=AgentRecord(name="nop"), **about, **fields)


@given(st.integers(1, 9), st.integers(0, 9), st.integers(0, 9))
def test_errors_lower_only_the_bound(passed, failed, errors):
    summary = Summary([record()] * passed + [record("failed")] * failed + [record("error")] * errors)
    assert (summary.pass_rate, summary.errors) == (passed / (passed + failed), errors)
    assert summary.lower_bound == passed / (passed + failed + errors)


def test_errors_alone_give_no_figures():
    summary = Summary([record("error")])
    assert [summary.pass_rate, summary.mean_agent_sec, summary.tokens, summary.cost_usd] == [None] * 4


def test_consistency_needs_two_verdicts():
    tries = {"same": ["failed", "failed", "error"], "mixed": ["passed", "failed"], "one": ["passed", "error"]}
    assert Summary([record(outcome, task) for task in tries for outcome in tries[task]]).consistency == (1, 2)


def test_errors_count_in_cost_and_one_unknown_price_makes_it_unknown():
    paid = [record(outcome, tokens=Tokens(input=5), cost_usd=0.1) for outcome in ("passed", "error")]
    summary = Summary([*paid, record("error")])
    assert (summary.cost_usd, summary.tokens.input) == (0.2, 10)
    assert Summary([*paid, record(tokens=Tokens(input=1))]).cost_usd is None


def test_a_reward_key_is_averaged_over_the_trials_that_report_it():
    records = [record(rewards={"a": 1, "b": 0.5}), record(rewards={"a": 0}), record("error", rewards={"a": 0})]
    assert Summary(records).reward_means == {"a": (0.5, 2), "b": (0.5, 1)}


def test_a_job_gives_back_its_finished_trials(tmp_path):
    job = Job(tmp_path)
    trial = Trial(job.trial_folder("Café", "v", 1), record(task="Café", reward=0.1, metadata={"a": ["\0"]}))
    trial.save()
    job.trial_folder("unfinished", "v", 1).mkdir()
    assert job.trials() == [trial]


@pytest.mark.parametrize(
    ("content", "said"), [('{"format_version": 99}', "upgrade"), ("{", "not a trial"), ("[]", "not a trial")]
)
def test_a_foreign_record_is_refused(tmp_path, content, said):
    with pytest.raises(ConfigError, match=said):
        Trial.load(write(tmp_path, {"result.json": content}))


@given(st.sets(st.tuples(st.text("a_-./ é", min_size=1, max_size=70), st.text("a_-", min_size=1, max_size=3))))
def test_trial_folders_are_distinct_and_safe_in_a_shell(pairs):
    names = {str(Job(Path()).trial_folder(task, variant, 1)) for task, variant in pairs}
    assert len(names) == len(pairs)
    assert all(re.fullmatch(r"[a-z0-9][\w.-]+", name, re.ASCII) for name in names)


@pytest.mark.parametrize("home", ["new", ".", "src/jobs"])
def test_a_job_hides_itself_from_git_and_nothing_else(tmp_path, home):
    commit(tmp_path, {".gitignore": "*.pyc\n"})
    write(tmp_path, {"src/jobs/mail.py": ""})
    Job(tmp_path / home / "job").create()
    assert git(tmp_path, "status", "--short", "--untracked-files=all") == "?? src/jobs/mail.py"
