"""Prices and orders the totals of a back end."""

from dataclasses import dataclass

from bagtag.analysis.prices import Prices
from bagtag.query.model import Filters, UnsupportedError, UsageKey
from bagtag.query.reader import WITH_USAGE, Reader, UsageReader


@dataclass(slots=True)
class Usage:
    """One row of `bagtag usage`."""

    key: str | None
    """The tenant, user, session, agent, model, tool or day. `None` is for what has no such value."""
    requests: int
    failed: int
    """Requests that failed; by agent, model or tool, its runs or calls that did."""
    calls: int
    """Model calls; by tool, calls of the tool."""
    input_tokens: int
    output_tokens: int
    cost: float | None
    """In US dollars, for the calls that have a price. `None` if none has."""
    unpriced_calls: int
    p50: float | None
    """Seconds that a request took; by agent, model or tool, one of its runs or calls."""
    p95: float | None


def add_up(reader: Reader, by: UsageKey, filters: Filters) -> list[Usage]:
    """Days come in order, tools slowest first, and all else dearest first."""
    if not isinstance(reader, UsageReader):
        raise UnsupportedError(reader.where.partition(" (")[0], "add up usage", WITH_USAGE)
    prices = Prices()
    rows = []
    for key, requests, failed, calls, p50, p95, billed in reader.usage(by, filters):
        input_tokens = output_tokens = 0
        for _, _, tokens in billed:
            input_tokens += tokens.input
            output_tokens += tokens.output
        cost, unpriced = prices.total(billed)
        rows.append(
            Usage(key, requests, failed, calls, input_tokens, output_tokens, cost, unpriced, p50, p95)
        )
    rows.sort(key=lambda row: row.key or "")
    if by == "tool":
        rows.sort(key=lambda row: row.p95 or 0, reverse=True)
    elif by != "day":
        rows.sort(
            key=lambda row: (row.cost or 0, row.input_tokens + row.output_tokens, row.requests), reverse=True
        )
    return rows
