import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.comparison.breakdown import groups_by, reliability
from pytest_nasde.comparison.gate import Rules, compare
from pytest_nasde.comparison.permutation import _random_subset_sums, significance
from tests.comparison.simulation import KINDS, comparisons, lowered, observation, rates

OUTCOMES = {"1": "passed", "0": "failed", "E": "error"}


def arm(*tasks, **fields):
    """Each task is a string of its attempts."""
    return [observation(f"t{n}", OUTCOMES[mark], **fields) for n, marks in enumerate(tasks) for mark in marks]


def scored(*tasks, **fields):
    return [observation(f"t{n}", scores={"d": value}, **fields) for n, values in enumerate(tasks) for value in values]


def gate(baseline, candidate, **rules):
    return compare("a", baseline, "b", candidate, Rules(**rules))


values = st.lists(st.integers(0, 4).map(float), min_size=1, max_size=3)


@given(st.lists(st.tuples(values, values), min_size=1, max_size=2))
def test_the_p_value_is_the_share_of_deals_that_are_as_bad(tasks):
    def differences(before, after):
        pooled = before + after
        for chosen in itertools.combinations(pooled, len(after)):
            yield np.mean(chosen) - (sum(pooled) - sum(chosen)) / len(before)

    observed = sum(np.mean(after) - np.mean(before) for before, after in tasks)
    deals = [sum(deal) for deal in itertools.product(*(differences(*task) for task in tasks))]
    found = significance([tuple(np.array(own)[:, None] for own in task) for task in tasks])
    assert found.lower[0] == pytest.approx(np.mean([deal <= observed + 1e-9 for deal in deals]))


def test_random_deals_draw_the_right_number_of_trials_evenly():
    taken = _random_subset_sums(np.eye(100), 30, np.random.default_rng(1))
    assert set(taken.sum(axis=1)) == {30}
    assert np.abs(taken.mean(axis=0) - 0.3).max() < 0.03


@pytest.mark.parametrize("kind", KINDS)
def test_equal_variants_seldom_alarm_and_intervals_cover(kind):
    found = rates(kind, tasks=6, attempts=2, runs=200)
    error = 3 * math.sqrt(0.05 * 0.95 / 200)
    assert found.alarms <= 0.05 + error
    assert found.coverage >= 0.95 - error


def test_a_drop_in_one_dimension_is_caught():
    assert rates("normal", tasks=8, attempts=3, runs=200, drop=0.1).alarms >= 0.88


def test_the_smallest_drop_and_the_attempts_needed_hold():
    findings = [lowered(result, "normal") for result, _ in comparisons("normal", 6, 2, 30)]
    drop = float(np.median([finding.smallest_drop for finding in findings]))
    attempts = int(np.median([finding.attempts_needed for finding in findings]))
    assert 0.68 <= rates("normal", 6, 2, 150, drop).alarms <= 0.92
    assert rates("normal", 6, attempts, 150, 0.1).alarms >= 0.72


def test_tasks_weigh_equally():
    finding = gate(arm("1" * 9, "0"), arm("1", "1" * 9)).findings[0]
    assert (finding.baseline, finding.candidate) == (0.5, 1)


def test_the_same_records_give_the_same_verdict():
    first, second = (next(comparisons("normal", 8, 3, 1))[0].findings for _ in range(2))
    assert first == second


def test_tolerance_forgives_a_small_real_drop():
    before, after = scored(*[(0.9, 0.91)] * 4), scored(*[(0.86, 0.87)] * 4)
    assert [finding.metric.name for finding in gate(before, after).regressions] == ["score", "d"]
    within = gate(before, after, tolerance=0.05)
    assert (within.passed, within.verdict) == (True, "worse")
    assert (gate(after, before).passed, gate(after, before).verdict) == (True, "better")


def test_cost_is_compared_but_never_gated():
    result = gate(arm(*["11"] * 4, cost_usd=1), arm(*["11"] * 4, cost_usd=2))
    assert result.passed
    assert [(f.metric.name, f.verdict, f.difference) for f in result.findings][1:] == [("cost", "worse", 1)]


def test_all_passes_is_not_certainty():
    finding = gate(arm(*["11"] * 4), arm(*["11"] * 4)).findings[0]
    assert finding.interval[0] < -0.2
    assert finding.smallest_drop > 0.4


def test_too_few_trials_cannot_pass():
    result = gate(arm("1", "1", "1"), arm("1", "1", "1"))
    assert (result.passed, result.verdict) == (False, "can't tell")
    assert "it takes 2 attempts" in result.doubts[0]


def test_errors_fail_the_gate_only_if_they_could_change_it():
    baseline = arm(*["111"] * 6)
    assert gate(baseline, arm("11E", *["111"] * 5)).passed
    many = gate(baseline, arm(*["1EE"] * 6))
    assert (many.passed, many.regressions, many.errors) == (False, [], (0, 12))
    assert "could hide a drop in pass rate" in many.doubts[0]
    assert not gate(arm(*["0EE"] * 6), arm(*["000"] * 6)).passed
    assert not gate(baseline, arm(*["EEE"] * 6)).passed


def test_missing_reviews_cannot_hide_a_drop():
    baseline = scored(*[(0.9, 0.8, 0.85)] * 6)
    candidate = scored(*[(0.85,)] * 6) + arm(*["11"] * 6, lacks_reviews=True, maxima={"d": 1})
    assert "could hide a drop in score, d" in gate(baseline, candidate).doubts[0]


def test_what_changed_since_the_baseline_fails_it_and_what_is_new_is_listed():
    baseline = scored(*[(0.5, 0.6)] * 4, task_fingerprint="old")
    with_new_task = gate(baseline, scored(*[(0.5, 0.6)] * 5, task_fingerprint="old"))
    assert (with_new_task.passed, with_new_task.left_out) == (True, ["not in the baseline: t4"])

    edited = [own.model_copy(update={"task_fingerprint": "new"}) if own.task == "t0" else own for own in baseline]
    result = gate(baseline, edited)
    assert (result.passed, result.findings[0].tasks) == (False, 3)
    assert "changed since the baseline ran: t0" in result.doubts[0]

    for change in (
        {"review_fingerprint": "other"},
        {"review_fingerprint": "other", "scores": {"e": 1}, "maxima": {"e": 1}},
    ):
        result = gate(baseline, [own.model_copy(update=change) for own in baseline])
        assert [finding.metric.name for finding in result.findings] == ["pass rate"]
        assert "had another rubric or reviewer" in result.doubts[0]


def test_a_dimension_scored_by_checks_survives_a_new_rubric():
    baseline, candidate = (scored(*[(1, 1)] * 4, checked=["d"], review_fingerprint=name) for name in "ab")
    assert "d" in [finding.metric.name for finding in gate(baseline, candidate).findings]


def test_pass_at_k_and_pass_to_the_k():
    found = reliability(arm("1100", "1111E"), 2)
    assert (found.any_passes, found.all_pass) == pytest.approx(((5 / 6 + 1) / 2, (1 / 6 + 1) / 2))


def test_a_breakdown_by_metadata():
    candidate = [own.model_copy(update={"metadata": {"tags": ["all", own.task]}}) for own in arm("11", "00")]
    groups = groups_by("tags", gate(arm("11", "10"), candidate).pairs)
    assert [(g.value, g.pass_rate) for g in groups] == [("all", (0.75, 0.5)), ("t0", (1, 1)), ("t1", (0.5, 0))]
