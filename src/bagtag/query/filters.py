"""Turns conditions as people give them into `Filters`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date, datetime, timedelta
from enum import Enum
from typing import TypedDict, get_args
from uuid import UUID

from bagtag.analysis.feedback import spelled
from bagtag.analysis.outcomes import OUTCOMES
from bagtag.analysis.spans import as_text
from bagtag.query.model import Filters, UsageKey
from bagtag.query.since import parse_since, parse_until

Id = str | int | UUID
When = str | datetime | date | timedelta

_OUTCOMES = {word: word for word in (*OUTCOMES, "resumed")} | {
    "canceled": "cancelled",
    "paused": "interrupted",
}


class Conditions(TypedDict, total=False):
    """What `search` and `usage` can ask of a request. It must meet all that are given."""

    user_id: Id | None
    session_id: Id | None
    tenant: Id | None
    agent_id: Id | None
    thread_id: Id | None
    tags: str | Iterable[str]
    metadata: Mapping[str, object] | None
    failed: bool
    outcome: str | None
    feedback: Mapping[str, object] | None
    since: When | None
    until: When | None


def to_filters(conditions: Conditions) -> Filters:
    """Raises `ValueError` for a condition that makes no sense."""
    # A misspelt name must not widen a search to everyone's requests.
    if unknown := conditions.keys() - Conditions.__annotations__.keys():
        raise TypeError(f"{min(unknown)!r} is not a filter; use: {', '.join(Conditions.__annotations__)}")

    metadata = {
        required("metadata key", key): _metadata_text(value)
        for key, value in (conditions.get("metadata") or {}).items()
    }
    tenant = optional("tenant", conditions.get("tenant"))
    if tenant is not None and metadata.setdefault("tenant", tenant) != tenant:
        raise ValueError("Two different tenants are given; search for one at a time")

    tags = conditions.get("tags") or ()
    if isinstance(conditions.get("tags"), str):
        tags = [str(tags or "")]

    since, until = conditions.get("since"), conditions.get("until")
    start = None if since is None else parse_since(since)
    end = None if until is None else parse_until(until)
    if start is not None and end is not None and start >= end:
        raise ValueError(f"There is no time between since {str(since)!r} and until {str(until)!r}")

    return Filters(
        user_id=optional("user id", conditions.get("user_id")),
        session_id=optional("session id", conditions.get("session_id")),
        agent_id=optional("agent id", conditions.get("agent_id")),
        thread_id=optional("thread id", conditions.get("thread_id")),
        tags=tuple(required("tag", tag) for tag in tags),
        metadata=metadata,
        outcome=_outcome(conditions.get("outcome"), conditions.get("failed", False)),
        feedback={
            required("feedback name", name): spelled(required("feedback value", value))
            for name, value in (conditions.get("feedback") or {}).items()
        },
        since=start,
        until=end,
    )


def search_filters(conditions: Conditions, limit: int) -> Filters:
    """As `to_filters`, but with no condition at all, probes are left out."""
    if limit < 1:
        raise ValueError(f"The limit is {limit}; it must be at least 1")
    filters = to_filters(conditions)
    return replace(filters, notable=filters == Filters(), limit=limit)


def usage_key(typed: str) -> UsageKey:
    keys: dict[str, UsageKey] = {key: key for key in get_args(UsageKey)}
    key = keys.get(typed.strip().lower().removesuffix("s").removesuffix("_id"))
    if key is None:
        raise ValueError(f"Usage cannot be added up by {typed!r}; use one of: {', '.join(keys)}")
    return key


def required(what: str, value: object) -> str:
    """The value as text. A blank one is refused, since an empty shell variable must not match everyone."""
    if isinstance(value, Enum):
        value = value.value
    text = "" if value is None else str(value).strip()
    if not text:
        raise ValueError(f"The {what} is blank")
    return text


def optional(what: str, value: object) -> str | None:
    return None if value is None else required(what, value)


def _outcome(typed: str | None, failed: bool) -> str | None:
    if typed is None:
        return "failed" if failed else None
    outcome = _OUTCOMES.get(typed.strip().lower())
    if outcome is None:
        raise ValueError(f"{typed!r} is not an outcome; use one of: {', '.join(OUTCOMES)}, resumed")
    if failed and outcome != "failed":
        raise ValueError(f"No request is both failed and {outcome}; ask for one outcome")
    return outcome


def _metadata_text(value: object) -> str:
    if isinstance(value, str | int | float) and not isinstance(value, Enum):
        return as_text(value)
    # The command line passes only text, and so never pays for this import.
    from pydantic_core import to_jsonable_python

    return as_text(to_jsonable_python(value))
