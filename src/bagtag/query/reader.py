"""The interface of a back end, and the table of back ends.

A reader only fetches and translates. Following parent ids, dropping doubles and other users' spans,
filtering, ordering and pricing all happen above it, so every back end gives the same output. A reader
may therefore return too much, in any order and more than once, but never too little. The one
exception is `usage`, whose totals must be exact.

Every back end is a `Reader`. The latest request and a session's requests are found with `recent`.
The other protocols are optional: a reader that lacks the method cannot answer that question, and the
user is told which back ends can. A reader that has the method but cannot serve one of the filters
raises `UnsupportedError`.

A reader serves one question, so it may cache. Whatever goes wrong with its back end, its settings
included, it raises as `BackendError`. No match is not an error.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from typing import Protocol, runtime_checkable

from bagtag.query.model import Filters, Span, Totals, UsageKey

READERS = {
    "local": "sqlite:LocalReader",
    "jaeger": "jaeger:JaegerReader",
    "langfuse": "langfuse:LangfuseReader",
    "clickhouse": "clickhouse:ClickHouseReader",
}
"""Each value of `--from`, with its module in `backends` and its class, which takes a URL or `None`."""

WITH_USAGE = ("local", "clickhouse")
"""The back ends that are a `UsageReader` and a `PrefixReader`."""


class Reader(Protocol):
    @property
    def where(self) -> str:
        """Completes "Nothing found in ...", such as `Jaeger at http://localhost:16686`. Holds no secret.

        It may end with what limits the search, in brackets: a time window, or a delay in ingestion.
        """

    def spans(self, request_id: str) -> Iterable[Span]:
        """The spans with this request id and, if the back end has them, the rest of their traces.

        Of the rest, only spans with no request id are used. Feedback is among those: a span whose
        `bagtag.feedback.request_id` is this id.
        """

    def children(self, request_id: str) -> Iterable[str]:
        """The ids of the requests that have this one as `bagtag.parent_id`, and of no others."""

    def recent(self, filters: Filters) -> Iterable[str]:
        """The ids of requests that may match, the one whose latest span started last coming first.

        The caller checks each against its `spans` and stops when it has enough, so fetch pages lazily.
        A reader may ignore any filter, at the cost of speed.
        """

    def close(self) -> None:
        """Let go of connections."""


@runtime_checkable
class TraceReader(Protocol):
    def in_trace(self, trace_id: str) -> Iterable[str]:
        """The ids of the requests with a span in this trace, and of no others.

        `trace_id` is 32 hexadecimal digits in lower case.
        """


@runtime_checkable
class PrefixReader(Protocol):
    def starting_with(self, prefix: str, limit: int) -> Iterable[str]:
        """Up to `limit` different request ids that start with `prefix`, case included, and no others."""


@runtime_checkable
class UsageReader(Protocol):
    def usage(self, by: UsageKey, filters: Filters) -> Iterable[Totals]:
        """One `Totals` for each value of the key, in any order. `filters.limit` does not apply."""


@contextmanager
def opened(source: str, url: str | None) -> Iterator[Reader]:
    """The reader that `--from` and `--url` name. It is closed at the end of the block."""
    name = source.strip().lower()
    if name not in READERS:
        raise ValueError(f"{source!r} is not a back end; use one of: {', '.join(READERS)}")
    module, _, class_name = READERS[name].partition(":")
    reader_class = getattr(import_module(f"bagtag.query.backends.{module}"), class_name)
    with closing(reader_class((url or "").strip() or None)) as reader:
        yield reader
