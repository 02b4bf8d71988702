"""The memory that an ended span holds, for a queue that keeps spans and not their bytes."""

from collections.abc import Mapping

from opentelemetry.sdk.trace import ReadableSpan

from bagtag.compat.otel_provider import has_only_attributes
from bagtag.compat.otel_spans import attributes_of

_BYTES_PER_SPAN = 3000
"""The SDK's objects for a span with nothing in it."""
_BYTES_PER_EVENT = 700
_BYTES_PER_VALUE = 50


def with_size(span: ReadableSpan) -> tuple[ReadableSpan, int]:
    """For `BatchQueue.add_lazily`."""
    return span, size_of(span)


def size_of(span: ReadableSpan) -> int:
    """An estimate in bytes, on the high side, which is also more than the span takes once it is encoded."""
    size = _BYTES_PER_SPAN + _size(span.name) + _size(attributes_of(span))
    if description := span.status.description:
        size += _size(description)
    if not has_only_attributes(span):
        size += sum(_BYTES_PER_EVENT + _size(event.name) + _size(event.attributes) for event in span.events)
        size += sum(_BYTES_PER_EVENT + _size(link.attributes) for link in span.links)
    return size


def _size(value: object) -> int:
    if isinstance(value, str):
        # One emoji makes Python keep every character of a text in four bytes.
        return _BYTES_PER_VALUE + len(value) * (1 if value.isascii() else 4)
    if value is None or isinstance(value, int | float):
        return _BYTES_PER_VALUE
    if isinstance(value, bytes):
        return _BYTES_PER_VALUE + len(value)
    if isinstance(value, tuple | list):
        return _BYTES_PER_VALUE + sum(map(_size, value))
    if not isinstance(value, dict | Mapping):
        return _BYTES_PER_VALUE
    size = _BYTES_PER_VALUE * (1 + len(value)) + sum(map(len, value))
    for item in value.values():
        # Nearly all are short texts, for which a call would cost more than all the rest.
        size += len(item) if type(item) is str and item.isascii() else _size(item)
    return size
