"""Gathers the requests of one session."""

from dataclasses import dataclass
from itertools import islice

from bagtag.analysis.feedback import is_feedback
from bagtag.analysis.prices import Prices
from bagtag.analysis.spans import SpanRef, in_order
from bagtag.analysis.summary import summarize
from bagtag.query.conversation import Message
from bagtag.query.matching import matches, resumes_of
from bagtag.query.model import Filters, NotFoundError
from bagtag.query.reader import Reader
from bagtag.query.story import Story

MAX_SESSION_REQUESTS = 1000


@dataclass(frozen=True, slots=True)
class Session:
    """A whole conversation."""

    session_id: str
    stories: tuple[Story, ...]
    """Oldest first. Each is one request of the session, with the resumes of its pauses, whoever made them."""
    truncated: bool
    """Whether the session has more requests than the latest `MAX_SESSION_REQUESTS`, which are here."""

    @property
    def conversation(self) -> tuple[Message, ...]:
        """What was asked and answered, request by request."""
        return tuple(message for story in self.stories for message in story.conversation)

    @property
    def cost(self) -> float | None:
        """In US dollars, for the model calls that have a price. `None` if none has."""
        return Prices().total(entry for story in self.stories for entry in story.summary.billed).dollars


def gather_session(reader: Reader, session_id: str) -> Session:
    filters = Filters(session_id=session_id, limit=100)
    found = list(islice(matches(reader, filters, reader.recent(filters)), MAX_SESSION_REQUESTS + 1))
    if not found:
        raise NotFoundError(f"No session {session_id!r} in {reader.where}")
    stories = []
    told: set[SpanRef] = set()
    for summary, spans in sorted(found[:MAX_SESSION_REQUESTS], key=lambda match: match.summary.start):
        chain = []
        waiting = [(summary.request_id, spans)]
        for request_id, use in waiting:
            # A resume that is itself in the session is told once, with its pause.
            own = {span.ref for span in use if span.request_id}
            if told.isdisjoint(own):
                told |= own
                chain += use
                waiting += resumes_of(reader, request_id, use)
        if chain:
            work = in_order(span for span in chain if not is_feedback(span))
            stories.append(Story(summary.request_id, tuple(work), summarize(summary.request_id, chain)))
    return Session(session_id, tuple(stories), truncated=len(found) > MAX_SESSION_REQUESTS)
