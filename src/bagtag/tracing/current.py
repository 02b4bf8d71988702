"""What is going on here: the innermost run, the innermost operation, and the content policy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context, create_key

from bagtag import names
from bagtag.compat import otel_spans
from bagtag.compat.otel_context import OTEL, SPAN_KEY
from bagtag.context.model import EMPTY, RequestContext
from bagtag.context.scope import active_state
from bagtag.context.state import State
from bagtag.tracing import policy
from bagtag.tracing.policy import Policy

if TYPE_CHECKING:
    from bagtag.tracing.errors import Description
    from bagtag.tracing.operations import ModelCall, Operation, Run

OPERATION_KEY = create_key("bagtag.operation")
"""In an OpenTelemetry context: the innermost operation that made itself current."""
ADOPTER = "_bagtag_operation"
"""On a library's own span: the operation that has adopted it."""


class SpanNote:
    """What bagtag keeps with an open span. Its state and operation are dropped as it ends."""

    state: State | None = None
    stamp: Mapping[str, Any] | None = None
    """The request's attributes, as they were put on the span."""
    is_own = False
    """Whether bagtag made the span. The rest is for those that it did not."""

    operation: Operation | None = None
    """The operation within which it started."""
    has_policy = False
    policy: Policy | None = None
    """From its end: what may be sent of it."""
    own_content: Mapping[str, Any] | None = None
    """For an adopted span: what bagtag wrote on it, which has been through the policy already."""
    failure: Description | None = None
    """For an adopted span: what may be said of the exception that ended it."""


def current_run() -> Run | None:
    state = active_state()
    if state is None or state.run is None:
        return None
    return state.run.owner  # type: ignore[no-any-return]  # It is `None` once the run has ended.


def adopted_by(span: object) -> Operation | None:
    """The open operation that has adopted a library's span."""
    return getattr(span, ADOPTER, None)


def operation_in(context: Context) -> Operation | None:
    """The innermost operation. One that adopts a span is not in the context, but on that span."""
    operation: Any = context.get(OPERATION_KEY)
    span: Any = context.get(SPAN_KEY)
    if span is not None and (operation is None or operation.current_span is not span):
        note = otel_spans.note_of(span)
        operation = adopted_by(span) or (note and note.operation) or operation
    return operation  # type: ignore[no-any-return]


def current_model_call() -> ModelCall | None:
    """The request to a model that the code here is part of, sampled or not."""
    operation = operation_in(OTEL.get())
    if operation is not None and operation.is_model_call and operation.open:
        return operation  # type: ignore[return-value]
    return None


def in_model_call() -> bool:
    """Whether bagtag or another tracer is already recording a request to a model here."""
    if current_model_call() is not None:
        return True
    span: Any = OTEL.get().get(SPAN_KEY)
    if span is None or not span.is_recording():
        return False
    return model_operation(otel_spans.attributes_of(span)) is not None


def is_current(subject: object) -> bool:
    """Whether the innermost operation is a call of `subject`, which one entry point has passed to another."""
    operation: Any = OTEL.get().get(OPERATION_KEY)
    return operation is not None and operation.subject is subject and subject is not None


def model_operation(attributes: Mapping[str, Any]) -> str | None:
    """`chat` or `embeddings` if any tracer's span with these attributes is one request to a model."""
    operation = attributes.get(names.OPERATION)
    kind = attributes.get("openinference.span.kind") or attributes.get("langfuse.observation.type")
    kind = kind or attributes.get("llm.request.type")
    if operation == "embeddings" or kind in ("EMBEDDING", "embedding"):
        return "embeddings"
    if isinstance(operation, str) and operation in names.MODEL_OPERATIONS:
        return "chat"
    return "chat" if kind in ("LLM", "generation", "chat", "completion") else None


def policy_for(state: State | None) -> Policy:
    """The policy of the run around `state`, so that the application's function is asked once for a run."""
    if state is None:
        return policy.decide(EMPTY)
    run: Run | None = None if state.run is None else state.run.owner
    if run is not None and is_same_party(run.context, state.context):
        return run.policy
    return policy.decide(state.context)


def is_same_party(one: RequestContext, other: RequestContext) -> bool:
    """Work that a run does for another request, user or tenant gets a decision of its own."""
    return one is other or (
        one.request_id == other.request_id
        and one.user_id == other.user_id
        and one.metadata.get("tenant") == other.metadata.get("tenant")
    )
