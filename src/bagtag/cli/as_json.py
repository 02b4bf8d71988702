"""What `--json` prints."""

import json
from dataclasses import asdict
from datetime import datetime

from bagtag.query import Story, Summary


def _dumps(value: object) -> str:
    # The output is ASCII, so no control character in the data reaches a terminal.
    return json.dumps(value, indent=2).replace("\x7f", "\\u007f")


def _time(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds")


def story_json(story: Story) -> str:
    spans = [
        {
            "trace_id": span.trace_id,
            "span_id": span.span_id,
            "parent_span_id": span.parent_span_id,
            "name": span.name,
            "start": _time(span.start),
            "end": _time(span.end),
            "status": span.status,
            "attributes": dict(span.attributes),
            "links": [link._asdict() for link in span.links],
        }
        for span in story.spans
    ]
    return _dumps({"request_id": story.request_id, "spans": spans})


def requests_json(requests: list[Summary]) -> str:
    return _dumps(
        [
            {k: v for k, v in asdict(each).items() if k not in ("billed", "feedback", "http_status")}
            | {"start": _time(each.start), "end": _time(each.end), "duration": each.duration.total_seconds()}
            for each in requests
        ]
    )
