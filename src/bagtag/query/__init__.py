"""Find requests again, in the local store, Jaeger or Langfuse."""

from collections.abc import Iterable, Mapping
from datetime import date, datetime, timedelta
from enum import Enum
from uuid import UUID

from bagtag.query.matching import as_text, find
from bagtag.query.model import BackendError, Event, Filters, NotFoundError, Span, SpanRef
from bagtag.query.reader import opened
from bagtag.query.since import parse_since
from bagtag.query.story import Story, gather
from bagtag.query.summary import Summary

__all__ = [
    "BackendError",
    "Event",
    "NotFoundError",
    "Results",
    "Span",
    "SpanRef",
    "Story",
    "Summary",
    "lookup",
    "search",
]


def lookup(request_id: str | int | UUID, *, source: str = "local", url: str | None = None) -> Story:
    """Everything recorded for a request, and for the requests tied to it by parent ids.

    `source` is `local`, `jaeger` or `langfuse`, and `url` is where it is: for the local store, a path.
    Raises `NotFoundError` if there is nothing, and `BackendError` if the back end cannot be read.
    """
    wanted = _given("request id", request_id)
    with opened(source, url) as reader:
        return gather(reader, wanted)


class Results(list[Summary]):
    """A list of requests, newest first."""

    where: str
    """The place that was searched, in words."""


def search(
    *,
    user_id: str | int | UUID | None = None,
    session_id: str | int | UUID | None = None,
    tags: str | Iterable[str] = (),
    metadata: Mapping[str, object] | None = None,
    failed: bool = False,
    since: str | datetime | date | timedelta | None = None,
    limit: int = 20,
    source: str = "local",
    url: str | None = None,
) -> Results:
    """The `limit` most recently active requests that meet every condition given.

    An id that unrelated users have used is listed once for each. Raises `ValueError` for a condition that
    makes no sense, and `BackendError` if the back end cannot be read.
    """
    if limit < 1:
        raise ValueError(f"The limit is {limit}; it must be at least 1")
    filters = Filters(
        user_id=None if user_id is None else _given("user id", user_id),
        session_id=None if session_id is None else _given("session id", session_id),
        tags=tuple(_given("tag", tag) for tag in ([tags] if isinstance(tags, str) else tags)),
        metadata={
            _given("metadata key", key): _metadata_text(value) for key, value in (metadata or {}).items()
        },
        failed=failed,
        since=None if since is None else parse_since(since),
        limit=limit,
    )
    with opened(source, url) as reader:
        results = Results(find(reader, filters))
        results.where = reader.where
        return results


def _given(what: str, value: object) -> str:
    # An empty shell variable must not widen a search to everyone's requests.
    text = "" if value is None else str(value.value if isinstance(value, Enum) else value).strip()
    if not text:
        raise ValueError(f"The {what} is blank")
    return text


def _metadata_text(value: object) -> str:
    if isinstance(value, str | int | float) and not isinstance(value, Enum):
        return as_text(value)
    from pydantic_core import to_jsonable_python

    return as_text(to_jsonable_python(value))
