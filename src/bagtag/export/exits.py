"""Sends the last spans when the process ends, without holding it up for long.

`atexit` is used from here. The other ways for a process to end are in `integrations/process_exit.py`.
The state is the process's and not the runtime's, since a `SinkProcessor` works without `setup()`.
"""

import atexit
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol

from bagtag.compat.forks import in_forked_child
from bagtag.export.waiting import THREAD_PREFIX, Future
from bagtag.guard import Guard

RETRY_SECONDS = 0.5
"""How long exit keeps trying a destination that refuses connections."""
SERVER_PAUSE_SECONDS = 3.0
"""How much longer it keeps trying one that has said when to come back."""
PATIENCE_SECONDS = 4.0
"""How long exit waits for a destination that takes nothing."""
MAX_SECONDS = 30.0
JOB_SECONDS = 0.2
"""How long a worker process waits after each job, since its pool may end it at any moment."""

_guard = Guard("sending the last spans")


class Sender(Protocol):
    """A sink, or one of the application's processors."""

    @property
    def delivered(self) -> int: ...

    @property
    def pending(self) -> int: ...

    @property
    def is_failing(self) -> bool: ...

    def flush(self, retry_until: float, *, reports: bool = True) -> Future[bool]: ...

    def report_losses(self, *, pending: bool) -> None: ...


begun = False
"""Whether the process is exiting, so that a span that ends now must be sent at once."""

_sources: list[Callable[[], Sequence[Sender]]] = []
_finishing: set[int] = set()
"""The threads that are inside `finish`."""
_given_up_until: weakref.WeakKeyDictionary[Sender, float] = weakref.WeakKeyDictionary()


def drain(senders: Sequence[Sender]) -> None:
    """Wait for the senders for as long as they make progress, and log what they lose."""
    start = progressed = monotonic()
    # Several hooks run at one exit, and a dead destination is waited for in the first alone.
    hopeful = [sender for sender in senders if _given_up_until.get(sender, 0) < start]
    answers = {sender: sender.flush(start + RETRY_SECONDS, reports=False) for sender in hopeful}
    delivered = sum(sender.delivered for sender in hopeful)
    for answer in answers.values():
        while answer.wait(monotonic() + 0.1) is None:
            latest = sum(sender.delivered for sender in hopeful)
            if latest > delivered:
                delivered, progressed = latest, monotonic()
            if monotonic() > min(progressed + PATIENCE_SECONDS, start + MAX_SECONDS):
                break
    for sender in senders:
        emptied = sender in answers and answers[sender].wait(0)
        if sender in answers and not emptied:
            _given_up_until[sender] = monotonic() + MAX_SECONDS
        sender.report_losses(pending=not emptied)


def watch(source: Callable[[], Sequence[Sender]]) -> None:
    """Drain the senders that `source` lists when the process ends."""
    if not _sources:
        atexit.register(finish)
    _sources.append(source)


def forget(source: Callable[[], Sequence[Sender]]) -> None:
    if source in _sources:
        _sources.remove(source)
    if not _sources:
        atexit.unregister(finish)


def finish() -> None:
    """Send all that has ended, and from now on each span as it ends."""
    global begun
    begun = True
    if not sys.is_finalizing():  # By then no other thread runs.
        _finishing.add(threading.get_ident())
        try:
            with _guard:
                drain(list(dict.fromkeys(sender for source in _sources for sender in source())))
        finally:
            _finishing.discard(threading.get_ident())


def send_late_span() -> None:
    """For a span that is queued once exit has begun, when nothing else may come to send it."""
    # A sink that queues more as it is flushed, or as it sends, is being waited for already.
    is_export_thread = threading.current_thread().name.startswith(THREAD_PREFIX)
    if threading.get_ident() not in _finishing and not is_export_thread:
        finish()


def resume() -> None:
    """The process has not ended after all, or is a new child."""
    global begun
    begun = False
    _given_up_until.clear()


in_forked_child(resume)
