"""Puts the current request on every span, whoever makes it."""

from itertools import islice
from typing import Any

from opentelemetry.context import Context, create_key
from opentelemetry.sdk.trace import Span, SpanProcessor
from pydantic_core import to_json

from bagtag import names
from bagtag.context.masking import masked
from bagtag.context.model import Provenance, RequestContext, provenance_of
from bagtag.context.scope import State, active_state
from bagtag.tracing import dedupe

MAX_METADATA_ATTRIBUTES = 32

OWN_KEY = create_key("bagtag.attributes")
"""In the context that one of bagtag's spans starts from: its attributes, to be set with the stamp."""


def attributes_of(state: State) -> dict[str, Any]:
    """The attributes that every span of this request gets. Do not change the dict."""
    if state.stamp is None:
        state.stamp = _attributes(state.context)
    return state.stamp


def _attributes(context: RequestContext) -> dict[str, Any]:
    fields = context.__dict__
    attributes = {name: fields[field] for field, name in names.ID_FIELDS.items() if fields[field] is not None}
    if provenance_of(context) & Provenance.THREAD_GENERATED:
        del attributes[names.THREAD_ID]
    if context.tags:
        attributes[names.TAGS] = context.tags
    if context.metadata:
        for key, value in islice(masked(context.metadata).items(), MAX_METADATA_ATTRIBUTES):
            if isinstance(value, str | float) or (isinstance(value, int) and -(2**63) <= value < 2**63):
                attributes[names.METADATA_PREFIX + key] = value
            elif value is not None:
                attributes[names.METADATA_PREFIX + key] = to_json(value).decode()
    return attributes


def more_metadata(context: RequestContext) -> str | None:
    """The metadata that has no attribute of its own, as JSON."""
    if len(context.metadata) <= MAX_METADATA_ATTRIBUTES:
        return None
    return to_json(dict(islice(masked(context.metadata).items(), MAX_METADATA_ATTRIBUTES, None))).decode()


def put(span: Any, attributes: dict[str, Any]) -> None:
    """Set attributes, which are already valid, on an SDK span even if it is full or is just ending."""
    if (held := getattr(span, "_attributes", None)) is None:
        span.set_attributes(attributes)  # Another implementation of the API.
        return
    if held.max_value_len is not None:
        attributes = {k: v[: held.max_value_len] if isinstance(v, str) else v for k, v in attributes.items()}
    held._dict.update(attributes)


def stamp(span: Any, state: State) -> None:
    """Make `span` part of the request: now, and again at its end if the request has changed by then."""
    # Other libraries hand out wrappers of the SDK's span, which pass private attributes on.
    if span.is_recording() and hasattr(span, "_attributes"):
        put(span, attributes_of(state))
        span._attributes._bagtag = (state, state.stamp, False)


class StampingSpanProcessor(SpanProcessor):
    """Stamps each span that starts in a request. Call it under a guard."""

    def __init__(self) -> None:
        self.enabled = True

    def on_start(self, span: Any, parent_context: Context | None = None) -> None:
        state = active_state()
        if state is None or not self.enabled:
            return
        own: Any = dict.pop(parent_context, OWN_KEY, None) if parent_context else None
        attributes = state.stamp or attributes_of(state)
        put(span, own | attributes if own else attributes)
        span._attributes._bagtag = (state, attributes, own is not None)

    def _on_ending(self, span: Span) -> None:
        held: Any = span._attributes
        if (noted := getattr(held, "_bagtag", None)) is None:
            return
        held._bagtag = None
        state, stamped, is_our_step = noted
        if not is_our_step or hasattr(span._context, dedupe.COVERED):
            dedupe.demote_duplicate_model_span(span)
        # A full span may have evicted the ids, and `identify()` may have come since the span began.
        if held.dropped or state.stamp is not stamped:
            latest = attributes_of(state)
            for name in stamped.keys() - latest.keys():
                held._dict.pop(name, None)
            put(span, latest)
