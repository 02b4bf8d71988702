"""Decides which of a reader's candidates a search returns."""

import json
from collections.abc import Iterator
from dataclasses import replace

from bagtag import names
from bagtag.query.model import Filters, Span
from bagtag.query.reader import Reader
from bagtag.query.story import spans_of, split_uses
from bagtag.query.summary import Summary, summarize
from bagtag.query.tree import grow, walk


def as_text(value: object) -> str:
    """A metadata value as it is typed on a command line."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def find(reader: Reader, filters: Filters) -> list[Summary]:
    found = []
    for summary in _matches(reader, filters):
        found.append(summary)
        if len(found) == filters.limit:
            break
    return sorted(found, key=lambda summary: (summary.start, summary.request_id), reverse=True)


def _matches(reader: Reader, filters: Filters) -> Iterator[Summary]:
    seen = set()
    for request_id in reader.recent(filters):
        if request_id in seen:
            continue
        seen.add(request_id)
        for spans in reversed(split_uses(spans_of(reader, request_id))):
            if not _has_labels([span for span in spans if span.request_id], filters):
                continue
            summary = summarize(request_id, grow(spans))
            if filters.failed and summary.outcome != "failed":
                continue
            if summary.outcome == "interrupted" and _was_resumed(reader, request_id, spans):
                summary = replace(summary, outcome="resumed")
            yield summary


def _has_labels(spans: list[Span], filters: Filters) -> bool:
    metadata = [span.metadata for span in spans] if filters.metadata else []
    return (
        filters.user_id in {None, *(span.text(names.USER_ID) for span in spans)}
        and filters.session_id in {None, *(span.text(names.SESSION_ID) for span in spans)}
        and {tag for span in spans for tag in span.tags}.issuperset(filters.tags)
        and (filters.since is None or any(span.start >= filters.since for span in spans))
        and all(
            any(key in values and _equals(values[key], wanted) for values in metadata)
            for key, wanted in filters.metadata.items()
        )
    )


def _equals(value: object, wanted: str) -> bool:
    return as_text(value) == (wanted.lower() if isinstance(value, bool) else wanted)


def _was_resumed(reader: Reader, request_id: str, spans: list[Span]) -> bool:
    later = [span for child in set(reader.children(request_id)) for span in spans_of(reader, child)]
    nodes = list(walk(grow(spans + later)))
    resumed = {node.resumes for node in nodes}
    paused = [
        n for n in nodes if n.outcome == "interrupted" and not n.in_run and n.span.request_id == request_id
    ]
    return bool(later) and resumed.issuperset(paused)
