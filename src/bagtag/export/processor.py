"""The span processors through which spans are stamped and reach the sinks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import TraceFlags

from bagtag.compat.forks import new_lock
from bagtag.compat.langfuse_sdk import is_client_processor
from bagtag.compat.otel_provider import Processors, add_first, processors_of
from bagtag.compat.otel_spans import HAS_ENDING_HOOK, EndingSpanProcessor, notify_ending
from bagtag.export import exits
from bagtag.export.external import (
    ExternalProcessor,
    exporters_of,
    exports_elsewhere,
    parts_of,
)
from bagtag.export.sink import Hooks, ProviderInfo, Sink
from bagtag.export.waiting import all_true
from bagtag.guard import Guard
from bagtag.tracing import outgoing, stamping

if TYPE_CHECKING:
    from bagtag.export.provider import Pipeline

_ROUTER = "bagtag_router"
"""The attribute under which a provider keeps its routing processor."""

_guard = Guard("passing a span on")


def describe(processors: Sequence[SpanProcessor], *, made_by_bagtag: bool = False) -> ProviderInfo:
    """What a provider with these processors does for itself."""
    others = [each for each in processors if not isinstance(each, RoutingSpanProcessor)]
    parts = tuple(part for processor in others for part in parts_of(processor))
    return ProviderInfo(
        made_by_bagtag=made_by_bagtag,
        parts=parts,
        sinks=tuple(dict.fromkeys(part.sink for part in parts if isinstance(part, SinkProcessor))),
        has_exporter=any(map(exporters_of, others)),
        exports_elsewhere=any(map(exports_elsewhere, others)),
        has_langfuse_sdk=any(map(is_client_processor, parts)),
    )


class _Plan:
    """The hooks that apply while a provider has one list of processors."""

    def __init__(self, processors: tuple[SpanProcessor, ...] | None) -> None:
        self.processors = processors
        self.on_start: list[Callable[[Span, Context | None], object]] = []
        self.on_ending: list[Callable[[Span], object]] = []
        self.on_end: list[tuple[Sink, Callable[[ReadableSpan], object]]] = []
        self.observers: list[Callable[[ReadableSpan], object]] = []
        """Each is shown a sampled span after the sinks, and without the content policy."""
        self.external_processors: list[ExternalProcessor] = []

    def add(self, hooks: Hooks | None, sink: Sink | None = None) -> None:
        if hooks is None:
            return
        if hooks.on_start is not None:
            self.on_start.append(hooks.on_start)
        if hooks.on_ending is not None:
            self.on_ending.append(hooks.on_ending)
        if hooks.on_end is not None and sink is not None:
            self.on_end.append((sink, hooks.on_end))

    def add_processor(self, processor: SpanProcessor) -> None:
        self.on_start.append(processor.on_start)
        self.on_ending.append(partial(notify_ending, processor))
        self.observers.append(processor.on_end)

    def send(self, span: ReadableSpan) -> None:
        """Give an ended span to each sink. A fault costs that span in that sink, and no more."""
        if not self.on_end:
            return
        span = outgoing.prepare(span)
        for sink, on_end in self.on_end:
            with _guard:
                on_end(span)
                continue
            sink.count.fail(1, "a span could not be prepared")


class RoutingSpanProcessor(EndingSpanProcessor):
    """The one processor that bagtag puts on a provider. It stamps spans, and hands them to the sinks.

    Applications add processors at any time, and each can change which sinks apply, so the plan is made
    again whenever the provider's processors have changed. A processor cannot be removed from a provider,
    so after `shutdown()` this one stays, and does nothing until another pipeline takes it over.
    """

    def __init__(self, processors: Processors, *, made_by_bagtag: bool) -> None:
        self.pipeline: Pipeline | None = None
        self._processors = processors
        self._made_by_bagtag = made_by_bagtag
        self._plan = _Plan(None)
        self._lock = new_lock()

    @classmethod
    def on(cls, provider: Any, *, made_by_bagtag: bool) -> RoutingSpanProcessor:
        """The provider's routing processor, which is added if it has none."""
        router: RoutingSpanProcessor | None = vars(provider).get(_ROUTER)
        is_new = router is None
        if router is None:
            router = cls(processors_of(provider), made_by_bagtag=made_by_bagtag)
            vars(provider)[_ROUTER] = router
        # First, since other processors read a span's attributes as it starts.
        if not add_first(provider, router) and is_new:
            provider.add_span_processor(router)
        return router

    def serve(self, pipeline: Pipeline | None) -> None:
        """Follow this pipeline's sinks as they are now, or with `None` do nothing."""
        with self._lock:
            self.pipeline = pipeline
            self._replan()

    @property
    def info(self) -> ProviderInfo:
        return describe(self._processors(), made_by_bagtag=self._made_by_bagtag)

    @property
    def sinks(self) -> list[Sink]:
        """The sinks that get this provider's spans, with those that the application added by hand."""
        info = self.info
        by_hand = [sink for sink in info.sinks if (sink.hooks(info) or Hooks()).on_end]
        return [sink for sink, _ in self._current_plan().on_end] + by_hand

    @property
    def external_processors(self) -> list[ExternalProcessor]:
        return self._current_plan().external_processors

    def _current_plan(self) -> _Plan:
        if self._processors() is not self._plan.processors:
            self._replan()
        return self._plan

    def _replan(self) -> None:
        with self._lock:
            processors = self._processors()
            plan = _Plan(processors)
            if self.pipeline is not None:
                info = describe(processors, made_by_bagtag=self._made_by_bagtag)
                for sink in self.pipeline.sinks:
                    with _guard:
                        plan.add(sink.hooks(info), sink)
                extras = self.pipeline.extra_processors
                for processor in (*processors, *extras):
                    if not isinstance(processor, RoutingSpanProcessor | SinkProcessor):
                        external = self.pipeline.watch(processor)
                        plan.external_processors.append(external)
                        if external.queues:
                            plan.observers.append(external.note_full_queue)
                plan.observers += self.pipeline.observers
                for processor in extras:
                    plan.add_processor(processor)
            self._plan = plan

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if self.pipeline is None:
            return
        with _guard:
            stamping.on_start(span, parent_context)
            if self._processors() is not self._plan.processors:
                self._replan()
            for hook in self._plan.on_start:
                hook(span, parent_context)

    def on_ending(self, span: Span) -> None:
        if self.pipeline is None:
            return
        with _guard:
            stamping.on_ending(span)
            if self._processors() is not self._plan.processors:
                self._replan()
            for hook in self._plan.on_ending:
                hook(span)

    def on_end(self, span: ReadableSpan) -> None:
        if self.pipeline is None:
            return
        if not HAS_ENDING_HOOK:
            self.on_ending(span)  # type: ignore[arg-type]
        with _guard:
            if span.context.trace_flags & TraceFlags.SAMPLED:
                self._plan.send(span)
                for observer in self._plan.observers:
                    observer(span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        if self.pipeline is None:
            return True
        # The provider flushes its processors in turn, and this one must leave the others some time.
        share = 0.5 if self.external_processors else 1
        return _flush(self.pipeline.sinks, timeout_millis / 1000 * share)

    def shutdown(self) -> None:
        """Only drains, since the sinks may also serve a provider that replaces this one."""
        if self.pipeline is None:
            return
        with _guard:
            for external in self.external_processors:
                external.is_shut_down = True
            exits.drain(self.pipeline.sinks)


class SinkProcessor(EndingSpanProcessor):
    """A sink as a span processor, for an application to add to its own provider. It needs no `setup()`."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self._plan = _Plan(None)
        self._routers: list[RoutingSpanProcessor] = []
        self._is_shut_down = False
        exits.watch(self._senders)

    def _senders(self) -> list[Sink]:
        return [self.sink]

    def _look_at_provider(self, span: Span) -> None:
        processors = processors_of(span)()
        if processors is not self._plan.processors and not self._is_shut_down:
            plan = _Plan(processors)
            plan.add(self.sink.hooks(describe(processors)), self.sink)
            self._routers = [each for each in processors if isinstance(each, RoutingSpanProcessor)]
            self._plan = plan

    @property
    def _must_stamp(self) -> bool:
        return all(router.pipeline is None for router in self._routers)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        with _guard:
            self._look_at_provider(span)
            if self._must_stamp:
                stamping.on_start(span, parent_context)
            for hook in self._plan.on_start:
                hook(span, parent_context)

    def on_ending(self, span: Span) -> None:
        with _guard:
            if HAS_ENDING_HOOK:  # A span that has ended no longer leads to its provider.
                self._look_at_provider(span)
            if self._must_stamp:
                stamping.on_ending(span)
            for hook in self._plan.on_ending:
                hook(span)

    def on_end(self, span: ReadableSpan) -> None:
        if not HAS_ENDING_HOOK:
            self.on_ending(span)  # type: ignore[arg-type]
        with _guard:
            if span.context.trace_flags & TraceFlags.SAMPLED:
                self._plan.send(span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Whether every span so far has arrived. It returns by the timeout."""
        return _flush([self.sink], timeout_millis / 1000)

    def shutdown(self) -> None:
        """Send what is left, and then nothing more."""
        if not self._is_shut_down:
            self._is_shut_down = True
            self._plan = _Plan(None)
            exits.drain([self.sink])
            self.sink.close()
            exits.forget(self._senders)


def _flush(sinks: Sequence[Sink], seconds: float) -> bool:
    """Libraries call `force_flush` after every request, so it does not wait out an outage."""
    start = monotonic()
    retry_until = start + min(seconds, exits.RETRY_SECONDS)
    return all_true([sink.flush(retry_until) for sink in sinks], start + seconds)
