"""Decides which of a reader's candidates a search returns."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from bagtag import names
from bagtag.analysis.feedback import spelled
from bagtag.analysis.spans import Span, as_text
from bagtag.analysis.summary import Summary, is_notable, summarize
from bagtag.analysis.tree import build_tree, walk
from bagtag.analysis.uses import split_uses
from bagtag.query import progress
from bagtag.query.model import Filters
from bagtag.query.reader import Reader
from bagtag.query.story import spans_of


class Match(NamedTuple):
    """One use of a request id that meets the filters."""

    summary: Summary
    spans: list[Span]


def find(reader: Reader, filters: Filters) -> list[Summary]:
    """The most recently active matches, newest first."""
    found = islice(matches(reader, filters, reader.recent(filters)), filters.limit)
    summaries = [match.summary for match in found]
    return sorted(summaries, key=lambda summary: (summary.start, summary.request_id), reverse=True)


def matches(reader: Reader, filters: Filters, candidates: Iterable[str]) -> Iterator[Match]:
    seen = set()
    for request_id in progress.tracked(candidates, "Reading requests"):
        if request_id in seen:
            continue
        seen.add(request_id)
        for spans in reversed(split_uses(spans_of(reader, request_id))):
            if not _has_labels([span for span in spans if span.request_id], filters):
                continue
            summary = summarize(request_id, spans)
            may_be_wanted = filters.outcome in (None, "interrupted", "resumed")
            if summary.outcome == "interrupted" and may_be_wanted and _was_resumed(reader, request_id, spans):
                summary = replace(summary, outcome="resumed")
            rated = {(each.name, spelled(each.value)) for each in summary.feedback}
            if filters.outcome in (None, summary.outcome) and rated.issuperset(filters.feedback.items()):
                yield Match(summary, spans)


def _has_labels(spans: list[Span], filters: Filters) -> bool:
    ids = {
        names.USER_ID: filters.user_id,
        names.SESSION_ID: filters.session_id,
        names.AGENT_ID: filters.agent_id,
        names.THREAD_ID: filters.thread_id,
    }
    for name, wanted in ids.items():
        if wanted is not None and all(span.text(name) != wanted for span in spans):
            return False
    if not {tag for span in spans for tag in span.tags}.issuperset(filters.tags):
        return False
    for key, wanted in filters.metadata.items():
        if not any(_has_value(span.metadata, key, wanted) for span in spans):
            return False
    if filters.since is not None and all(span.start < filters.since for span in spans):
        return False
    if filters.until is not None and all(span.start >= filters.until for span in spans):
        return False
    return not filters.notable or is_notable(spans)


def _has_value(metadata: dict[str, object], key: str, wanted: str) -> bool:
    if key not in metadata:
        return False
    text = as_text(metadata[key])
    # Some back ends keep a boolean as text, and people type `True` for it.
    return text == wanted or (text in ("true", "false") and text == wanted.lower())


def resumes_of(reader: Reader, request_id: str, spans: list[Span]) -> Iterator[tuple[str, list[Span]]]:
    """The requests that resumed a pause among `spans`, each with the spans of that use of its id."""
    paused = {span.ref for span in spans if span.text(names.RUN_OUTCOME) == "interrupted"}
    if not paused:
        return
    for child in sorted(set(reader.children(request_id)) - {request_id}):
        for use in split_uses(spans_of(reader, child)):
            for node in walk(build_tree(spans + use)):
                if node.span.request_id == child and node.resumes and node.resumes.span.ref in paused:
                    yield child, use
                    break


def _was_resumed(reader: Reader, request_id: str, spans: list[Span]) -> bool:
    later = [span for _, use in resumes_of(reader, request_id, spans) for span in use]
    nodes = list(walk(build_tree(spans + later)))
    resumed = {node.resumes for node in nodes}
    paused = [
        node
        for node in nodes
        if node.outcome == "interrupted" and not node.in_run and node.span.request_id == request_id
    ]
    return bool(later) and resumed.issuperset(paused)
