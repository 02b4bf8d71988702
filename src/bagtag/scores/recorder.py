"""Records ratings: at once if this process knows the request, and otherwise after a lookup, with retries."""

from __future__ import annotations

import contextvars
import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from time import monotonic
from typing import TYPE_CHECKING

from bagtag import runtime
from bagtag.compat.otel_provider import suppress_instrumentation
from bagtag.export import exits
from bagtag.export.waiting import THREAD_PREFIX, Future, SignalSafeEvent
from bagtag.guard import Guard, logger, warn_once
from bagtag.scores.targets import RecentRequests, SharedIdError, Target, choose

if TYPE_CHECKING:
    from bagtag.export.provider import Pipeline
    from bagtag.runtime import Runtime
    from bagtag.scores.lookup import Found
    from bagtag.scores.rating import Rating

RETRY_SECONDS = (1, 2, 4, 8, 15, 30, 60)
"""The pause after each lookup that finds nothing. New spans can take half a minute to appear in Langfuse."""
EXIT_SECONDS = 3.0
"""How much longer than for a span exit keeps trying."""
MAX_WAITING = 10_000

LookUp = Callable[["Pipeline", "Rating"], "Found"]

_guard = Guard("recording feedback")


@dataclass(eq=False)
class _Waiting:
    rating: Rating
    look_up: LookUp
    since: float = field(default_factory=monotonic)
    attempts: int = 0
    due: float = 0.0
    problem: str = "it was not looked up in time"
    is_reported: bool = False
    """Whether the log says that it is missing, so that exit need neither wait for it nor say so again."""


@dataclass(eq=False)
class _Flush:
    retry_until: float
    waiting: list[_Waiting]
    answer: Future[bool]
    reports: bool


