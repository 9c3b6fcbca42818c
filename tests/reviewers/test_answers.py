"""How an answer is asked for and read, with the real SDK against the scripted model."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.reviewers import brief
from pytest_nasde.reviewers.answers import parsed
from tests.reviewers.rubric import add_rubric, verdict
from tests.rig.bench import KEY, Bench
from tests.rig.model import Say, ScriptedModel
from tests.rig.parts import require_sandbox

GOOD = json.dumps(verdict(clarity=5, scope=15))
REFUSED = {"type": "refusal", "category": "reasoning_extraction", "explanation": "Not that."}
REPLIES = {
    "fenced": [Say(f"Here it is:\n```json\n{GOOD}\n```\nAnything else?")],
    "stored-names": [Say(GOOD.replace("explanation", "reasoning"))],
    "prose": [Say("Fine."), Say("Fine, I said."), Say(f"Fine, by {KEY} \ud800.")],
    "refused": [Say("", "refusal", stop_details=REFUSED)],
    "thinks": [Say("", "max_tokens", then_thinks=True), Say("So", "max_tokens", then_thinks=True), Say(GOOD)],
    "rerouted": [Say(GOOD, model="claude-sonnet-4-6")],
    "renamed": [Say(GOOD, model="house-model")],
}
CHECK_REPLIES = {
    "check-fenced": [Say('```\n{"explanation": "It is.", "answer": "yes"}\n```')],
    "check-prose": [Say("Probably.")] * 3,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    require_sandbox("local")
    bench = Bench(tmp_path_factory.mktemp("answers") / "bench")
    bench.write({"pricing.toml": {"models": {"claude-opus-5-5": {"input_per_1m": 1000, "output_per_1m": 0}}}})
    with ScriptedModel() as model:
        bench.env = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}
        for name, replies in (REPLIES | CHECK_REPLIES).items():
            model.script(*replies, when=f"<{name}>")
            if name in REPLIES:
                bench.task(name)
                add_rubric(bench, name, f"<{name}>")
            else:
                bench.task(name, nasde={"check": [{"type": "llm", "prompt": f"<{name}>"}]})
        result = bench.play("touch done", "--nasde-eval-repetitions=1")
    return {trial.record.task: trial for trial in result.trials}, result.output, model.requests


def test_the_prompt_holds_the_format_and_asks_for_no_reasoning(run):
    for request in run[2]:
        assert json.dumps(request.body["output_config"]["format"]["schema"]) in request.opening
        assert "reasoning" not in json.dumps(request.body).lower()


@pytest.mark.parametrize("name", ["fenced", "stored-names", "thinks"])
def test_a_usable_answer_is_scored(run, name):
    [review] = run[0][name].reviews
    assert (run[0][name].score, review.scores["scope"].reasoning, review.answer) == (0.5, "On scope.", "")
    assert len(review.calls) == len(REPLIES[name])


def test_the_text_of_a_failed_answer_is_kept(run):
    assert run[0]["prose"].reviews[0].answer == "Fine, by [REDACTED] ?."
    assert "the reviewer wrote: Probably." in run[0]["check-prose"].record.checks[0].detail
    assert run[0]["check-fenced"].record.checks[0].detail == "yes: It is."


def test_a_refusal_shows_its_category(run):
    assert "(refused__arm__1): the model refused (category: reasoning_extraction): Not that." in run[1]


def test_the_model_that_answered_is_priced(run):
    calls = [run[0][name].reviews[0].calls[0] for name in ("rerouted", "renamed")]
    assert [(call.model, call.cost_usd) for call in calls] == [("claude-sonnet-4-6", 0.00201), ("house-model", 1)]


def test_another_models_scores_are_not_pooled_but_a_name_of_the_users_is_no_other_model(run):
    assert (run[0]["rerouted"].score, run[0]["renamed"].score) == (None, 0.5)
    assert "claude-sonnet-4-6 answered in the place of claude-opus-5-5" in run[0]["rerouted"].reviews[0].error.message


@pytest.mark.parametrize(
    ("old", "new", "stays"),
    [
        ("give a short explanation", "explain briefly", True),
        ("following the criteria", "strictly", False),
        ("not by its length", "by its length", False),
        ("120_000", "12_000", False),
    ],
)
def test_only_a_change_of_standard_changes_the_fingerprint(old, new, stays):
    source, edited = Path(brief.__file__).read_text(), {"__name__": brief.__name__}
    assert old in source
    exec(source.replace(old, new), edited)
    assert (edited["PROMPT_FINGERPRINT"] == "abc2bdceb0f3938f1cbd") == stays


TEXT = st.text('`{}"\\\n a')
PROSE = st.text("}\n a.")


@given(st.dictionaries(TEXT, TEXT | st.just('```json\n{"a": 1}\n```')), PROSE, PROSE, st.sampled_from([None, 2]))
def test_one_fenced_object_is_the_answer_and_two_are_none(data, before, after, indent):
    fenced = f"{before}\n```json\r\n{json.dumps(data, indent=indent)}\r\n```\n{after}"
    assert parsed(fenced) == data
    assert parsed(fenced + fenced) is None
