"""When a queue tries again. A batch that failed waits aside, so that it holds up no later one."""

import heapq
import math
import random
from time import monotonic
from typing import Generic, TypeVar

from bagtag.export.errors import ExportError, Retry

T = TypeVar("T")

FEW_ATTEMPTS = 5
MAX_TIMES_PASSED = 20
"""A batch is given up once it has failed this often while others were getting through."""
MAX_PAUSE_SECONDS = 5.0
MAX_SERVER_PAUSE_SECONDS = 60.0

_jitter = random.SystemRandom()  # It leaves the application's sequence alone, and differs in each child.


def pause_after(failures: int) -> float:
    if failures == 0:
        return 0
    return min(0.1 * 2.0 ** min(failures - 1, 6), MAX_PAUSE_SECONDS) * _jitter.uniform(0.6, 1.0)


class Batch(Generic[T]):
    def __init__(self, position: int, entries: list[tuple[T, int]]) -> None:
        self.position = position
        """How many items had entered the queue before its first."""
        self.entries = entries
        """Each item, with its size."""
        self.not_before = 0.0
        self.failures = 0
        self.doubtful_failures = 0
        """The failures that are worth only a few attempts."""
        self.times_passed = 0
        self.successes_seen = 0

    def __lt__(self, other: "Batch[T]") -> bool:
        return (self.not_before, self.position) < (other.not_before, other.position)

    @property
    def size(self) -> int:
        return sum([size for _, size in self.entries])


class Retries(Generic[T]):
    """The batches of one queue that wait for another attempt, and the pauses that failures have earned."""

    def __init__(self) -> None:
        self.items = 0
        self.failures_in_a_row = 0
        self.new_batches_pause_until = 0.0
        self.server_pause_until = 0.0
        self._batches: list[Batch[T]] = []
        self._pause_until = 0.0
        self._new_batches_failed = 0
        self._successes = 0

    @property
    def due(self) -> float:
        if not self._batches:
            return math.inf
        return max(self._batches[0].not_before, self._pause_until)

    @property
    def oldest_position(self) -> float:
        return min((batch.position for batch in self._batches), default=math.inf)

    def keep(self, batch: Batch[T]) -> None:
        self.items += len(batch.entries)
        heapq.heappush(self._batches, batch)

    def take(self) -> Batch[T]:
        batch = heapq.heappop(self._batches)
        self.items -= len(batch.entries)
        return batch

    def skip_pauses(self) -> None:
        """Allow one attempt at once, unless the server itself asked for the pause."""
        self._pause_until = self.new_batches_pause_until = 0
        for batch in self._batches:
            batch.not_before = 0
        heapq.heapify(self._batches)

    def note_success(self) -> None:
        self._successes += 1
        self.failures_in_a_row = self._new_batches_failed = 0
        self._pause_until = self.new_batches_pause_until = 0

    def note_failure(self, batch: Batch[T], error: ExportError) -> bool:
        """Back off, and say whether the batch is worth another attempt."""
        if error.retry is Retry.NEVER:
            return False
        now = monotonic()
        if batch.failures == 0:
            # New items wait only if new batches keep failing, which means that the server is down.
            self.new_batches_pause_until = now + pause_after(self._new_batches_failed)
            self._new_batches_failed += 1
        elif batch.successes_seen != self._successes:
            batch.times_passed += 1
        batch.successes_seen = self._successes
        batch.failures += 1
        if error.retry is Retry.FEW_TIMES:
            batch.doubtful_failures += 1
        batch.not_before = now + pause_after(batch.failures)
        self.failures_in_a_row += 1
        self._pause_until = now + pause_after(self.failures_in_a_row)
        if error.wait > 0:
            self.server_pause_until = now + min(error.wait, MAX_SERVER_PAUSE_SECONDS)
        return batch.doubtful_failures < FEW_ATTEMPTS and batch.times_passed < MAX_TIMES_PASSED
