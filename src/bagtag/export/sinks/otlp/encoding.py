"""Spans as OTLP's protobuf bytes.

A span is encoded as it ends, so a queue knows its exact size and keeps none of the SDK's objects. In
protobuf, the bytes of two messages put end to end are the bytes of their merger. So an attribute that
many spans share is serialised once, and a request is made by joining spans without parsing them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, StatusCode

from bagtag.compat.otel_provider import has_only_attributes
from bagtag.compat.otel_spans import attributes_of
from bagtag.export.batch import MAX_BATCH_BYTES

_Message = trace_pb2.Span

_KINDS = {kind: _Message.SpanKind.Value(f"SPAN_KIND_{kind.name}") for kind in SpanKind}
_LOCAL = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE = _LOCAL | trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK
_NO_STATUS = _Message(status={}).SerializeToString()

# Each is a field's number, shifted, with the wire type that says that a length follows.
_RESOURCE_SPANS_TAG = b"\x0a"
_SCOPE_SPANS_TAG = _SPANS_TAG = b"\x12"

_MAX_CACHED = 4096
_MAX_CACHED_LENGTH = 128
_CONTENT = re.compile("input|output|message|argument|result|prompt|completion|content|query|instruction")
_CUT_MARK = " [cut]"


class EncodedSpan(NamedTuple):
    origin: tuple[bytes, bytes]
    """A `ResourceSpans` with only the resource, and a `ScopeSpans` with only the scope."""
    data: bytes
    """A `ScopeSpans` with only this span."""


class Encoder:
    """Encodes ended spans, on any thread. A span of more than `max_bytes` has its longest values cut."""

    def __init__(self, max_bytes: int = MAX_BATCH_BYTES) -> None:
        self._max_bytes = max_bytes
        self._attributes: dict[tuple[object, ...], bytes] = {}
        self._origins: dict[tuple[int, int], tuple[tuple[bytes, bytes], object]] = {}

    def encode(
        self, span: ReadableSpan, attributes: Mapping[str, Any] | None = None, without_parent: bool = False
    ) -> EncodedSpan:
        """The span, perhaps with other `attributes` or as a root. Text that is not valid is repaired."""
        if attributes is None:
            attributes = attributes_of(span)
        parent = None if without_parent else span.parent
        data = _span_fields(span, parent) + self._encode_attributes(attributes)
        longest = self._max_bytes
        while len(data) > self._max_bytes and longest > 200:
            longest //= 2
            data = _span_fields(span, parent, longest) + self._encode_attributes(_cut(attributes, longest))
        return EncodedSpan(self._origin(span), _field(_SPANS_TAG, data))

    def _encode_attributes(self, attributes: Mapping[str, Any]) -> bytes:
        cache = self._attributes
        parts = []
        for item in attributes.items():
            value = item[1]
            kind = type(value)
            # `1`, `True` and `1.0` are equal, so only text and whole numbers may be keys of the cache.
            if (kind is str and len(value) <= _MAX_CACHED_LENGTH) or kind is int or _is_short_texts(value):
                parts.append(cache.get(item) or self._remember(item))
            else:
                parts.append(_attribute(*item))
        return b"".join(parts)

    def _remember(self, item: tuple[str, Any]) -> bytes:
        name, value = item
        data = _attribute(name, value)
        if type(value) is int or not _may_be_content(name):
            if len(self._attributes) >= _MAX_CACHED:
                self._attributes.clear()
            self._attributes[item] = data
        return data

    def _origin(self, span: ReadableSpan) -> tuple[bytes, bytes]:
        resource, scope = span.resource, span.instrumentation_scope
        key = (id(resource), id(scope))  # A resource's own hash takes longer than encoding a span.
        known = self._origins.get(key)
        if known is None:
            if len(self._origins) >= _MAX_CACHED:
                self._origins.clear()
            # The objects are kept so that no others can get their ids.
            known = self._origins[key] = ((_resource(resource), _scope(scope)), (resource, scope))
        return known[0]


def request_of(spans: Iterable[EncodedSpan]) -> bytes:
    """An `ExportTraceServiceRequest` that holds the spans."""
    by_origin: defaultdict[tuple[bytes, bytes], list[bytes]] = defaultdict(list)
    for origin, data in spans:
        by_origin[origin].append(data)
    by_resource: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for (resource, scope), encoded in by_origin.items():
        by_resource[resource].append(_field(_SCOPE_SPANS_TAG, b"".join([scope, *encoded])))
    return b"".join(
        _field(_RESOURCE_SPANS_TAG, b"".join([resource, *scopes])) for resource, scopes in by_resource.items()
    )


def request_without_spans() -> bytes:
    """A request for a probe. Some servers, such as MLflow's, refuse one that is wholly empty."""
    return _field(_RESOURCE_SPANS_TAG, _resource(Resource({"service.name": "bagtag"})))


def _field(tag: bytes, message: bytes) -> bytes:
    """A serialised message as a field of another: the tag, the length seven bits at a time, the bytes."""
    length = len(message)
    prefix = bytearray(tag)
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return b"".join((prefix, message))


