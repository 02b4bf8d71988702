"""A queue that sends its items in batches, and tries again without letting one batch hold up another."""

from __future__ import annotations

import heapq
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Generic, TypeVar

from bagtag.export import exits
from bagtag.export.errors import ExportError, Retry

if TYPE_CHECKING:
    from bagtag.export.workers import Flush, Workers

T = TypeVar("T")

MAX_BATCH_BYTES = 3_500_000  # gRPC servers stop at 4 MiB, and Langfuse at 5 MB.
MAX_QUEUE_BYTES = 256_000_000
"""For all the queues of one sink together."""
FEW_ATTEMPTS = 5
MAX_TIMES_PASSED = 20
"""A batch is given up once it has failed this often while others were getting through."""
MAX_PAUSE_SECONDS = 5.0
MAX_SERVER_PAUSE_SECONDS = 60.0
QUIET_SECONDS = 1.0
SLOW_SECONDS = 1.0

_BYTES_PER_ITEM = 250
"""The memory that Python's objects take, beside the item's own bytes."""
_FULL = "the queue is full, so new spans are dropped; OTEL_BSP_MAX_QUEUE_SIZE sets its size, up to 256 MB"

_jitter = random.SystemRandom()  # It leaves the application's sequence alone, and differs in each child.


def _pause_after(failures: int) -> float:
    if failures == 0:
        return 0
    return min(0.1 * 2.0 ** min(failures - 1, 6), MAX_PAUSE_SECONDS) * _jitter.uniform(0.6, 1.0)


@dataclass(order=True)
class _Batch(Generic[T]):
    not_before: float
    position: int
    """How many items had entered the queue before its first."""
    entries: list[tuple[T, int]] = field(compare=False)
    failures: int = 0
    doubtful_failures: int = 0
    times_passed: int = 0
    successes_seen: int = 0

    @property
    def size(self) -> int:
        return sum([size for _, size in self.entries])


