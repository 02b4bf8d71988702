"""The statements that add usage up in the server, and the totals that their rows make."""

from collections import defaultdict
from typing import Any, NamedTuple

from bagtag.analysis.calls import PRICE_STEPS, PRICED_BY_TIME_OF_DAY, Billed, PriceClass, Tokens
from bagtag.query.model import Totals, UsageKey

Row = dict[str, Any]

KEYS_OF_REQUESTS = {
    "tenant": "request_tenant",
    "user": "request_user",
    "session": "request_session",
    "day": "toString(toDate(fromUnixTimestamp64Micro(request_start, 'UTC')))",
}
"""The keys that a whole request has. The others belong to single spans, and are columns of `spans`."""


class _Measure(NamedTuple):
    """Conditions on a span, for a key that belongs to single spans."""

    counted_as_call: str
    timed: str


_MEASURES = {
    "agent": _Measure(counted_as_call="is_call", timed="run_outcome != ''"),
    "model": _Measure(counted_as_call="is_call", timed="is_call"),
    "tool": _Measure(counted_as_call="operation = 'execute_tool'", timed="operation = 'execute_tool'"),
}


def counts(by: UsageKey) -> str:
    """One row for each value of the key."""
    if by in KEYS_OF_REQUESTS:
        return f"""
            SELECT
                {KEYS_OF_REQUESTS[by]} AS key,
                count() AS request_count,
                countIf(outcome = 'failed') AS failure_count,
                sum(request_calls) AS call_count,
                count() AS time_count,
                quantilesExact(0.5, 0.95)(request_time) AS percentiles
            FROM requests GROUP BY key
        """
    counted_as_call, timed = _MEASURES[by]
    return f"""
        SELECT
            {by} AS key,
            uniqExact(request) AS request_count,
            countIf({timed} AND (failed OR run_outcome = 'failed')) AS failure_count,
            countIf({counted_as_call}) AS call_count,
            countIf({timed}) AS time_count,
            quantilesExactIf(0.5, 0.95)(ended - started, {timed}) AS percentiles
        FROM owned WHERE ({counted_as_call} OR {timed}) AND request IN (SELECT request FROM requests)
        GROUP BY key
    """


def bills(by: UsageKey) -> str:
    """One row for each value of the key and each class of price."""
    period = f"if(positionCaseInsensitive(model, '{PRICED_BY_TIME_OF_DAY}') > 0, 1800, 86400)"
    return f"""
        SELECT
            {KEYS_OF_REQUESTS.get(by, by)} AS key,
            has_usage, provider, model, tier,
            intDiv(started, {period} * 1000000) * {period} AS priced_at,
            arrayMax(arrayFilter(step -> step < input_tokens, {list(PRICE_STEPS)})) AS price_step,
            count() AS call_count,
            [{", ".join(f"sum({field}_tokens)" for field in Tokens._fields)}] AS tokens
        FROM owned INNER JOIN requests USING (request)
        WHERE is_call AND (has_usage OR NOT failed)
        GROUP BY key, has_usage, provider, model, tier, priced_at, price_step
    """


def totals(count_rows: list[Row], bill_rows: list[Row]) -> list[Totals]:
    billed = defaultdict(list)
    for row in bill_rows:
        billed[row["key"]].append(_billed(row))
    return [_totals(row, billed[row["key"]]) for row in count_rows]


def _totals(row: Row, billed: list[Billed]) -> Totals:
    p50 = p95 = None
    if int(row["time_count"]):
        p50, p95 = (int(microseconds) / 1e6 for microseconds in row["percentiles"])
    return Totals(
        key=row["key"] or None,
        requests=int(row["request_count"]),
        failed=int(row["failure_count"]),
        calls=int(row["call_count"]),
        p50=p50,
        p95=p95,
        billed=billed,
    )


def _billed(row: Row) -> Billed:
    price_class = None
    if row["has_usage"]:
        time, step = int(row["priced_at"]), int(row["price_step"])
        price_class = PriceClass(row["provider"], row["model"], row["tier"], time, step)
    return Billed(price_class, int(row["call_count"]), Tokens(*map(int, row["tokens"])))
