"""One call of `bagtag.feedback`, and the span that records it."""

import math
import time
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from typing import Any
from uuid import UUID

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, Tracer

from bagtag import names
from bagtag.context.scope import detached
from bagtag.export.sinks.langfuse.attributes import ENVIRONMENT
from bagtag.scores.targets import Target

MAX_WORD_LENGTH = 200
MAX_COMMENT_LENGTH = 10_000


@dataclass(frozen=True)
class Rating:
    request_id: str
    name: str
    value: bool | int | float | str
    comment: str | None
    user_id: str | None
    """Who gave it. That need not be the user whose request it rates."""
    tenant: Any
    time: int = field(default_factory=time.time_ns)

    def attributes(self, target: Target | None) -> dict[str, Any]:
        """It has no `bagtag.request_id` or `user.id`, so no back end takes it for part of the request."""
        attributes = {
            names.FEEDBACK_REQUEST_ID: self.request_id,
            names.FEEDBACK_NAME: self.name,
            names.FEEDBACK_VALUE: self.value,
            names.FEEDBACK_COMMENT: self.comment,
            names.FEEDBACK_USER_ID: self.user_id if target is None else target.user_id,
            names.TENANT: self.tenant if target is None else target.tenant,
            ENVIRONMENT: None if target is None else target.environment,
        }
        return {name: value for name, value in attributes.items() if value is not None}

    def record(self, tracer: Tracer, target: Target | None) -> None:
        """Make the span, beneath `target` or else in a trace of its own."""
        parent = Context()
        if target is not None:
            rated = SpanContext(target.trace_id, target.span_id, True, TraceFlags(TraceFlags.SAMPLED))
            parent = trace.set_span_in_context(NonRecordingSpan(rated), parent)
        with detached():
            span = tracer.start_span(
                f"feedback {self.name}", parent, attributes=self.attributes(target), start_time=self.time
            )
            span.add_event(names.EVALUATION_EVENT, self._evaluation(), self.time)
            span.end(self.time)

    def _evaluation(self) -> dict[str, Any]:
        evaluation: dict[str, Any] = {names.EVALUATION_NAME: self.name}
        if not isinstance(self.value, str):
            evaluation[names.EVALUATION_VALUE] = float(self.value)
        if isinstance(self.value, str):
            evaluation[names.EVALUATION_LABEL] = self.value
        elif isinstance(self.value, bool):
            evaluation[names.EVALUATION_LABEL] = str(self.value).lower()
        if self.comment is not None:
            evaluation[names.EVALUATION_EXPLANATION] = self.comment
        return evaluation


def checked_word(what: str, given: object) -> str:
    """A request id, a name or a value, as text. Errors do not quote it, since it may come from a client."""
    if isinstance(given, Enum):
        given = given.value
    if isinstance(given, bool) or not isinstance(given, str | int | UUID):
        raise TypeError(f"The feedback's {what} must be text, not {type(given).__name__}")
    text = str(given).strip()
    if not text:
        raise ValueError(f"The feedback's {what} is blank")
    if len(text) > MAX_WORD_LENGTH:
        raise ValueError(f"The feedback's {what} has {len(text):,} characters; the most is {MAX_WORD_LENGTH}")
    return text


def checked_value(given: object) -> bool | int | float | str:
    if isinstance(given, Enum):
        given = given.value
    if isinstance(given, bool):
        return given
    if isinstance(given, str):
        return checked_word("value", given)
    if not isinstance(given, Real | Decimal):
        raise TypeError(
            f"The feedback's value must be a bool, a number or a word, not {type(given).__name__}"
        )
    if isinstance(given, Integral) and abs(int(given)) < 2**53:
        return int(given)
    if isinstance(given, Integral) or not math.isfinite(given):
        raise ValueError("The feedback's value must be a finite number, and a whole one below 2**53")
    return float(given)


def checked_comment(given: object) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str):
        raise TypeError(f"The feedback's comment must be text, not {type(given).__name__}")
    return given.strip() or None
