"""The span processors that the application, or another library, has put on a tracer provider."""

import threading
from collections.abc import Iterator
from time import monotonic
from typing import Any

from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from bagtag.compat.langfuse_sdk import is_client_processor
from bagtag.compat.otel_provider import queue_of
from bagtag.export.counts import DeliveryCount
from bagtag.export.waiting import Future, in_thread

_MAX_FLUSH_THREADS = 32


def parts_of(processor: object, seen: set[int] | None = None) -> Iterator[Any]:
    """The processor, and the processors and exporters that it wraps. An exporter's own parts are left out."""
    if seen is None:
        seen = set()
    if id(processor) in seen:
        return
    seen.add(id(processor))
    yield processor
    if isinstance(processor, SpanExporter):
        return
    exporter = getattr(processor, "span_exporter", None)
    if exporter is not None and id(exporter) not in seen:
        seen.add(id(exporter))
        yield exporter
    for value in list(getattr(processor, "__dict__", {}).values()):
        candidates = value[:50] if isinstance(value, tuple | list) else [value]
        for part in candidates:
            if isinstance(part, SpanProcessor | SpanExporter):
                yield from parts_of(part, seen)


def exporters_of(processor: object) -> list[Any]:
    return [part for part in parts_of(processor) if hasattr(part, "export")]


def exports_elsewhere(processor: object) -> bool:
    """Whether the processor sends spans out of the process, other than to Langfuse."""
    if any(map(is_client_processor, parts_of(processor))):
        return False
    kinds = [type(exporter).__name__ for exporter in exporters_of(processor)]
    return any("Console" not in kind and "InMemory" not in kind for kind in kinds)


class ExternalProcessor:
    """Someone else's processor, with a flush that keeps to a deadline and knows of losses.

    The SDK's own does neither, so the results of its exporters and the length of its queue are watched.
    """

    pending = 0

    def __init__(self, processor: SpanProcessor) -> None:
        self.processor = processor
        self.queues = [queue for queue in map(queue_of, parts_of(processor)) if queue is not None]
        self.is_shut_down = False
        self._watched: list[tuple[Any, Any]] = []
        self.after_fork()
        for exporter in exporters_of(processor):
            if hasattr(exporter, "__dict__") and "export" not in vars(exporter):
                self._watch(exporter)

    def after_fork(self) -> None:
        self._count = DeliveryCount(type(self.processor).__name__)
        self._latest_failed = False
        self._flushing: set[threading.Thread] = set()

    @property
    def delivered(self) -> int:
        return self._count.delivered

    @property
    def is_failing(self) -> bool:
        return self._latest_failed or bool(self._flushing)

    def _watch(self, exporter: Any) -> None:
        def export(spans: Any, *args: Any, **kwargs: Any) -> Any:
            result = SpanExportResult.FAILURE
            try:
                result = type(exporter).export(exporter, spans, *args, **kwargs)
                return result
            finally:
                self._latest_failed = result is SpanExportResult.FAILURE
                if self._latest_failed:
                    self._count.failed += 1
                else:
                    self._count.deliver(1)

        vars(exporter)["export"] = export
        self._watched.append((exporter, export))

    def note_full_queue(self, span: object) -> None:
        """Called just before the processor gets `span`, which a full queue makes room for by a loss."""
        for queue in self.queues:
            if len(queue) == queue.maxlen:
                self._count.dropped += 1

    def release(self) -> None:
        for exporter, export in self._watched:
            if vars(exporter).get("export") is export:
                del vars(exporter)["export"]

    def flush(self, retry_until: float, *, reports: bool = True) -> Future[bool]:
        def flush() -> bool:
            # One that is shut down sent what it had, and its own answer is always false from then on.
            if not self.is_shut_down and not self._force_flush(retry_until - monotonic()):
                return False
            if not reports:
                return True
            answer = self._count.answer_flush()
            if self.is_shut_down:  # No later export will clear a loss.
                self._count.settle()
            return answer

        return in_thread(flush, "bagtag-flush")

    def _force_flush(self, seconds: float) -> bool:
        if len(self._flushing) >= _MAX_FLUSH_THREADS:  # They must not pile up behind one that is stuck.
            return False
        self._flushing.add(threading.current_thread())
        try:
            return self.processor.force_flush(int(min(max(seconds, 4), 3600) * 1000)) is not False
        except Exception:
            return False
        finally:
            self._flushing.discard(threading.current_thread())

    def report_losses(self, *, pending: bool) -> None:
        """Their exporters log for themselves."""
