"""A queue that sends its items in batches."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from bagtag.export import exits
from bagtag.export.errors import ExportError
from bagtag.export.retries import Batch, Retries

if TYPE_CHECKING:
    from bagtag.export.workers import Flush, Workers

S = TypeVar("S")
T = TypeVar("T")

MAX_BATCH_BYTES = 3_500_000  # gRPC servers stop at 4 MiB, and Langfuse at 5 MB.
MAX_QUEUE_BYTES = 256_000_000
"""For all the queues of one sink together."""
QUIET_SECONDS = 1.0
SLOW_SECONDS = 1.0

_MAX_UNPREPARED = 32
_BYTES_PER_ITEM = 250
"""The memory that Python's objects take, beside the item's own bytes."""
_FULL = "the queue is full, so new spans are dropped; OTEL_BSP_MAX_QUEUE_SIZE sets its size, up to 256 MB"


class BatchQueue(Generic[T]):
    """Items on their way to one place. `Sink.new_queue` makes one.

    Spans also end in finalizers and signal handlers, so adding takes no lock. It only appends, and adds
    to numbers, which the interpreter does in one step. One worker at a time does all the rest.
    """

    def __init__(self, workers: Workers, send: Callable[[list[T]], object], address: str) -> None:
        self._workers = workers
        self._send = send
        self._address = address
        self._max_queue = workers.batching.max_queue
        self._max_batch = workers.batching.max_batch
        self.reset()

    def reset(self) -> None:
        """Forget everything, as a forked child must: its parent sends what was queued."""
        self.flushes: deque[Flush] = deque()
        self.is_slow = False
        """Whether the latest attempt is to be repeated, or took long."""
        self._new: deque[tuple[T, int]] = deque()
        self._new_count = 0
        """The items in `_new`, and those that will be once they are prepared."""
        self._new_bytes = 0
        self._taken = 0
        self._in_flight = 0
        self._retries: Retries[T] = Retries()
        self._max_bytes: float = MAX_BATCH_BYTES
        self._send_at: float | None = None
        self._has_full_batch = False
        self._last_sent_at = -math.inf
        self._was_quiet = False
        self._flush_targets: list[tuple[Flush, int]] = []

    @property
    def pending(self) -> int:
        return self._new_count + self._retries.items + self._in_flight

    def has_been_sending_for(self, seconds: float) -> bool:
        return self._in_flight > 0 and monotonic() - self._last_sent_at >= seconds

    def add(self, item: T, size: int) -> None:
        """Queue an item that takes `size` bytes, or count it as dropped. It never waits for the server."""
        self.add_lazily((item, size), lambda entry: entry)
        self._workers.prepare()

    def add_lazily(self, source: S, prepare: Callable[[S], tuple[T, int]]) -> None:
        """Like `add`, with the item and size that `prepare(source)` gives a little later, on any thread.

        Between two spans the application pushes bagtag's code out of the processor's caches. So encoding
        a few dozen together costs a fraction of encoding each as it ends.
        """
        workers = self._workers
        if self._new_count + self._retries.items >= self._max_queue:
            workers.count.drop(_FULL)
            return
        self._new_count += 1
        workers.unprepared.append((self, source, prepare))
        workers.active.add(self)
        # Sizes are not known until then, so nothing is put off once memory is filling up.
        if len(workers.unprepared) >= _MAX_UNPREPARED or workers.bytes > MAX_QUEUE_BYTES / 8:
            workers.prepare()
        if self._send_at is None:
            self._start_batch()
        elif self._new_count >= self._max_batch:
            self._note_full_batch()
        if exits.begun:
            exits.send_late_span()

    def store(self, source: Any, prepare: Callable[[Any], tuple[T, int]]) -> None:
        """The second half of `add_lazily`, which `Workers.prepare` calls."""
        workers = self._workers
        try:
            item, size = prepare(source)
        except BaseException as error:
            self._new_count -= 1
            workers.count.fail(1, f"a span could not be prepared ({type(error).__name__})")
            if isinstance(error, Exception):
                return
            raise
        size += _BYTES_PER_ITEM
        if workers.bytes + size > MAX_QUEUE_BYTES * 0.9 and not self._may_use_reserve(size):
            self._new_count -= 1
            workers.count.drop(_FULL)
            return
        workers.bytes += size
        self._new_bytes += size
        self._new.append((item, size))
        if self._new_bytes >= MAX_BATCH_BYTES:
            self._note_full_batch()

    def hurry(self, send_at: float) -> None:
        """Send by `send_at`, if the oldest waiting item came after a quiet second."""
        if self._was_quiet and self._send_at is not None and send_at < self._send_at:
            self._send_at = send_at
            self._workers.wake(self)

    def _may_use_reserve(self, size: int) -> bool:
        """The last tenth of a sink's memory is not for a queue that is falling behind the others."""
        workers = self._workers
        if workers.bytes + size > MAX_QUEUE_BYTES:
            return False
        return not workers.is_shared or not (self.is_slow or self._has_full_batch)

    def _holds_full_batch(self) -> bool:
        return self._new_count >= self._max_batch or self._new_bytes >= MAX_BATCH_BYTES

    def _note_full_batch(self) -> None:
        if not self._has_full_batch:
            self._has_full_batch = True
            self._workers.wake(self)

    def _start_batch(self) -> None:
        now = monotonic()
        self._send_at = now + self._workers.batching.delay
        self._has_full_batch = self._holds_full_batch()
        self._was_quiet = now - self._last_sent_at >= QUIET_SECONDS
        if self._was_quiet:
            self._workers.offer_prompt_send(self, now)
        self._workers.wake(self)

    def next_attempt_at(self) -> float:
        """Answer the flushes that need wait no longer, and say when to call `send_batch`, if ever."""
        while self.flushes:
            flush = self.flushes.popleft()
            self._workers.prepare_and_wait()
            self._flush_targets.append((flush, self._taken + len(self._new)))
            self._retries.skip_pauses()
        self._stop_timer_if_empty()
        due = max(min(self._new_batch_due(), self._retries.due), self._retries.server_pause_until)
        if self._flush_targets:
            self._answer_flushes(due)
        return due

    def _stop_timer_if_empty(self) -> None:
        """Make the next item start a batch, and so wake a worker."""
        if not self._new_count:
            self._was_quiet = False
            self._send_at = None
            if self._new_count:  # One came just now, and may have seen the timer still running.
                self._send_at = monotonic() + self._workers.batching.delay

    def _new_batch_due(self) -> float:
        if not self._new_count:
            return math.inf
        pause_until = self._retries.new_batches_pause_until
        if self._has_full_batch or any(target > self._taken for _, target in self._flush_targets):
            return pause_until
        if self._send_at is None:  # The thread that is adding the first item will wake a worker.
            return math.inf
        return max(self._send_at, pause_until)

    def _answer_flushes(self, due: float) -> None:
        first_unsent = min(self._taken, self._retries.oldest_position)
        # A server that names a time to come back is worth a longer wait than one that cannot be reached.
        grace = exits.SERVER_PAUSE_SECONDS if self._retries.server_pause_until > monotonic() else 0
        waiting = []
        for flush, target in self._flush_targets:
            if first_unsent >= target:
                flush.report(self, emptied=True)
            elif due > max(monotonic(), flush.retry_until + grace):
                flush.report(self, emptied=False)
            else:
                waiting.append((flush, target))
        self._flush_targets = waiting

    def send_batch(self) -> None:
        """Make one attempt, with the batch that has been due for longest."""
        self._workers.prepare_and_wait()
        if self._retries.due < self._new_batch_due():
            if self._retries.due > monotonic():  # The new items were all dropped as they were prepared.
                return
            batch = self._retries.take()
        elif self._new:
            batch = self._take_new_batch()
        else:  # The new items were dropped, or are in the hands of a thread that was interrupted.
            self._has_full_batch = False
            self._send_at = monotonic() + 0.1
            return
        self._in_flight = len(batch.entries)
        started = self._last_sent_at = monotonic()
        try:
            self._send([item for item, _ in batch.entries])
        except ExportError as error:
            self._handle_failure(batch, error)
        except BaseException as error:  # Even `SystemExit`, from a user's function, must not end the thread.
            self._handle_failure(batch, ExportError(str(error) or type(error).__name__))
        else:
            self._note_delivered(len(batch.entries))
            self._workers.release(batch.size)
        self._in_flight = 0
        self.is_slow = self._retries.failures_in_a_row > 0 or monotonic() - started > SLOW_SECONDS

    def _take_new_batch(self) -> Batch[T]:
        new = self._new
        entries = [new.popleft()]
        size = entries[0][1]
        for _ in range(min(self._max_batch - 1, len(new))):
            if size + new[0][1] > self._max_bytes:
                break
            size += new[0][1]
            entries.append(new.popleft())
        batch = Batch(self._taken, entries)
        self._taken += len(entries)
        self._new_count -= len(entries)
        self._new_bytes -= size
        # The flag is cleared before the queue is looked at, so that an item added in between is not missed.
        self._has_full_batch = False
        if self._holds_full_batch():
            self._has_full_batch = True
        self._stop_timer_if_empty()
        return batch

    def _note_delivered(self, items: int) -> None:
        self._workers.count.deliver(items)
        self._retries.note_success()
        self._max_bytes = min(self._max_bytes * 1.1, MAX_BATCH_BYTES)

    def _handle_failure(self, batch: Batch[T], error: ExportError) -> None:
        count = self._workers.count
        items = len(batch.entries)
        if error.divisible and items > 1:
            self._max_bytes = min(self._max_bytes, batch.size // 2)
            half = items // 2
            self._retries.keep(Batch(batch.position, batch.entries[:half]))
            self._retries.keep(Batch(batch.position + half, batch.entries[half:]))
        elif self._retries.note_failure(batch, error):
            # One failure is routine: a connection that was idle for too long, say.
            count.note(error, self._address, log=self._retries.failures_in_a_row > 1)
            self._retries.keep(batch)
        else:
            rejected = min(error.rejected, items) or items
            if rejected < items:
                self._note_delivered(items - rejected)
            count.fail(rejected, error, self._address)
            self._workers.release(batch.size)
