"""The threads that send the batches of one sink, whether it has one queue or hundreds."""

import contextvars
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from bagtag.compat.otel_provider import suppress_instrumentation
from bagtag.export.batch import BatchQueue
from bagtag.export.counts import DeliveryCount
from bagtag.export.waiting import THREAD_PREFIX, Future, SignalSafeEvent
from bagtag.guard import Guard
from bagtag.settings.export import Batching

PROMPT_SECONDS = 0.05
"""How long a finished request's spans wait for the server's own span, which ends a little later."""

_PREPARE_SECONDS = 1.0

_guard = Guard("exporting spans")


class Flush:
    """One call of `flush`, which is answered when each of its queues has reported."""

    def __init__(self, queues: list[BatchQueue[Any]], claim: Callable[[], bool], retry_until: float) -> None:
        self.retry_until = retry_until
        self.answer: Future[bool] = Future()
        self._waiting_for = set(queues)
        self._claim = claim
        self._all_emptied = True

    def report(self, queue: BatchQueue[Any], *, emptied: bool) -> None:
        self._all_emptied &= emptied
        self._waiting_for.discard(queue)
        if not self._waiting_for:
            self.answer.set(self._all_emptied and self._claim())


class Workers:
    """Serves each queue when it is due, with one thread at a time. Threads start as they are needed.

    One idle thread holds `_turn`, keeps the schedule and waits for the next queue. The application's
    threads only append to `_woken`, and so never wait for a lock.
    """

    def __init__(self, name: str, address: str, batching: Batching, max_threads: int) -> None:
        self.batching = batching
        self.count = DeliveryCount(address)
        self.is_shared = max_threads > 1
        self.all_queues: weakref.WeakSet[BatchQueue[Any]] = weakref.WeakSet()
        self._name = THREAD_PREFIX + name
        self._address = address
        self._max_threads = max_threads
        self._closed = False
        self._reset()

    def _reset(self) -> None:
        self.bytes = 0
        self.active: set[BatchQueue[Any]] = set()
        """The queues that may hold items. The others are not kept alive."""
        self.unprepared: deque[tuple[BatchQueue[Any], Any, Callable[[Any], Any]]] = deque()
        self._preparing: set[object] = set()
        self._woken: deque[BatchQueue[Any]] = deque()
        self._finished: deque[BatchQueue[Any]] = deque()
        self._busy: dict[BatchQueue[Any], bool] = {}
        """Each queue that a thread is serving, and whether it was slow before."""
        self._due: dict[BatchQueue[Any], float] = {}
        self._slow_due: dict[BatchQueue[Any], float] = {}
        self._after_quiet: set[BatchQueue[Any]] = set()
        self._request_finished_at = -math.inf
        self._threads: list[threading.Thread] = []
        self._started = threading.Lock()
        self._turn = threading.Lock()
        self._event = SignalSafeEvent()

    def after_fork(self) -> None:
        self._reset()
        self.count = DeliveryCount(self._address, terse=self.count.terse)
        for queue in self.all_queues:
            queue.reset()

    def active_queues(self) -> list[BatchQueue[Any]]:
        return [queue for queue in self.active.copy() if queue.pending or queue in self._busy]

    def prepare(self) -> None:
        """Finish what `add_lazily` has put off, for all the queues. Any thread may, and several at once."""
        this_call = object()
        try:
            self._preparing.add(this_call)
            for _ in range(len(self.unprepared)):
                queue, source, prepare = self.unprepared.popleft()
                queue.store(source, prepare)
        except IndexError:  # Another thread took the last.
            pass
        finally:
            self._preparing.discard(this_call)

    def prepare_and_wait(self) -> None:
        """Like `prepare`, and wait for the items that other threads have in hand."""
        self.prepare()
        others = self._preparing.copy()
        # A thread that a signal's handler has interrupted may never finish.
        deadline = monotonic() + _PREPARE_SECONDS
        while others & self._preparing and monotonic() < deadline:
            sleep(0.001)

    def release(self, size: int) -> None:
        self.bytes -= size

    def wake(self, queue: BatchQueue[Any]) -> None:
        """Have the queue's next attempt worked out again."""
        self._woken.append(queue)
        if not self._closed and self._started.acquire(blocking=False):
            # Made this late because gevent may have replaced the kind of lock since set-up.
            self._turn, self._event = threading.Lock(), SignalSafeEvent()
            if not self._start_thread():
                self._started.release()
        self._event.set()

    def offer_prompt_send(self, queue: BatchQueue[Any], now: float) -> None:
        """Note a queue that has an item after a quiet second, to be sent when a request finishes."""
        self._after_quiet.add(queue)
        if now - self._request_finished_at < PROMPT_SECONDS:
            queue.hurry(now + PROMPT_SECONDS)

    def request_finished(self, now: float) -> None:
        self._request_finished_at = now
        while self._after_quiet:
            with suppress(KeyError):  # Another thread took the last one.
                self._after_quiet.pop().hurry(now + PROMPT_SECONDS)

    def flush(self, retry_until: float, claim: Callable[[], bool]) -> Future[bool]:
        queues = self.active_queues()
        flush = Flush(queues, claim, retry_until)
        if self._closed or not queues:
            flush.answer.set(not queues and claim())
            return flush.answer
        for queue in queues:
            queue.flushes.append(flush)
            self.wake(queue)
        if not self._started.locked():  # Python 3.12 starts no thread once it is exiting.
            contextvars.Context().run(self._work, flush)
        return flush.answer

    def close(self) -> None:
        """Stop without sending more. A thread that is waiting for a server ends when that wait does."""
        self._closed = True
        self._event.set()
        deadline = monotonic() + (0.1 if self.active_queues() else 2)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - monotonic()))

    def _start_thread(self) -> bool:
        # An empty context, since some instrumentors hand a new thread the request that started it.
        thread = threading.Thread(
            target=contextvars.Context().run, args=[self._work], name=self._name, daemon=True
        )
        try:
            thread.start()
        except RuntimeError:
            return False
        self._threads.append(thread)
        return True

    def _work(self, until: Flush | None = None) -> None:
        suppress_instrumentation()
        while (queue := self._wait_for_queue(until)) is not None:
            with _guard:
                queue.send_batch()
            self._finished.append(queue)
            self._event.set()

    def _wait_for_queue(self, until: Flush | None) -> BatchQueue[Any] | None:
        with self._turn:
            while not self._closed:
                self._update_schedule()
                if until is not None and until.answer.is_set:
                    break
                queue, due = self._earliest()
                if queue is None or due > monotonic():
                    self._event.wait(due)
                    continue
                self._unschedule(queue)
                self._busy[queue] = queue.is_slow
                if len(self._threads) <= len(self._busy) < self._max_threads:
                    self._start_thread()  # To keep the schedule while the others are sending.
                return queue
        return None

    def _update_schedule(self) -> None:
        while self._finished:
            queue = self._finished.popleft()
            del self._busy[queue]
            self._schedule(queue)
        while self._woken:
            queue = self._woken.popleft()
            if queue not in self._busy:
                self._schedule(queue)

    def _schedule(self, queue: BatchQueue[Any]) -> None:
        before = self._unschedule(queue)
        due = queue.next_attempt_at()
        if due == math.inf:
            self._after_quiet.discard(queue)
            if not queue.pending:
                self.active.discard(queue)
            if queue.pending:  # An item came just now.
                self.active.add(queue)
            return
        # Queues that are due take turns, in the order in which they became so.
        schedule = self._slow_due if queue.is_slow else self._due
        schedule[queue] = max(due, min(before, monotonic()))

    def _unschedule(self, queue: BatchQueue[Any]) -> float:
        return min(self._due.pop(queue, math.inf), self._slow_due.pop(queue, math.inf))

    def _earliest(self) -> tuple[BatchQueue[Any] | None, float]:
        schedules = [self._due]
        if sum(self._busy.values()) < max(1, self._max_threads // 2):
            schedules.append(self._slow_due)
        earliest, due = None, math.inf
        for schedule in filter(None, schedules):
            queue = min(schedule, key=schedule.__getitem__)
            if schedule[queue] < due:
                earliest, due = queue, schedule[queue]
        return earliest, due
