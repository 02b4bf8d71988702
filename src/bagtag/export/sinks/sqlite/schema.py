"""What the local store's file holds, and how to open it without harming it.

The file is a SQLite database in WAL mode, marked by `application_id`. Its format is in `user_version`.

**Format 1** has two tables.

- A *bundle* is everything with one request id (key `request:<id>`), or the spans of one trace that are
  in no request (key `trace:<id>`). `latest` is the start of its latest span, and `labels` holds a line
  for each thing that a search can ask for.
- A *chunk* is the spans of one bundle from one export, as zlib-compressed JSON: a list of the rows that
  `chunks.StoredSpan` describes. The spans of a request repeat each other, so chunks are far smaller,
  and cheaper to write, than a row for each span.

**Format 2** compresses new chunks with Zstandard, and adds what can be worked out from the two tables.

- `usage` and `tools` hold each request's totals, as `tally` describes, so that `bagtag usage` need
  not read a chunk. `price_classes` numbers the classes that they refer to.
- `bundles.stale` is 0 if those rows and the labels are up to date. Otherwise the bundle has no such
  rows: readers work them out, until a writer does once the request has gone quiet.
- `bundles.written` numbers the export that last added to it, so that what is oldest does not depend
  on a clock. `bundles.bytes` is the size of its chunks, and none of its spans started before
  `bundles.earliest`.

The upgrade is one short transaction that rewrites no span. It leaves every bundle stale.
"""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from bagtag.export.errors import ExportError

APPLICATION_ID = int.from_bytes(b"btag")

UP_TO_DATE, STALE, LABELS_INCOMPLETE = 0, 1, 2
"""The values of `bundles.stale`. A stale bundle has at least the labels that format 1 knew."""

TOTALS_TABLES = (
    "usage (bundle INTEGER NOT NULL, part INTEGER NOT NULL, user TEXT, tenant TEXT, session TEXT,"
    " start INTEGER, outcome TEXT, duration INTEGER, price INTEGER, calls INTEGER, input INTEGER,"
    " output INTEGER, cache_read INTEGER, cache_write INTEGER, reasoning INTEGER,"
    " agent TEXT, first_of_agent INTEGER, failed_runs INTEGER, run_times TEXT,"
    " model TEXT, first_of_model INTEGER, failed_calls INTEGER, call_times TEXT, labels TEXT,"
    " PRIMARY KEY (bundle, part)) WITHOUT ROWID",
    "tools (bundle INTEGER NOT NULL, part INTEGER NOT NULL, tool TEXT NOT NULL, calls INTEGER,"
    " failed INTEGER, times TEXT, PRIMARY KEY (bundle, part, tool)) WITHOUT ROWID",
)
UPGRADES = (
    (
        "CREATE TABLE bundles (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE,"
        " latest INTEGER NOT NULL, labels TEXT NOT NULL)",
        "CREATE INDEX bundles_by_time ON bundles (latest)",
        "CREATE TABLE chunks (bundle INTEGER NOT NULL, parent_key TEXT, spans BLOB NOT NULL)",
        "CREATE INDEX chunks_by_bundle ON chunks (bundle)",
        "CREATE INDEX chunks_by_parent ON chunks (parent_key) WHERE parent_key IS NOT NULL",
        f"PRAGMA application_id = {APPLICATION_ID}",
    ),
    (
        f"ALTER TABLE bundles ADD COLUMN stale INTEGER NOT NULL DEFAULT {STALE}",
        "ALTER TABLE bundles ADD COLUMN earliest INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE bundles ADD COLUMN written INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE bundles ADD COLUMN bytes INTEGER NOT NULL DEFAULT 0",
        "UPDATE bundles SET bytes = (SELECT total(length(spans)) FROM chunks WHERE bundle = id)",
        "CREATE INDEX bundles_by_write ON bundles (written, latest)",
        "CREATE INDEX stale_bundles ON bundles (id) WHERE stale",
        "CREATE TABLE price_classes (id INTEGER PRIMARY KEY, provider TEXT, model TEXT, service_tier TEXT,"
        " time INTEGER, step INTEGER, written INTEGER, UNIQUE (provider, model, service_tier, time, step))",
        *(f"CREATE TABLE {table}" for table in TOTALS_TABLES),
    ),
)
"""The statements that take an empty file to format 1, and format 1 to format 2."""
VERSION = len(UPGRADES)