class BatchQueue(Generic[T]):
    """Items on their way to one place. `Sink.new_queue` makes one.

    Spans also end in finalizers and signal handlers, so `add` takes no lock. It only appends, and adds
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
        """Whether the latest attempt failed or took long."""
        self._new: deque[tuple[T, int]] = deque()
        self._new_bytes = 0
        self._taken = 0
        self._in_flight = 0
        self._retries: list[_Batch[T]] = []
        self._items_to_retry = 0
        self._max_bytes: float = MAX_BATCH_BYTES
        self._send_at: float | None = None
        self._has_full_batch = False
        self._last_sent_at = -math.inf
        self._was_quiet = False
        self._flush_targets: list[tuple[Flush, int]] = []
        self._successes = 0
        self._failures_in_a_row = 0
        self._new_batches_failed = 0
        self._retries_pause_until = self._new_pause_until = self._server_pause_until = 0.0

    @property
    def pending(self) -> int:
        return len(self._new) + self._items_to_retry + self._in_flight

    @property
    def is_failing(self) -> bool:
        return self._failures_in_a_row > 0

    def has_been_sending_for(self, seconds: float) -> bool:
        return self._in_flight > 0 and monotonic() - self._last_sent_at >= seconds

    def add(self, item: T, size: int) -> None:
        """Queue an item that takes `size` bytes, or count it as dropped. It never waits for the server."""
        workers = self._workers
        size += _BYTES_PER_ITEM
        is_near_limit = workers.bytes + size > MAX_QUEUE_BYTES * 0.9
        if len(self._new) + self._items_to_retry >= self._max_queue or (
            is_near_limit and not self._may_use_reserve(size)
        ):
            workers.count.drop(_FULL)
            return
        workers.bytes += size
        self._new_bytes += size
        self._new.append((item, size))
        workers.active.add(self)
        if self._send_at is None:
            self._start_batch()
        elif not self._has_full_batch and self._holds_full_batch():
            self._has_full_batch = True
            workers.wake(self)
        if exits.begun:
            exits.finish()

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
        return len(self._new) >= self._max_batch or self._new_bytes >= MAX_BATCH_BYTES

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
        self._stop_timer_if_empty()  # An `add` may have started it after its item had been taken.
        while self.flushes:
            self._flush_targets.append((self.flushes.popleft(), self._taken + len(self._new)))
            # A flush is worth one attempt at once, unless the server itself asked for the pause.
            self._retries_pause_until = self._new_pause_until = 0
            for batch in self._retries:
                batch.not_before = 0
            heapq.heapify(self._retries)
        due = max(min(self._new_batch_due(), self._retry_due()), self._server_pause_until)
        if self._flush_targets:
            self._answer_flushes(due)
        return due

    def _new_batch_due(self) -> float:
        if not self._new:
            return math.inf
        if self._has_full_batch or any(target > self._taken for _, target in self._flush_targets):
            return self._new_pause_until
        return max(self._send_at or 0, self._new_pause_until)

    def _retry_due(self) -> float:
        if not self._retries:
            return math.inf
        return max(self._retries[0].not_before, self._retries_pause_until)

    def _answer_flushes(self, due: float) -> None:
        first_unsent = min([self._taken, *(batch.position for batch in self._retries)])
        # A server that names a time to come back is worth a longer wait than one that cannot be reached.
        grace = exits.SERVER_PAUSE_SECONDS if self._server_pause_until > monotonic() else 0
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
        if self._retry_due() < self._new_batch_due():
            batch = heapq.heappop(self._retries)
            self._in_flight = len(batch.entries)
            self._items_to_retry -= len(batch.entries)
        else:
            batch = self._take_new_batch()
        started = self._last_sent_at = monotonic()
        try:
            self._send([item for item, _ in batch.entries])
        except ExportError as error:
            self._handle_failure(batch, error)
        except BaseException as error:  # Even `SystemExit`, from a user's function, must not end the thread.
            self._handle_failure(batch, ExportError(str(error) or type(error).__name__))
        else:
            self._workers.count.deliver(len(batch.entries))
            self._workers.release(batch.size)
            self._note_success()
        self._in_flight = 0
        self.is_slow = self.is_failing or monotonic() - started > SLOW_SECONDS

    def _take_new_batch(self) -> _Batch[T]:
        new = self._new
        entries = [new.popleft()]
        size = entries[0][1]
        for _ in range(min(self._max_batch - 1, len(new))):
            if size + new[0][1] > self._max_bytes:
                break
            size += new[0][1]
            entries.append(new.popleft())
        batch = _Batch(0, self._taken, entries, successes_seen=self._successes)
        self._in_flight = len(entries)
        self._taken += len(entries)
        self._new_bytes -= size
        # Each flag is cleared before the queue is looked at, so that an `add` in between is not missed.
        self._has_full_batch = False
        if self._holds_full_batch():
            self._has_full_batch = True
        self._stop_timer_if_empty()
        return batch

    def _stop_timer_if_empty(self) -> None:
        """Make the next `add` start a batch, and so wake a worker."""
        if not self._new:
            self._was_quiet = False
            self._send_at = None
            if self._new:
                self._send_at = monotonic() + self._workers.batching.delay

    def _note_success(self) -> None:
        self._successes += 1
        self._failures_in_a_row = self._new_batches_failed = 0
        self._retries_pause_until = self._new_pause_until = 0
        self._max_bytes = min(self._max_bytes * 1.1, MAX_BATCH_BYTES)

    def _handle_failure(self, batch: _Batch[T], error: ExportError) -> None:
        count = self._workers.count
        items = len(batch.entries)
        if error.divisible and items > 1:
            self._max_bytes = min(self._max_bytes, batch.size // 2)
            half = items // 2
            self._keep(_Batch(0, batch.position, batch.entries[:half]))
            self._keep(_Batch(0, batch.position + half, batch.entries[half:]))
            return
        if error.retry is not Retry.NEVER:
            self._pause(batch, error)
            if batch.doubtful_failures < FEW_ATTEMPTS and batch.times_passed < MAX_TIMES_PASSED:
                # One failure is routine: a connection that was idle for too long, say.
                count.note(error, self._address, log=self._failures_in_a_row > 1)
                self._keep(batch)
                return
        rejected = min(error.rejected, items) or items
        if rejected < items:
            count.deliver(items - rejected)
            self._note_success()
        count.fail(rejected, error, self._address)
        self._workers.release(batch.size)

    def _pause(self, batch: _Batch[T], error: ExportError) -> None:
        """Back off. New items wait only if new batches keep failing, which means that the server is down."""
        now = monotonic()
        if batch.failures == 0:
            self._new_pause_until = now + _pause_after(self._new_batches_failed)
            self._new_batches_failed += 1
        batch.failures += 1
        if error.retry is Retry.FEW_TIMES:
            batch.doubtful_failures += 1
        if batch.successes_seen != self._successes:
            batch.successes_seen = self._successes
            batch.times_passed += 1
        batch.not_before = now + _pause_after(batch.failures)
        self._failures_in_a_row += 1
        self._retries_pause_until = now + _pause_after(self._failures_in_a_row)
        if error.wait > 0:
            self._server_pause_until = now + min(error.wait, MAX_SERVER_PAUSE_SECONDS)

    def _keep(self, batch: _Batch[T]) -> None:
        self._items_to_retry += len(batch.entries)
        heapq.heappush(self._retries, batch)
