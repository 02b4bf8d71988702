"""How a request ended, and how long it worked."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from bagtag import names
from bagtag.analysis.spans import Span
from bagtag.analysis.tree import Node

OUTCOMES = ("failed", "unfinished", "interrupted", "cancelled", "completed")
"""Worst first."""


class Ending(NamedTuple):
    outcome: str
    span: Span


def outcome_of(nodes: list[Node]) -> tuple[str, str | None]:
    """The worst outcome that was neither resumed nor tried again, and the error if it is a failure.

    `nodes` is from `walk`.
    """
    standing = _without_retried(sorted(_endings(nodes), key=lambda ending: ending.span.start), nodes)
    if any(_is_verdict(span) and outcome == "cancelled" for outcome, span in standing):
        # When a client leaves, a server instrumentor takes the broken connection for an error.
        standing = [each for each in standing if each.span.text(names.RUN_OUTCOME) or _is_verdict(each.span)]
    found = {outcome for outcome, _ in standing}
    worst = next((outcome for outcome in OUTCOMES if outcome in found), "completed")
    if worst != "failed":
        return worst, None
    failures = [span for outcome, span in standing if outcome == "failed"]
    # A 500 that the server made of a run's error says less than the error does.
    telling = [span for span in failures if span.events or span.status_message]
    return worst, (telling or failures)[-1].error


def http_status(spans: Iterable[Span], outcome: str) -> int | None:
    """The status that the caller got, if it was 400 or more and no later attempt did better."""
    latest = max((span for span in spans if span.request_id), key=lambda span: span.end)
    for span in sorted(spans, key=lambda span: span.end, reverse=True):
        status = span.text(names.HTTP_STATUS) or ""
        if _is_verdict(span) and status.isdecimal() and len(status) == 3 and int(status) >= 400:
            if outcome == "failed" or span.end >= latest.start:
                return int(status)
            return None
    return None


def _is_verdict(span: Span) -> bool:
    """Whether this is the span in which the middleware says how a request that did not succeed ended."""
    return names.REQUEST_OUTCOME in span.attributes


def _endings(nodes: list[Node]) -> list[Ending]:
    """The outcomes of the outermost runs that were not resumed, and of the spans around them."""
    around_a_run = set()
    for node in reversed(nodes):
        if node.outcome or node in around_a_run:
            around_a_run.add(node.parent)
    resumed = {node.resumes for node in nodes}
    endings = []
    for node in nodes:
        span = node.span
        if node.in_run or node in resumed or not span.request_id:
            continue
        is_outermost = node.parent is None or not node.parent.span.request_id
        is_step = names.NODE in span.attributes or names.OPERATION in span.attributes
        if outcome := node.outcome or span.text(names.REQUEST_OUTCOME):
            endings.append(Ending(outcome, span))
        elif is_step and node.parent is None and span.parent_span_id:
            endings.append(Ending("unfinished", span))
        elif is_outermost and (node in around_a_run or not around_a_run):
            # The application's own span, such as its server's.
            endings.append(Ending("failed" if span.status == "error" else "completed", span))
    return endings


def _without_retried(endings: list[Ending], nodes: list[Node]) -> list[Ending]:
    """Leave out what the same user started again after it had ended. `endings` is by start time."""
    if len(endings) < 2:
        return endings
    first_user: dict[str | None, str] = {}
    for node in nodes:
        if user := node.span.text(names.USER_ID):
            first_user.setdefault(node.span.request_id, user)

    def asker(span: Span) -> tuple[str | None, str | None]:
        # What ran before `identify()` was the first user's attempt.
        return span.request_id, span.text(names.USER_ID) or first_user.get(span.request_id)

    last_of_name: dict[object, datetime] = {}
    last_of_request: dict[object, Span] = {}
    for _, span in endings:
        last_of_name[span.name, asker(span)] = span.start
        last_of_request[asker(span)] = span
    standing = []
    for ending in endings:
        span = ending.span
        was_retried = last_of_name[span.name, asker(span)] > span.end
        if _is_verdict(span):
            # An attempt that succeeds has no such span, and is known by its new trace.
            later = last_of_request[asker(span)]
            was_retried = was_retried or (later.start > span.end and later.trace_id != span.trace_id)
        if ending.outcome == "interrupted" or not was_retried:
            standing.append(ending)
    return standing


def working_periods(nodes: list[Node]) -> list[tuple[datetime, datetime]]:
    """The separate stretches of time in which the request worked, in order."""
    # A span that stays open around both a pause and its resume is only waiting.
    waiting = set()
    for node in nodes:
        above = node.parent
        while node.resumes and above and above not in waiting:
            if above.span.start < node.resumes.span.end and above.span.end > node.span.start:
                waiting.add(above)
            above = above.parent
    periods: list[tuple[datetime, datetime]] = []
    working = (node.span for node in nodes if node.span.request_id and node not in waiting)
    for start, end in sorted((span.start, span.start + span.duration) for span in working):
        if periods and start <= periods[-1][1]:
            periods[-1] = periods[-1][0], max(end, periods[-1][1])
        else:
            periods.append((start, end))
    return periods
