"""The tracer provider that bagtag makes when the application has none, and gives up when it sets one."""

import atexit
import os
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from bagtag import env
from bagtag.guard import Guard

_guard = Guard("moving to the application's tracer provider")

_random = random.Random()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_random.seed)

_handed_out: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()
_set_globally = trace._set_tracer_provider

on_replaced: Callable[[], None] = lambda: None  # noqa: E731
"""Called when the application has set a provider in place of a stand-in."""


class _UnseededIds(RandomIdGenerator):
    """Ids that the application's `random.seed()` cannot repeat, and that do not disturb its sequence."""

    def generate_span_id(self) -> int:
        return _random.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return _random.getrandbits(128) or 1


class DefaultTracerProvider(TracerProvider, trace.ProxyTracerProvider):
    """A working provider that also passes for "none set yet".

    So a library that sets a provider only when it finds the API's proxy, as Langfuse does, still
    sets its own, with its own sampler and resource.
    """

    def __init__(self) -> None:
        try:
            limits = SpanLimits()
        except ValueError as error:
            raise env.SettingError(str(error)) from None
        resource = Resource.create()
        super().__init__(resource=resource, id_generator=_UnseededIds(), span_limits=limits)
        self.delegate: Any = None

    @property
    def external_processors(self) -> list[SpanProcessor]:
        """The processors that others have added."""
        processors = self._active_span_processor._span_processors
        return [processor for processor in processors if type(processor).__name__ != "RoutingSpanProcessor"]

    def get_tracer(self, *args: Any, **kwargs: Any) -> trace.Tracer:
        if trace._TRACER_PROVIDER is not self:
            return trace.get_tracer_provider().get_tracer(*args, **kwargs)
        tracer = super().get_tracer(*args, **kwargs)
        _handed_out[tracer] = (args, kwargs)
        return tracer

    def add_span_processor(self, span_processor: SpanProcessor) -> None:
        target: Any = self.delegate or super()
        target.add_span_processor(span_processor)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        target: Any = self.delegate or super()
        return bool(target.force_flush(timeout_millis))

    def install(self) -> None:
        """Become the global provider without using up the one chance to set it."""
        trace._TRACER_PROVIDER = self
        trace._set_tracer_provider = _set_tracer_provider
        _redirect_tracers(self)

    def uninstall(self) -> None:
        """Stop being the global provider, unless others have come to rely on this one."""
        if trace._TRACER_PROVIDER is self and not self.external_processors:
            trace._TRACER_PROVIDER = None
            atexit.unregister(self.shutdown)


def _set_tracer_provider(tracer_provider: trace.TracerProvider, log: bool) -> None:
    before = trace._TRACER_PROVIDER
    if tracer_provider is before and isinstance(before, DefaultTracerProvider):
        return
    _set_globally(tracer_provider, log)
    if trace._TRACER_PROVIDER is before:
        return
    with _guard:
        _redirect_tracers(tracer_provider)
        if isinstance(before, DefaultTracerProvider) and hasattr(tracer_provider, "add_span_processor"):
            before.delegate = tracer_provider
            atexit.unregister(before.shutdown)
            for processor in before.external_processors:
                tracer_provider.add_span_processor(processor)
        on_replaced()


def _redirect_tracers(provider: trace.TracerProvider) -> None:
    """Make the tracers that earlier stand-ins handed out start their spans on `provider`."""
    for tracer, (args, kwargs) in list(_handed_out.items()):
        delegate = provider.get_tracer(*args, **kwargs)
        if delegate is not tracer:
            tracer.start_span = delegate.start_span
