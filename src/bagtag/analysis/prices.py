"""What model calls cost, by the prices that the `genai-prices` package ships. Nothing is downloaded."""

from collections.abc import Iterable
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import NamedTuple

from bagtag.analysis.calls import Billed, PriceClass

_PROVIDER_IDS = {
    "azure.ai.openai": "azure",
    "azure.ai.inference": "azure",
    "gcp.gen_ai": "google",
    "x_ai": "x-ai",
}
"""The conventions' names for providers that `genai-prices` does not know, or takes for another."""


class Cost(NamedTuple):
    dollars: float | None
    """For the calls that have a price. `None` if none has."""
    unpriced_calls: int


class Rates(NamedTuple):
    """Dollars for one call, and for one token of each kind."""

    call: float
    input: float
    output: float
    cache_read: float
    cache_write: float
    reasoning: float


KnownRates = dict[PriceClass, Rates | None]

known_rates: ContextVar[KnownRates | None] = ContextVar("known_rates", default=None)
"""Set by the command line, which keeps rates from one command to the next."""


class Prices:
    """Prices many totals quickly, by looking each price class up once.

    `genai_prices.calc_price` cannot be given a total: it would take the sum of many short prompts for
    one long prompt, which costs more.
    """

    def __init__(self) -> None:
        known = known_rates.get()
        self._rates = {} if known is None else known

    def rates(self, price_class: PriceClass | None) -> Rates | None:
        if price_class is None:
            return None
        if price_class not in self._rates:
            self._rates[price_class] = _look_up(price_class)
        return self._rates[price_class]

    def total(self, bill: Iterable[Billed]) -> Cost:
        dollars, unpriced = None, 0
        for price_class, calls, (used_in, used_out, cache_read, cache_write, reasoning) in bill:
            rates = self.rates(price_class)
            if rates is None:
                unpriced += calls
                continue
            amount = calls * rates.call + used_in * rates.input + used_out * rates.output
            # These are parts of the input and the output, and have a rate of their own in place of that one.
            if cache_read or cache_write:
                amount += cache_read * rates.cache_read + cache_write * rates.cache_write
                amount -= min(cache_read + cache_write, used_in) * rates.input
            if reasoning:
                amount += reasoning * rates.reasoning - min(reasoning, used_out) * rates.output
            dollars = amount if dollars is None else dollars + amount
        # Rounding hides the last digits, which depend on the order of the additions.
        return Cost(None if dollars is None else round(dollars, 10), unpriced)


def _look_up(price_class: PriceClass) -> Rates | None:
    if not price_class.model:
        return None
    # This import takes longer than a whole lookup, and most lookups need no price.
    from genai_prices import Usage, calc_price
    from genai_prices.types import TieredPrices

    provider, tier = price_class.provider.lower(), price_class.service_tier.lower()
    try:
        prices = calc_price(
            Usage(),
            price_class.model.removeprefix("models/"),
            provider_id=_PROVIDER_IDS.get(provider, provider) or None,
            genai_request_timestamp=datetime.fromtimestamp(price_class.time, UTC),
            price_context={"processing": tier} if tier == "batch" else {"service_tier": tier},
        ).model_price
    except (LookupError, ValueError):
        return None
    if prices.input_mtok is None and prices.output_mtok is None:
        return None

    def rate(name: str, otherwise: float = 0, per: int = 1_000_000) -> float:
        price = getattr(prices, name)
        if isinstance(price, TieredPrices):
            reached = [tier.price for tier in price.tiers if tier.start <= price_class.step]
            price = reached[-1] if reached else price.base
        return otherwise if price is None else float(price) / per

    input_rate, output_rate = rate("input_mtok"), rate("output_mtok")
    return Rates(
        call=rate("requests_kcount", per=1000),
        input=input_rate,
        output=output_rate,
        cache_read=rate("cache_read_mtok", otherwise=input_rate),
        cache_write=rate("cache_write_mtok", otherwise=input_rate),
        reasoning=rate("output_reasoning_mtok", otherwise=output_rate),
    )
