"""A finished span, as it is read back from any back end."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple

from bagtag import names

EPOCH = datetime.fromtimestamp(0, UTC)

TENANT = names.METADATA_PREFIX + "tenant"


def time_at(nanoseconds: int | str) -> datetime:
    return EPOCH + timedelta(microseconds=int(nanoseconds) // 1000)


def as_text(value: object) -> str:
    """An attribute's value as it is typed on a command line."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def json_object(value: object) -> dict[str, Any]:
    """The JSON object that an attribute holds. It is empty if the text is missing or was cut short."""
    if isinstance(value, str):
        try:
            value = json.loads(value, parse_constant=str)
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, dict) else {}


class SpanRef(NamedTuple):
    """Names one span, by ids in lower-case hexadecimal."""

    trace_id: str
    span_id: str


@dataclass(frozen=True, slots=True)
class Event:
    name: str
    time: datetime
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Span:
    """A finished span. Times are in UTC, and attributes are JSON values under their OpenTelemetry names."""

    trace_id: str
    span_id: str
    parent_span_id: str | None
    name: str
    start: datetime
    end: datetime
    status: Literal["ok", "error"] = "ok"
    attributes: Mapping[str, Any] = field(default_factory=dict)
    links: tuple[SpanRef, ...] = ()
    events: tuple[Event, ...] = ()
    status_message: str | None = None
    service: str | None = None

    @property
    def ref(self) -> SpanRef:
        return SpanRef(self.trace_id, self.span_id)

    @property
    def duration(self) -> timedelta:
        return max(self.end - self.start, timedelta())

    @property
    def request_id(self) -> str | None:
        return self.text(names.REQUEST_ID)

    @property
    def tags(self) -> tuple[str, ...]:
        tags = self.attributes.get(names.TAGS) or ()
        return tuple(map(str, tags)) if isinstance(tags, list | tuple) else (str(tags),)

    @property
    def metadata(self) -> dict[str, Any]:
        """The request's metadata as this span has it."""
        prefix = names.METADATA_PREFIX
        own = {k.removeprefix(prefix): v for k, v in self.attributes.items() if k.startswith(prefix)}
        return own | json_object(self.attributes.get(names.MORE_METADATA))

    @property
    def error(self) -> str | None:
        """What went wrong, as `Type: message`, if the span failed."""
        if self.status != "error":
            return None
        raised = next((e.attributes for e in reversed(self.events) if e.name == "exception"), {})
        kind = str(raised.get("exception.type") or self.text(names.ERROR_TYPE) or "").rpartition(".")[2]
        message = str(raised.get("exception.message") or self.status_message or "")
        if kind and not message.partition(":")[0].endswith(kind):
            return f"{kind}: {message}" if message else kind
        return message or "failed"

    def text(self, name: str) -> str | None:
        """An attribute as text, or `None` if it is missing or empty."""
        value = self.attributes.get(name)
        return None if value is None or value == "" else str(value)


def in_order(spans: Iterable[Span]) -> list[Span]:
    """Each span once, by start time."""
    unique = {(span.trace_id, span.span_id): span for span in spans}
    return sorted(unique.values(), key=lambda s: (s.start, -s.duration, s.trace_id, s.span_id))


def first_text(spans: Iterable[Span], name: str) -> str | None:
    """The attribute's value on the first span that has it."""
    for span in spans:
        if text := span.text(name):
            return text
    return None
