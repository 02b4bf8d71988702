"""Sends the last spans when a process ends in a way that skips `atexit`.

Forked children leave by `os._exit`, uvicorn by raising the signal that stopped it, and a container's
process by SIGTERM.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

from bagtag import runtime
from bagtag.compat.patching import Patches
from bagtag.export import exits
from bagtag.tracing import metrics

F = TypeVar("F", bound=Callable[..., Any])

_METRICS_SECONDS = 1.0

# These still see bagtag's handler once `install` has hidden it from the application.
_get_handler = signal.getsignal
_set_handler = signal.signal

_forking = threading.local()


def install(patches: Patches) -> None:
    patches.replace("os:_exit", _exit_after_sending)
    patches.replace("signal:raise_signal", _raise_after_sending)
    if sys.platform != "win32" and not _is_multiprocessing_child():
        _handle_sigterm(patches)


def _named(module: str, name: str, function: F) -> F:
    """So that the function still pickles by name, as a `Process(target=os._exit)` needs."""
    function.__module__, function.__name__, function.__qualname__ = module, name, name
    return function


def _send_everything() -> None:
    exits.finish()
    metrics.flush(runtime.current, _METRICS_SECONDS)


def _exit_after_sending(original: Callable[[int], None]) -> Callable[[int], None]:
    def exit_now(status: int) -> None:
        try:
            with suppress(ValueError):  # Only the main thread may.
                # Pools terminate a worker that is already leaving.
                _set_handler(signal.SIGTERM, signal.SIG_IGN)
            _send_everything()
        finally:
            original(status)

    return _named("os", "_exit", exit_now)


def _raise_after_sending(original: Callable[[int], None]) -> Callable[[int], None]:
    def raise_signal(number: int, /) -> None:
        if number not in (signal.SIGTERM, signal.SIGINT) or _get_handler(number) != signal.SIG_DFL:
            original(number)
            return
        try:
            _send_everything()
        finally:
            original(number)
            exits.resume()  # A container's first process outlives the signal.

    return _named("signal", "raise_signal", raise_signal)


def _handle_sigterm(patches: Patches) -> None:
    """Stand in for SIGTERM's default action, unseen.

    Programs look at the handler: some install theirs only over the default, and some call the previous one
    from theirs. So they are shown the default, and when they put that back, they get bagtag's again.
    """
    owner = [os.getpid()]

    def hide(handler: Any) -> Any:
        return signal.SIG_DFL if handler is _on_sigterm else handler

    def getting(original: Callable[[int], Any]) -> Callable[[int], Any]:
        return _named("signal", "getsignal", lambda signalnum: hide(original(signalnum)))

    def setting(original: Callable[[int, Any], Any]) -> Callable[[int, Any], Any]:
        def set_handler(signalnum: int, handler: Any) -> Any:
            if signalnum == signal.SIGTERM and handler == signal.SIG_DFL and os.getpid() in owner:
                handler = _on_sigterm
            return hide(original(signalnum, handler))

        return _named("signal", "signal", set_handler)

    patches.replace("signal:getsignal", getting)
    patches.replace("signal:signal", setting)
    patches.on_undo(_restore_default)
    patches.on_undo(owner.clear)
    if _get_handler(signal.SIGTERM) == signal.SIG_DFL:
        with suppress(ValueError):  # Only the main thread may.
            _set_handler(signal.SIGTERM, _on_sigterm)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    if _get_handler(number) is not _on_sigterm:
        return  # The application's own handler is calling the one before it, and decides what follows.
    _set_handler(number, signal.SIG_DFL)  # So a second SIGTERM ends the process at once.
    gevent = sys.modules.get("gevent")
    if gevent is not None and isinstance(gevent.getcurrent(), gevent.hub.Hub):
        # gevent's event loop may not wait, and it has to run for the spans to be sent.
        gevent.get_hub().loop.run_callback_threadsafe(gevent.spawn, _send_and_die, number)
    else:
        _send_and_die(number)


def _send_and_die(number: int) -> None:
    try:
        _send_everything()
    finally:
        os.kill(os.getpid(), number)
        if os.getpid() == 1:  # A container's first process outlives the signal.
            exits.resume()
            _set_handler(number, _on_sigterm)


def _restore_default() -> None:
    if _get_handler(signal.SIGTERM) is _on_sigterm:
        with suppress(ValueError):  # Only the main thread may.
            _set_handler(signal.SIGTERM, signal.SIG_DFL)


def _is_multiprocessing_child() -> bool:
    """Such a child gets no handler. Python runs none during a call into C, so `terminate()` would wait."""
    processes = sys.modules.get("multiprocessing.process")
    if processes is not None and processes.parent_process() is not None:
        return True
    # A spawned child, or the fork server, imports the program before it knows its parent.
    command = " ".join(sys.orig_argv)
    return (
        "--multiprocessing-fork" in sys.orig_argv or "from multiprocessing.forkserver import main" in command
    )


def _before_fork() -> None:
    # A new child forgets a signal that was caught for a Python handler, so SIGTERM waits until it has none.
    _forking.mask = None
    if _get_handler(signal.SIGTERM) is _on_sigterm:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    mask = getattr(_forking, "mask", None)
    if mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    _restore_default()
    _after_fork()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
