"""What a paused run leaves behind for the run that resumes it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from opentelemetry.trace import SpanContext, TraceFlags

from bagtag.context import serialization
from bagtag.context.model import RequestContext, restore
from bagtag.guard import warn_once

KEY = "bagtag"
"""Where a pause is kept, in a checkpoint's or a message's metadata."""


class Pause(NamedTuple):
    context: RequestContext
    span: SpanContext | None


def dump(context: RequestContext, span: SpanContext, *, identity: bool) -> str:
    """Without `identity`, only the request, trace and span ids are written.

    It is one string of ASCII, which every database takes and which is cheap to write again and again.
    """
    fields = (
        serialization.dump(context)
        if identity
        else {"v": serialization.VERSION, "request_id": context.request_id}
    )
    if span.is_valid:
        fields["span"] = f"{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return json.dumps(fields, separators=(",", ":"))


def load(metadata: Mapping[str, Any] | None, *, identity: bool) -> Pause | None:
    """The pause in `metadata`. Without `identity`, the metadata is not trusted to say who asked."""
    if not metadata or KEY not in metadata:
        return None
    try:
        fields = json.loads(metadata[KEY])
        context = serialization.load(fields)
        span = _span(fields["span"]) if "span" in fields else None
    except (ValueError, TypeError, AttributeError, RecursionError):
        warn_once(
            "A paused run's saved context is damaged, or from a newer bagtag; it resumes without a link"
        )
        return None
    return Pause(context if identity else restore({"request_id": context.request_id}), span)


def _span(text: str) -> SpanContext:
    trace_id, span_id, flags = (int(part, 16) for part in text.split("-"))
    span = SpanContext(trace_id, span_id, is_remote=True, trace_flags=TraceFlags(flags & 0xFF))
    if not span.is_valid or span_id >= 2**64:
        raise ValueError("not a span")
    return span
