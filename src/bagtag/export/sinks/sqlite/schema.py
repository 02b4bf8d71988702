"""The local store's file: where it is, what it holds, and how to open it without harming it.

Format 1 is a SQLite database in WAL mode, marked by `application_id` and `user_version`.

A *bundle* is everything with one request id (key `request:<id>`), or the spans of one trace that are in
no request (key `trace:<id>`). It is the unit of removal. `latest` is the start of its latest span, and
`labels` holds a line for each thing that a search can ask for.

A *chunk* is the spans of one bundle from one export, as zlib-compressed JSON: a list of
`[trace id, span id, parent span id, name, start, end, status code, status message, service, attributes,
links, events]`. A link is `[trace id, span id]` and an event is `[name, time, attributes]`. Times are
nanoseconds since 1970, and status codes are those of OTLP. The spans of a request repeat each other, so
chunks are far smaller, and cheaper to write, than a row for each span.
"""

import os
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

from bagtag import env

APPLICATION_ID = int.from_bytes(b"btag")
VERSION = 1
SCHEMA = (
    "CREATE TABLE bundles (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE,"
    " latest INTEGER NOT NULL, labels TEXT NOT NULL)",
    "CREATE INDEX bundles_by_time ON bundles (latest)",
    "CREATE TABLE chunks (bundle INTEGER NOT NULL, parent_key TEXT, spans BLOB NOT NULL)",
    "CREATE INDEX chunks_by_bundle ON chunks (bundle)",
    "CREATE INDEX chunks_by_parent ON chunks (parent_key) WHERE parent_key IS NOT NULL",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
REQUEST = "request:"
TRACE = "trace:"
STATUS_ERROR = 2
FAILED_LABEL = "\nfailed\n"
MORE_METADATA_LABEL = "\nmore metadata\n"
BUSY_SECONDS = 20


class StoreError(Exception):
    """The local store cannot be used. The message names the file and the cause."""


def full_path(path: str | Path) -> Path:
    """A path that still names the same file after the program has changed its folder."""
    return Path(os.path.expanduser(path)).absolute()


def default_path() -> Path:
    """The file that `BAGTAG_DB` names, or else one in the user's data folder."""
    if named := env.text("BAGTAG_DB"):
        return full_path(named)
    import platformdirs

    return platformdirs.user_data_path("bagtag", appauthor=False) / "spans.db"


def storable(text: str) -> str:
    """`text` without lone surrogates, which SQLite refuses."""
    return text.encode(errors="backslashreplace").decode()


def key_of(request_id: object) -> str:
    return storable(f"{REQUEST}{request_id}")


def label(name: str, value: object) -> str:
    """A line of `bundles.labels`. Labels only narrow a search down, so two values may share one."""
    text = str(value)
    text = f"{name}={text.lower() if text.lower() in ('true', 'false') else text}"
    if len(text) > 100:
        text = f"#{zlib.crc32(storable(text).encode())}"
    return f"\n{text}\n"


def connect(path: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(
        f"{path.as_uri()}?{mode}",
        uri=True,
        timeout=BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
    )


def has_tables(db: sqlite3.Connection, path: Path) -> bool:
    """True for a store and false for an empty database. Anything else raises `StoreError`."""
    try:
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
            raise
        application = version = tables = -1
    if not (application or version or tables):
        return False
    if application != APPLICATION_ID:
        raise _foreign(path)
    if version > VERSION:
        raise StoreError(
            f"{path} is from a newer bagtag (format {version}; this one knows {VERSION}) and was left as it"
            " is; upgrade bagtag, or set BAGTAG_DB to another file"
        )
    return True


def _foreign(path: Path) -> StoreError:
    return StoreError(f"{path} is not a bagtag store and was left as it is; set BAGTAG_DB to another file")


def _has_log(path: Path) -> bool:
    return os.path.exists(f"{path.resolve()}-wal")


def is_store(path: Path) -> bool:
    """`has_tables` for a file, which may be missing, without changing it or making files beside it."""
    if not path.exists():
        return False
    if not path.is_file():
        raise StoreError(f"{path} is not a file; set BAGTAG_DB to a file, such as {path / 'spans.db'}")
    if path.stat().st_size == 1:  # SQLite takes such a file for an empty one.
        raise _foreign(path)
    # Even a read-only connection makes a log where there is none. An immutable one ignores the log.
    with closing(connect(path, "mode=ro" if _has_log(path) else "immutable=1")) as db:
        return has_tables(db, path)


def open_to_read(path: Path) -> sqlite3.Connection | None:
    """A connection that sees one moment of the store and leaves no file behind, or `None` with no store."""
    if not is_store(path):
        return None
    if _has_log(path):
        mode = "mode=ro"
    elif os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK):
        # A writer may start at any time, so locks are needed, and only this mode clears their files away.
        mode = "mode=rw"
    else:
        mode = "immutable=1"
    db = connect(path, mode)
    db.execute("BEGIN")
    return db
