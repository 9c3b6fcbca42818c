"""Which trials a budget lets start, and how far a run can get past it."""

import threading
import time
from collections import Counter

import pytest

from pytest_nasde import Session, verdict_of
from pytest_nasde.results.records import ModelCall, Tokens
from pytest_nasde.results.store import Job
from pytest_nasde.trial.status import LIMIT, STATUS, Status, over_budget, spending
from tests.agents import test_claude
from tests.reviewers.rubric import add_rubric, answer
from tests.rig.bench import KEY, own_run
from tests.rig.model import Say, Shell, Usage

# Its task's instruction holds the dollars that it spends, which a variant's FACTOR multiplies.
SPENDER = """
    import os, time
    from pytest_nasde.agents.base import AgentRun, BaseAgent
    from pytest_nasde.agents.trajectory import Step, Trajectory
    from pytest_nasde.results.records import ModelCall, Tokens

    class Spender(BaseAgent):
        def run(self, session):
            root, env = session.task.project.root, session.plan.env
            dollars = float(session.task.instruction) * float(env.get("FACTOR", 1))
            with open(root / "log", "a") as log:
                log.write("(")
            deadline = time.monotonic() + 20
            while (root / "log").read_text().count("(") < int(env.get("MEET", 0)) and time.monotonic() < deadline:
                time.sleep(0.01)
            call = ModelCall(model="spender", tokens=Tokens(input=round(dollars * 1e6)))
            session.report_spending([call])
            if env.get("DIES") == str(session.attempt):
                os.kill(os.getpid(), 9)
            session.exec("touch done")
            with open(root / "log", "a") as log:
                log.write(")")
            return AgentRun(Trajectory([Step(message="Spent.", call=call)]))
"""
ASKS_UNTIL_TOLD_TO_STOP = """
    import json, os, urllib.request as web

    body = {"model": "claude-sonnet-4-6", "max_tokens": 9, "messages": [{"role": "user", "content": "And now?"}]}
    headers = {"x-api-key": os.environ["ANTHROPIC_API_KEY"], "content-type": "application/json"}
    request = web.Request(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", json.dumps(body).encode(), headers)
    while b"Stop." not in web.urlopen(request).read():
        pass
"""


@pytest.fixture
def shop(bench):
    prices = {"models": {"spender": {"input_per_1m": 1, "output_per_1m": 1}}}
    bench.write({"spender.py": SPENDER, "pricing.toml": prices, "log": ""})
    bench.task("a", instruction="1")
    spender(bench, "arm")
    return bench


def spender(bench, name, model="spender", **env):
    bench.variant(name, agent="spender:Spender", model=model, env={key: str(value) for key, value in env.items()})


def run(bench, variants="arm", workers=1, **options):
    bench.write({"log": ""})
    return Session(bench.root, variants.split(","), **options).run(workers=workers)


def ran(verdict):
    return Counter(trial.record.variant for trial in verdict.trials)


def test_a_first_trial_that_uses_the_budget_up_runs_alone(shop):
    verdict = run(shop, workers=8, attempts=8, max_cost=1.5)
    assert (ran(verdict), len(verdict.missing), verdict.passed) == ({"arm": 1}, 7, False)
    assert "$1.50 has too little left for the next trial, at about $1.00; the run cost $1.00." in str(verdict)


def test_commands_that_report_no_cost_do_not_wait_for_each_other(bench):
    bench.task()
    bench.variant(command="sleep 1; touch done")
    first, second = (trial.record for trial in run(bench, workers=2, attempts=2, max_cost=1).trials)
    assert abs(first.started_at - second.started_at).total_seconds() < min(first.duration_sec, second.duration_sec)


def test_a_large_budget_starts_blind_trials_side_by_side(shop):
    spender(shop, "arm", MEET=4)
    assert run(shop, workers=4, attempts=4, max_cost=100).passed
    assert (shop.root / "log").read_text() == "(((())))"