REQUEST = "request:"
TRACE = "trace:"
BUSY_SECONDS = 20


class StoreError(ExportError):
    """The local store cannot be used. The message names the file and the cause."""


def storable(text: str) -> str:
    """`text` without lone surrogates, which SQLite refuses."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def key_of(request_id: object) -> str:
    key = f"{REQUEST}{request_id}"
    return key if key.isascii() else storable(key)


def connect(path: Path, mode: str, wait: float) -> sqlite3.Connection:
    """`wait` is how many seconds a statement may wait for another process's lock."""
    # `Path.as_uri` may import a module, and a fork while an export thread is importing hangs the child.
    address = quote(os.fsencode(path.as_posix().lstrip("/")), safe="/:")
    return sqlite3.connect(
        f"file:///{address}?{mode}", uri=True, timeout=wait, isolation_level=None, check_same_thread=False
    )


def format_of(db: sqlite3.Connection, path: Path) -> int:
    """The store's format, or 0 for an empty database. Anything else raises `StoreError`."""
    try:
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            raise _foreign(path) from None
        raise
    if not (application or version or tables):
        return 0
    if application != APPLICATION_ID:
        raise _foreign(path)
    if version > VERSION:
        raise StoreError(
            f"{path} is from a newer bagtag (format {version}; this one knows {VERSION}) and was left as it"
            " is; upgrade bagtag, or set BAGTAG_DB to another file"
        )
    return int(version)


def upgrade(db: sqlite3.Connection, path: Path) -> None:
    """Bring the file to the current format. Call it in a transaction that holds the write lock."""
    for version in range(format_of(db, path), VERSION):
        for statement in UPGRADES[version]:
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {version + 1}")


def _foreign(path: Path) -> StoreError:
    return StoreError(f"{path} is not a bagtag store and was left as it is; set BAGTAG_DB to another file")


def has_log(path: Path) -> bool:
    """Whether the write-ahead log is there, which it is while any process has the store open."""
    return os.path.exists(f"{path.resolve()}-wal")


def is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)


def is_store(path: Path, wait: float = BUSY_SECONDS) -> bool:
    """Whether a file, which may be missing or empty, is a store. It is not changed, nor are files made."""
    if not path.exists():
        return False
    if not path.is_file():
        raise StoreError(f"{path} is not a file; set BAGTAG_DB to a file, such as {path / 'spans.db'}")
    if path.stat().st_size == 1:  # SQLite takes such a file for an empty one.
        raise _foreign(path)
    # Even a read-only connection makes a log where there is none. An immutable one ignores the log.
    with closing(connect(path, "mode=ro" if has_log(path) else "immutable=1", wait)) as db:
        return format_of(db, path) > 0


def check_writable(path: Path) -> None:
    """Raise if spans could not be stored. It makes no file, which would hide that nothing was recorded."""
    nearest = next(each for each in (path, *path.parents) if each.exists())
    is_right_kind = nearest.is_file() if nearest == path else nearest.is_dir()
    if not (is_right_kind and os.access(nearest, os.W_OK)):
        raise StoreError(f"cannot write to {nearest}; fix that, or set BAGTAG_DB to another file")
    if shutil.disk_usage(nearest).free == 0:
        raise StoreError("the disk is full; make room, or set BAGTAG_DB to a file on another disk")
    is_store(path)


def open_to_read(path: Path) -> sqlite3.Connection | None:
    """A connection that sees one moment of the store and leaves no file behind, or `None` with no store."""
    if not is_store(path):
        return None
    if has_log(path):
        mode = "mode=ro"
    elif is_writable(path):
        # A writer may start at any time, so locks are needed, and only this mode clears their files away.
        mode = "mode=rw"
    else:
        mode = "immutable=1"
    db = connect(path, mode, BUSY_SECONDS)
    db.execute("PRAGMA temp_store = MEMORY")
    db.execute("BEGIN")
    return db
