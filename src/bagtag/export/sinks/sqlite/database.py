"""A connection for writing to the local store, which waits its turn and is safe across a fork."""

import os
import sqlite3
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from bagtag.compat.forks import new_lock
from bagtag.export.errors import Retry
from bagtag.export.sinks.sqlite import schema

T = TypeVar("T")

_ATTEMPT_SECONDS = 0.1

# SQLite's file locks belong to the process, so these do too, and not to one set-up.
_lock = new_lock()
_open: "weakref.WeakSet[Database]" = weakref.WeakSet()


class Database:
    """The file is made or opened at the first use. A failure raises `StoreError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._db: sqlite3.Connection | None = None
        self._inode = 0

    def write(self, change: Callable[[sqlite3.Connection], T]) -> T:
        """Run `change` in one transaction, on a store of the current format."""

        def in_transaction(db: sqlite3.Connection) -> T:
            with db:
                db.execute("BEGIN IMMEDIATE")
                schema.upgrade(db, self.path)
                return change(db)

        return self.run(in_transaction)

    def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work`, and again for as long as another process has the store locked."""
        deadline = time.monotonic() + schema.BUSY_SECONDS
        while True:
            try:
                with _lock:
                    return work(self._connection())
            except (sqlite3.Error, OSError) as error:
                if not _is_locked(error):
                    self.close()
                    raise schema.StoreError(
                        f"cannot write to {self.path} ({error}); fix that, or set BAGTAG_DB to another file"
                    ) from error
                if time.monotonic() > deadline:
                    problem = f"another process has {self.path} locked"
                    raise schema.StoreError(problem, retry=Retry.UNTIL_DELIVERED) from error
            # A fork needs `_lock`, so the waiting is done here and not inside SQLite.
            time.sleep(0.005)

    def close(self) -> None:
        with _lock:
            db, self._db = self._db, None
            if db is not None:
                db.close()

    def _connection(self) -> sqlite3.Connection:
        # People clear the store by deleting it, and spans written to a deleted file would be lost.
        with suppress(FileNotFoundError):
            if self._db is not None and self.path.stat().st_ino == self._inode:
                return self._db
        self.close()
        if not schema.is_store(self.path, _ATTEMPT_SECONDS):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self.path.resolve().touch(mode=0o600, exist_ok=False)
            self.path.chmod(0o600)  # SQLite gives the files beside it the same mode.
        self._inode = 0
        inode = self.path.stat().st_ino
        self._db = db = schema.connect(self.path, "mode=rw", _ATTEMPT_SECONDS)
        _open.add(self)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        # Request ids are random, so each batch touches pages all over their index. Keeping those in
        # memory, and copying them out of the log less often, saves most of the cost of a large store.
        db.execute("PRAGMA cache_size = -16000")
        db.execute("PRAGMA wal_autocheckpoint = 4000")
        db.execute(f"PRAGMA journal_size_limit = {20 * 1024**2}")
        self._inode = inode  # Only now is the connection fit to be used again.
        return db


class StillInUse(sqlite3.OperationalError):
    """For work that learns of another process's lock from a result, and wants to be run again."""


def _is_locked(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, StillInUse) or code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def _before_fork() -> None:
    # A child that inherits a connection believes it holds the parent's file locks, and can corrupt the store.
    _lock.acquire()
    for database in list(_open):
        database.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)
