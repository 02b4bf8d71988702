"""Spans as a chunk holds them."""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import zstandard

from bagtag.analysis.spans import Event, Span, SpanRef, time_at

STATUS_ERROR = 2
LAST_TIME = 2**63 - 1

DAMAGE = (zlib.error, zstandard.ZstdError, AttributeError, ValueError, TypeError, RecursionError)
"""What reading a damaged chunk raises."""


class StoredSpan(NamedTuple):
    """One row of a chunk. Times are nanoseconds since 1970, and ids are hexadecimal."""

    trace_id: str
    span_id: str
    parent_span_id: str | None
    name: str
    start: int
    end: int
    status_code: int
    """`STATUS_ERROR`, as in OTLP, for a span that failed."""
    status_message: str | None
    service: str | None
    attributes: Mapping[str, Any]
    links: Sequence[tuple[str, str]]
    """Each is a trace id and a span id."""
    events: Sequence[tuple[str, int, Mapping[str, Any]]]
    """Each is a name, a time and attributes."""

    def to_span(self) -> Span:
        return Span(
            trace_id=self.trace_id,
            span_id=self.span_id,
            parent_span_id=self.parent_span_id,
            name=str(self.name),
            start=time_at(self.start),
            end=time_at(self.end),
            status="error" if self.status_code == STATUS_ERROR else "ok",
            attributes=self.attributes,
            links=tuple(SpanRef(*link) for link in self.links),
            events=tuple(
                Event(str(name), time_at(valid_time(time)), values) for name, time, values in self.events
            ),
            status_message=None if self.status_message is None else str(self.status_message),
            service=None if self.service is None else str(self.service),
        )


def valid_time(value: object) -> int:
    """The nearest time that SQLite and `datetime` can hold. The SDK takes whatever a program gives it."""
    if not isinstance(value, int | float) or not value > 0:
        return 0
    return int(min(value, LAST_TIME))


def compress(texts: Iterable[bytes]) -> list[bytes]:
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    return [compressor.compress(text) for text in texts]


def decode(chunk: bytes) -> list[StoredSpan]:
    is_format_2 = chunk.startswith(zstandard.FRAME_HEADER)
    text = zstandard.decompress(chunk) if is_format_2 else zlib.decompress(chunk)
    try:
        rows = json.loads(text, parse_constant=str)
    except ValueError:
        # Python refuses to read an integer of thousands of digits.
        rows = json.loads(text, parse_constant=str, parse_int=lambda n: int(n) if len(n) < 100 else n)
    spans = []
    for row in rows:
        if type(row[4]) is not int or type(row[5]) is not int or not 0 <= row[4] <= row[5] <= LAST_TIME:
            row[4:6] = valid_time(row[4]), valid_time(row[5])
        spans.append(StoredSpan._make(row))
    return spans


def read_bundle(db: sqlite3.Connection, bundle: int) -> list[StoredSpan]:
    chunks = db.execute("SELECT spans FROM chunks WHERE bundle = ?", (bundle,))
    return [span for (chunk,) in chunks for span in decode(chunk)]
