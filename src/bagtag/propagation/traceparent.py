"""Continuing a trace in another process.

bagtag always reads and writes W3C's `traceparent`, so that two services agree however each is
configured. Any other format that `OTEL_PROPAGATORS` names, such as B3, is used as well.
"""

from collections.abc import Mapping
from functools import lru_cache
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from bagtag import runtime
from bagtag.guard import warn_once
from bagtag.settings.trust import W3C_PROPAGATORS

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
    """The headers that name the current span, sampled or not."""
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    for propagator in _other_formats(runtime.current.settings.trust.propagators):
        # The span alone, since some formats would also write the baggage.
        propagator.inject(headers, trace.set_span_in_context(trace.get_current_span(), Context()))
    return {name.lower(): value for name, value in headers.items()}


def trace_header_names() -> frozenset[str]:
    """Every header that can name a span, in lower case."""
    return _header_names(runtime.current.settings.trust.propagators)


def continuing(base: Context, headers: Mapping[str, str]) -> Context:
    """`base` with the span that `headers` name, unless it has a span already."""
    if trace.get_current_span(base).get_span_context().is_valid:
        return base
    caller = _caller_in(headers)
    return trace.set_span_in_context(CallerSpan(caller), base) if caller.is_valid else base


def _caller_in(headers: Mapping[str, str]) -> trace.SpanContext:
    if "traceparent" in headers:
        w3c = {"traceparent": headers["traceparent"]}
        tracestate = headers.get("tracestate", "").replace("\t", " ").strip()
        if tracestate and tracestate.isprintable():  # OpenTelemetry logs a bad one as it is.
            w3c["tracestate"] = tracestate
        return trace.get_current_span(_W3C.extract(w3c)).get_span_context()
    found = Context()
    for propagator in _other_formats(runtime.current.settings.trust.propagators):
        as_written = {name: headers[name.lower()] for name in propagator.fields if name.lower() in headers}
        if as_written:
            found = propagator.extract(as_written, found)
    return trace.get_current_span(found).get_span_context()


@lru_cache(maxsize=4)
def _other_formats(configured: tuple[str, ...]) -> list[TextMapPropagator]:
    propagators = []
    for name in configured:
        if name in W3C_PROPAGATORS:
            continue
        found = next(iter(entry_points(group="opentelemetry_propagator", name=name)), None)
        if found is None:
            warn_once("OTEL_PROPAGATORS names %.80r, which is not installed; bagtag leaves it out", name)
        else:
            propagators.append(found.load()())
    return propagators


@lru_cache(maxsize=4)
def _header_names(configured: tuple[str, ...]) -> frozenset[str]:
    propagators = (_W3C, *_other_formats(configured))
    return frozenset(name.lower() for propagator in propagators for name in propagator.fields)
