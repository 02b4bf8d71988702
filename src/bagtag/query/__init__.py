"""Ask questions of recorded requests, in the local store, ClickHouse, Jaeger or Langfuse.

In each function `source` is `local`, `clickhouse`, `jaeger` or `langfuse`, and `url` is where that is: for
the local store, a path. Each raises `BackendError` if the back end cannot be read or cannot answer, and
`ValueError` for an argument that makes no sense.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Unpack

from bagtag.analysis.feedback import Feedback
from bagtag.analysis.summary import Summary
from bagtag.query.backends.sqlite import LocalReader
from bagtag.query.conversation import Message
from bagtag.query.filters import (
    Conditions,
    Id,
    When,
    optional,
    required,
    search_filters,
    to_filters,
    usage_key,
)
from bagtag.query.forgetting import Erasure, Subject
from bagtag.query.matching import find
from bagtag.query.model import (
    AmbiguousError,
    BackendError,
    Event,
    Filters,
    NotFoundError,
    Span,
    SpanRef,
    UnsupportedError,
)
from bagtag.query.reader import opened
from bagtag.query.sessions import Session, gather_session
from bagtag.query.since import parse_since
from bagtag.query.story import Story, gather, identify_and_gather
from bagtag.query.totals import Usage, add_up

__all__ = [
    "AmbiguousError",
    "BackendError",
    "Event",
    "Feedback",
    "Message",
    "NotFoundError",
    "Results",
    "Session",
    "Span",
    "SpanRef",
    "Story",
    "Summary",
    "UnsupportedError",
    "Usage",
    "forget",
    "lookup",
    "search",
    "session",
    "usage",
]


def lookup(request_id: Id | None = None, *, source: str = "local", url: str | None = None) -> Story:
    """Everything recorded for a request, and for the requests tied to it by parent ids.

    Args:
        request_id: A request id, else a trace id, else the start of one request id. With none, the
            latest request that `search()` would list.

    Raises:
        NotFoundError: Nothing has that id. It is an `AmbiguousError` if several requests fit.

    Example:
        story = bagtag.query.lookup("req-1")
        print(story.summary.outcome, story.summary.cost, story.conversation)
    """
    wanted = None if request_id is None else required("request id", request_id)
    with opened(source, url) as reader:
        if wanted is not None:
            return identify_and_gather(reader, wanted)
        latest = find(reader, Filters(notable=True, limit=1)) or find(reader, Filters(limit=1))
        if not latest:
            raise NotFoundError(f"No request in {reader.where}")
        return gather(reader, latest[0].request_id)


def session(session_id: Id, *, source: str = "local", url: str | None = None) -> Session:
    """The requests of a session, with the resumes of their pauses, whoever made them.

    Args:
        session_id: The whole id.

    Raises:
        NotFoundError: No request has that session.

    Example:
        for message in bagtag.query.session("s-456").conversation:
            print(message.role, message.text)
    """
    wanted = required("session id", session_id)
    with opened(source, url) as reader:
        return gather_session(reader, wanted)


class Results(list[Summary]):
    """A list of requests, newest first."""

    where: str
    """The place that was searched, in words."""


def search(
    *,
    user_id: Id | None = None,
    session_id: Id | None = None,
    tenant: Id | None = None,
    agent_id: Id | None = None,
    thread_id: Id | None = None,
    tags: str | Iterable[str] = (),
    metadata: Mapping[str, object] | None = None,
    failed: bool = False,
    outcome: str | None = None,
    feedback: Mapping[str, object] | None = None,
    since: When | None = None,
    until: When | None = None,
    limit: int = 20,
    source: str = "local",
    url: str | None = None,
) -> Results:
    """The most recently active requests that meet every condition given.

    An id that unrelated callers have used is listed once for each. With no condition, requests that
    have no run, no user and no error are left out.

    Args:
        user_id, session_id, tenant, agent_id, thread_id, tags, metadata: Some span of the request has
            each value, exactly.
        failed: Short for `outcome="failed"`.
        outcome: `completed`, `failed`, `cancelled`, `interrupted`, `resumed` or `unfinished`.
        feedback: Names, and the value that each was last given.
        since: The request was active at this time or later. It may be text, such as `2h`.
        until: The request began before this time.
        limit: How many to return at most.

    Example:
        bagtag.query.search(tenant="acme", feedback={"helpful": False}, since="3 days")
    """
    conditions = Conditions(
        user_id=user_id,
        session_id=session_id,
        tenant=tenant,
        agent_id=agent_id,
        thread_id=thread_id,
        tags=tags,
        metadata=metadata,
        failed=failed,
        outcome=outcome,
        feedback=feedback,
        since=since,
        until=until,
    )
    filters = search_filters(conditions, limit)
    with opened(source, url) as reader:
        results = Results(find(reader, filters))
        results.where = reader.where
        return results


def usage(
    by: str = "model", *, source: str = "local", url: str | None = None, **conditions: Unpack[Conditions]
) -> list[Usage]:
    """Requests, failures, tokens, cost and times, for each value of one key.

    Days come in order, tools slowest first, and all else dearest first. It reads the local store or
    ClickHouse.

    Args:
        by: `tenant`, `user`, `session`, `agent`, `model`, `tool` or `day`.
        **conditions: Those of `search`. Here `since` and `until` both go by a request's start, so
            that periods which follow each other count it once.

    Example:
        for row in bagtag.query.usage("tenant", since="30 days"):
            print(row.key, row.cost)
    """
    key, filters = usage_key(by), to_filters(conditions)
    with opened(source, url) as reader:
        return add_up(reader, key, filters)


def forget(
    *,
    user_id: Id | None = None,
    tenant: Id | None = None,
    before: When | None = None,
    dry_run: bool = False,
    url: str | None = None,
) -> int:
    """Erase requests from the local store and from its file's bytes, and return how many.

    Their feedback and the resumes of their pauses go too. Copies that were sent elsewhere, such as to
    Langfuse or a collector, are not reached.

    Args:
        user_id: Erase this person's requests.
        tenant: Erase this tenant's.
        before: Erase those that were last active before this time. A request must meet all that are given.
        dry_run: Only count them.

    Example:
        bagtag.query.forget(user_id="u-123")
    """
    if user_id is None and tenant is None and before is None:
        raise ValueError("Say what to forget: a user, a tenant, or a time to forget everything before")
    subject = Subject(
        optional("user id", user_id),
        optional("tenant", tenant),
        None if before is None else parse_since(before),
    )
    with closing(LocalReader((url or "").strip() or None)) as reader:
        erasure = Erasure(reader, subject)
        if not dry_run:
            erasure.carry_out()
        return erasure.requests
