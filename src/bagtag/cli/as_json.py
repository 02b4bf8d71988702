"""What `--json` prints. It is ASCII, so no control character in the data reaches a terminal."""

import json
from dataclasses import asdict, fields
from datetime import datetime, timedelta
from operator import attrgetter

from bagtag.query import Session, Span, Story, Summary, Usage


def story_json(story: Story) -> str:
    return _dumps(_story(story))


def session_json(session: Session) -> str:
    requests = [_story(story) for story in session.stories]
    return _dumps({"session_id": session.session_id, "cost": session.cost, "requests": requests})


def requests_json(requests: list[Summary]) -> str:
    return _dumps([_summary(each) for each in requests])


def request_line(request: Summary) -> str:
    return _dumps(_summary(request), indent=None)


def usage_json(rows: list[Usage]) -> str:
    """One row to a line. There may be very many, and indenting them would take longer than adding them up."""
    names = [field.name for field in fields(Usage)]
    values = attrgetter(*names)
    encode = json.JSONEncoder(check_circular=False).encode
    lines = ",\n  ".join([encode(dict(zip(names, values(row), strict=True))) for row in rows])
    return _without_delete(f"[\n  {lines}\n]") if rows else "[]"


def _story(story: Story) -> dict[str, object]:
    return {
        "request_id": story.request_id,
        "summary": _summary(story.summary),
        "conversation": [asdict(message) for message in story.conversation],
        "spans": [_span(span) for span in story.spans],
    }


def _span(span: Span) -> dict[str, object]:
    return {
        "trace_id": span.trace_id,
        "span_id": span.span_id,
        "parent_span_id": span.parent_span_id,
        "name": span.name,
        "start": span.start,
        "end": span.end,
        "status": span.status,
        "error": span.error,
        "attributes": dict(span.attributes),
        "links": [link._asdict() for link in span.links],
        "events": [
            {"name": event.name, "time": event.time, "attributes": dict(event.attributes)}
            for event in span.events
        ],
    }


def _summary(summary: Summary) -> dict[str, object]:
    plain = {field.name: getattr(summary, field.name) for field in fields(Summary) if field.name != "billed"}
    feedback = [asdict(each) for each in summary.feedback]
    return plain | {"feedback": feedback, "cost": summary.cost, "unpriced_calls": summary.unpriced_calls}


def _dumps(value: object, indent: int | None = 2) -> str:
    return _without_delete(json.dumps(value, indent=indent, default=_time))


def _without_delete(text: str) -> str:
    return text.replace("\x7f", "\\u007f")


def _time(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat(timespec="microseconds") if isinstance(value, datetime) else str(value)
