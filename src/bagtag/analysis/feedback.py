"""Reads the spans that `bagtag.feedback` makes."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from bagtag import names
from bagtag.analysis.spans import Span, as_text


@dataclass(frozen=True, slots=True)
class Feedback:
    """One rating of a request."""

    request_id: str
    name: str
    value: bool | float | str
    comment: str | None
    time: datetime


def is_feedback(span: Span) -> bool:
    return names.FEEDBACK_REQUEST_ID in span.attributes


def latest_feedback(spans: Iterable[Span]) -> tuple[Feedback, ...]:
    """The feedback among `spans` that nothing has replaced, by request and name."""
    latest = {}
    for span in sorted(filter(is_feedback, spans), key=lambda span: span.start):
        feedback = Feedback(
            request_id=span.text(names.FEEDBACK_REQUEST_ID) or "",
            name=span.text(names.FEEDBACK_NAME) or "",
            value=span.attributes.get(names.FEEDBACK_VALUE, ""),
            comment=span.text(names.FEEDBACK_COMMENT),
            time=span.start,
        )
        latest[feedback.request_id, feedback.name] = feedback
    return tuple(latest[key] for key in sorted(latest))


def spelled(value: object) -> str:
    """A value in the one spelling by which it is compared: `True` is `true`, and `4.0` is `4`."""
    text = as_text(value).strip().lower()
    try:
        return f"{float(text):.15g}"
    except ValueError:
        return text
