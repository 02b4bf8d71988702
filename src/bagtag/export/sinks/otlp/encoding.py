"""Spans as OTLP's protobuf bytes.

A span is encoded soon after it ends, so a queue knows its exact size and keeps none of the SDK's objects.
In protobuf, the bytes of two messages put end to end are the bytes of their merger. So an attribute that
many spans share is serialised once, and a request is made by joining spans without parsing them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from struct import Struct
from typing import Any, NamedTuple

from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, StatusCode

from bagtag.compat.otel_provider import has_only_attributes
from bagtag.compat.otel_spans import attributes_of
from bagtag.export.batch import MAX_BATCH_BYTES
from bagtag.export.sinks.otlp.attributes import AttributeCache, add_attributes, valid_text

_Message = trace_pb2.Span

_KINDS = {kind: _Message.SpanKind.Value(f"SPAN_KIND_{kind.name}") for kind in SpanKind}
_CODES = {code: trace_pb2.Status.StatusCode.Value(f"STATUS_CODE_{code.name}") for code in StatusCode}
_LOCAL = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE = _LOCAL | trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK

# Each is a field's number, shifted, with the wire type that says that a length follows.
_RESOURCE_SPANS_TAG = b"\x0a"
_SCOPE_SPANS_TAG = _SPANS_TAG = b"\x12"

# The fields that differ in every span all have a fixed size. The tags of ids include their length.
_TRACE_ID_TAG, _SPAN_ID_TAG, _PARENT_ID_TAG = b"\x0a\x10", b"\x12\x08", b"\x22\x08"
_START_TAG, _END_TAG = b"\x39", b"\x41"
_IDS_AND_TIMES = Struct("<2s16s2s8scQcQ")

_MAX_CACHED = 4096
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
        self._attributes = AttributeCache()
        self._origins: dict[tuple[int, int], tuple[tuple[bytes, bytes], object]] = {}

    def encode(
        self, span: ReadableSpan, attributes: Mapping[str, Any] | None = None, without_parent: bool = False
    ) -> EncodedSpan:
        """The span, perhaps with other `attributes` or as a root. Text that is not valid is repaired."""
        if attributes is None:
            attributes = attributes_of(span)
        parent = None if without_parent else span.parent
        data = _span_fields(span, parent) + self._attributes.encode(attributes)
        longest = self._max_bytes
        while len(data) > self._max_bytes and longest > 200:
            longest //= 2
            data = _span_fields(span, parent, longest) + self._attributes.encode(_cut(attributes, longest))
        return EncodedSpan(self._origin(span), _field(_SPANS_TAG, data))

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
    """A serialised message as a field of another."""
    return _field_header(tag, len(message)) + message


@lru_cache(maxsize=_MAX_CACHED)
def _field_header(tag: bytes, length: int) -> bytes:
    """The tag, and then the length seven bits at a time."""
    header = bytearray(tag)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    header.append(length)
    return bytes(header)


def _span_fields(span: ReadableSpan, parent: SpanContext | None, longest: int | None = None) -> bytes:
    """All of a span but its attributes, with no text longer than `longest`."""
    context, status = span.context, span.status
    ids = _IDS_AND_TIMES.pack(
        _TRACE_ID_TAG,
        context.trace_id.to_bytes(16),
        _SPAN_ID_TAG,
        context.span_id.to_bytes(8),
        _START_TAG,
        int(span.start_time or 0),
        _END_TAG,
        int(span.end_time or 0),
    )
    if parent is not None:
        ids += _PARENT_ID_TAG + parent.span_id.to_bytes(8)
    name = span.name if longest is None else valid_text(span.name)[:longest]
    common = _common_fields(name, span.kind, parent is not None and parent.is_remote)
    if status.is_unset and not context.trace_state and has_only_attributes(span):
        return ids + common

    message = _Message()
    if context.trace_state:
        message.trace_state = context.trace_state.to_header()
    if not status.is_unset:
        message.status.code = _CODES[status.status_code]
        message.status.message = valid_text(status.description or "")[:longest]
    _add_events_and_links(message, span, longest)
    return ids + common + message.SerializeToString()


@lru_cache(maxsize=_MAX_CACHED)
def _common_fields(name: str, kind: SpanKind, parent_is_remote: bool) -> bytes:
    flags = _REMOTE if parent_is_remote else _LOCAL
    message = _Message(name=valid_text(name), kind=_KINDS[kind], flags=flags, status=trace_pb2.Status())
    return message.SerializeToString()


def _add_events_and_links(message: trace_pb2.Span, span: ReadableSpan, longest: int | None) -> None:
    message.dropped_attributes_count = span.dropped_attributes
    message.dropped_events_count = span.dropped_events
    message.dropped_links_count = span.dropped_links
    for event in span.events:
        added_event = message.events.add(
            name=valid_text(event.name)[:longest],
            time_unix_nano=int(event.timestamp),
            dropped_attributes_count=event.dropped_attributes,
        )
        add_attributes(added_event.attributes, _cut(event.attributes, longest))
    for link in span.links:
        added_link = message.links.add(
            trace_id=link.context.trace_id.to_bytes(16),
            span_id=link.context.span_id.to_bytes(8),
            dropped_attributes_count=link.dropped_attributes,
            flags=_REMOTE if link.context.is_remote else _LOCAL,
        )
        add_attributes(added_link.attributes, _cut(link.attributes, longest))


def _resource(resource: Resource) -> bytes:
    message = trace_pb2.ResourceSpans(schema_url=valid_text(resource.schema_url))
    message.resource.SetInParent()
    add_attributes(message.resource.attributes, resource.attributes)
    return message.SerializeToString()


def _scope(scope: InstrumentationScope | None) -> bytes:
    message = trace_pb2.ScopeSpans()
    message.scope.SetInParent()
    if scope is not None:
        message.schema_url = valid_text(scope.schema_url or "")
        message.scope.name = valid_text(scope.name or "")
        message.scope.version = valid_text(scope.version or "")
        add_attributes(message.scope.attributes, scope.attributes)
    return message.SerializeToString()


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
