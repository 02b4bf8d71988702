"""What readers hand over, and how a lookup can fail."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple

from bagtag import names

EPOCH = datetime.fromtimestamp(0, UTC)


def time_at(nanoseconds: int | str) -> datetime:
    return EPOCH + timedelta(microseconds=int(nanoseconds) // 1000)


class BackendError(Exception):
    """A back end could not be read. The message is one line that names it and the cause."""


class NotFoundError(LookupError):
    """No span has the request id. The message says where bagtag looked."""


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
        return own | self.json_object(names.MORE_METADATA)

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

    def json_object(self, name: str) -> dict[str, Any]:
        """An attribute that holds a JSON object. Empty if it is missing or was cut short."""
        value = self.attributes.get(name)
        if isinstance(value, str):
            try:
                value = json.loads(value, parse_constant=str)
            except ValueError:
                return {}
        return value if isinstance(value, dict) else {}


@dataclass(frozen=True, slots=True)
class Filters:
    """What a search asks for. A request must meet every condition that is set."""

    user_id: str | None = None
    session_id: str | None = None
    tags: tuple[str, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Values are text. A number or a boolean is spelled as in JSON."""
    failed: bool = False
    """Every failed request has a span with error status, though not every such request has failed."""
    since: datetime | None = None
    """Some span of the request started at this time, which is in UTC, or later."""
    limit: int = 20
    """How many requests the caller wants. For a reader it is only a hint for the size of a page."""
