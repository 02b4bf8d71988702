"""Reads spans from OTLP's JSON form, as Jaeger writes it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bagtag import names
from bagtag.query.model import Event, Span, SpanRef, time_at

Json = dict[str, Any]

_STATUS_ERROR = 2


def spans_in(traces: Json) -> Iterator[Span]:
    for resourced in traces.get("resourceSpans", ()):
        service = _attributes(resourced.get("resource", {})).get("service.name")
        for scoped in resourced.get("scopeSpans", ()):
            for span in scoped.get("spans", ()):
                yield _span(span, service)


def padded(hexadecimal: str, digits: int) -> str:
    """Jaeger leaves out an id's leading zeros."""
    return f"{int(hexadecimal, 16):0{digits}x}"


def tags_from(value: Any) -> Any:
    """Most kinds of storage hold an array as JSON text."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _span(span: Json, service: str | None) -> Span:
    attributes = {name: value for name, value in _attributes(span).items() if not name.startswith("@jaeger@")}
    if names.TAGS in attributes:
        attributes[names.TAGS] = tags_from(attributes[names.TAGS])
    status = span.get("status", {})
    return Span(
        *_ref(span),
        parent_span_id=padded(span["parentSpanId"], 16) if span.get("parentSpanId") else None,
        name=str(span.get("name", "")),
        start=time_at(span.get("startTimeUnixNano", 0)),
        end=time_at(span.get("endTimeUnixNano", 0)),
        status="error" if status.get("code") == _STATUS_ERROR else "ok",
        attributes=attributes,
        links=tuple(_ref(link) for link in span.get("links", ()) if link.get("spanId")),
        events=tuple(_event(event) for event in span.get("events", ())),
        status_message=status.get("message") or None,
        service=service,
    )


def _event(event: Json) -> Event:
    return Event(event.get("name", ""), time_at(event.get("timeUnixNano", 0)), _attributes(event))


def _ref(span: Json) -> SpanRef:
    return SpanRef(padded(span["traceId"], 32), padded(span["spanId"], 16))


def _attributes(holder: Json, field: str = "attributes") -> Json:
    return {pair.get("key", ""): _value(pair.get("value", {})) for pair in holder.get(field, ())}


def _value(typed: Json) -> Any:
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
