import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_nasde.benchmark.project import Price
from pytest_nasde.results.pricing import price, total_cost
from pytest_nasde.results.records import ModelCall, Tokens

SONNET = "claude-sonnet-4-5"
LISTED = Price(
    input_per_1m=3, output_per_1m=15, cached_input_per_1m=0.3, cache_write_per_1m=3.75, cache_write_1h_per_1m=6
)
COUNT = st.integers(0, 40_000)


def cost(model, overrides=None, is_sum=False, **tokens):
    return price(ModelCall(model=model, tokens=Tokens(**tokens), is_sum=is_sum), overrides or {})


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (f"anthropic/{SONNET}", 0.3),
        (f"{SONNET}@20250929", 0.3),
        (f"global.anthropic.{SONNET}-20250929-v1:0", 0.3),
        (f"us.anthropic.{SONNET}-20250929-v1:0", 0.33),
        ("sonnet", None),
        ("our-own-model", None),
    ],
)
def test_each_providers_name_gets_its_own_price(model, expected):
    assert cost(model, input=100_000) == expected


def test_only_a_single_long_request_pays_the_long_prompt_rate():
    assert cost(SONNET, input=1_000_000) == 6
    assert cost(SONNET, is_sum=True, input=1_000_000) == 3


@given(COUNT, COUNT, COUNT, COUNT, COUNT)
def test_each_token_is_charged_once_at_its_own_rate(fresh, cached, short, hour, output):
    tokens = {"cached": cached, "cache_write": short + hour, "cache_write_1h": hour, "output": output}
    tokens |= {"input": fresh + cached + short + hour, "reasoning": output // 2}
    expected = pytest.approx((3 * fresh + 0.3 * cached + 3.75 * short + 6 * hour + 15 * output) / 1e6)
    assert cost(SONNET, **tokens) == expected
    assert cost("mine", {"mine": LISTED}, **tokens) == expected


@pytest.mark.parametrize("model", [SONNET, f"gateway/{SONNET}", f"{SONNET}-20250929", f"{SONNET}@20250929[1m]"])
def test_an_override_covers_the_releases_of_its_model(model):
    assert cost(model, {SONNET: Price(input_per_1m=1, output_per_1m=0)}, input=10**6, cached=9, output=9) == 1


def test_an_override_does_not_cover_a_later_model():
    assert cost(SONNET, {"claude-sonnet-4": Price(input_per_1m=0, output_per_1m=0)}, input=100_000) == 0.3


def test_contradictory_counts_have_no_price():
    assert cost("mine", {"mine": LISTED}, input=1, cached=5) is None


def test_a_total_is_exact_or_unknown():
    assert [total_cost(costs) for costs in ([0.1, 0.2], [0.1, None], [], [0.0])] == [0.3, None, None, 0]


def test_an_embedding_has_a_price():
    assert price(ModelCall(model="text-embedding-3-large", tokens=Tokens(input=300_000)), {}) == pytest.approx(0.039)
