"""Filters OpenTelemetry's own baggage propagator. The filter loads at its first use, to keep set-up quick."""

from typing import Any

from bagtag.compat.patching import Patches
from bagtag.integrations import activation

_PROPAGATOR = "opentelemetry.baggage.propagation:W3CBaggagePropagator"
_UTILS = "opentelemetry.instrumentation.utils"


def install(patches: Patches) -> None:
    patches.wrap(f"{_PROPAGATOR}.extract", _extract)
    patches.wrap(f"{_PROPAGATOR}.inject", _inject)
    patches.after_import(_UTILS, lambda: patches.replace(f"{_UTILS}:trace", _without_caller_spans))


def ensure_installed() -> None:
    """For a middleware that is used without `setup()`."""
    activation.require("baggage")


def _extract(wrapped: Any, propagator: object, args: Any, kwargs: Any) -> Any:
    from bagtag.propagation import w3c_filter

    return w3c_filter.extract(wrapped, *args, **kwargs)


def _inject(wrapped: Any, propagator: object, args: Any, kwargs: Any) -> None:
    from bagtag.propagation import w3c_filter

    w3c_filter.inject(wrapped, *args, **kwargs)


def _without_caller_spans(original: object) -> Any:
    from bagtag.propagation.traceparent import WithoutCallerSpans

    return WithoutCallerSpans()
