"""Gives the first user whom `identify()` names the spans that their request made without one.

With no server span above them, such spans are anonymous and in traces of their own, just like those of a
stranger who sent the same request id. A span cannot be changed once it has ended, so each gets a child
that names the user. Whatever reads spans then finds that user beneath it, in the same trace.
"""

from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span

from bagtag import names, runtime
from bagtag.context.scope import Visit
from bagtag.context.state import State
from bagtag.tracing.current import SpanNote
from bagtag.tracing.stamping import attributes_of

MAX_SPANS = 1000
"""For one request. An anonymous one may go on for ever."""


class EarlySpan(NamedTuple):
    """A span with no parent in this process, which started before its request had a user."""

    context: trace.SpanContext
    start_time: int | None
    note: SpanNote


def early_span(span: Span, note: SpanNote, request: State) -> EarlySpan | None:
    """`None` if a span above it speaks for it, or it is in a block with a request id of its own."""
    if span.parent is not None and not span.parent.is_remote:
        return None
    if (note.stamp or {}).get(names.REQUEST_ID) != request.context.request_id:
        return None
    return EarlySpan(span.get_span_context(), span.start_time, note)


def name_user(early: EarlySpan, request: State) -> None:
    """Put a span with the request's user beneath `early`, unless that will have a user of its own."""
    state = early.note.state
    if state is not None and state.context.user_id is not None:
        return  # It is still open, and is stamped again as it ends.

    stamp = early.note.stamp or {}
    attributes = dict(attributes_of(request))
    if names.TENANT in stamp:
        attributes[names.TENANT] = stamp[names.TENANT]  # It decides where the trace is sent.
    if stamp[names.REQUEST_ID] != attributes[names.REQUEST_ID]:
        # `identify()` changed the id too, so the earlier one becomes a related request.
        attributes[names.PARENT_ID] = attributes[names.REQUEST_ID]
        attributes[names.REQUEST_ID] = stamp[names.REQUEST_ID]

    parent = trace.set_span_in_context(trace.NonRecordingSpan(early.context), Context())
    # It starts outside any request, or it would be stamped with the block or run that is current.
    with Visit(None):
        span = runtime.current.tracer.start_span(
            names.IDENTIFY_SPAN, parent, attributes=attributes, start_time=early.start_time
        )
    # It takes no time, so that it makes neither the trace nor the request longer.
    span.end(early.start_time)
