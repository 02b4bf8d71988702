"""Measuring and copying ended spans, which several destinations share and none may change."""

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.sdk.trace import Event, ReadableSpan


def attributes_of(span: Any) -> dict[str, Any]:
    """The span's own dict, which is several times quicker to read than the SDK's view of it."""
    held = span._attributes
    return getattr(held, "_dict", held) or {}


def copy_of(span: ReadableSpan, **changes: Any) -> ReadableSpan:
    """A shallow copy in which fields such as `attributes` and `parent` are replaced."""
    copy = object.__new__(ReadableSpan)
    copy.__dict__.update(span.__dict__)
    for name, value in changes.items():
        copy.__dict__["_" + name] = value
    return copy


def size_of(span: ReadableSpan) -> int:
    """An estimate of the span's encoded bytes, on the high side."""
    size = 200 + _size(span.name) + _size(span.status.description) + _size(attributes_of(span))
    if span._events:
        size += sum(_size(event.name) + _size(event.attributes) for event in span.events)
    if span._links:
        size += sum(50 + _size(link.attributes) for link in span.links)
    return size


def _size(value: Any) -> int:
    if isinstance(value, str):
        return 12 + (len(value) if value.isascii() else len(value.encode(errors="replace")))
    if value is None or isinstance(value, (int, float)):
        return 12
    if isinstance(value, (tuple, list)):
        return 12 + sum(map(_size, value))
    if isinstance(value, (dict, Mapping)):
        size = 12 + 24 * len(value) + _size("".join(value))
        for item in value.values():
            size += len(item) if type(item) is str and item.isascii() else _size(item)
        return size
    return 12 + len(value)


def cut_to(limit: int, span: ReadableSpan) -> ReadableSpan:
    """The span, with its longest values cut until it is within `limit` bytes."""
    length = limit
    while size_of(span) > limit and (length := length // 2) > 200:
        events = [Event(e.name, _cut(e.attributes, length), e.timestamp) for e in span.events]
        span = copy_of(span, attributes=_cut(attributes_of(span), length), events=events)
    return span


def _cut(value: Any, length: int) -> Any:
    if isinstance(value, str | bytes):
        return value[:length]
    if isinstance(value, Mapping):
        return {key: _cut(item, length) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_cut(item, length) for item in value[:length]]
    return value
