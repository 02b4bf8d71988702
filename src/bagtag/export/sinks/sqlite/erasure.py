"""Takes spans out of the store for good, so that nothing in its files shows them."""

import json
import sqlite3
from collections.abc import Mapping, Set

from bagtag import names
from bagtag.export.sinks.sqlite import labels, schema, upkeep
from bagtag.export.sinks.sqlite.chunks import compress, decode
from bagtag.export.sinks.sqlite.database import StillInUse

SpanRefs = Set[tuple[str, str]]


def erase(db: sqlite3.Connection, spans_by_key: Mapping[str, SpanRefs | None]) -> None:
    """Remove these spans from each bundle, or with `None` the whole bundle. Call it in a transaction."""
    for key, refs in spans_by_key.items():
        found = db.execute("SELECT id FROM bundles WHERE key = ?", (key,)).fetchone()
        if found is None:
            continue
        if refs is None or not _keep_others(db, found[0], refs):
            upkeep.remove(db, found)


def _keep_others(db: sqlite3.Connection, bundle: int, refs: SpanRefs) -> bool:
    """Rewrite a bundle without some of its spans, and return whether any is left."""
    starts, size = [], 0
    for rowid, data in db.execute("SELECT rowid, spans FROM chunks WHERE bundle = ?", (bundle,)).fetchall():
        kept = [span for span in decode(data) if (span.trace_id, span.span_id) not in refs]
        if not kept:
            db.execute("DELETE FROM chunks WHERE rowid = ?", (rowid,))
            continue
        [data] = compress([json.dumps(kept, separators=(",", ":")).encode()])
        db.execute("UPDATE chunks SET spans = ? WHERE rowid = ?", (data, rowid))
        starts += [span.start for span in kept if names.FEEDBACK_REQUEST_ID not in span.attributes]
        size += len(data)
    sql = "UPDATE bundles SET labels = '', latest = ?, bytes = ? WHERE id = ?"
    db.execute(sql, (max(starts, default=-1), size, bundle))
    upkeep.mark_stale(db, bundle, freed=0)
    upkeep.retally(db, [bundle])
    return size > 0


def erase_abandoned_traces(db: sqlite3.Connection, trace_ids: Set[str]) -> None:
    """Remove the spans in no request, such as a server's own, from those traces that have no request left."""
    abandoned = set(trace_ids)
    for (text,) in db.execute("SELECT labels FROM bundles"):
        abandoned.difference_update(labels.trace_ids_in(text))
    erase(db, dict.fromkeys(schema.TRACE + trace_id for trace_id in abandoned))


def rebuild(db: sqlite3.Connection) -> None:
    """Write the file afresh. Deleted rows stay legible in its free pages, and in the gaps between rows."""
    db.execute("VACUUM")


def empty_log(db: sqlite3.Connection) -> None:
    """Move the rebuilt pages over the old ones, and empty the log, which has copies of old pages."""
    is_blocked, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_blocked:
        raise StillInUse
