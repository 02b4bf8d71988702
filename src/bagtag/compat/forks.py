"""What a forked child resets, since only the thread that forked lives on in it."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from bagtag.compat.checks import check

_CAN_RESET_LOCKS = check(
    "RLock._at_fork_reinit",
    lambda: not hasattr(os, "fork") or hasattr(threading.RLock(), "_at_fork_reinit"),
    fallback="A child that is forked while another thread is inside bagtag may wait for ever.",
)

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    """A re-entrant lock that is free in a forked child, whichever thread held it in the parent."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def in_forked_child(reset: Callable[[], object]) -> None:
    """Call `reset` in each forked child, after the locks are freed. This cannot be undone."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def _free_locks() -> None:
    for lock in _locks:
        # The thread that forked goes on in the child, and releases what it holds by itself.
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


if _CAN_RESET_LOCKS:
    in_forked_child(_free_locks)
