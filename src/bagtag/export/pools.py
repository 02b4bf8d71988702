"""Sends the last spans of a `multiprocessing.Pool` worker, which its pool ends with SIGTERM.

The handler is there only between tasks. Python runs none during a call into C, so one that was always
there would stop `Pool.terminate()` from ending a task that is stuck.
"""

import os
import signal
import sys
import threading
import time
from typing import Any

from bagtag.export import exits


def watch_worker() -> bool:
    """In a pool's worker, finish on SIGTERM. False if it is too early to tell whether this is one."""
    if (processes := sys.modules.get("multiprocessing.process")) is None:
        return True
    process = processes.current_process()
    if getattr(getattr(process, "_target", None), "__module__", None) != "multiprocessing.pool":
        return not hasattr(process, "_inheriting")
    tasks, results = process._args[0]._reader, process._args[1]._writer
    if "send_bytes" not in vars(results):
        worker = _Worker(tasks.recv_bytes, results.send_bytes)
        tasks.recv_bytes, results.send_bytes = worker.receive_task, worker.send_result
    return True


class _Worker:
    def __init__(self, receive: Any, send: Any) -> None:
        import socket

        self._receive, self._send = receive, send
        self._signals, self._wakeup = socket.socketpair()
        self._signals.setblocking(True)  # Whatever default timeout the application has set.
        self._wakeup.setblocking(False)
        self._their_wakeup = -1
        threading.Thread(target=self._insist, name="bagtag-pool", daemon=True).start()

    def send_result(self, data: bytes) -> None:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._their_wakeup = signal.set_wakeup_fd(self._wakeup.fileno())
            signal.signal(signal.SIGTERM, _terminate)
        self._send(data)

    def receive_task(self) -> Any:
        data = self._receive()
        # Anything shorter is a pickled `None`, which tells the worker to leave.
        if len(data) > 4 and signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.set_wakeup_fd(self._their_wakeup)
        return data

    def _insist(self) -> None:
        """A signal that comes just before the wait for a task does not end that wait, so it is repeated."""
        while signal.SIGTERM not in self._signals.recv(64):
            pass
        while True:
            time.sleep(0.05)
            if not exits.begun:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _terminate(number: int, frame: object) -> None:
    exits.finish()
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
