"""Reads Jaeger.

Only the API of its user interface searches by attribute, and that one flattens arrays, links and times. So it
finds the traces, and `/api/v3`, which speaks OTLP, fetches them.
"""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from statistics import median_high
from typing import Any, NamedTuple

from bagtag import names
from bagtag.query.backends.remote import RefusedError, Remote
from bagtag.query.matching import as_text
from bagtag.query.model import EPOCH, BackendError, Event, Filters, Span, SpanRef, time_at

DEFAULT_URL = "http://localhost:16686"
PAGE = 200
MAX_TRACES = 20_000
"""How many traces one search reads through."""

_MICROSECOND = timedelta(microseconds=1)
_CLOCK_SKEW = timedelta(hours=1)


class _Hit(NamedTuple):
    """A span in a search result. `start` is in microseconds."""

    start: int
    trace_id: str
    attributes: dict[str, Any]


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

    def recent(self, filters: Filters) -> Iterator[str]:
        self._remote.start = min(self._remote.start, filters.since or self._remote.start)
        ids = {names.USER_ID: filters.user_id, names.SESSION_ID: filters.session_id}
        with self._remote.reading():
            for hit in self._search({k: v for k, v in ids.items() if v}, filters.since or self._remote.start):
                if _may_match(hit.attributes, filters):
                    yield str(hit.attributes[names.REQUEST_ID])

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._remote.close()

    @cached_property
    def _services(self) -> list[str]:
        return list(self._remote.get("api/services").json()["data"] or ())

    def _with(self, name: str, value: str) -> Iterator[_Hit]:
        hits = self._search({name: value}, self._remote.start)
        return (hit for hit in hits if hit.attributes.get(name) == value)

    def _search(self, tags: dict[str, str], since: datetime) -> Iterator[_Hit]:
        """The spans in a request of each trace that has the tags, newest first.

        Jaeger has no paging, and does not say which traces it leaves out of a full answer. So a stretch of
        time that fills one is asked for again in two parts.
        """
        bounds = (max(since, EPOCH), datetime.now(UTC) + _CLOCK_SKEW)
        first, last = ((time - EPOCH) // _MICROSECOND for time in bounds)
        stretches = [(first, last, PAGE)] if first <= last else []
        read = 0
        while stretches:
            if read >= MAX_TRACES:
                return self._remote.gave_up(read, "traces")
            first, last, limit = stretches.pop()
            pages = list(self._pool.map(partial(self._page, tags, first, last, limit), self._services))
            hits = [hit for page in pages for trace in page for hit in trace if first <= hit.start <= last]
            if all(len(page) < limit for page in pages):
                read += len({hit.trace_id for hit in hits})
                hits.sort(key=lambda hit: hit.start, reverse=True)
                yield from (hit for hit in hits if names.REQUEST_ID in hit.attributes)
            elif hits and (middle := median_high(hit.start for hit in hits)) > first:
                stretches += (first, middle - 1, limit), (middle, last, limit)
            elif limit < MAX_TRACES:
                stretches.append((first, last, limit * 4))
            else:
                raise BackendError(f"{self._remote.name} has too many traces that began at one moment")

    def _page(
        self, tags: dict[str, str], first: int, last: int, limit: int, service: str
    ) -> list[list[_Hit]]:
        query = {"service": service, "tags": json.dumps(tags), "start": first, "end": last, "limit": limit}
        reply = self._get("api/traces", query | {"raw": "true"})
        return [
            [
                _Hit(
                    int(span["startTime"]),
                    _hex(span["traceID"], 32),
                    {t["key"]: t["value"] for t in span["tags"]},
                )
                for span in trace["spans"]
            ]
            for trace in (reply and reply["data"]) or ()
        ]

    def _trace(self, trace_id: str) -> list[Span]:
        if trace_id not in self._traces:
            # Unless raw, Jaeger moves spans to correct for clock skew.
            reply = self._remote.get(f"api/v3/traces/{trace_id}", params={"raw_traces": "true"}).json()
            self._traces[trace_id] = [
                _span(span, _attributes(resourced.get("resource", {})).get("service.name"))
                for resourced in reply["result"]["resourceSpans"]
                for scoped in resourced.get("scopeSpans", ())
                for span in scoped.get("spans", ())
            ]
        return self._traces[trace_id]

    def _get(self, path: str, query: dict[str, Any]) -> Any:
        try:
            return self._remote.get(path, params=query).json()
        except RefusedError as error:
            # Some kinds of storage say it this way when nothing matches.
            if error.status == 404:
                return None
            raise


def _may_match(attributes: dict[str, Any], filters: Filters) -> bool:
    """Tests one of the conditions that Jaeger cannot. Different spans of a request may meet the others."""
    if filters.failed:  # Jaeger's memory storage reads the tag `error=true` as false.
        return attributes.get("otel.status_code") == "ERROR" or attributes.get("error") is True
    if filters.tags:
        return filters.tags[0] in _tags(attributes.get(names.TAGS, ()))
    for key, wanted in filters.metadata.items():
        value = attributes.get(names.METADATA_PREFIX + key)
        # Jaeger writes 1.0 as 1.
        spelled = as_text(value).lower().removesuffix(".0")
        return names.MORE_METADATA in attributes or spelled == wanted.lower().removesuffix(".0")
    return True


def _tags(value: Any) -> Any:
    """Search results, and most kinds of storage, hold an array as JSON text."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _hex(text: str, digits: int) -> str:
    """Jaeger leaves out leading zeros."""
    return f"{int(text, 16):0{digits}x}"


def _value(typed: dict[str, Any]) -> Any:
    match typed:
        case {"intValue": number}:
            return int(number)
        case {"doubleValue": int(number)}:
            return float(number)
        case {"arrayValue": array}:
            return [_value(item) for item in array.get("values", ())]
        case {"kvlistValue": pairs}:
            return _attributes(pairs, "values")
    return next(iter(typed.values()), None)


def _attributes(holder: dict[str, Any], field: str = "attributes") -> dict[str, Any]:
    return {pair["key"]: _value(pair.get("value", {})) for pair in holder.get(field, ())}


def _ref(span: dict[str, Any]) -> SpanRef:
    return SpanRef(_hex(span["traceId"], 32), _hex(span["spanId"], 16))


def _span(span: dict[str, Any], service: str | None) -> Span:
    attributes = {name: value for name, value in _attributes(span).items() if not name.startswith("@jaeger@")}
    if names.TAGS in attributes:
        attributes[names.TAGS] = _tags(attributes[names.TAGS])
    status = span.get("status", {})
    return Span(
        *_ref(span),
        parent_span_id=_hex(span["parentSpanId"], 16) if span.get("parentSpanId") else None,
        name=str(span.get("name", "")),
        start=time_at(span["startTimeUnixNano"]),
        end=time_at(span["endTimeUnixNano"]),
        status="error" if status.get("code") == 2 else "ok",
        attributes=attributes,
        links=tuple(_ref(link) for link in span.get("links", ()) if link.get("spanId")),
        events=tuple(
            Event(event.get("name", ""), time_at(event.get("timeUnixNano", "0")), _attributes(event))
            for event in span.get("events", ())
        ),
        status_message=status.get("message") or None,
        service=service,
    )
