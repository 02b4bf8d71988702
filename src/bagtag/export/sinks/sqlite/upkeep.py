"""Changes to a store's bundles: adding to them, catching up on their totals, and removing them.

Each function runs inside a transaction of `Database.write`.
"""

import sqlite3
from collections.abc import Iterable, Sequence
from functools import cache, partial
from time import time_ns
from typing import NamedTuple

from bagtag.analysis.calls import PriceClass
from bagtag.export.sinks.sqlite import labels, schema
from bagtag.export.sinks.sqlite.chunks import DAMAGE, read_bundle
from bagtag.export.sinks.sqlite.tally import Rows, Use, tally

MAX_TALLIED_BYTES = 8_000_000
"""A larger bundle stays stale, since reading it would keep other writers waiting."""

_KEYS_AT_ONCE = 500
_MAX_STALE_LABELS = 20_000
_OVERHEAD_BYTES = 500
"""About what a bundle takes beside its chunks."""
_QUIET_NANOSECONDS = 60 * 10**9
_QUIET_NANOSECONDS_PER_BYTE = 500_000
"""A large request must be quiet for longer, or one that never ends would be read again and again."""


class Chunk(NamedTuple):
    """What one export adds to one bundle."""

    key: str
    parent_key: str | None
    earliest: int
    latest: int
    data: bytes
    labels: set[str]
    uses: list[Use] | None
    """Its totals, if it looks like a whole request."""


def add(db: sqlite3.Connection, chunks: Sequence[Chunk]) -> int:
    """Store the chunks of one export, and return the number of that export."""
    written, last_bundle = db.execute(
        "SELECT coalesce((SELECT max(written) FROM bundles), 0) + 1,"
        " coalesce((SELECT max(id) FROM bundles), 0)"
    ).fetchone()
    known = _known_keys(db, [chunk.key for chunk in chunks])
    rows = _new_rows(db, written)
    new_bundles, new_chunks, additions = [], [], []
    for chunk in chunks:
        key, parent_key, earliest, latest, data, its_labels, uses = chunk
        if key in known:
            additions.append(chunk)
            continue
        known.add(key)
        last_bundle += 1
        stale = schema.STALE if uses is None else schema.UP_TO_DATE
        text = labels.joined(its_labels)
        new_bundles.append((last_bundle, key, latest, text, stale, earliest, written, len(data)))
        new_chunks.append((last_bundle, parent_key, data))
        if uses:
            rows.add(last_bundle, uses)
    db.executemany("INSERT INTO bundles VALUES (?, ?, ?, ?, ?, ?, ?, ?)", new_bundles)
    rows.insert(db)
    grown = [_extend(db, chunk, written) for chunk in additions]
    _remove_totals(db, grown)
    for bundle, chunk in zip(grown, additions, strict=True):
        new_chunks.append((bundle, chunk.parent_key, chunk.data))
    db.executemany("INSERT INTO chunks VALUES (?, ?, ?)", new_chunks)
    return int(written)


def _known_keys(db: sqlite3.Connection, keys: list[str]) -> set[str]:
    known: set[str] = set()
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        some = keys[first : first + _KEYS_AT_ONCE]
        sql = f"SELECT key FROM bundles WHERE key IN ({','.join('?' * len(some))})"
        known.update(key for (key,) in db.execute(sql, some))
    return known


def _extend(db: sqlite3.Connection, chunk: Chunk, written: int) -> int:
    bundle, known, stale = db.execute(
        "SELECT id, labels, stale FROM bundles WHERE key = ?", (chunk.key,)
    ).fetchone()
    if chunk.key.startswith(schema.REQUEST):
        added = labels.joined({label for label in chunk.labels if label not in known})
        if len(known) + len(added) > _MAX_STALE_LABELS:
            stale = schema.LABELS_INCOMPLETE
        else:
            known, stale = known + added, max(stale, schema.STALE)
    db.execute(
        "UPDATE bundles SET earliest = min(earliest, ?), latest = max(latest, ?), labels = ?, stale = ?,"
        " written = ?, bytes = bytes + ? WHERE id = ?",
        (chunk.earliest, chunk.latest, known, stale, written, len(chunk.data), bundle),
    )
    return int(bundle)


def _new_rows(db: sqlite3.Connection, written: int) -> Rows:
    return Rows(cache(partial(_number_class, db, written)))


def _number_class(db: sqlite3.Connection, written: int, price_class: PriceClass) -> int:
    values = (*map(schema.storable, price_class[:3]), *price_class[3:])
    matches = "(provider, model, service_tier, time, step) = (?, ?, ?, ?, ?)"
    db.execute("INSERT OR IGNORE INTO price_classes VALUES (NULL, ?, ?, ?, ?, ?, 0)", values)
    db.execute(f"UPDATE price_classes SET written = ? WHERE {matches}", (written, *values))
    return int(db.execute(f"SELECT id FROM price_classes WHERE {matches}", values).fetchone()[0])


