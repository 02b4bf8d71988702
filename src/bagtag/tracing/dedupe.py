"""One request to a model is one model span, also when the model's client has an instrumentor of its own.

That shows only when the client's span turns up beneath bagtag's. bagtag's is a parent by then, so it
stays, as a plain step that names no model and counts no tokens.
"""

from typing import Any

from opentelemetry.trace import SpanKind

from bagtag import names

_OPERATIONS = ("chat", "text_completion", "generate_content")
_LEFT_TO_THE_CLIENT = (
    *(names.OPERATION, names.PROVIDER, names.REQUEST_MODEL, names.RESPONSE_MODEL),
    *(names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.CACHED_TOKENS),
)
COVERED = "_bagtag_covered"


def demote_duplicate_model_span(span: Any) -> None:
    """Call this as an SDK span ends. A step of bagtag's needs it only if its context is `COVERED`."""
    held = span._attributes._dict
    if not (
        held.get(names.OPERATION) in _OPERATIONS
        or held.get("openinference.span.kind") == "LLM"
        or held.get("langfuse.observation.type") == "generation"
    ):
        return
    if getattr(span.instrumentation_scope, "name", None) != names.SCOPE:
        if span._parent is not None:
            span._parent.__dict__[COVERED] = True  # The context is all that a span has of its parent.
    elif COVERED in span._context.__dict__:
        span._name, span._kind = f"model {held.get(names.REQUEST_MODEL)}", SpanKind.INTERNAL
        for name in _LEFT_TO_THE_CLIENT:
            held.pop(name, None)