def test_earlier_jobs_stand_in_until_this_run_knows_better(shop):
    run(shop)
    assert not run(shop, max_cost=0.9).trials
    spender(shop, "arm", FACTOR=0.1, MEET=2)
    # Two fit at the old price. The others wait for them, and then all fit at the new one.
    verdict = run(shop, workers=6, attempts=6, max_cost=2.5)
    assert (verdict.passed, len(verdict.trials), (shop.root / "log").read_text()[:3]) == (True, 6, "(()")
    spender(shop, "arm", model="another", FACTOR=0.01)
    assert run(shop, max_cost=0.05).passed


@pytest.mark.parametrize(("order", "workers"), [("cheap,dear", 1), ("dear,cheap", 5)])
def test_no_arm_gets_what_is_left(shop, order, workers):
    spender(shop, "cheap", model="small")
    spender(shop, "dear", FACTOR=3)
    verdict = run(shop, order, workers, attempts=6, max_cost=11.5)
    assert ran(verdict) == {"cheap": 2, "dear": 2}
    assert "the next task with each variant, at about $4.00" in str(verdict)


def test_free_trials_and_free_reuse_need_no_room(shop):
    spender(shop, "stored", FACTOR=50)
    run(shop, "stored", attempts=3)
    verdict = run(shop, "arm,stored,oracle", attempts=3, max_cost=2, reuse=True)
    assert ran(verdict) == {"arm": 2, "stored": 3, "oracle": 3}


def test_a_trial_that_is_declined_while_it_waits_does_not_start(shop):
    spender(shop, "arm", MEET=2)
    session = Session(shop.root, ["arm"], attempts=2, max_cost=1.5)

    def decline():
        while not ((shop.root / "log").read_text() and "waiting for room" in str(session.state.all(STATUS))):
            time.sleep(0.01)
        session.decline_rest()
        shop.write({"log": "(("})

    threading.Thread(target=decline, daemon=True).start()
    verdict = session.run(workers=2)
    assert (verdict.passed, len(verdict.trials), verdict.not_needed) == (True, 1, 1)


def test_a_killed_workers_share_is_freed_and_what_it_spent_counts(shop):
    spender(shop, "arm", DIES=1)
    result = shop.run("arm", "--nasde-attempts=5", "--nasde-max-cost=3.5", "-n2")
    assert sorted((trial.outcome, trial.record.cost_usd) for trial in result.trials) == [
        ("error", 1),
        ("passed", 1),
        ("passed", 1),
    ], result
    assert "the run cost $3.00." in result.output


