"""Reads the local store."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial
from typing import Any

from bagtag import names
from bagtag.export.sinks.sqlite import labels, schema, upkeep
from bagtag.export.sinks.sqlite.chunks import DAMAGE, decode
from bagtag.export.sinks.sqlite.database import Database
from bagtag.query import progress
from bagtag.query.backends import sqlite_usage
from bagtag.query.matching import matches
from bagtag.query.model import BackendError, Filters, Span, Totals, UsageKey
from bagtag.settings import Settings
from bagtag.settings.local_store import full_path

_LARGE_BACKLOG = 2000
"""With more stale requests than this, `usage` saves their totals, so that it is slow only once."""

_IS_REQUEST = f"key GLOB '{schema.REQUEST}*' AND latest >= 0"


class LocalReader:
    """`url` is the store's path. A store that does not exist yet is an empty one. Both formats are read."""

    def __init__(self, url: str | None = None) -> None:
        if url and url.lower().startswith(("http://", "https://")):
            raise BackendError(
                "The local store is a file; to read from a URL, add --from jaeger or langfuse or clickhouse"
            )
        self.path = full_path(url) if url else Settings().local_store.path
        self._db: sqlite3.Connection | None = None
        self._format = 0
        self._traces: dict[str, list[Span]] = {}
        with self.reading():
            self._was_in_use = schema.has_log(self.path)
        self.reopen()
        self.where = f"the local store at {self.path}"
        if self._db is None:
            self.where += " (nothing is recorded there yet)"

    def reopen(self) -> None:
        """See the store as it is now. Until then, a reader sees it as it was when it was opened."""
        self.close()
        with self.reading():
            self._db = schema.open_to_read(self.path)
            self._format = schema.format_of(self._db, self.path) if self._db else 0

    def spans(self, request_id: str) -> list[Span]:
        spans = self.bundle(schema.key_of(request_id))
        for trace_id in {span.trace_id for span in spans}:
            spans += self._loose_spans(trace_id)
        return spans

    def children(self, request_id: str) -> Iterator[str]:
        return self._ids("id IN (SELECT bundle FROM chunks WHERE parent_key = ?)", schema.key_of(request_id))

    def starting_with(self, prefix: str, limit: int) -> Iterator[str]:
        condition = "key >= ?1 AND key < ?1 || char(1114111) AND latest >= 0 ORDER BY key LIMIT ?2"
        return self._ids(condition, schema.key_of(prefix), limit)

    def in_trace(self, trace_id: str) -> Iterator[str]:
        condition = f"(instr(labels, ?) OR {self._stale}) AND {_IS_REQUEST}"
        candidates = list(self._ids(condition, labels.of_trace(trace_id), how="NOT INDEXED"))
        for request_id in progress.tracked(candidates, "Looking for the trace", len(candidates)):
            spans = self.bundle(schema.key_of(request_id))
            if any(span.trace_id == trace_id and span.request_id for span in spans):
                yield request_id

    def recent(self, filters: Filters) -> Iterator[str]:
        conditions, values = self._narrowed(filters)
        if filters.session_id or filters.user_id or filters.thread_id:
            # Few will match, and reading the table in its own order is several times quicker.
            return self._ids(f"{conditions} ORDER BY latest DESC", *values, how="NOT INDEXED")
        return self._ids(f"{conditions} ORDER BY latest DESC", *values, how="INDEXED BY bundles_by_time")

    def last_write(self) -> int:
        """A position for `written_since`. Format 1 numbers no exports, but its chunks are in order."""
        counter = "max(written) FROM bundles" if self._format > 1 else "max(rowid) FROM chunks"
        # Positions of the two formats cannot be compared, so those of format 1 are negative.
        position = max(self.column(f"SELECT coalesce((SELECT {counter}), 0)"), default=0)
        return int(position if self._format > 1 else -position)

    def written_since(self, position: int, filters: Filters) -> Iterator[str]:
        """The requests that may match, and have had spans added since `last_write` gave `position`."""
        conditions, values = self._narrowed(filters)
        if self._format <= 1:
            added = "id IN (SELECT bundle FROM chunks WHERE rowid > ?)"
            return self._ids(f"{added} AND {conditions}", abs(position), *values)
        if position > self.last_write():
            # The store was cleared, or its latest requests were erased.
            position = self.last_write() - 1
        return self._ids(
            f"written > ? AND {conditions}", max(position, 0), *values, how="INDEXED BY bundles_by_write"
        )

    def keys_that_may_have(self, any_of: list[tuple[str, str]], before: datetime | None) -> list[str]:
        """The keys of all bundles that may have one of these attributes, if any is given, and be this old."""
        values: list[str | int] = [labels.label(name, value) for name, value in any_of]
        tests = [*["instr(labels, ?)"] * len(values), self._stale, f"key GLOB '{schema.TRACE}*'"]
        conditions = [f"({' OR '.join(tests)})" if any_of else "true"]
        if before is not None and self._format > 1:
            conditions.append("(earliest < ? OR latest < 0)")
            values.append(sqlite_usage.nanoseconds(before))
        return list(self.column(f"SELECT key FROM bundles WHERE {' AND '.join(conditions)}", *values))

    def usage(self, by: UsageKey, filters: Filters) -> Iterator[Totals]:
        stale = self._stale_bundles()
        # Saving upgrades the format, which would lock out an older release that is still writing.
        may_upgrade = self._format == schema.VERSION or not self._was_in_use
        if len(stale) > _LARGE_BACKLOG and may_upgrade and schema.is_writable(self.path):
            self.catch_up()
            stale = self._stale_bundles()
        if self._db is None:
            return
        chosen = None
        if filters.outcome in ("interrupted", "resumed"):
            # Only other requests show whether a pause is still waiting.
            found = matches(self, filters, self.recent(filters))
            chosen = {schema.key_of(match.summary.request_id) for match in found}
        with self.reading():
            yield from sqlite_usage.totals(self._db, self._format, stale, by, filters, chosen)

    def catch_up(self) -> None:
        """Upgrade the store and save the totals of its stale requests, a few in each transaction."""
        self.close()
        with self.reading(), closing(Database(self.path)) as database:
            progress.report("Indexing the store, once")
            sql = "SELECT id FROM bundles WHERE stale AND bytes <= ?"
            stale = database.write(lambda db: [id for (id,) in db.execute(sql, (upkeep.MAX_TALLIED_BYTES,))])
            for first in range(0, len(stale), 500):
                progress.report("Indexing the store, once", first, len(stale))
                database.write(partial(upkeep.retally, bundles=stale[first : first + 500]))
        self.reopen()

    def close(self) -> None:
        self._traces.clear()
        db, self._db = self._db, None
        if db is not None:
            db.close()

    def bundle(self, key: str) -> list[Span]:
        chunks = self.column("SELECT spans FROM bundles JOIN chunks ON id = bundle WHERE key = ?", key)
        with self.reading():
            return [stored.to_span() for chunk in chunks for stored in decode(chunk)]

    def column(self, sql: str, *values: str | int) -> Iterator[Any]:
        """The first column of each row that a query gives."""
        if self._db is not None:
            bound = [schema.storable(value) if isinstance(value, str) else value for value in values]
            with self.reading():
                for row in self._db.execute(sql, bound):
                    yield row[0]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A block in which a failure of the store becomes a `BackendError`."""
        try:
            yield
        except schema.StoreError as error:
            raise BackendError(str(error)) from error
        except (sqlite3.Error, OSError, *DAMAGE) as error:
            raise BackendError(f"Cannot read the local store at {self.path}: {error}") from error

    @property
    def _stale(self) -> str:
        """SQL for `bundles.stale`, which format 1 lacks."""
        return "stale" if self._format > 1 else str(schema.STALE)

    def _stale_bundles(self) -> list[int]:
        index = "INDEXED BY stale_bundles" if self._format > 1 else "NOT INDEXED"
        return list(self.column(f"SELECT id FROM bundles {index} WHERE {self._stale} AND {_IS_REQUEST}"))

    def _loose_spans(self, trace_id: str) -> list[Span]:
        """The spans of a trace that are in no request. Many requests may share one trace."""
        if trace_id not in self._traces:
            if len(self._traces) > 1000:
                self._traces.clear()
            self._traces[trace_id] = self.bundle(schema.TRACE + trace_id)
        return self._traces[trace_id]

    def _ids(self, condition: str, *values: str | int, how: str = "") -> Iterator[str]:
        sql = f"SELECT key FROM bundles {how} WHERE {condition}"
        return (key.removeprefix(schema.REQUEST) for key in self.column(sql, *values))

    def _narrowed(self, filters: Filters) -> tuple[str, list[str | int]]:
        """An SQL condition that every bundle with a match meets, and its parameters."""
        conditions: list[str] = []
        values: list[str | int] = []

        def require(any_of: list[str], unless_stale: int) -> None:
            tests = ["instr(labels, ?)"] * len(any_of)
            conditions.append(f"({' OR '.join(tests)} OR {self._stale} >= {unless_stale})")
            values.extend(any_of)

        for name, value in sqlite_usage.wanted_labels(filters):
            any_of = [labels.label(name, value)]
            if name.startswith(names.METADATA_PREFIX):
                any_of.append(labels.MORE_METADATA)
            require(any_of, schema.LABELS_INCOMPLETE if labels.was_in_format_1(name, value) else schema.STALE)
        if filters.failed:
            require([labels.MAY_HAVE_FAILED], schema.LABELS_INCOMPLETE)
        elif filters.outcome not in (None, "completed"):
            stored = "interrupted" if filters.outcome == "resumed" else str(filters.outcome)
            require([labels.label("outcome", stored)], schema.STALE)
        if filters.notable:
            require([labels.NOTABLE], schema.STALE)
        if filters.since is not None:
            conditions.append("latest >= ?")
            values.append(sqlite_usage.nanoseconds(filters.since))
        if filters.until is not None and self._format > 1:
            conditions.append("earliest < ?")
            values.append(sqlite_usage.nanoseconds(filters.until))
        return " AND ".join([*conditions, _IS_REQUEST]), values
