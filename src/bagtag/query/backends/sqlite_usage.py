"""Adds up usage in the local store, from the rows that `export.sinks.sqlite.tally` describes."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cache
from itertools import groupby
from operator import itemgetter
from typing import Any

from bagtag import names
from bagtag.analysis.calls import Billed, PriceClass, Tokens
from bagtag.analysis.prices import Prices
from bagtag.analysis.spans import EPOCH
from bagtag.export.sinks.sqlite import labels, schema
from bagtag.export.sinks.sqlite.chunks import LAST_TIME, read_bundle
from bagtag.export.sinks.sqlite.tally import UNKNOWN_USAGE, Rows, tally
from bagtag.query import progress
from bagtag.query.model import Filters, Totals, UsageKey

_OF_REQUESTS = "count(duration), sum(duration IS NOT NULL AND outcome = 'failed'), group_concat(duration)"
_COLUMNS: dict[UsageKey, tuple[str, str, str]] = {
    "tenant": ("tenant", _OF_REQUESTS, "true"),
    "user": ("user", _OF_REQUESTS, "true"),
    "session": ("session", _OF_REQUESTS, "true"),
    "day": ("start / 86400000000000", _OF_REQUESTS, "true"),
    "agent": (
        "agent",
        "sum(first_of_agent), sum(failed_runs), group_concat(run_times)",
        "(calls OR run_times IS NOT NULL)",
    ),
    "model": ("model", "sum(first_of_model), sum(failed_calls), group_concat(call_times)", "calls"),
}
"""For each key: its value; its requests, failures and times; and the rows that count."""


def totals(
    db: sqlite3.Connection,
    store_format: int,
    stale: list[int],
    by: UsageKey,
    filters: Filters,
    chosen_keys: set[str] | None,
) -> Iterator[Totals]:
    """`stale` are the bundles that have no rows yet. If `chosen_keys` is given, only those count."""
    classes: dict[int, PriceClass] = {}
    if store_format > 1:
        for number, *fields in db.execute(
            "SELECT id, provider, model, service_tier, time, step FROM price_classes"
        ):
            classes[number] = PriceClass(*fields)
    _tally_in_memory(db, stale, classes)
    progress.report("Adding up")
    if by != "tool":
        _merge_equal_prices(db, classes)

    conditions, values = _conditions(db, filters, chosen_keys)
    unsaved = defaultdict(list)
    for row in db.execute(_query("temp", by, conditions), values):
        unsaved[row[0]].append(row)
    if store_format > 1:
        for key, rows in groupby(db.execute(_query("main", by, conditions), values), itemgetter(0)):
            yield _totals(by, key, [*rows, *unsaved.pop(key, ())], classes)
    for key, its_rows in unsaved.items():
        yield _totals(by, key, its_rows, classes)


def _totals(by: UsageKey, key: Any, rows: list[tuple[Any, ...]], classes: dict[int, PriceClass]) -> Totals:
    """Join one key's rows, of which there is one for each price class."""
    if by == "day":
        key = f"{EPOCH + timedelta(days=key):%Y-%m-%d}"
    requests = failed = calls = 0
    times: list[int] = []
    billed = []
    for row in rows:
        _, price, its_requests, its_failures, its_times, its_calls = row[:6]
        requests += its_requests
        failed += its_failures
        calls += its_calls
        if its_times:
            times += map(int, its_times.split(","))
        if price is not None:
            billed.append(Billed(classes.get(price), its_calls, Tokens._make(row[6:])))
    if not times:
        return Totals(key, requests, failed, calls, None, None, billed)
    times.sort()
    p50, p95 = times[len(times) // 2], times[len(times) * 95 // 100]
    return Totals(key, requests, failed, calls, p50 / 1e6, p95 / 1e6, billed)


def _query(database: str, by: UsageKey, conditions: list[str]) -> str:
    """Its columns are the key, the price class, requests, failures, times, calls, and then the tokens."""
    tables = f"{database}.usage AS u"
    if any("b." in condition for condition in conditions):
        tables += " CROSS JOIN main.bundles AS b ON b.id = u.bundle"
    if by == "tool":
        if conditions:
            tables += f" CROSS JOIN {database}.tools AS t USING (bundle, part)"
        else:
            tables = f"{database}.tools AS t"
        return (
            "SELECT nullif(tool, ''), NULL, count(*), sum(failed), group_concat(times), sum(t.calls)"
            f" FROM {tables} WHERE {' AND '.join(['true', *conditions])} GROUP BY tool ORDER BY tool"
        )
    key, measures, counted = _COLUMNS[by]
    return (
        f"SELECT {key}, same_as, {measures}, sum(calls), sum(input), sum(output),"
        " sum(cache_read), sum(cache_write), sum(reasoning)"
        f" FROM {tables} LEFT JOIN temp.equal_prices AS p ON p.id = price"
        f" WHERE {' AND '.join([counted, *conditions])} GROUP BY 1, 2 ORDER BY 1, 2"
    )


def _conditions(
    db: sqlite3.Connection, filters: Filters, chosen_keys: set[str] | None
) -> tuple[list[str], list[str | int]]:
    conditions = []
    values: list[str | int] = []
    for name, value in wanted_labels(filters):
        conditions.append("instr(coalesce(u.labels, b.labels), ?)")
        values.append(schema.storable(labels.label(name, value)))
    if filters.since is not None:
        conditions.append("start >= ?")
        values.append(nanoseconds(filters.since))
    if filters.until is not None:
        conditions.append("start < ?")
        values.append(nanoseconds(filters.until))
    if filters.outcome is not None:
        conditions.append("outcome = ?")
        values.append("interrupted" if filters.outcome == "resumed" else filters.outcome)
    if chosen_keys is not None:
        _fresh_table(db, "chosen (key TEXT PRIMARY KEY)")
        db.executemany("INSERT INTO temp.chosen VALUES (?)", [(key,) for key in chosen_keys])
        conditions.append("b.key IN temp.chosen")
    return conditions, values


def wanted_labels(filters: Filters) -> list[tuple[str, str]]:
    """The name and value of each label that a matching request has."""
    ids = {
        names.USER_ID: filters.user_id,
        names.SESSION_ID: filters.session_id,
        names.AGENT_ID: filters.agent_id,
        names.THREAD_ID: filters.thread_id,
    }
    return [
        *((name, value) for name, value in ids.items() if value is not None),
        *((names.TAGS, tag) for tag in filters.tags),
        *((names.METADATA_PREFIX + key, value) for key, value in filters.metadata.items()),
        *((f"feedback.{name}", value) for name, value in filters.feedback.items()),
    ]


def nanoseconds(time: datetime) -> int:
    return min((time - EPOCH) // timedelta(microseconds=1) * 1000, LAST_TIME)


def _tally_in_memory(db: sqlite3.Connection, stale: list[int], classes: dict[int, PriceClass]) -> None:
    """Put the stale bundles' rows in temporary tables, and number their classes below zero."""

    def number_class(price_class: PriceClass) -> int:
        number = -len(classes) - 1
        classes[number] = price_class
        return number

    for table in schema.TOTALS_TABLES:
        _fresh_table(db, table)
    rows = Rows(cache(number_class))
    for bundle in progress.tracked(stale, "Reading requests", len(stale)):
        rows.add(bundle, tally(read_bundle(db, bundle)).uses or [], with_labels=True)
        rows.insert(db, "temp")


def _merge_equal_prices(db: sqlite3.Connection, classes: dict[int, PriceClass]) -> None:
    """Let one class stand for all that cost the same. Otherwise each user would have a row for each day."""
    prices = Prices()
    first_with_rates: dict[object, int] = {}
    pairs = [(UNKNOWN_USAGE, UNKNOWN_USAGE)]
    for number, price_class in classes.items():
        pairs.append((number, first_with_rates.setdefault(prices.rates(price_class), number)))
    _fresh_table(db, "equal_prices (id INTEGER PRIMARY KEY, same_as INTEGER)")
    db.executemany("INSERT INTO temp.equal_prices VALUES (?, ?)", pairs)


def _fresh_table(db: sqlite3.Connection, definition: str) -> None:
    db.execute(f"CREATE TEMP TABLE IF NOT EXISTS {definition}")
    db.execute(f"DELETE FROM temp.{definition.split()[0]}")
