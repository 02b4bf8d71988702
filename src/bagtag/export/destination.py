"""One place that spans go to, with a queue and a thread of its own so that it can hold up no other."""

import contextvars
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from opentelemetry import context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from bagtag import env
from bagtag.export import exits
from bagtag.export.copies import size_of
from bagtag.export.waiting import THREAD_PREFIX, Future, SignalSafeEvent, in_thread
from bagtag.guard import Guard, logger

MAX_BATCH_BYTES = 3_500_000  # gRPC servers stop at 4 MiB, and Langfuse at 5 MB.
MAX_QUEUE_BYTES = 256_000_000

_guard = Guard("exporting spans")


class ExportError(Exception):
    """Why a batch did not arrive and what to do about it, in words that hold no secret."""

    def __init__(
        self, problem: str, *, retry_in: float | None = None, divisible: bool = False, rejected: int = 0
    ) -> None:
        super().__init__(problem)
        self.retry_in = retry_in
        self.divisible = divisible
        self.rejected = rejected


class Probe(NamedTuple):
    ok: bool
    detail: str


class _Flush(NamedTuple):
    retry_until: float
    answer: Future[bool]


def _positive(name: str, default: int) -> int:
    value = env.text(name) or str(default)
    if not value.isdecimal() or int(value) == 0:
        raise env.SettingError(f"{name} is {value!r}; set it to a whole number above 0, such as {default}")
    return int(value)


