"""Waiting, up to a deadline, for work that may never finish."""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Generic, TypeVar

T = TypeVar("T")

THREAD_PREFIX = "bagtag-export-"


class SignalSafeEvent:
    """Wakes one waiting thread. Unlike an `Event`, it is safe to set in a finalizer or signal handler."""

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):
            self._unset.release()

    def wait(self, deadline: float) -> None:
        """Return once it has been set, or at `deadline`, a `time.monotonic()` reading."""
        self._unset.acquire(timeout=min(max(0, deadline - monotonic()), threading.TIMEOUT_MAX))


class Future(Generic[T]):
    """A value that one thread sets and another waits for."""

    def __init__(self) -> None:
        self._value: T | None = None
        self._event = SignalSafeEvent()

    @property
    def is_set(self) -> bool:
        return self._value is not None

    def set(self, value: T) -> None:
        self._value = value
        self._event.set()

    def wait(self, deadline: float) -> T | None:
        """The value, or `None` if there is none by `deadline`."""
        if self._value is None:
            self._event.wait(deadline)
        return self._value


def all_true(answers: list[Future[bool]], deadline: float) -> bool:
    """Waits for every answer, even after a false one: the others' spans are still on their way."""
    results = [answer.wait(deadline) for answer in answers]
    return all(results)


def in_thread(work: Callable[[], T], name: str = THREAD_PREFIX + "probe") -> Future[T]:
    """Start `work`, which must not raise, in a thread that never delays exit."""
    answer: Future[T] = Future()
    try:
        threading.Thread(target=lambda: answer.set(work()), name=name, daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread once it is exiting.
        answer.set(work())
    return answer
