"""The one processor that bagtag puts on a tracer provider, through which all its own hooks run."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from bagtag.export import exits, pools
from bagtag.export.destination import Destination
from bagtag.export.external import ExternalProcessor, parts_of
from bagtag.export.settings import ProviderInfo, Route
from bagtag.export.sinks import langfuse
from bagtag.export.waiting import all_true
from bagtag.guard import Guard
from bagtag.tracing.stamping import StampingSpanProcessor

_guard = Guard("passing a span on")
_lock = threading.RLock()
_neighbours: dict[int, ExternalProcessor] = {}
"""By the id of the processor, which two providers may share."""


class RoutingSpanProcessor(SpanProcessor):
    """Stamps spans and hands them to the destinations that apply.

    Applications add processors at any time, and each can change which destinations those are, so the
    plan is made again whenever the provider's processors have changed.
    """

    def __init__(self, group: Any, *, has_provider: bool) -> None:
        self.neighbours: list[ExternalProcessor] = []
        self.destinations: list[Destination] = []
        self.application_exporters: list[str] = []
        self._group = group
        self._has_provider = has_provider
        self._stamping = StampingSpanProcessor()
        self._routes: Sequence[Route] = ()
        self._extras: Sequence[SpanProcessor] = ()
        self._planned: object = None
        self._seen: object = None
        self._starting: Sequence[Callable[..., None]] = ()
        self._ending: Sequence[Callable[[Span], None]] = ()
        self._sampled: Sequence[Callable[[ReadableSpan], None]] = ()

    @classmethod
    def on(cls, provider: Any, *, has_provider: bool) -> "RoutingSpanProcessor":
        """The provider's junction. Processors cannot be removed, so each provider keeps one for good."""
        group = getattr(provider, "_active_span_processor", None)
        if group is None or not hasattr(group, "_span_processors"):
            junction = cls(_UnknownGroup, has_provider=has_provider)
            provider.add_span_processor(junction)
            return junction
        with group._lock:
            processors = group._span_processors
            if not (processors and isinstance(processors[0], cls)):
                # First, since others read a span's attributes as it starts.
                group._span_processors = (cls(group, has_provider=has_provider), *processors)
            return group._span_processors[0]  # type: ignore[no-any-return]

    def use(self, routes: Sequence[Route], extras: Sequence[SpanProcessor], *, enabled: bool = True) -> None:
        with _lock:
            self._routes, self._extras, self._stamping.enabled = routes, extras, enabled
            self._plan()

    def _plan(self) -> None:
        with _lock:
            processors = self._group._span_processors
            enabled = self._stamping.enabled
            others = [other for other in (*processors, *self._extras) if enabled and other is not self]
            parts = [part for other in others for part in parts_of(other)]
            by_hand = [p.destination for p in parts if isinstance(p, langfuse.LangfuseSpanProcessor)]
            by_hand = list(dict.fromkeys(by_hand))
            self.neighbours = [
                _neighbour(o) for o in others if not isinstance(o, langfuse.LangfuseSpanProcessor)
            ]
            theirs = [n for n in self.neighbours if not any(n.processor is extra for extra in self._extras)]
            beside_sdk = any(neighbour.langfuse_sdk for neighbour in theirs)
            app = ProviderInfo(
                has_provider=self._has_provider,
                has_exporter=any(neighbour.exporters for neighbour in theirs),
                exports_elsewhere=any(neighbour.exports_elsewhere for neighbour in theirs),
                sends_to_langfuse=beside_sdk or bool(by_hand),
            )
            routes = [route for route in self._routes if route.applies(app)]
            for route in routes:
                route.load()
            self.application_exporters = [type(e).__name__ for n in theirs for e in n.exporters]
            self.destinations = [route.destination for route in routes] + ([] if beside_sdk else by_hand)

            mapping = [langfuse.Mapping()] if beside_sdk else []
            self._starting = [
                self._stamping.on_start,
                *(route.on_start for route in routes if route.on_start),
                *(each.on_start for each in mapping),
                *(extra.on_start for extra in self._extras),
            ]
            self._ending = [
                self._stamping._on_ending,
                *(each.on_ending for each in mapping),
                *(extra._on_ending for extra in self._extras),
            ]
            self._sampled = [route.on_end for route in routes] + [
                n.note_full_queue for n in theirs if n.queues
            ]
            self._planned, self._seen = processors, None

    def after_fork(self) -> None:
        self._seen = None

    def refresh(self) -> None:
        """Bring the plan up to date with the provider's processors."""
        if self._group._span_processors is not self._planned:
            self._plan()

    def _catch_up(self) -> None:
        processors = self._group._span_processors
        self.refresh()
        if not self._stamping.enabled or pools.watch_worker():
            self._seen = processors

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        try:
            if self._group._span_processors is not self._seen:
                self._catch_up()
            for hook in self._starting:
                hook(span, parent_context)
        except Exception as error:
            _guard.report(error)

    def _on_ending(self, span: Span) -> None:
        try:
            if self._group._span_processors is not self._seen:
                self._catch_up()
            for hook in self._ending:
                hook(span)
        except Exception as error:
            _guard.report(error)

    def on_end(self, span: ReadableSpan) -> None:
        try:
            if span._context.trace_flags & 1:  # type: ignore[union-attr]
                for hook in self._sampled:
                    hook(span)
            for extra in self._extras:
                extra.on_end(span)
        except Exception as error:
            _guard.report(error)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        # The provider flushes its processors in turn, and ours must leave the others some time.
        start = monotonic()
        deadline = start + timeout_millis / (2000 if self.neighbours else 1000)
        answers = [
            route.destination.flush(min(deadline, start + exits.RETRY_SECONDS)) for route in self._routes
        ]
        return all_true(answers, deadline)

    def shutdown(self) -> None:
        """Only drains, since the destinations may also serve a provider that replaces this one."""
        with _guard:
            self.refresh()
            for neighbour in self.neighbours:
                neighbour.stopped = True
            exits.drain([route.destination for route in self._routes])


class _UnknownGroup:
    _span_processors = ()


def _neighbour(processor: object) -> ExternalProcessor:
    if id(processor) not in _neighbours:
        _neighbours[id(processor)] = ExternalProcessor(processor)
    return _neighbours[id(processor)]


def release_neighbours() -> None:
    with _lock:
        while _neighbours:
            _neighbours.popitem()[1].release()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for neighbour in _neighbours.values():
        neighbour.after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
