"""Puts the current request on every span, whoever makes it."""

from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span
from pydantic_core import to_json

from bagtag import names
from bagtag.compat import otel_spans
from bagtag.compat.otel_context import OTEL
from bagtag.compat.otel_spans import scope_of
from bagtag.context.masking import masked
from bagtag.context.model import RequestContext
from bagtag.context.provenance import thread_is_generated
from bagtag.context.scope import state_for
from bagtag.context.state import State
from bagtag.tracing import dedupe, native, outgoing
from bagtag.tracing.current import OPERATION_KEY, SpanNote, operation_in

MAX_METADATA_ATTRIBUTES = 32


def attributes_of(state: State) -> dict[str, Any]:
    """The attributes that every span of this request gets. Do not change the dict."""
    stamp = state.stamp
    if stamp is None:
        stamp = state.stamp = _attributes(state.context)
    return stamp


def _attributes(context: RequestContext) -> dict[str, Any]:
    fields = context.__dict__
    attributes = {}
    for field, name in names.ID_FIELDS.items():
        if fields[field]:
            attributes[name] = fields[field]
    if thread_is_generated(context):
        del attributes[names.THREAD_ID]
    if fields["tags"]:
        attributes[names.TAGS] = fields["tags"]
    if fields["metadata"]:
        for key, value in _metadata(context)[:MAX_METADATA_ATTRIBUTES]:
            if isinstance(value, str | float) or (isinstance(value, int) and -(2**63) <= value < 2**63):
                attributes[names.METADATA_PREFIX + key] = value
            elif value is not None:
                attributes[names.METADATA_PREFIX + key] = to_json(value).decode()
    return attributes


def _metadata(context: RequestContext) -> list[tuple[str, Any]]:
    """The tenant always gets an attribute of its own, since that decides where a span is sent."""
    items = list(masked(context.metadata).items())
    if len(items) > MAX_METADATA_ATTRIBUTES:
        items.sort(key=lambda item: item[0] != "tenant")
    return items


def more_metadata(context: RequestContext) -> str | None:
    """The metadata that has no attribute of its own, as JSON."""
    if len(context.metadata) <= MAX_METADATA_ATTRIBUTES:
        return None
    return to_json(dict(_metadata(context)[MAX_METADATA_ATTRIBUTES:])).decode()


def stamp(span: trace.Span, state: State) -> None:
    """Make an open span part of the request: now, and again at its end if the request has changed by then."""
    if span.is_recording():
        note = otel_spans.note_of(span) or SpanNote()
        note.state, note.stamp = state, attributes_of(state)
        otel_spans.set_attributes(span, note.stamp)
        otel_spans.set_note(span, note)


def on_start(span: Span, parent_context: Context | None) -> None:
    """Stamp a span that starts in a request. Call it under a guard."""
    note = SpanNote()
    operation: Any = None if parent_context is None else parent_context.get(OPERATION_KEY)
    if operation is not None and operation.to_stamp is not None:
        state, attributes = operation.to_stamp
        operation.to_stamp = None
        note.is_own = True
    else:
        attributes = {}
        state, note.is_own = state_for(parent_context), scope_of(span) == names.SCOPE
    if state is None:
        otel_spans.set_attributes(span, attributes)
        return
    note.state = state
    note.stamp = stamp = state.stamp or attributes_of(state)
    otel_spans.set_attributes(span, attributes | stamp)
    otel_spans.set_note(span, note)
    if state.inbound and names.USER_ID not in stamp:
        (state.root or state).note_anonymous_span(span, note)
    if note.is_own:
        return
    if span.kind is trace.SpanKind.SERVER and (state.root or state).server_span is None:
        (state.root or state).server_span = span
    note.operation = operation_in(OTEL.get() if parent_context is None else parent_context)
    if native.integration_of(scope_of(span)) is None:
        dedupe.note_other_tracers_span(span, note)


def on_ending(span: Span) -> None:
    """Bring the stamp up to date, and fit another tracer's span in. Call it under a guard."""
    note: SpanNote | None = otel_spans.note_of(span)
    if note is None or note.state is None:
        if (integration := native.integration_of(scope_of(span))) is not None:
            native.normalize(span, integration)
        return
    state, note.state = note.state, None
    if note.is_own:
        # A full span may have evicted the ids, and `identify()` may have come since the span began.
        if state.stamp is not note.stamp or span.dropped_attributes:
            _stamp_again(span, state, note)
        return

    integration = native.integration_of(scope_of(span))
    note.policy = outgoing.policy_of(span, state, is_native=integration is not None)
    note.has_policy = True
    # A library that traces itself may have written ids of its own over the request's.
    if integration is not None or state.stamp is not note.stamp or span.dropped_attributes:
        _stamp_again(span, state, note)
    if integration is None:
        dedupe.note_other_tracers_span(span, note)
    else:
        dedupe.demote_if_repeated(span, note)
        native.normalize(span, integration)
    note.operation = None


def _stamp_again(span: Span, state: State, note: SpanNote) -> None:
    latest = attributes_of(state)
    if note.stamp is not None and note.stamp is not latest:
        otel_spans.remove_attributes(span, note.stamp.keys() - latest.keys())
    otel_spans.set_attributes(span, latest)
