"""Notices when the application sets the global tracer provider, so that bagtag can move to it."""

from collections.abc import Callable
from typing import Any

from opentelemetry import trace

from bagtag import runtime
from bagtag.compat import otel_provider
from bagtag.compat.patching import Patches
from bagtag.export.default_provider import DefaultTracerProvider


def install(patches: Patches) -> None:
    if otel_provider.CAN_LEND_PROVIDER:
        patches.replace(otel_provider.GLOBAL_SETTER, _following)


def _following(original: Callable[..., None]) -> Callable[..., None]:
    def set_tracer_provider(tracer_provider: trace.TracerProvider, *args: Any, **kwargs: Any) -> None:
        # While OTEL_PYTHON_TRACER_PROVIDER is being loaded, asking for the provider would load it again.
        before = otel_provider.global_provider()
        if tracer_provider is before and isinstance(before, DefaultTracerProvider):
            return  # The application keeps its one chance to set a provider of its own.
        original(tracer_provider, *args, **kwargs)
        pipeline = runtime.current.pipeline
        if pipeline is not None and otel_provider.global_provider() is not before:
            pipeline.global_provider_replaced(before)

    return set_tracer_provider