def _span_fields(span: ReadableSpan, parent: SpanContext | None, longest: int | None = None) -> bytes:
    """All of a span but its attributes, with no text longer than `longest`."""
    context = span.context
    message = _Message()
    message.trace_id = context.trace_id.to_bytes(16)
    message.span_id = context.span_id.to_bytes(8)
    message.name = _text(span.name)[:longest]
    message.kind = _KINDS[span.kind]
    message.start_time_unix_nano = int(span.start_time or 0)
    message.end_time_unix_nano = int(span.end_time or 0)
    message.flags = _flags(parent)
    if parent is not None:
        message.parent_span_id = parent.span_id.to_bytes(8)
    if context.trace_state:
        message.trace_state = context.trace_state.to_header()
    if not has_only_attributes(span):
        _add_events_and_links(message, span, longest)
    status = span.status
    if status.status_code is StatusCode.UNSET:
        return message.SerializeToString() + _NO_STATUS
    message.status.code = status.status_code.value  # type: ignore[assignment]
    message.status.message = _text(status.description or "")[:longest]
    return message.SerializeToString()


def _add_events_and_links(message: trace_pb2.Span, span: ReadableSpan, longest: int | None) -> None:
    message.dropped_attributes_count = span.dropped_attributes
    message.dropped_events_count = span.dropped_events
    message.dropped_links_count = span.dropped_links
    for event in span.events:
        added_event = message.events.add(
            name=_text(event.name)[:longest],
            time_unix_nano=int(event.timestamp),
            dropped_attributes_count=event.dropped_attributes,
        )
        _add_attributes(added_event.attributes, _cut(event.attributes, longest))
    for link in span.links:
        added_link = message.links.add(
            trace_id=link.context.trace_id.to_bytes(16),
            span_id=link.context.span_id.to_bytes(8),
            dropped_attributes_count=link.dropped_attributes,
            flags=_flags(link.context),
        )
        _add_attributes(added_link.attributes, _cut(link.attributes, longest))


def _flags(context: SpanContext | None) -> int:
    return _REMOTE if context is not None and context.is_remote else _LOCAL


def _resource(resource: Resource) -> bytes:
    message = trace_pb2.ResourceSpans(resource={}, schema_url=_text(resource.schema_url))
    _add_attributes(message.resource.attributes, resource.attributes)
    return message.SerializeToString()


def _scope(scope: InstrumentationScope | None) -> bytes:
    message = trace_pb2.ScopeSpans(scope={})
    if scope is not None:
        message.schema_url = _text(scope.schema_url or "")
        message.scope.name = _text(scope.name or "")
        message.scope.version = _text(scope.version or "")
        _add_attributes(message.scope.attributes, scope.attributes)
    return message.SerializeToString()


def _attribute(name: str, value: object) -> bytes:
    """A span that has only this attribute."""
    message = _Message()
    pair = message.attributes.add()
    pair.key = _text(name)
    _set_value(pair.value, value)
    return message.SerializeToString()


def _add_attributes(pairs: Any, attributes: Mapping[str, object] | None) -> None:
    for name, value in (attributes or {}).items():
        _set_value(pairs.add(key=_text(name)).value, value)


def _set_value(message: AnyValue, value: object) -> None:
    if isinstance(value, str):
        message.string_value = _text(value)
    elif isinstance(value, bool):
        message.bool_value = value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        message.int_value = value
    elif isinstance(value, float):
        message.double_value = value
    elif isinstance(value, bytes):
        message.bytes_value = value
    elif value is None:
        message.SetInParent()
    elif isinstance(value, tuple | Sequence):
        message.array_value.SetInParent()
        for item in value:
            _set_value(message.array_value.values.add(), item)
    elif isinstance(value, Mapping):
        message.kvlist_value.SetInParent()
        _add_attributes(message.kvlist_value.values, value)
    else:
        message.string_value = _text(value)


def _text(value: object) -> str:
    """`value` as text that UTF-8 can hold. A lone surrogate, as in an odd file name, becomes an escape."""
    text = value if isinstance(value, str) else str(value)
    if text.isascii():
        return text
    return text.encode(errors="backslashreplace").decode()


def _is_short_texts(value: object) -> bool:
    if type(value) is not tuple or len(value) > 16:
        return False
    for item in value:  # noqa: SIM110 (`all` takes three times as long, and this runs for every span)
        if type(item) is not str or len(item) > _MAX_CACHED_LENGTH:
            return False
    return True


def _may_be_content(name: str) -> bool:
    """Prompts and replies seldom repeat, and must not stay in memory once they have been sent."""
    return _CONTENT.search(name) is not None


def _cut(value: Any, longest: int | None) -> Any:
    if longest is None:
        return value
    if isinstance(value, str):
        return value if len(value) <= longest else value[:longest] + _CUT_MARK
    if isinstance(value, bytes):
        return value[:longest]
    if isinstance(value, Mapping):
        return {key: _cut(item, longest) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_cut(item, longest) for item in value[:longest]]
    return value