def catch_up(db: sqlite3.Connection, written: int, budget: int) -> None:
    """Bring stale bundles that have gone quiet up to date, until about `budget` bytes have been read."""
    quiet = db.execute(
        "SELECT id, bytes FROM bundles INDEXED BY stale_bundles"
        " WHERE stale AND written < ? AND bytes <= ? AND abs(latest - ?) > ? + bytes * ? LIMIT 2000",
        (written, MAX_TALLIED_BYTES, time_ns(), _QUIET_NANOSECONDS, _QUIET_NANOSECONDS_PER_BYTE),
    )
    chosen = []
    for bundle, size in quiet:
        chosen.append(bundle)
        budget -= size
        if budget < 0:
            break
    quiet.close()
    retally(db, chosen)


def retally(db: sqlite3.Connection, bundles: Iterable[int]) -> None:
    """Work out the labels and totals of those of these bundles that are stale."""
    rows = _new_rows(db, db.execute("SELECT max(written) FROM bundles").fetchone()[0])
    for bundle in bundles:
        sql = "SELECT key, labels, earliest FROM bundles WHERE id = ? AND stale"
        found = db.execute(sql, (bundle,)).fetchone()
        if found is None:
            continue
        key, known, earliest = found
        if key.startswith(schema.REQUEST):
            try:
                spans = read_bundle(db, bundle)
                tallied = tally(spans)
            except DAMAGE:
                # It has no totals, and must not hold up the others. A lookup of it reports the damage.
                pass
            else:
                known, earliest = labels.joined(tallied.labels), min((s.start for s in spans), default=0)
                rows.add(bundle, tallied.uses or [])
        db.execute(
            "UPDATE bundles SET labels = ?, earliest = ?, stale = 0 WHERE id = ?", (known, earliest, bundle)
        )
    rows.insert(db)


def trim(db: sqlite3.Connection, written: int, max_bytes: int) -> None:
    """Remove whole requests, those written to longest ago first, until the store is within its limit."""
    if _used_bytes(db) <= max_bytes:
        return
    # A request that never ends is never the oldest. It loses its own start, and not everyone else's spans.
    share = max_bytes // 2
    for bundle, size in db.execute(
        "SELECT id, bytes FROM bundles WHERE written = ? AND bytes > ?", (written, share)
    ).fetchall():
        _drop_oldest_chunks(db, bundle, size - share)
    while (excess := _used_bytes(db) - max_bytes) > 0:
        oldest = db.execute("SELECT id, bytes FROM bundles ORDER BY written, latest LIMIT 64").fetchall()
        if not oldest:
            break
        if len(oldest) == 1:
            _drop_oldest_chunks(db, oldest[0][0], excess)
            continue
        removed = []
        for bundle, size in oldest[:-1]:
            removed.append(bundle)
            excess -= size + _OVERHEAD_BYTES
            if excess <= 0:
                break
        remove(db, removed)
    db.execute("DELETE FROM price_classes WHERE written < (SELECT min(written) FROM bundles)")


def _used_bytes(db: sqlite3.Connection) -> int:
    sql = (
        "SELECT (page_count - freelist_count) * page_size"
        " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    )
    return int(db.execute(sql).fetchone()[0])


def _drop_oldest_chunks(db: sqlite3.Connection, bundle: int, wanted: int) -> None:
    """Free `wanted` bytes, or remove the bundle if it has no more."""
    chunks = db.execute("SELECT rowid, length(spans) FROM chunks WHERE bundle = ? ORDER BY rowid", (bundle,))
    freed, first_kept = 0, None
    for rowid, size in chunks:
        if freed >= wanted:
            first_kept = rowid
            break
        freed += size
    chunks.close()
    if first_kept is None:
        remove(db, [bundle])
        return
    db.execute("DELETE FROM chunks WHERE bundle = ? AND rowid < ?", (bundle, first_kept))
    mark_stale(db, bundle, freed)


def mark_stale(db: sqlite3.Connection, bundle: int, freed: int) -> None:
    """Note that `freed` bytes of spans have been taken out of a bundle."""
    db.execute("UPDATE bundles SET bytes = bytes - ?, stale = max(stale, 1) WHERE id = ?", (freed, bundle))
    _remove_totals(db, [bundle])


def remove(db: sqlite3.Connection, bundles: Sequence[int]) -> None:
    ids = [(bundle,) for bundle in bundles]
    db.executemany("DELETE FROM chunks WHERE bundle = ?", ids)
    db.executemany("DELETE FROM bundles WHERE id = ?", ids)
    _remove_totals(db, bundles)


def _remove_totals(db: sqlite3.Connection, bundles: Sequence[int]) -> None:
    ids = [(bundle,) for bundle in bundles]
    db.executemany("DELETE FROM usage WHERE bundle = ?", ids)
    db.executemany("DELETE FROM tools WHERE bundle = ?", ids)
