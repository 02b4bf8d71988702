"""Reads the table that the Collector's ClickHouse exporter writes, over ClickHouse's HTTP interface."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import count
from typing import Any

import httpx

from bagtag import names
from bagtag.analysis.spans import Span
from bagtag.query.backends.clickhouse import rows, tables, usage
from bagtag.query.backends.clickhouse.sql import REQUEST_ID, Parameters, attribute, hints, labels
from bagtag.query.backends.remote import RefusedError, Remote
from bagtag.query.model import BackendError, Filters, Totals, UsageKey
from bagtag.settings import Settings

DEFAULT_URL = "http://localhost:8123"
PAGE = 500

_LONG_REQUEST = timedelta(days=1)
"""How far before `since` to look for the earlier spans of a request."""


class ClickHouseReader:
    """`url` is the HTTP interface's address. It may hold `user:password@` and `?database=NAME`."""

    def __init__(self, url: str | None = None) -> None:
        settings = Settings().clickhouse
        address = url or settings.url or DEFAULT_URL
        self._remote = Remote(
            "ClickHouse",
            address,
            setting="--url" if url else "CLICKHOUSE_URL",
            example=DEFAULT_URL,
            denied="check CLICKHOUSE_USER and CLICKHOUSE_PASSWORD, or give http://user:password@host",
        )
        if self._remote.auth is None and (settings.user or settings.password):
            self._remote.auth = httpx.BasicAuth(settings.user or "default", settings.password or "")
        self._database = httpx.URL(address).params.get("database") or settings.database or "default"

    @property
    def where(self) -> str:
        return f"{self._remote.name} (since {self._remote.start:%Y-%m-%d})"

    def spans(self, request_id: str) -> list[Span]:
        bound = Parameters()
        wanted, window = bound.text(request_id), self._window(bound)
        rated = attribute(names.FEEDBACK_REQUEST_ID)
        statement = f"""
            SELECT {rows.COLUMNS} FROM otel_traces
            WHERE {window} AND {REQUEST_ID} IN ({wanted}, '') AND TraceId IN (
                SELECT TraceId FROM otel_traces
                WHERE {window} AND ({REQUEST_ID} = {wanted} OR {rated} = {wanted})
            )
        """
        with self._remote.reading():
            return [rows.span_from(row) for row in self._select(statement, bound)]

    def children(self, request_id: str) -> list[str]:
        bound = Parameters()
        return self._request_ids(f"{attribute(names.PARENT_ID)} = {bound.text(request_id)}", bound)

    def in_trace(self, trace_id: str) -> list[str]:
        bound = Parameters()
        return self._request_ids(f"TraceId = {bound.text(trace_id)}", bound)

    def starting_with(self, prefix: str, limit: int) -> list[str]:
        bound = Parameters()
        return self._request_ids(f"startsWith({REQUEST_ID}, {bound.text(prefix)})", bound, f"LIMIT {limit:d}")

    def recent(self, filters: Filters) -> Iterator[str]:
        bound = Parameters()
        window = self._window(bound, filters.since)
        conditions = labels(filters, bound, window)
        having = " AND ".join(f"max({each})" for each in [*conditions, *hints(filters, bound)]) or "true"
        statement = f"""
            SELECT {REQUEST_ID} AS request_id FROM otel_traces
            WHERE {self._candidates(window, conditions)}
            GROUP BY request_id HAVING {having}
            ORDER BY max(Timestamp) DESC, request_id DESC
        """
        for offset in count(0, PAGE):
            with self._remote.reading():
                page = self._select(f"{statement} LIMIT {PAGE} OFFSET {offset}", bound)
                request_ids = [str(row["request_id"]) for row in page]
            yield from request_ids
            if len(request_ids) < PAGE:
                return

    def usage(self, by: UsageKey, filters: Filters) -> list[Totals]:
        bound = Parameters()
        window = self._window(bound, filters.since)
        conditions = labels(filters, bound, window)
        if by in usage.KEYS_OF_REQUESTS:
            filters = replace(filters, notable=True)
        defined = tables.with_clause(filters, bound, self._candidates(window, conditions), conditions)
        with self._remote.reading():
            counts = self._select(defined + usage.counts(by), bound)
            bills = [] if by == "tool" else self._select(defined + usage.bills(by), bound)
            return usage.totals(counts, bills)

    def close(self) -> None:
        self._remote.close()

    def _window(self, bound: Parameters, since: datetime | None = None) -> str:
        """The table is partitioned by day, so every statement is bounded by time."""
        if since is None:
            return f"Timestamp >= {bound.time(self._remote.start)}"
        self._remote.start = min(self._remote.start, since - _LONG_REQUEST)
        return f"Timestamp >= {bound.time(since - _LONG_REQUEST)}"

    def _candidates(self, window: str, conditions: list[str]) -> str:
        """Chooses the spans of the requests that meet the first condition, which an index can serve."""
        if not conditions:
            return f"{window} AND {REQUEST_ID} != ''"
        matching = f"SELECT {REQUEST_ID} FROM otel_traces WHERE {window} AND {conditions[0]}"
        return f"{window} AND {REQUEST_ID} != '' AND {REQUEST_ID} IN ({matching})"

    def _request_ids(self, condition: str, bound: Parameters, limit: str = "") -> list[str]:
        statement = f"""
            SELECT DISTINCT {REQUEST_ID} AS request_id FROM otel_traces
            WHERE {self._window(bound)} AND {condition} AND request_id != '' {limit}
        """
        with self._remote.reading():
            return [str(row["request_id"]) for row in self._select(statement, bound)]

    def _select(self, statement: str, bound: Parameters) -> list[dict[str, Any]]:
        options = {"database": self._database} | bound.as_query()
        try:
            reply = self._remote.post("/", params=options, content=f"{statement} FORMAT JSONEachRow")
        except RefusedError as error:
            if error.status != 404:
                raise
            raise BackendError(
                f"{self._remote.name} has no table otel_traces in the database {self._database!r}; "
                "check the address and CLICKHOUSE_DATABASE, and that the Collector has started"
            ) from None
        return [json.loads(line) for line in reply.text.split("\n") if line]