def test_reviews_are_reserved_for_and_cut_at_the_margin(shop, model, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
    shop.configure(evaluation={"eval_repetitions": 1, "model": "claude-sonnet-4-6"})
    add_rubric(shop, "a")
    model.respond = lambda request: Say("No answer.", usage=Usage(input=150_000, output=0))
    (cut,) = run(shop, max_cost=1.3).trials
    assert (cut.outcome, cut.reviews[0].error.kind, len(model.requests)) == ("passed", "budget", 1)

    model.respond = lambda request: Say(answer(clarity=5, scope=15).text, usage=Usage(input=150_000, output=0))
    verdict = run(shop, attempts=3, max_cost=3, reuse=True)
    assert [trial.score for trial in verdict.trials] == [0.5, 0.5]
    assert "at about $1.45; the run cost $1.90." in str(verdict)


def test_calls_are_refused_at_the_margin_or_after_an_unknown_price(tmp_path):
    def call(cost, tokens=1):
        return ModelCall(model="some", tokens=Tokens(input=tokens), cost_usd=cost)

    with own_run() as state:
        status = Status(state, tmp_path)
        status.update("working", [call(11)])
        assert not over_budget(state)
        state.put(LIMIT, 10)
        assert str(over_budget(state)) == "the budget of $10.00 is spent"
        status.update("working", [call(10.9), call(None, tokens=0)])
        assert not over_budget(state)
        status.update("working", [call(None)])
        assert not over_budget(state)
        status.update("working", [call(None, tokens=10**6)])
        assert "some was used, whose price is unknown" in str(over_budget(state))
        assert Status(state, tmp_path).calls() == [call(None, tokens=10**6)]


def test_a_trial_of_1000_calls_writes_each_once(tmp_path):
    with own_run() as state:
        status, calls = Status(state, tmp_path), []
        for number in range(1000):
            calls.append(ModelCall(model="some", tokens=Tokens(input=number), cost_usd=0.5))
            status.update("working", calls)
        assert (spending(state)["cost_usd"], Status(state, tmp_path).calls()) == (500, calls)
        (journal,) = state.folder.glob("calls.*")
        assert len(journal.read_text().splitlines()) == 1000


def test_a_runaway_command_is_cut_counts_as_missing_and_runs_again(bench, model):
    bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    bench.task()
    bench.write({"app/ask.py": ASKS_UNTIL_TOLD_TO_STOP})
    bench.variant(command="touch done; python3 ask.py", api="anthropic", model="claude-sonnet-4-6")
    bench.variant("unmetered", command="touch done")
    model.respond = lambda request: Say("Go on.", usage=Usage(input=100_000, output=0))
    result = bench.run("arm", "--nasde-attempts=3", "--nasde-max-cost=2", "-n2")
    record = result.record
    assert (result.code, record.outcome, record.error.kind, record.discarded_tries) == (1, "error", "budget", []), (
        result
    )
    assert (len(model.requests), record.cost_usd) == (8, pytest.approx(2.4))
    assert "3 trials did not run to the end (the budget of $2.00 is spent)" in result.output

    model.respond = lambda request: Say("Stop.", usage=Usage(input=100_000, output=0))
    resumed = bench.run("arm,unmetered", "--nasde-attempts=3", "--nasde-max-cost=2", "--nasde-reuse")
    assert (resumed.code, len(resumed.trials), len(model.requests)) == (0, 6, 8 + 3), resumed
    assert verdict_of(map(Job, bench.root.glob("jobs/2*"))).passed


def test_claude_is_cut_without_the_gateway_too(bench, model):
    test_claude.TestClaude().prepare(bench, model, gateway=False)
    model.respond = lambda request: Shell("touch done; sleep 1", usage=Usage(input=100_000))
    record = bench.run("arm", "--nasde-max-cost=0.5", "--nasde-timeout=100").record
    assert (record.outcome, record.error.kind, record.marks, record.discarded_tries) == ("error", "budget", {}, [])
    assert (len(model.requests), record.tokens.input) == (2, 200_000)


def test_a_model_without_a_price_is_counted_at_a_high_one(bench, model):
    bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
    bench.task()
    bench.write({"app/ask.py": ASKS_UNTIL_TOLD_TO_STOP.replace("claude-sonnet-4-6", "house-model")})
    model.respond = lambda request: Say("Go on.", usage=Usage(input=50_000))
    error = bench.play("python3 ask.py", "--nasde-max-cost=2", api="anthropic").record.error
    assert (error.kind, len(model.requests)) == ("budget", 3)
    assert "house-model was used, whose price is unknown" in error.message


def test_money_that_is_promised_to_a_late_arm_is_not_given_to_the_next_heat(shop):
    for name in ("one", "two", "late"):
        spender(shop, name)
    run(shop, "one,two,late")
    slow = """
        import time, pytest

        @pytest.fixture(autouse=True)
        def slow(request):
            time.sleep(2 * ("late" in request.node.name))
    """
    shop.write({"conftest.py": slow})
    result = shop.run("one,two,late", "--nasde-attempts=4", "--nasde-max-cost=5.2", "-n2")
    assert sorted(trial.record.variant for trial in result.trials) == ["late", "one", "two"], result
