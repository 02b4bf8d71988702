"""Continuing a trace in another process."""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from bagtag.context.scope import SPAN_KEY

_W3C = TraceContextTextMapPropagator()


class CallerSpan(trace.NonRecordingSpan):
    """The sender's span, made current by bagtag in case no server span continues the trace."""


class WithoutCallerSpans:
    """`opentelemetry.trace` for the server instrumentors, which start no server span under another span."""

    def __getattr__(self, name: str) -> Any:
        return getattr(trace, name)

    def get_current_span(self, context: Context | None = None) -> trace.Span:
        span = trace.get_current_span(context)
        return trace.INVALID_SPAN if isinstance(span, CallerSpan) else span


def trace_headers() -> dict[str, str]:
    """`traceparent` and `tracestate` for the current span, sampled or not."""
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return headers


def continuing(base: Context, headers: Mapping[str, str]) -> Context:
    """`base` with the span that `headers` name, unless it has a span already."""
    if "traceparent" not in headers or (
        SPAN_KEY in base and trace.get_current_span(base).get_span_context().is_valid
    ):
        return base
    if not headers.get("tracestate", "").isprintable():  # It would be logged as it is.
        headers = {"traceparent": headers["traceparent"]}
    caller = trace.get_current_span(_W3C.extract(headers)).get_span_context()
    return Context({**base, SPAN_KEY: CallerSpan(caller)}) if caller.is_valid else base
