"""Reads Jaeger.

Traces are always fetched from `/api/v3`, which speaks OTLP. That API can search by attribute only from
Jaeger 2.19, and the search of the user interface is gone from later releases. So the older search is
used wherever it still exists.
"""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from statistics import median_high
from typing import Any, NamedTuple

from bagtag import names
from bagtag.analysis.spans import as_text
from bagtag.query.backends import otlp_json
from bagtag.query.backends.remote import RefusedError, Remote
from bagtag.query.model import EPOCH, BackendError, Filters, Span

DEFAULT_URL = "http://localhost:16686"
PAGE = 200
MAX_TRACES = 20_000
"""How many traces one search reads through."""

_MICROSECOND = timedelta(microseconds=1)
_CLOCK_SKEW = timedelta(hours=1)


class _Hit(NamedTuple):
    """A span in a search result."""

    start: datetime
    trace_id: str
    failed: bool
    attributes: dict[str, Any]


class _Query(NamedTuple):
    """Asks for up to `limit` traces with a span that has the attributes and started within the times."""

    attributes: dict[str, str]
    first: datetime
    last: datetime
    limit: int


class _SearchApi(NamedTuple):
    services: list[str]
    search: Callable[[_Query, str], list[_Hit]]
    """Gives all the spans of the traces that a query finds in one service."""


class JaegerReader:
    """`url` is the address of Jaeger's user interface, with `user:password@` if a proxy asks for those."""

    def __init__(self, url: str | None = None) -> None:
        self._remote = Remote(
            "Jaeger",
            url or DEFAULT_URL,
            setting="--url",
            example=DEFAULT_URL,
            denied="it wants a login; give one as http://user:password@host",
        )
        self._traces: dict[str, list[Span]] = {}
        # A search names one service, so each is asked separately.
        self._pool = ThreadPoolExecutor(8)

    @property
    def where(self) -> str:
        return f"{self._remote.name} (since {self._remote.start:%Y-%m-%d})"

    def spans(self, request_id: str) -> list[Span]:
        with self._remote.reading():
            trace_ids = {hit.trace_id for hit in self._with(names.REQUEST_ID, request_id)}
            return [span for trace_id in trace_ids for span in self._trace(trace_id)]

    def children(self, request_id: str) -> set[str]:
        with self._remote.reading():
            return {str(hit.attributes[names.REQUEST_ID]) for hit in self._with(names.PARENT_ID, request_id)}

    def in_trace(self, trace_id: str) -> set[str]:
        with self._remote.reading():
            return {span.request_id for span in self._trace(trace_id) if span.request_id}

    def recent(self, filters: Filters) -> Iterator[str]:
        since = filters.since or self._remote.start
        self._remote.start = min(self._remote.start, since)
        with self._remote.reading():
            for hit in self._search(_attributes_to_search_by(filters), since):
                if _may_match(hit, filters):
                    yield str(hit.attributes[names.REQUEST_ID])

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._remote.close()

    @cached_property
    def _api(self) -> _SearchApi:
        if (reply := self._get("api/services")) is not None:
            return _SearchApi(list(reply["data"] or ()), self._search_as_the_user_interface)
        reply = self._remote.get("api/v3/services").json()
        return _SearchApi(list(reply.get("services", ())), self._search_v3)

    def _with(self, name: str, value: str) -> Iterator[_Hit]:
        hits = self._search({name: value}, self._remote.start)
        return (hit for hit in hits if hit.attributes.get(name) == value)

    def _search(self, attributes: dict[str, str], since: datetime) -> Iterator[_Hit]:
        """The spans in a request of each trace that has the attributes, newest first.

        Jaeger has no paging, and does not say which traces it leaves out of a full answer. So a stretch of
        time that fills one is asked for again in two parts.
        """
        whole = _Query(attributes, max(since, EPOCH), datetime.now(UTC) + _CLOCK_SKEW, PAGE)
        pending = [whole] if whole.first <= whole.last else []
        traces_read = 0
        while pending:
            if traces_read >= MAX_TRACES:
                return self._remote.gave_up(traces_read, "traces")
            query = pending.pop()
            answers = list(self._pool.map(partial(self._api.search, query), self._api.services))
            hits = [hit for answer in answers for hit in answer if query.first <= hit.start <= query.last]
            if any(_count_traces(answer) >= query.limit for answer in answers):
                pending += self._narrower(query, hits)
            else:
                traces_read += _count_traces(hits)
                hits.sort(key=lambda hit: hit.start, reverse=True)
                yield from (hit for hit in hits if names.REQUEST_ID in hit.attributes)

    def _narrower(self, query: _Query, hits: list[_Hit]) -> list[_Query]:
        """The queries to ask in place of one whose answer was full, oldest first."""
        if hits and (middle := median_high(hit.start for hit in hits)) > query.first:
            return [query._replace(last=middle - _MICROSECOND), query._replace(first=middle)]
        if query.limit < MAX_TRACES:
            return [query._replace(limit=query.limit * 4)]
        raise BackendError(f"{self._remote.name} has too many traces that began at one moment")

    def _search_v3(self, query: _Query, service: str) -> list[_Hit]:
        # The server compares nanoseconds, and wants the end to be later than the start.
        parameters = {
            "query.serviceName": service,
            "query.attributes": json.dumps(query.attributes),
            "query.startTimeMin": f"{query.first:%Y-%m-%dT%H:%M:%S.%f}000Z",
            "query.startTimeMax": f"{query.last:%Y-%m-%dT%H:%M:%S.%f}999Z",
            "query.searchDepth": query.limit,
            "query.rawTraces": "true",
        }
        return [
            _Hit(span.start, span.trace_id, span.status == "error", dict(span.attributes))
            for span in self._get_spans("api/v3/traces", parameters)
        ]

    def _search_as_the_user_interface(self, query: _Query, service: str) -> list[_Hit]:
        parameters = {
            "service": service,
            "tags": json.dumps(query.attributes),
            "start": (query.first - EPOCH) // _MICROSECOND,
            "end": (query.last - EPOCH) // _MICROSECOND,
            "limit": query.limit,
            "raw": "true",
        }
        reply = self._get("api/traces", parameters) or {"data": None}
        return [_hit_from(span) for trace in reply["data"] or () for span in trace["spans"]]

    def _trace(self, trace_id: str) -> list[Span]:
        if trace_id not in self._traces:
            # Unless raw, Jaeger moves spans to correct for clock skew. Releases differ in the spelling.
            raw = {"raw_traces": "true", "rawTraces": "true"}
            self._traces[trace_id] = self._get_spans(f"api/v3/traces/{trace_id}", raw)
        return self._traces[trace_id]

    def _get_spans(self, path: str, parameters: dict[str, Any]) -> list[Span]:
        reply = self._get(path, parameters)
        return [] if reply is None else list(otlp_json.spans_in(reply["result"]))

    def _get(self, path: str, parameters: dict[str, Any] | None = None) -> Any:
        """The reply as JSON, or `None` for a 404, which is also how Jaeger says that nothing matches."""
        try:
            return self._remote.get(path, params=parameters).json()
        except RefusedError as error:
            if error.status == 404:
                return None
            raise