class Destination:
    """Sends spans in batches. `dropped` counts those it had no room for, and `failed` those refused.

    `kind` is `otlp`, `langfuse`, `local`, or a name from `OTEL_TRACES_EXPORTER`. `address` is safe to print.
    """

    def __init__(
        self,
        kind: str,
        address: str,
        new_exporter: Callable[[], SpanExporter],
        prepare: Callable[[ReadableSpan], ReadableSpan] | None = None,
        check: Callable[[], object] | None = None,
    ) -> None:
        self.kind = kind
        self.address = address
        self._new_exporter = new_exporter
        self._prepare = prepare
        self._check = check or self._send_nothing
        self._max_queue = _positive("OTEL_BSP_MAX_QUEUE_SIZE", 50_000)
        self._max_batch = min(_positive("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512), self._max_queue)
        self._delay = _positive("OTEL_BSP_SCHEDULE_DELAY", 1000) / 1000
        self._closed = False
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        self.delivered = self.dropped = self.failed = 0
        self._exporter: SpanExporter | None = None
        self._queue: deque[ReadableSpan] = deque()
        # Spans also end in finalizers and signal handlers, so `add` and `flush` wait for no lock.
        self._flushes: deque[_Flush] = deque()
        self._bell = SignalSafeEvent()
        self._started = threading.Lock()
        self._thread: threading.Thread | None = None
        self._capacity = self._max_queue
        self._batch = self._max_batch
        self._wake_threshold = self._in_flight = self._attempts = 0
        self._losses_told = self._losses_settled = self._losses_logged = 0
        self._warned_at = 0.0
        self._problem = ""
        self._warned: set[str] = set()

    is_failing = False

    @property
    def pending(self) -> int:
        return len(self._queue) + self._in_flight

    def add(self, span: ReadableSpan) -> None:
        queue = self._queue
        if len(queue) < self._wake_threshold:
            queue.append(span)
        elif self._closed:
            self.dropped += 1
        elif len(queue) >= self._capacity:
            self.dropped += 1
            self._warn("the queue is full, so new spans are dropped; OTEL_BSP_MAX_QUEUE_SIZE sets its size")
        else:
            queue.append(span)
            if exits.begun:
                exits.finish()
            else:
                self._wake_threshold = self._capacity
                self._wake(None)

    def flush(self, retry_until: float, *, reports: bool = True) -> Future[bool]:
        """Start sending what is queued. The answer is whether every span so far has arrived.

        A loss keeps the answer false until it has been told and newer spans have got through.
        """
        answer: Future[bool] = Future()
        if exits.begun:
            self._wake_threshold = 0
        if self._closed or not (self._started.locked() or self._queue):
            answer.set(not self.pending and self.dropped + self.failed == self._losses_settled)
        elif not self._wake(_Flush(retry_until, answer)):
            answer.set(self._send(len(self._queue)) is None and not self.failed)
        return answer

    def probe(self, timeout: float = 5) -> Probe:
        """Whether the destination answers and accepts our credentials. No span is stored."""

        def attempt() -> Probe:
            try:
                self._check()
            except Exception as error:
                return Probe(False, str(error))
            return Probe(True, "ready")

        answer = in_thread(attempt).wait(monotonic() + timeout)
        return answer or Probe(False, f"no answer in {timeout:g} s; check the address and any firewall")

    def report_losses(self, *, pending: bool) -> None:
        """Log how many spans were lost, with those still `pending` if they will never be sent."""
        self._log_losses(self.dropped + self.failed + (self.pending if pending else 0))

    def close(self) -> None:
        """Stop without sending more. A thread that is waiting for a server ends when that wait does."""
        self._closed = True
        self._wake_threshold = 0
        self._bell.set()
        if self._thread is not None:
            self._thread.join(0.1 if self._in_flight else 2)
        self._queue.clear()

    def _send_nothing(self) -> None:
        exporter = self._new_exporter()
        try:
            _export(exporter, [])
        finally:
            exporter.shutdown()

    def _log_losses(self, lost: int) -> None:
        # A bad disk costs one line in all, which it has had.
        if lost > self._losses_logged and not (self.kind == "local" and self.failed and not self.delivered):
            self._losses_logged = lost
            why = self._problem or ("the queue was full" if self.dropped else "it did not answer in time")
            self._warn(f"{lost:,} of {lost + self.delivered:,} spans were lost: {why}")

    def _recovered(self) -> None:
        """Once a minute at most, count what an outage cost and let the next one be logged afresh."""
        if self._warned and monotonic() > self._warned_at + 60:
            self._log_losses(self.dropped + self.failed)
            self._warned.clear()
        if self.dropped + self.failed == self._losses_logged:
            self._problem = ""

    def _warn(self, problem: str) -> None:
        if problem not in self._warned and len(self._warned) < 20:
            self._warned.add(problem)
            self._warned_at = monotonic()
            logger.warning("bagtag, sending spans to %s: %s", self.address, problem)

    def _wake(self, flush: _Flush | None) -> bool:
        if self._started.acquire(blocking=False):
            # An empty context, since some instrumentors hand a new thread the request that started it.
            thread = threading.Thread(
                target=contextvars.Context().run,
                args=[self._work],
                name=THREAD_PREFIX + self.kind,
                daemon=True,
            )
            try:
                thread.start()
            except RuntimeError:  # Python 3.12 starts no thread once it is exiting.
                self._started.release()
                return False
            self._thread = thread
        if flush is not None:
            self._flushes.append(flush)
        self._bell.set()
        return True

    def _work(self) -> None:
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        flushes: list[_Flush] = []
        due = monotonic() + self._delay
        # Made here, so that it blocks only a greenlet if gevent has turned this thread into one.
        self._bell = SignalSafeEvent()
        self._bell.set()
        while True:
            self._bell.wait(due)
            while self._flushes:
                flushes.append(self._flushes.popleft())
            if self._closed:
                break
            queued = len(self._queue)
            if flushes or monotonic() >= due:
                pause = self._send(queued)
                due = monotonic() + (self._delay if pause is None else pause)
                flushes = self._answer(flushes, None if pause is None else due)
            elif not self._attempts and (pause := self._send(queued - queued % self._max_batch)):
                due = monotonic() + pause
            if not (self._attempts or exits.begun):
                self._wake_threshold = min(self._max_batch - 1, self._capacity)
        for flush in flushes:
            flush.answer.set(False)
        if self._exporter is not None:
            with _guard:
                self._exporter.shutdown()

    def _answer(self, flushes: list[_Flush], retry_at: float | None) -> list[_Flush]:
        """Answer the flushes that need not wait for the next attempt, and return the rest."""
        losses = self.dropped + self.failed
        if flushes and retry_at is None:
            self._losses_told = losses
        for flush in flushes:
            if retry_at is None or flush.retry_until < retry_at:
                flush.answer.set(retry_at is None and losses == self._losses_settled)
        return [flush for flush in flushes if retry_at is not None and flush.retry_until >= retry_at]

    def _send(self, count: int) -> float | None:
        """Send the oldest `count` spans. If they must be tried again, return after how many seconds."""
        while count > 0 and not self._closed:
            taken: list[ReadableSpan] = []
            try:
                batch = self._take(min(count, self._batch), taken)
                self._exporter = self._exporter or self._new_exporter()
                _export(self._exporter, batch)
            except ExportError as failure:
                self._problem = str(failure)
                if failure.retry_in is not None:
                    self._queue.extendleft(reversed(taken))
                    self._attempts += 1
                    if self._attempts > 1:  # One failure is routine: a connection that was idle too long.
                        self._warn(self._problem)
                    return max(failure.retry_in, min(0.1 * 2 ** min(self._attempts - 1, 6), 5))
                if failure.divisible and len(taken) > 1:
                    self._queue.extendleft(reversed(taken))
                    self._batch = len(taken) // 2
                    continue
                rejected = min(failure.rejected, len(taken)) or len(taken)
                self.delivered += len(taken) - rejected
                self._fail(rejected, self._problem)
            except Exception as error:
                self._fail(len(taken), str(error) or type(error).__name__)
            else:
                self.delivered += len(taken)
                self._losses_settled = self._losses_told
                self._recovered()
                self._batch = min(self._batch * 2, self._max_batch)
            finally:
                self._in_flight = 0
            self._attempts = 0
            count -= len(taken) or count
        return None

    def _fail(self, count: int, problem: str) -> None:
        self.failed += count
        self._problem = problem
        self._warn(problem)

    def _take(self, count: int, taken: list[ReadableSpan]) -> list[ReadableSpan]:
        """Move up to `count` spans from the queue to `taken`, and return them as they are to be sent."""
        batch: list[ReadableSpan] = []
        total = 0
        while len(batch) < count:
            taken.append(span := self._queue.popleft())
            self._in_flight += 1
            span = self._prepare(span) if self._prepare else span
            size = size_of(span)
            if batch and total + size > MAX_BATCH_BYTES:
                self._queue.appendleft(taken.pop())
                self._in_flight -= 1
                break
            batch.append(span)
            total += size
        # Measuring each span as it ends would cost the application, so the latest batch stands for all.
        self._capacity = max(min(self._max_queue, MAX_QUEUE_BYTES * len(batch) // total), self._max_batch)
        self._wake_threshold = min(self._wake_threshold, self._capacity)
        return batch


def _export(exporter: SpanExporter, batch: list[ReadableSpan]) -> None:
    if exporter.export(batch) is SpanExportResult.FAILURE:
        raise ExportError(f"{type(exporter).__name__} reported a failure")


_all: weakref.WeakSet[Destination] = weakref.WeakSet()
_inherited: list[object] = []


def _after_fork() -> None:
    for destination in _all:
        # The parent sends what it queued. Its connections are kept, as closing them here would harm it.
        _inherited.append(destination._exporter)
        destination._reset()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
