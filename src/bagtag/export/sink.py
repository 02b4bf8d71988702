"""`Sink`: one output for spans, such as an OTLP receiver, Langfuse or the local store."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple, TypeVar

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span

from bagtag.compat.forks import in_forked_child
from bagtag.export.batch import BatchQueue
from bagtag.export.counts import DeliveryCount
from bagtag.export.exits import JOB_SECONDS
from bagtag.export.waiting import Future, in_thread
from bagtag.export.workers import Workers
from bagtag.guard import Guard
from bagtag.settings.export import Batching

T = TypeVar("T")

_guard = Guard("closing a destination")


class ProviderInfo(NamedTuple):
    """What the application has set up for itself on one tracer provider."""

    made_by_bagtag: bool = False
    parts: tuple[object, ...] = ()
    """Its other processors, and the processors and exporters that those wrap."""
    sinks: tuple[Sink, ...] = ()
    """The sinks that the application added by hand, each in a `SinkProcessor`, in order."""
    has_exporter: bool = False
    exports_elsewhere: bool = False
    """Whether it sends spans out of the process, other than to Langfuse."""
    has_langfuse_sdk: bool = False


class Hooks(NamedTuple):
    """What a sink does with the spans of one provider. These run on the application's threads."""

    on_start: Callable[[Span, Context | None], object] | None = None
    on_ending: Callable[[Span], object] | None = None
    on_end: Callable[[ReadableSpan], object] | None = None
    """Gets each sampled span, after the content policy. Other sinks share it, so it must not be changed."""


class Probe(NamedTuple):
    ok: bool
    detail: str


class Sink:
    """A subclass makes its queues with `new_queue`, and feeds them from `hooks`.

    Batching, retries, the limit on memory, flushes and the count of losses are then done for it.
    Making one starts no thread and opens nothing.

    Args:
        kind: `otlp`, `langfuse`, `local`, or a name from `OTEL_TRACES_EXPORTER`.
        address: Where it sends, in words that are safe to print.
        batching: The limits of each queue.
        threads: The most threads that its queues share.
    """

    def __init__(self, kind: str, address: str, batching: Batching, threads: int = 1) -> None:
        self.kind = kind
        self.address = address
        self._workers = Workers(kind, address, batching, threads)
        _all_sinks.add(self)

    def hooks(self, provider: ProviderInfo) -> Hooks | None:
        """What to do with this provider's spans, or `None` to leave them to the application.

        It is asked again whenever the provider's processors change. Import what sending needs here: a
        fork while an export thread is importing would hang the child.
        """
        raise NotImplementedError

    def check(self) -> str | None:
        """Raise if spans could not be delivered now, and store none. A result is shown by `doctor`."""
        return None

    def release(self) -> None:
        """Close connections. Nothing more will be sent."""

    def after_fork(self) -> None:
        """Start afresh in a forked child. Closing the parent's connections there would harm the parent."""
        self._workers.after_fork()

    def new_queue(self, send: Callable[[list[T]], object], address: str | None = None) -> BatchQueue[T]:
        """A queue whose batches go to `send`, on an export thread. An empty one needs no closing.

        `send` returns if the batch arrived, and otherwise raises `ExportError`.
        """
        queue = BatchQueue(self._workers, send, address or self.address)
        self._workers.all_queues.add(queue)
        return queue

    @property
    def count(self) -> DeliveryCount:
        return self._workers.count

    @property
    def delivered(self) -> int:
        return self.count.delivered

    @property
    def dropped(self) -> int:
        return self.count.dropped

    @property
    def failed(self) -> int:
        return self.count.failed

    @property
    def pending(self) -> int:
        return sum(queue.pending for queue in self._workers.active_queues())

    @property
    def is_failing(self) -> bool:
        """Whether spans are waiting for a server that has just failed, or been slow, to take some."""
        queues = self._workers.active_queues()
        return any(queue.is_slow or queue.has_been_sending_for(JOB_SECONDS * 0.9) for queue in queues)

    def request_finished(self, now: float) -> None:
        self._workers.request_finished(now)

    def flush(self, retry_until: float, *, reports: bool = True) -> Future[bool]:
        """Start sending what is queued. The answer is whether every span so far has arrived.

        It is false at once if that would take another attempt after `retry_until`, a `monotonic()` time.
        Without `reports`, nobody will see the answer, so earlier losses are left for the next flush.
        """
        return self._workers.flush(retry_until, self.count.answer_flush if reports else lambda: True)

    def report_losses(self, *, pending: bool) -> None:
        """Log how many spans were lost, with those still `pending` if they will never be sent."""
        self.count.report_losses(self.pending if pending else 0)

    def probe(self, timeout: float = 5) -> Probe:
        """Whether the destination answers and accepts our credentials. No span is stored."""

        def attempt() -> Probe:
            try:
                return Probe(True, self.check() or "ready")
            except Exception as error:
                return Probe(False, str(error))

        answer = in_thread(attempt).wait(monotonic() + timeout)
        return answer or Probe(False, f"no answer in {timeout:g} s; check the address and any firewall")

    def close(self) -> None:
        """Stop without sending more."""
        self._workers.close()
        with _guard:
            self.release()


# Not on the runtime, since a `SinkProcessor` works without `setup()`.
_all_sinks: weakref.WeakSet[Sink] = weakref.WeakSet()


def _reset_sinks() -> None:
    for sink in _all_sinks:
        sink.after_fork()


in_forked_child(_reset_sinks)
