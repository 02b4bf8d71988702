"""Reads the local store."""

import json
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bagtag import names
from bagtag.export.sinks.sqlite import schema as store
from bagtag.query.model import BackendError, Event, Filters, Span, SpanRef, time_at


class LocalReader:
    """`url` is the store's path. A store that does not exist yet is an empty one."""

    def __init__(self, url: str | None = None) -> None:
        if url and url.lower().startswith(("http://", "https://")):
            raise BackendError("The local store is a file; to read from a URL, add --from jaeger or langfuse")
        self._path = store.full_path(url) if url else store.default_path()
        with self._reading():
            self._db = store.open_to_read(self._path)
        self._traces: dict[str, list[Span]] = {}
        self.where = f"the local store at {self._path}" + (
            "" if self._db else " (nothing is recorded there yet)"
        )

    def spans(self, request_id: str) -> list[Span]:
        spans = self._bundle(store.key_of(request_id))
        for trace_id in {span.trace_id for span in spans}:
            if trace_id not in self._traces:
                self._traces[trace_id] = self._bundle(store.TRACE + trace_id)
            spans += self._traces[trace_id]
        return spans

    def children(self, request_id: str) -> Iterator[str]:
        sql = "SELECT DISTINCT key FROM chunks JOIN bundles ON id = bundle WHERE parent_key = ?"
        return (key.removeprefix(store.REQUEST) for key in self._column(sql, store.key_of(request_id)))

    def starting_with(self, prefix: str, limit: int) -> Iterator[str]:
        sql = "SELECT key FROM bundles WHERE key >= ?1 AND key < ?1 || char(1114111) LIMIT ?2"
        return (key.removeprefix(store.REQUEST) for key in self._column(sql, store.key_of(prefix), limit))

    def recent(self, filters: Filters) -> Iterator[str]:
        wanted = [(names.USER_ID, filters.user_id), (names.SESSION_ID, filters.session_id)]
        wanted += [(names.TAGS, tag) for tag in filters.tags]
        labels = [store.label(name, value) for name, value in wanted if value is not None]
        labels += [store.FAILED_LABEL] * filters.failed
        conditions = ["instr(labels, ?)"] * len(labels)
        for key, value in filters.metadata.items():
            conditions.append("(instr(labels, ?) OR instr(labels, ?))")
            labels += store.label(names.METADATA_PREFIX + key, value), store.MORE_METADATA_LABEL
        since = filters.since.timestamp() * 1e9 - 1e6 if filters.since else 0
        sql = "SELECT key FROM bundles INDEXED BY bundles_by_time WHERE {} ORDER BY latest DESC".format(
            " AND ".join(["latest >= ?", *conditions, f"key GLOB '{store.REQUEST}*'"])
        )
        return (key.removeprefix(store.REQUEST) for key in self._column(sql, since, *labels))

    def close(self) -> None:
        if self._db is not None:
            self._db.close()

    def _bundle(self, key: str) -> list[Span]:
        chunks = self._column("SELECT spans FROM bundles JOIN chunks ON id = bundle WHERE key = ?", key)
        with self._reading():
            return [
                _span(row)
                for chunk in chunks
                for row in json.loads(zlib.decompress(chunk), parse_constant=str)
            ]

    def _column(self, sql: str, *values: str | float) -> Iterator[Any]:
        if self._db is not None:
            with self._reading():
                for row in self._db.execute(
                    sql, [store.storable(v) if isinstance(v, str) else v for v in values]
                ):
                    yield row[0]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except store.StoreError as error:
            raise BackendError(str(error)) from error
        except (sqlite3.Error, OSError, zlib.error, ValueError) as error:
            raise BackendError(f"Cannot read the local store at {self._path}: {error}") from error


def _span(row: list[Any]) -> Span:
    trace_id, span_id, parent, name, start, end, code, message, service, attributes, links, events = row
    return Span(
        trace_id=trace_id,
        span_id=span_id,
        parent_span_id=parent,
        name=str(name),
        start=time_at(start),
        end=time_at(end),
        status="error" if code == store.STATUS_ERROR else "ok",
        attributes=attributes,
        links=tuple(SpanRef(*link) for link in links),
        events=tuple(Event(name, time_at(time), values) for name, time, values in events),
        status_message=message,
        service=service,
    )
