"""Sends the last spans however the process ends, without holding it up for long.

`atexit` is not enough. Forked children leave by `os._exit`, and uvicorn by raising the signal that
stopped it.
"""

import atexit
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from bagtag.export.waiting import Future
from bagtag.guard import Guard

RETRY_SECONDS = 0.5
"""How long exit keeps trying a destination that refuses connections."""
PATIENCE_SECONDS = 4.0
"""How long exit waits for a destination that takes nothing."""
MAX_SECONDS = 30.0

_guard = Guard("sending the last spans")


class Sender(Protocol):
    delivered: int

    @property
    def pending(self) -> int: ...

    def flush(self, retry_until: float) -> Future[bool]: ...

    def report_losses(self, *, pending: bool) -> None: ...


begun = False
"""Whether the process is exiting, so that a span that ends now must be sent at once."""

_sources: list[Callable[[], list[Sender]]] = []
_given_up: weakref.WeakKeyDictionary[Sender, float] = weakref.WeakKeyDictionary()
_undo: list[Callable[[], None]] = []


def drain(senders: list[Sender]) -> None:
    """Wait for the senders for as long as they make progress, and log what they lose."""
    start = progressed = monotonic()
    # Several hooks run at one exit, and a dead destination is waited for in the first alone.
    senders = [sender for sender in senders if _given_up.get(sender, 0) < start]
    answers = [sender.flush(start + RETRY_SECONDS) for sender in senders]
    delivered = sum(sender.delivered for sender in senders)
    for answer in answers:
        while answer.wait(monotonic() + 0.1) is None:
            if (latest := sum(sender.delivered for sender in senders)) > delivered:
                delivered, progressed = latest, monotonic()
            if monotonic() > min(progressed + PATIENCE_SECONDS, start + MAX_SECONDS):
                break
    for sender, answer in zip(senders, answers, strict=True):
        arrived = answer.wait(0)
        if arrived is None or (not arrived and sender.pending):
            _given_up[sender] = monotonic() + MAX_SECONDS
        sender.report_losses(pending=not arrived)


def watch(source: Callable[[], list[Sender]]) -> None:
    """Drain the senders that `source` lists when the process ends."""
    if not _sources:
        atexit.register(finish)
        _undo.append(lambda: atexit.unregister(finish))
        _before(os, "_exit", _finish_undisturbed)
        _before(signal, "raise_signal", _finish_if_fatal)
    _sources.append(source)


def forget(source: Callable[[], list[Sender]]) -> None:
    if source in _sources:
        _sources.remove(source)
    while _undo and not _sources:
        _undo.pop()()


def finish() -> None:
    global begun
    begun = True
    if not sys.is_finalizing():  # By then no other thread runs.
        with _guard:
            drain([sender for source in _sources for sender in source()])


def _before(module: Any, name: str, hook: Callable[..., None]) -> None:
    original = getattr(module, name)

    def patched(*args: Any, **kwargs: Any) -> Any:
        try:
            hook(*args)
        finally:
            result = original(*args, **kwargs)
        return result

    def undo() -> None:
        if getattr(module, name) is patched:
            setattr(module, name, original)

    # So that it still pickles by name, as a `Process(target=os._exit)` needs.
    patched.__module__, patched.__name__, patched.__qualname__ = module.__name__, name, name
    setattr(module, name, patched)
    _undo.append(undo)


def _finish_undisturbed(*_: object) -> None:
    if _sources and threading.current_thread() is threading.main_thread():
        # Pools terminate a worker that is already leaving.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    finish()


def _finish_if_fatal(number: int) -> None:
    global begun
    if number in (signal.SIGTERM, signal.SIGINT) and signal.getsignal(number) == signal.SIG_DFL:
        finish()
        begun = False  # A container's first process outlives the signal.


def _after_fork() -> None:
    global begun
    begun = False
    _given_up.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
