"""The cost of a total is the sum of what `genai-prices` gives for each call."""

import random
from datetime import UTC, datetime

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelPrice, TieredPrices, TimeOfDateConstraint

from bagtag import names, query
from bagtag.analysis import calls
from bagtag.analysis.calls import Tokens, billed
from bagtag.analysis.prices import Prices
from tests.query.stories import T0, Recording, ids

MODELS = [(provider, model) for provider in get_snapshot().providers for model in provider.models]


def cost(provider, model, tokens, tier=None, at=T0):
    attributes = {names.PROVIDER: provider, names.REQUEST_MODEL: model, names.SERVICE_TIER: tier}
    return Prices().total([billed(attributes, at, False, tokens)])


def expected(provider, model, tokens, tier=None, at=T0):
    usage = Usage(
        input_tokens=tokens.input,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        output_reasoning_tokens=tokens.reasoning,
    )
    options = {"genai_request_timestamp": datetime.fromtimestamp(at, UTC)}
    options["price_context"] = {"service_tier": tier} if tier else None
    return float(calc_price(usage, model, provider_id=provider, **options).total_price)


def test_every_priced_model_costs_what_the_library_says():
    chance, checked = random.Random(0), 0
    for provider, model in MODELS:
        size = chance.choice([1000, *calls.PRICE_STEPS]) + chance.choice([0, 1])
        tokens = Tokens(size, 900, chance.choice([0, 300]), chance.choice([0, 200]), chance.choice([0, 100]))
        call = (provider.id, model.id, tokens, chance.choice([None, "flex", "priority"]))
        at = T0 + chance.randrange(400 * 86400)
        if (dollars := cost(*call, at).dollars) is not None:
            assert dollars == pytest.approx(expected(*call, at), abs=1e-9), call
            checked += 1
    assert checked > len(MODELS) / 2


def test_price_classes_are_as_fine_as_the_price_list():
    for _, model in MODELS:
        conditional = [] if isinstance(model.prices, ModelPrice) else model.prices
        for each in [*conditional, *(model.price_variants or ())]:
            if isinstance(each.constraint, TimeOfDateConstraint):
                assert calls.PRICED_BY_TIME_OF_DAY in model.id
                assert {each.constraint.start_time.minute, each.constraint.end_time.minute} <= {0, 30}
        for prices in [each.prices for each in conditional] or [model.prices]:
            for price in vars(prices).values():
                if isinstance(price, TieredPrices):
                    assert {tier.start for tier in price.tiers} <= set(calls.PRICE_STEPS), model.id


@pytest.mark.parametrize(
    ("provider", "known_as", "model"),
    [
        ("azure.ai.openai", "azure", "gpt-4o"),
        ("x_ai", "x-ai", "grok-3"),
        ("gcp.gemini", "google", "gemini-2.5-pro"),
        ("aws.bedrock", "aws", "us.anthropic.claude-sonnet-4-20250514-v1:0"),
        (None, "openai", "gpt-5-2025-08-07"),
    ],
)
def test_the_conventions_names_for_providers_are_priced(provider, known_as, model):
    tokens = Tokens(1000, 100)
    assert cost(provider, model, tokens) == (pytest.approx(expected(known_as, model, tokens)), 0)


@pytest.mark.parametrize(
    ("provider", "model"), [("openai", "no-such-model"), ("ollama", "deepseek-r1"), ("openai", None)]
)
def test_no_price_is_none_and_not_zero(provider, model):
    assert cost(provider, model, Tokens(1000, 100)) == (None, 1)


def test_many_short_prompts_are_not_priced_as_one_long_one(tmp_path):
    r, sizes = Recording(), [100_000] * 10 + [300_000]
    run = r.span("invoke_agent a", 0, 99, request=ids("r", "u"))
    for i, size in enumerate(sizes):
        r.call("gemini-2.5-pro", i, i + 1, run, (size, 10), "gcp.gemini")
    r.call("gemini-2.5-pro", 20, 21, run, provider="gcp.gemini", attributes={names.FROM_CACHE: True})
    r.call("gemini-2.5-pro", 30, 31, run, provider="gcp.gemini")
    url = r.save(tmp_path / "spans.db")
    total = pytest.approx(sum(expected("google", "gemini-2.5-pro", Tokens(size, 10)) for size in sizes))
    [row], summary = query.usage("user", url=url), query.lookup("r", url=url).summary
    assert (row.cost, row.calls, row.unpriced_calls) == (total, 13, 1)
    assert (summary.cost, summary.unpriced_calls) == (total, 1)
