"""The span processors that the application, or another library, has put on a tracer provider."""

import threading
from collections import deque
from collections.abc import Iterator
from time import monotonic
from typing import Any

from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from bagtag.export.waiting import Future, in_thread


def is_langfuse_sdk(processor: object) -> bool:
    return any(kind.__module__.startswith("langfuse.") for kind in type(processor).__mro__)


def parts_of(processor: object, seen: set[int] | None = None) -> Iterator[Any]:
    """The processor, and the processors and exporters that it wraps. An exporter's own parts are left out."""
    seen = set() if seen is None else seen
    if id(processor) in seen:
        return
    seen.add(id(processor))
    yield processor
    if isinstance(processor, SpanExporter):
        return
    if (exporter := getattr(processor, "span_exporter", None)) is not None and id(exporter) not in seen:
        seen.add(id(exporter))
        yield exporter
    for value in list(getattr(processor, "__dict__", {}).values()):
        for part in value[:50] if isinstance(value, tuple | list) else [value]:
            if isinstance(part, SpanProcessor | SpanExporter):
                yield from parts_of(part, seen)


class ExternalProcessor:
    """Someone else's processor, with a flush that keeps to a deadline and knows of losses.

    The SDK's own does neither, so its exporters and queues are watched.
    """

    pending = 0

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        parts = list(parts_of(processor))
        self.langfuse_sdk = any(map(is_langfuse_sdk, parts))
        self.exporters = [part for part in parts if hasattr(part, "export")]
        queues = (getattr(getattr(part, "_batch_processor", None), "_queue", None) for part in parts)
        self.queues = [queue for queue in queues if isinstance(queue, deque)]
        self.delivered = self.losses = self._losses_told = self._losses_settled = 0
        self.stopped = False
        self._watched: list[tuple[Any, Any]] = []
        self._flushing = threading.BoundedSemaphore(32)
        for exporter in self.exporters:
            if hasattr(exporter, "__dict__") and "export" not in vars(exporter):
                self._watch(exporter)

    @property
    def exports_elsewhere(self) -> bool:
        """Whether it sends spans out of the process, other than to Langfuse."""
        kinds = [type(exporter).__name__ for exporter in self.exporters]
        return not self.langfuse_sdk and any("Console" not in k and "InMemory" not in k for k in kinds)

    def _watch(self, exporter: Any) -> None:
        def export(spans: Any, *args: Any, **kwargs: Any) -> Any:
            result = SpanExportResult.FAILURE
            try:
                result = type(exporter).export(exporter, spans, *args, **kwargs)
                return result
            finally:
                if result is SpanExportResult.FAILURE:
                    self.losses += 1
                else:
                    self.delivered += 1
                    self._losses_settled = self._losses_told

        vars(exporter)["export"] = export
        self._watched.append((exporter, export))

    def note_full_queue(self, span: object) -> None:
        """Called just before the processor gets a span, which a full queue makes room for by a loss."""
        for queue in self.queues:
            if len(queue) == queue.maxlen:
                self.losses += 1

    def release(self) -> None:
        for exporter, export in self._watched:
            if vars(exporter).get("export") is export:
                del vars(exporter)["export"]

    def after_fork(self) -> None:
        self._losses_settled = self._losses_told = self.losses
        self._flushing = threading.BoundedSemaphore(32)

    def flush(self, retry_until: float) -> Future[bool]:
        def flush() -> bool:
            if self.stopped:  # It sent what it had as it stopped, and the SDK's answer is now always false.
                settled, self._losses_settled = self._losses_settled, self.losses
                return settled == self.losses
            # Threads must not pile up behind a processor that is stuck.
            if not self._flushing.acquire(blocking=False):
                return False
            try:
                flushed = self.processor.force_flush(int(min(max(retry_until - monotonic(), 4), 3600) * 1000))
            except Exception:
                return False
            finally:
                self._flushing.release()
            self._losses_told = self.losses
            return flushed is not False and self.losses == self._losses_settled

        return in_thread(flush, "bagtag-flush")

    def report_losses(self, *, pending: bool) -> None:
        """Their exporters log for themselves."""
