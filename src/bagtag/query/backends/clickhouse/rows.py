"""Turns a row of `otel_traces` into a span."""

import json
from contextlib import suppress
from typing import Any

from bagtag import names
from bagtag.analysis.spans import Event, Span, SpanRef, time_at
from bagtag.query.backends.clickhouse.sql import FAILED

COLUMNS = f"""
    TraceId, SpanId, ParentSpanId, SpanName, ServiceName, StatusMessage, SpanAttributes, Duration,
    toUnixTimestamp64Nano(Timestamp) AS start,
    {FAILED} AS failed,
    arrayMap(time -> toUnixTimestamp64Nano(time), Events.Timestamp) AS event_times,
    Events.Name AS event_names,
    Events.Attributes AS event_attributes,
    arrayZip(Links.TraceId, Links.SpanId) AS links
"""

# The exporter stores every value as text. These are known to have been numbers, booleans or arrays.
_TYPED_PREFIXES = (names.USAGE_PREFIX, names.REQUEST_PREFIX, "llm.token_count.", "bagtag.approval.")
_TYPED = {
    names.FEEDBACK_VALUE,
    names.EMBEDDING_DIMENSIONS,
    names.ERROR_WITHHELD,
    names.EVALUATION_VALUE,
    names.FINISH_REASONS,
    names.FROM_CACHE,
    names.HTTP_STATUS,
    names.NODE_STEP,
    names.SERVER_PORT,
    names.TAGS,
    names.TIME_TO_FIRST_CHUNK,
}


def span_from(row: dict[str, Any]) -> Span:
    start = int(row["start"])
    events = zip(row["event_names"], row["event_times"], row["event_attributes"], strict=True)
    return Span(
        trace_id=row["TraceId"],
        span_id=row["SpanId"],
        parent_span_id=row["ParentSpanId"] or None,
        name=row["SpanName"],
        start=time_at(start),
        # A span that ended before it began has a duration that wrapped around.
        end=time_at((start + int(row["Duration"])) % 2**64),
        status="error" if row["failed"] else "ok",
        attributes=_typed(row["SpanAttributes"]),
        links=tuple(SpanRef(*link) for link in row["links"]),
        events=tuple(Event(name, time_at(time), _typed(held)) for name, time, held in events),
        status_message=row["StatusMessage"] or None,
        service=row["ServiceName"] or None,
    )


def _typed(attributes: dict[str, Any]) -> dict[str, Any]:
    for name, text in attributes.items():
        if name != names.REQUEST_MODEL and (name in _TYPED or name.startswith(_TYPED_PREFIXES)):
            with suppress(ValueError):
                attributes[name] = json.loads(text, parse_constant=str)
    return attributes
