"""Gathers everything that belongs with one request id."""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field

from bagtag import names
from bagtag.analysis.feedback import is_feedback
from bagtag.analysis.spans import Span, first_text, in_order
from bagtag.analysis.summary import Summary, is_notable, summarize
from bagtag.analysis.uses import split_uses
from bagtag.query.conversation import Message, conversation
from bagtag.query.model import AmbiguousError, NotFoundError
from bagtag.query.reader import WITH_USAGE, PrefixReader, Reader, TraceReader

MAX_REQUESTS = 200
_MATCHES_LISTED = 10


@dataclass(frozen=True, slots=True)
class Story:
    """A request, with the requests that it came from and led to."""

    request_id: str
    spans: tuple[Span, ...]
    """By start time. Spans in no request are here if they are above or beneath one that is."""
    summary: Summary
    """Who asked under `request_id`, with the outcome, time and cost of the whole story.

    Where unrelated callers have used an id, this covers only the first user among them.
    """
    shared_ids: dict[str, tuple[Summary, ...]] = field(default_factory=dict)
    """Each request id that unrelated callers have used, with a summary of each use. Normally empty."""
    truncated: bool = False
    """Whether more requests are related than the `MAX_REQUESTS` nearest, which are the ones here."""

    @property
    def conversation(self) -> tuple[Message, ...]:
        """What was asked and answered. With content off, it holds only the decisions on approvals."""
        return conversation(self.spans)


def identify_and_gather(reader: Reader, typed: str) -> Story:
    """The story of a request id, else of a trace id, else of the one request id that starts so."""
    try:
        return gather(reader, typed)
    except NotFoundError as error:
        message = str(error)

    if re.fullmatch("[0-9a-fA-F]{32}", typed):
        if not isinstance(reader, TraceReader):
            raise NotFoundError(f"{message}. To look up a trace id, use {_able()}")
        if in_trace := sorted(set(reader.in_trace(typed.lower()))):
            return _story_of_trace(reader, typed.lower(), in_trace)
    if not isinstance(reader, PrefixReader):
        raise NotFoundError(f"{message}. Give the whole id, or to look up its start, use {_able()}")
    matches = sorted(set(reader.starting_with(typed, _MATCHES_LISTED + 1)))
    if len(matches) > 1:
        raise AmbiguousError(f"Several request ids start with {typed!r}: {_listed(matches)}", matches)
    if not matches:
        raise NotFoundError(message)
    return gather(reader, matches[0])


def _able() -> str:
    return " or ".join(f"--from {name}" for name in WITH_USAGE)


def _listed(request_ids: list[str]) -> str:
    more = " and more" if len(request_ids) > _MATCHES_LISTED else ""
    return ", ".join(request_ids[:_MATCHES_LISTED]) + more


def _story_of_trace(reader: Reader, trace_id: str, request_ids: list[str]) -> Story:
    story = gather(reader, request_ids[0])
    here = [span.request_id for span in story.spans if span.trace_id == trace_id and span.request_id]
    if not story.truncated and not set(here).issuperset(request_ids):
        raise AmbiguousError(f"Trace {trace_id} holds several requests: {_listed(request_ids)}", request_ids)
    return gather(reader, here[0] if here else story.request_id, trace_id)


def gather(reader: Reader, request_id: str, trace_id: str | None = None) -> Story:
    """Follow parent ids both ways. If the id is shared, `trace_id` says which use of it is meant."""
    uses_of: dict[str, list[list[Span]]] = {}
    everything: list[Span] = []
    queue = deque([request_id])
    while queue and len(uses_of) < MAX_REQUESTS:
        current = queue.popleft()
        if current in uses_of:
            continue
        spans = spans_of(reader, current)
        uses_of[current] = split_uses(spans)
        everything += [span for span in spans if not is_feedback(span)]
        parents = {span.text(names.PARENT_ID) for span in spans if span.request_id}
        queue.extendleft(sorted(filter(None, parents)))
        queue.extend(sorted(set(reader.children(current))))
    if not any(uses_of.values()):
        raise NotFoundError(f"No request {request_id!r} in {reader.where}")

    counted: list[Span] = []
    shared_ids = {}
    for name, uses in uses_of.items():
        # Probes and other services' plain spans cannot be told from the user's own, and change nothing.
        callers = [use for use in uses if is_notable(use)]
        if len(callers) > 1:
            shared_ids[name] = tuple(summarize(name, use) for use in callers)
        if uses:
            counted += max(callers or uses, key=lambda use: _is_meant(use, trace_id))
    return Story(
        request_id=request_id,
        spans=tuple(in_order(everything)),
        summary=summarize(request_id, counted),
        shared_ids=shared_ids,
        truncated=any(name not in uses_of for name in queue),
    )


def _is_meant(use: list[Span], trace_id: str | None) -> tuple[bool, bool]:
    return any(span.trace_id == trace_id for span in use), first_text(use, names.USER_ID) is not None


def spans_of(reader: Reader, request_id: str) -> list[Span]:
    """The request's spans and feedback, and the spans in no request that are above or beneath them."""
    own, feedback, loose = [], [], {}
    for span in reader.spans(request_id):
        if is_feedback(span):
            if span.text(names.FEEDBACK_REQUEST_ID) == request_id:
                feedback.append(span)
        elif span.request_id == request_id:
            own.append(span)
        elif span.request_id is None:
            loose[span.trace_id, span.span_id] = span
    beneath = defaultdict(list)
    for span in loose.values():
        beneath[span.trace_id, span.parent_span_id].append(span)
    below = list(own)
    for span in below:
        below += beneath.pop(span.ref, ())
    above = list(own)
    for span in above:
        if parent := loose.pop((span.trace_id, span.parent_span_id or ""), None):
            above.append(parent)
    return in_order(below + above + feedback)
