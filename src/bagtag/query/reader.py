"""The interface of a back end, and the table of back ends.

A reader only fetches and translates. Following parent ids, dropping repeats and strangers, filtering,
ordering and summing up all happen above it, so every back end gives the same output. A reader may
therefore return too much, in any order and more than once, but never too little.

A reader serves one lookup or search, so it may cache. Whatever goes wrong with its back end, its
settings included, it raises as `BackendError`. No match is not an error.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from typing import Protocol

from bagtag.query.model import Filters, Span

READERS = {"local": "LocalReader", "jaeger": "JaegerReader", "langfuse": "LangfuseReader"}
"""Each module of this package that has a reader, and its class, which takes a URL or `None`."""


class Reader(Protocol):
    @property
    def where(self) -> str:
        """Completes "Nothing found in ...", such as `Jaeger at http://localhost:16686`. Holds no secret.

        It may end with what limits the search, in brackets: a time window, or a delay in ingestion.
        """

    def spans(self, request_id: str) -> Iterable[Span]:
        """The spans with this request id and, if the back end has them, the rest of their traces.

        Of the rest, only spans with no request id are used.
        """

    def children(self, request_id: str) -> Iterable[str]:
        """The ids of the requests that have this one as `bagtag.parent_id`, and of no others."""

    def recent(self, filters: Filters) -> Iterable[str]:
        """The ids of requests that may match, the one whose latest span started last coming first.

        The caller checks each against its `spans` and stops when it has enough, so fetch pages lazily.
        """

    def close(self) -> None:
        """Let go of connections."""


@contextmanager
def opened(source: str, url: str | None) -> Iterator[Reader]:
    name = source.strip().lower()
    if name not in READERS:
        raise ValueError(f"{source!r} is not a back end; use one of: {', '.join(READERS)}")
    module = "sqlite" if name == "local" else name
    reader_class = getattr(import_module(f"bagtag.query.backends.{module}"), READERS[name])
    with closing(reader_class((url or "").strip() or None)) as reader:
        yield reader
