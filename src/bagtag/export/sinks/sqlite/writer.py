"""Writes spans to the local store."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import StatusCode
from pydantic_core import PydanticSerializationError, to_json

from bagtag import names
from bagtag.compat.otel_spans import attributes_of
from bagtag.export.sinks.sqlite import schema, upkeep
from bagtag.export.sinks.sqlite.chunks import (
    LAST_TIME,
    STATUS_ERROR,
    StoredSpan,
    compress,
    valid_time,
)
from bagtag.export.sinks.sqlite.database import Database
from bagtag.export.sinks.sqlite.digest import text_of
from bagtag.export.sinks.sqlite.tally import tally
from bagtag.guard import Guard
from bagtag.settings import Settings
from bagtag.settings.local_store import full_path

MAX_BYTES = 1024**3

_CATCH_UP_BYTES = 100_000
_ERROR = StatusCode.ERROR
_guard = Guard("storing a span")


class LocalExporter(SpanExporter):
    """Stores each batch in one transaction, and removes the oldest requests to stay under `max_bytes`.

    The file is opened at the first export. A failure raises `StoreError`, and the next export tries afresh.
    """

    def __init__(self, path: str | Path | None = None, *, max_bytes: int = MAX_BYTES) -> None:
        self.path = Settings().local_store.path if path is None else full_path(path)
        self._max_bytes = max_bytes
        self._database = Database(self.path)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.store(spans)
        return SpanExportResult.SUCCESS

    def store(self, spans: Sequence[ReadableSpan]) -> int:
        """Return how many spans were stored, which is all but those that cannot be written down."""
        groups = _by_bundle(spans)
        compressed = compress([_encode(group) for group in groups.values()])
        chunks = [
            _chunk(*keys, group, data) for (keys, group), data in zip(groups.items(), compressed, strict=True)
        ]

        def change(db: sqlite3.Connection) -> None:
            written = upkeep.add(db, chunks)
            # Twice what came in, so that a backlog shrinks however busy the program is.
            size = sum(len(chunk.data) for chunk in chunks)
            upkeep.catch_up(db, written, budget=max(2 * size, _CATCH_UP_BYTES))
            upkeep.trim(db, written, self._max_bytes)

        if chunks:
            self._database.write(change)
        return sum(map(len, groups.values()))

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True

    def shutdown(self) -> None:
        self._database.close()


def _by_bundle(spans: Sequence[ReadableSpan]) -> dict[tuple[str, str | None], list[StoredSpan]]:
    """The spans under the key of their bundle and that of their parent request's."""
    groups: defaultdict[tuple[str, str | None], list[StoredSpan]] = defaultdict(list)
    resource = service = last_ids = None
    group: list[StoredSpan] = []
    for span in spans:
        with _guard:
            if span.resource is not resource:
                resource = span.resource
                service = text_of(resource.attributes.get("service.name"))
            stored = _stored(span, service)
            ids = stored.attributes.get(names.REQUEST_ID), stored.attributes.get(names.PARENT_ID)
            if ids != last_ids or not ids[0]:
                group, last_ids = groups[_keys(stored)], ids
            group.append(stored)
    return groups


def _keys(span: StoredSpan) -> tuple[str, str | None]:
    attributes = span.attributes
    request_id = attributes.get(names.REQUEST_ID) or attributes.get(names.FEEDBACK_REQUEST_ID)
    if not request_id:
        return schema.TRACE + span.trace_id, None
    parent_id = attributes.get(names.PARENT_ID)
    return schema.key_of(request_id), schema.key_of(parent_id) if parent_id else None


def _stored(span: ReadableSpan, service: str | None) -> StoredSpan:
    context, parent, status, links, events = span.context, span.parent, span.status, span.links, span.events
    start, end = span.start_time, span.end_time
    if type(start) is not int or type(end) is not int or not 0 <= start <= end <= LAST_TIME:
        start, end = valid_time(start), valid_time(end or start)
    attributes = attributes_of(span)
    return StoredSpan._make(
        (
            context.trace_id.to_bytes(16).hex(),
            context.span_id.to_bytes(8).hex(),
            parent.span_id.to_bytes(8).hex() if parent else None,
            span.name,
            start,
            end,
            STATUS_ERROR if status.status_code is _ERROR else 0,
            status.description,
            service,
            attributes if isinstance(attributes, dict) else dict(attributes),
            links and [(f"{link.context.trace_id:032x}", f"{link.context.span_id:016x}") for link in links],
            events and [(event.name, event.timestamp, dict(event.attributes or {})) for event in events],
        )
    )


def _encode(spans: list[StoredSpan]) -> bytes:
    """The JSON of a chunk. A span that cannot be written at all is removed from `spans`."""
    try:
        return to_json(list(map(tuple, spans)))
    except PydanticSerializationError:
        # Such as a lone surrogate, or bytes that are not text.
        rows = []
        for span in spans.copy():
            try:
                rows.append(json.dumps(span, separators=(",", ":"), default=_jsonable))
            except (ValueError, TypeError, RecursionError):
                spans.remove(span)
        return f"[{','.join(rows)}]".encode()


def _jsonable(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _chunk(key: str, parent_key: str | None, spans: list[StoredSpan], data: bytes) -> upkeep.Chunk:
    # Feedback must not make a request look recent. A bundle that holds nothing else is not a request yet.
    starts = [span.start for span in spans if names.FEEDBACK_REQUEST_ID not in span.attributes]
    earliest, latest = (min(starts), max(starts)) if starts else (LAST_TIME, -1)
    if not key.startswith(schema.REQUEST):
        return upkeep.Chunk(key, None, earliest, latest, data, set(), [])
    labels: set[str] = set()
    uses = None
    with _guard:
        labels, uses = tally(spans, may_wait=True)
    return upkeep.Chunk(key, parent_key, earliest, latest, data, labels, uses)