class Recorder:
    """One for each runtime. Its thread starts with the first lookup."""

    is_failing = False

    def __init__(self, owner: Runtime, pipeline: Pipeline) -> None:
        self.recent = RecentRequests()
        self._runtime = owner
        self._pipeline = pipeline
        self._is_closed = False
        self.after_fork()

    def after_fork(self) -> None:
        """The parent goes on with the lookups that it had begun."""
        self.delivered = 0
        self._has_lost = False
        self._waiting: dict[_Waiting, None] = {}
        self._flushes: deque[_Flush] = deque()
        self._event = SignalSafeEvent()
        self._started = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def pending(self) -> int:
        return len(self._waiting)

    def senders(self) -> list[exits.Sender]:
        return [self]

    def add(self, rating: Rating, running: Target | None) -> None:
        """`running` is the rated request's run, if the caller is in that request."""
        try:
            target = running or choose(self.recent.targets(rating.request_id), rating.user_id, rating.tenant)
        except SharedIdError:
            target = None
        # If another user is rating, they may have used this id too, in a process that this one cannot see.
        if target is not None and rating.user_id in (None, target.user_id):
            rating.record(self._runtime.tracer, target)
        elif self.pending >= MAX_WAITING:
            self._has_lost = True
            warn_once("bagtag drops feedback, since %d ratings are waiting to be looked up", MAX_WAITING)
        else:
            # The readers are slow to load, and most programs never need them. It is done on the caller's
            # thread, since a fork while another thread is importing would hang the child.
            look_up = import_module("bagtag.scores.lookup").look_up
            self._waiting[_Waiting(rating, look_up)] = None
            self._wake()
            if exits.begun:
                exits.finish()

    def flush(self, retry_until: float, *, reports: bool = True) -> Future[bool]:
        """The answer is whether each rating has been recorded. Its span is then for the sinks to send."""
        if exits.begun and not all(each.is_reported for each in list(self._waiting)):
            retry_until += EXIT_SECONDS
        flush = _Flush(retry_until, list(self._waiting), Future(), reports)
        if threading.current_thread() is self._thread:  # At exit, each span that ends flushes everything.
            flush.answer.set(True)
        elif not flush.waiting:
            self._answer(flush)
        else:
            for waiting in flush.waiting:
                waiting.due = 0
            self._flushes.append(flush)
            self._wake()
        return flush.answer

    def report_losses(self, *, pending: bool) -> None:
        for waiting in list(self._waiting) if pending else ():
            if not waiting.is_reported:
                _report(waiting)

    def close(self) -> None:
        self._is_closed = True
        self._event.set()

    def _wake(self) -> None:
        if self._started.acquire(blocking=False):
            # An empty context, since some instrumentors hand a new thread the request that started it.
            self._thread = threading.Thread(
                target=contextvars.Context().run,
                args=[self._work],
                name=THREAD_PREFIX + "feedback",
                daemon=True,
            )
            try:
                self._thread.start()
            except RuntimeError:  # Python 3.12 starts no thread once it is exiting.
                self._started.release()
        self._event.set()

    def _work(self) -> None:
        suppress_instrumentation()
        while not self._is_closed:
            # Several ratings of one request often come together, and Langfuse rations lookups.
            found: dict[object, Found] = {}
            for waiting in [each for each in list(self._waiting) if each.due <= monotonic()]:
                if not self._is_closed:
                    self._try(waiting, found)
            self._answer_flushes()
            self._event.wait(min((each.due for each in list(self._waiting)), default=math.inf))

    def _try(self, waiting: _Waiting, found: dict[object, Found]) -> None:
        rating, is_over = waiting.rating, False
        with _guard:
            key = rating.request_id, rating.tenant
            if key not in found:
                found[key] = waiting.look_up(self._pipeline, rating)
            is_over = self._record(waiting, found[key])
        # Each flush brings an attempt forward, so the time counts too.
        has_time = waiting.attempts < len(RETRY_SECONDS) or monotonic() < waiting.since + sum(RETRY_SECONDS)
        if not is_over and has_time:
            waiting.due = monotonic() + RETRY_SECONDS[min(waiting.attempts, len(RETRY_SECONDS) - 1)]
            waiting.attempts += 1
            return
        if not is_over:
            self._lose(waiting)
        del self._waiting[waiting]

    def _record(self, waiting: _Waiting, found: Found) -> bool:
        """Whether there is nothing more to try."""
        rating = waiting.rating
        try:
            target = choose(
                self.recent.targets(rating.request_id) + found.targets, rating.user_id, rating.tenant
            )
        except SharedIdError:
            waiting.problem = "unrelated users share that id; give the feedback inside a request of the user"
            self._lose(waiting)
            return True
        # A back end that could not be read may know of another use of the id.
        if found.problems and (target is None or rating.user_id is None or rating.user_id != target.user_id):
            waiting.problem = "; ".join(found.problems)
            return False
        if target is None and found.places:
            waiting.problem = f"no such request is in {' or '.join(found.places)}"
            return False
        if target is None:
            warn_once(
                "bagtag cannot look up request %r, since it reads only the local store and Langfuse; such "
                "feedback is sent in a trace of its own, with the attribute bagtag.feedback.request_id",
                rating.request_id,
            )
        rating.record(self._runtime.tracer, target)
        self.delivered += 1
        if exits.begun:
            exits.finish()
        return True

    def _lose(self, waiting: _Waiting) -> None:
        self._has_lost = True
        _report(waiting)

    def _answer_flushes(self) -> None:
        for _ in range(len(self._flushes)):
            flush = self._flushes.popleft()
            flush.waiting = [each for each in flush.waiting if each in self._waiting]
            if any(each.due <= max(flush.retry_until, monotonic()) for each in flush.waiting):
                self._flushes.append(flush)
            else:
                self._answer(flush)

    def _answer(self, flush: _Flush) -> None:
        is_complete = not (flush.waiting or self._has_lost)
        if flush.reports:
            self._has_lost = False
            for waiting in flush.waiting[:1]:
                rating, waiting.is_reported = waiting.rating, True
                message = "bagtag has not yet recorded the feedback %r for request %r, and keeps trying: %s"
                logger.warning(message, rating.name, rating.request_id, waiting.problem)
        flush.answer.set(is_complete)


def _report(waiting: _Waiting) -> None:
    rating, waiting.is_reported = waiting.rating, True
    message = "bagtag did not record the feedback %r for request %r: %s"
    logger.warning(message, rating.name, rating.request_id, waiting.problem)


def start(current: Runtime) -> None:
    """Begin to note requests. It does nothing the second time."""
    with runtime.lock:
        if current.pipeline is not None and current.feedback is None:
            recorder = current.feedback = Recorder(current, current.pipeline)
            current.pipeline.observers.append(recorder.recent.note)
            current.pipeline.update_routers()
            exits.watch(recorder.senders)


def flush(current: Runtime, timeout: float) -> bool:
    """Wait for the lookups. Call it before the sinks are flushed, since it gives them spans."""
    # The sinks need some of the time, for what is found and for everything else.
    deadline = monotonic() + timeout * 0.75
    return current.feedback is None or bool(current.feedback.flush(deadline).wait(deadline))


def stop(current: Runtime) -> None:
    """Give the lookups a last chance, while the sinks are still open."""
    recorder, current.feedback = current.feedback, None
    if recorder is not None:
        exits.drain([recorder])
        exits.forget(recorder.senders)
        recorder.close()
