"""What model calls cost."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal

from pytest_nasde.benchmark.project import Price
from pytest_nasde.results.records import ModelCall, Tokens

# Below every provider's threshold for long prompts.
_ORDINARY_REQUEST = 100_000
_RELEASE = re.compile(r"(?:[-@]\d{8}|-\d{4}-\d\d-\d\d)?(?:\[\w+\])?$")


def price(call: ModelCall, overrides: Mapping[str, Price], *, asked_for: str = "") -> float | None:
    """None if the model's price is unknown, or if the counts contradict each other.

    A router may answer under a name of its own. The user's price for the name that was `asked_for` then stands in.
    """
    if call.tokens.cached + call.tokens.cache_write > call.tokens.input:
        return None
    if override := _override(call.model, overrides):
        return at_rates(call.tokens, override)
    listed = _listed_price(call, call.model.rpartition("/")[2])
    if listed is None and (override := _override(asked_for, overrides)):
        return at_rates(call.tokens, override)
    if listed is None and call.asked_for:
        return price(call.model_copy(update={"model": call.asked_for, "asked_for": None}), overrides)
    return listed


def total_cost(costs: Iterable[float | None]) -> float | None:
    """None if there is nothing to add, or if any part is unknown: a partial sum would pass for the whole."""
    listed = list(costs)
    if not listed or None in listed:
        return None
    return round(math.fsum(cost or 0 for cost in listed), 12)


def _override(model: str, overrides: Mapping[str, Price]) -> Price | None:
    bare = model.rpartition("/")[2]
    # Users write the alias that they asked for, and the API answers with its dated release.
    names = (model, bare, _RELEASE.sub("", model), _RELEASE.sub("", bare))
    return next((overrides[name] for name in names if name in overrides), None)


def at_rates(tokens: Tokens, rates: Price) -> float:
    for_an_hour = rates.cache_write_1h_per_1m
    parts = (
        (tokens.input - tokens.cached - tokens.cache_write, rates.input_per_1m),
        (tokens.cached, rates.cached_input_per_1m),
        (tokens.cache_write - tokens.cache_write_1h, rates.cache_write_per_1m),
        (tokens.cache_write_1h, rates.cache_write_per_1m if for_an_hour is None else for_an_hour),
        (tokens.output, rates.output_per_1m),
    )
    return float(
        sum(count * Decimal(repr(rates.input_per_1m if rate is None else rate)) for count, rate in parts) / 10**6
    )


def _listed_price(call: ModelCall, model: str) -> float | None:
    from genai_prices import Usage, calc_price

    tokens = call.tokens
    # A sum of requests must not be billed as one long prompt, so a share of it is priced and scaled up.
    shares = 2 ** (tokens.input // _ORDINARY_REQUEST).bit_length() if call.is_sum else 1
    counts = {
        "input_tokens": tokens.input,
        "cache_read_tokens": tokens.cached,
        "cache_write_tokens": tokens.cache_write,
        "cache_write_1h_tokens": tokens.cache_write_1h,
        "output_tokens": tokens.output,
        "web_searches": tokens.web_searches,
    }
    usage = Usage(**{key: Decimal(count) / shares for key, count in counts.items() if count})
    provider = "aws" if "anthropic." in model else "openai" if model.startswith("text-embedding-") else None
    with suppress(LookupError, ValueError):
        return float(calc_price(usage, model, provider_id=provider).total_price * shares)
    return None