def _hit_from(span: dict[str, Any]) -> _Hit:
    """A span as the user interface's API has it, with flattened arrays and times in microseconds."""
    attributes = {tag["key"]: tag["value"] for tag in span["tags"]}
    return _Hit(
        start=EPOCH + int(span["startTime"]) * _MICROSECOND,
        trace_id=otlp_json.padded(span["traceID"], 32),
        failed=attributes.get("otel.status_code") == "ERROR" or attributes.get("error") is True,
        attributes=attributes,
    )


def _count_traces(hits: list[_Hit]) -> int:
    return len({hit.trace_id for hit in hits})


def _attributes_to_search_by(filters: Filters) -> dict[str, str]:
    """One condition, since Jaeger wants a single span to meet them all and a request need not have one."""
    narrowest_first = {
        names.THREAD_ID: filters.thread_id,
        names.SESSION_ID: filters.session_id,
        names.USER_ID: filters.user_id,
        names.AGENT_ID: filters.agent_id,
    }
    for name, value in narrowest_first.items():
        if value is not None:
            return {name: value}
    return {}


def _may_match(hit: _Hit, filters: Filters) -> bool:
    """Tests one of the conditions that Jaeger cannot. Different spans of a request may meet the others."""
    if filters.failed:  # Jaeger's memory storage reads the tag `error=true` as false.
        return hit.failed
    if filters.tags:
        return filters.tags[0] in otlp_json.tags_from(hit.attributes.get(names.TAGS, ()))
    for key, wanted in filters.metadata.items():
        value = hit.attributes.get(names.METADATA_PREFIX + key)
        # Jaeger writes 1.0 as 1.
        spelled = as_text(value).lower().removesuffix(".0")
        return names.MORE_METADATA in hit.attributes or spelled == wanted.lower().removesuffix(".0")
    return filters.until is None or hit.start < filters.until
