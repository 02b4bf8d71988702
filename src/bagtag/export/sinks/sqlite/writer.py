"""Writes spans to the local store, a SQLite file that processes share."""

import json
import os
import sqlite3
import threading
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from bagtag import names
from bagtag.export.copies import attributes_of
from bagtag.export.sinks.sqlite import schema as store

MAX_BYTES = 1024**3

_SEARCHED = (names.USER_ID, names.SESSION_ID, names.METADATA_PREFIX)
_ADD_BUNDLE = """
    INSERT INTO bundles (key, latest, labels) VALUES (?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET
        latest = max(latest, excluded.latest),
        labels = CASE WHEN instr(labels, excluded.labels) THEN labels ELSE labels || excluded.labels END
"""
_ADD_CHUNK = "INSERT INTO chunks SELECT id, ?, ? FROM bundles WHERE key = ?"
_USED_BYTES = (
    "SELECT (page_count - freelist_count) * page_size"
    " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)

_lock = threading.RLock()
_exporters: "weakref.WeakSet[LocalExporter]" = weakref.WeakSet()


class LocalExporter(SpanExporter):
    """Stores each batch in one transaction, and removes the oldest requests to stay under `max_bytes`.

    The file is opened at the first export. A failure raises `StoreError`, and the next export tries afresh.
    """

    def __init__(self, path: Path | None = None, *, max_bytes: int = MAX_BYTES) -> None:
        self.path = store.default_path() if path is None else store.full_path(path)
        self._max_bytes = max_bytes
        self._db: sqlite3.Connection | None = None
        self._inode = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if not spans:
            return SpanExportResult.SUCCESS
        bundles, chunks = _encode(spans)
        with _lock:
            try:
                with self._connection() as db:
                    db.execute("BEGIN IMMEDIATE")
                    if not store.has_tables(db, self.path):
                        for statement in store.SCHEMA:
                            db.execute(statement)
                    db.executemany(_ADD_BUNDLE, bundles)
                    db.executemany(_ADD_CHUNK, chunks)
                    self._trim(db)
            except (sqlite3.Error, OSError) as error:
                self.shutdown()
                raise store.StoreError(
                    f"cannot write to {self.path} ({error}); fix that, or set BAGTAG_DB to another file"
                ) from error
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True

    def shutdown(self) -> None:
        with _lock:
            db, self._db = self._db, None
            if db is not None:
                db.close()

    def _connection(self) -> sqlite3.Connection:
        # People clear the store by deleting it, and spans written to a deleted file would be lost.
        with suppress(FileNotFoundError):
            if self._db is not None and self.path.stat().st_ino == self._inode:
                return self._db
        self.shutdown()
        if not store.is_store(self.path):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self.path.resolve().touch(mode=0o600, exist_ok=False)
            self.path.chmod(0o600)  # SQLite gives the files beside it the same mode.
        self._inode = self.path.stat().st_ino
        self._db = db = store.connect(self.path, "mode=rw")
        _exporters.add(self)
        _use_log(db)
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute(f"PRAGMA journal_size_limit = {8 * 1024**2}")
        return db

    def _trim(self, db: sqlite3.Connection) -> None:
        while db.execute(_USED_BYTES).fetchone()[0] > self._max_bytes:
            oldest = db.execute("SELECT id FROM bundles ORDER BY latest LIMIT 8").fetchall()
            if len(oldest) <= 1:
                return
            oldest = oldest[: len(oldest) // 2]
            db.executemany("DELETE FROM chunks WHERE bundle = ?", oldest)
            db.executemany("DELETE FROM bundles WHERE id = ?", oldest)


def _use_log(db: sqlite3.Connection) -> None:
    """Switch to WAL mode. SQLite does not wait its turn for this when processes start together."""
    deadline = time.monotonic() + store.BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _jsonable(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


_to_json = json.JSONEncoder(separators=(",", ":"), default=_jsonable, check_circular=False).encode


def _encode(spans: Sequence[ReadableSpan]) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
    """The parameters of `_ADD_BUNDLE` and of `_ADD_CHUNK`."""
    groups: defaultdict[tuple[str, str | None], list[ReadableSpan]] = defaultdict(list)
    for span in spans:
        attributes = attributes_of(span)
        if request_id := attributes.get(names.REQUEST_ID):
            parent_id = attributes.get(names.PARENT_ID)
            groups[store.key_of(request_id), store.key_of(parent_id) if parent_id else None].append(span)
        else:
            groups[f"{store.TRACE}{span.context.trace_id:032x}", None].append(span)
    bundles, chunks = [], []
    for (key, parent_key), group in groups.items():
        bundles.append((key, max(span.start_time or 0 for span in group), _labels(group)))
        chunks.append((parent_key, zlib.compress(_to_json(list(map(_row, group))).encode(), 1), key))
    return bundles, chunks


def _row(span: ReadableSpan) -> tuple[Any, ...]:
    context: Any = span.context
    return (
        f"{context.trace_id:032x}",
        f"{context.span_id:016x}",
        f"{span.parent.span_id:016x}" if span.parent else None,
        span.name,
        span.start_time or 0,
        span.end_time or span.start_time or 0,
        span.status.status_code.value,
        span.status.description,
        span.resource.attributes.get("service.name"),
        attributes_of(span),
        [(f"{link.context.trace_id:032x}", f"{link.context.span_id:016x}") for link in span.links],
        [(event.name, event.timestamp, event.attributes or {}) for event in span.events],
    )


def _labels(spans: list[ReadableSpan]) -> str:
    labels = set()
    seen: dict[str, object] = {}
    for span in spans:
        for name, value in attributes_of(span).items():
            # The spans of a request mostly hold the very same objects.
            if seen.get(name) is value:
                continue
            seen[name] = value
            if name.startswith(_SEARCHED):
                labels.add(store.label(name, value))
            elif name == names.TAGS:
                tags = value if isinstance(value, list | tuple) else (value,)
                labels.update(store.label(name, tag) for tag in tags)
            elif name == names.MORE_METADATA:
                labels.add(store.MORE_METADATA_LABEL)
        if not span.status.is_ok:
            # bagtag's other spans are all inside a run, which may recover from their failure.
            ours = span.instrumentation_scope and span.instrumentation_scope.name == names.SCOPE
            if not ours or names.RUN_OUTCOME in attributes_of(span):
                labels.add(store.FAILED_LABEL)
    return store.storable("".join(sorted(labels)))


def _before_fork() -> None:
    # A child that inherits a connection believes it holds the parent's file locks, and can corrupt the store.
    _lock.acquire()
    for exporter in list(_exporters):
        exporter.shutdown()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_in_child
    )
