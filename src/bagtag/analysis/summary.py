"""Sums a request up: who asked, how it ended, how long it took and what it used."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from bagtag import names
from bagtag.analysis.calls import USAGE_NAMES, Billed, billed, model_calls
from bagtag.analysis.feedback import Feedback, is_feedback, latest_feedback
from bagtag.analysis.outcomes import http_status, outcome_of, working_periods
from bagtag.analysis.prices import Prices
from bagtag.analysis.spans import Span, first_text
from bagtag.analysis.tree import build_tree, walk

NOTABLE_NAMES = USAGE_NAMES | {names.USER_ID, names.RUN_OUTCOME, names.OPERATION, names.NODE}
"""A request with none of these attributes, and no error, is most likely a health check."""


@dataclass(frozen=True, slots=True)
class Summary:
    """One request, as a line of `bagtag find` or the heading of `bagtag show`."""

    request_id: str
    user_id: str | None
    session_id: str | None
    parent_id: str | None
    agent_id: str | None
    tags: tuple[str, ...]
    metadata: dict[str, Any]
    outcome: str
    """A run's outcome; `unfinished` if a run's span has not arrived; `resumed` if another request went on."""
    error: str | None
    """Why the request failed."""
    start: datetime
    end: datetime
    duration: timedelta
    """The time in which something ran. It leaves out pauses."""
    input_tokens: int
    output_tokens: int
    span_count: int
    http_status: int | None
    """The status that the caller got, if it was 400 or more."""
    feedback: tuple[Feedback, ...]
    billed: tuple[Billed, ...] = field(repr=False)

    @property
    def cost(self) -> float | None:
        """In US dollars, for the model calls that have a price. `None` if none has."""
        return Prices().total(self.billed).dollars

    @property
    def unpriced_calls(self) -> int:
        """How many model calls `cost` leaves out."""
        return Prices().total(self.billed).unpriced_calls


def summarize(request_id: str, spans: Iterable[Span]) -> Summary:
    """Totals are over all the spans. Identity is that of `request_id`, unless it has no span of its own."""
    spans = list(spans)
    nodes = list(walk(build_tree(span for span in spans if not is_feedback(span))))
    work = [node.span for node in nodes]
    stamped = sorted((span for span in work if span.request_id), key=lambda span: span.start)
    own = [span for span in stamped if span.request_id == request_id]
    asking = own or stamped

    user_id = first_text(asking, names.USER_ID)
    # Another user who resumed under this id has a session and labels of their own.
    theirs = [span for span in asking if span.text(names.USER_ID) in (user_id, None)]
    metadata: dict[str, Any] = {}
    for span in theirs:
        for key, value in span.metadata.items():
            metadata.setdefault(key, value)
    outcome, error = outcome_of(nodes)
    bill = []
    for span, tokens in model_calls(work):
        if entry := billed(span.attributes, int(span.start.timestamp()), span.status == "error", tokens):
            bill.append(entry)
    return Summary(
        request_id=request_id,
        user_id=user_id,
        session_id=first_text(theirs, names.SESSION_ID),
        parent_id=first_text(own, names.PARENT_ID),
        agent_id=first_text(asking, names.AGENT_ID),
        tags=tuple(dict.fromkeys(tag for span in theirs for tag in span.tags)),
        metadata=metadata,
        outcome=outcome,
        error=error,
        start=stamped[0].start,
        end=max(span.end for span in stamped),
        duration=sum((end - start for start, end in working_periods(nodes)), timedelta()),
        input_tokens=sum(entry.tokens.input for entry in bill),
        output_tokens=sum(entry.tokens.output for entry in bill),
        span_count=len(nodes),
        http_status=http_status(asking, outcome),
        feedback=latest_feedback(spans),
        billed=tuple(bill),
    )


def is_notable(spans: Iterable[Span]) -> bool:
    """Whether a request is more than a probe: it has a run or a step of one, a user or an error."""
    return any(
        span.status == "error" or not NOTABLE_NAMES.isdisjoint(span.attributes)
        for span in spans
        if span.request_id
    )
