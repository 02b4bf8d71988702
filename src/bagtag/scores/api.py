"""`bagtag.feedback`."""

from uuid import UUID

from opentelemetry import trace

from bagtag import names, runtime
from bagtag.context.scope import active_state
from bagtag.export.sinks.langfuse.sink import LangfuseSink
from bagtag.guard import Guard, warn_once
from bagtag.scores.rating import MAX_COMMENT_LENGTH, Rating, checked_comment, checked_value, checked_word
from bagtag.scores.targets import Target
from bagtag.tracing.policy import mask_text
from bagtag.tracing.stamping import attributes_of as stamp_of

_guard = Guard("recording feedback")


def feedback(
    request_id: str | int | UUID, name: str, value: bool | float | str, comment: str | None = None
) -> None:
    """Rate a request, from any process and at any later time. It never waits for a server.

    The rating goes to every destination, and to Langfuse as a score. A request that cannot be found is
    logged, and makes the next `bagtag.flush()` return `False`.

    Args:
        request_id: The request to rate. If unrelated users share it, call this in a request of the user.
        name: What is rated, such as `"helpful"`. The same name again replaces the rating.
        value: A bool, a number or a word.
        comment: Free text. It is recorded even with content off, after `mask`.

    Raises:
        ValueError: The id, the name or the value is blank or too long, or the number is not finite.
        TypeError: An argument is of another type.

    Example:
        >>> bagtag.feedback("req-1", "helpful", False, comment="It refunded the wrong order")
    """
    request_id, name = checked_word("request id", request_id), checked_word("name", name)
    value, comment = checked_value(value), checked_comment(comment)
    with _guard:
        current = runtime.current
        if current.feedback is None:
            if not current.requested:
                warn_once("bagtag.feedback() records nothing until bagtag.setup() has been called")
            return
        if comment is not None and (comment := mask_text(comment)) is not None:
            comment = comment[:MAX_COMMENT_LENGTH]
        state = active_state()
        asker = {} if state is None else stamp_of(state)
        rating = Rating(request_id, name, value, comment, asker.get(names.USER_ID), asker.get(names.TENANT))
        if current.pipeline is not None and asker.get(names.REQUEST_ID) == request_id:
            for sink in current.pipeline.sinks:
                if isinstance(sink, LangfuseSink):
                    sink.late.release()  # This request's earlier runs may have just got their tenant.
        current.feedback.add(rating, _running(request_id))


def _running(request_id: str) -> Target | None:
    """The span that is open here, if this is inside a run of the request that is being rated."""
    state = active_state()
    span = trace.get_current_span().get_span_context()
    if state is None or state.run is None or state.context.request_id != request_id or not span.is_valid:
        return None
    return Target.of(span.trace_id, span.span_id, 0, stamp_of(state))
