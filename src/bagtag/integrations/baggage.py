"""Filters OpenTelemetry's own baggage propagator, and lets server instrumentors see past a caller's span."""

from typing import Any

from bagtag.compat.patching import Patches
from bagtag.propagation import w3c_filter
from bagtag.propagation.traceparent import WithoutCallerSpans

_PROPAGATOR = "opentelemetry.baggage.propagation:W3CBaggagePropagator"
_UTILS = "opentelemetry.instrumentation.utils"


def install(patches: Patches) -> None:
    patches.wrap(f"{_PROPAGATOR}.extract", _extract)
    patches.wrap(f"{_PROPAGATOR}.inject", _inject)
    patches.after_import(_UTILS, lambda: patches.replace(f"{_UTILS}:trace", lambda _: WithoutCallerSpans()))


def _extract(wrapped: Any, propagator: object, args: Any, kwargs: Any) -> Any:
    return w3c_filter.extract(wrapped, *args, **kwargs)


def _inject(wrapped: Any, propagator: object, args: Any, kwargs: Any) -> None:
    w3c_filter.inject(wrapped, *args, **kwargs)
