"""One request to a model is one model span, however many tracers see it.

A second model span shows only when it turns up beneath a `ModelCall`. Both have children or a parent by
then, so both stay, and one becomes a plain step that names no model and counts no tokens:

- An instrumentor that the application switched on keeps its span, and the call's gives way.
- A library that traces itself counts as bagtag's own, so its span gives way to the call's.
- A model that only passes the request to other models, and reports their usage, gives way to them.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, cast

from opentelemetry.sdk.trace import Span
from opentelemetry.trace import SpanKind

from bagtag import names
from bagtag.compat import otel_spans
from bagtag.compat.otel_spans import AnySpan
from bagtag.tracing.current import SpanNote, model_operation

if TYPE_CHECKING:
    from bagtag.tracing.operations import ModelCall

_NAMES_OF_A_MODEL = (
    names.OPERATION,
    names.PROVIDER,
    "gen_ai.system",
    names.REQUEST_MODEL,
    names.RESPONSE_MODEL,
    names.CACHE_WRITE_1H_TOKENS,
)


def note_other_tracers_span(span: Span, note: SpanNote) -> None:
    """Call this as an instrumentor's span starts and as it ends.

    Some say what a span is only at its end, and some end it only after the call has ended.
    """
    if (call := _repeated_call(span, note)) is not None:
        call.covered = True


def demote_if_repeated(span: Span, note: SpanNote) -> None:
    """Call this as the span of a library that traces itself ends."""
    if _repeated_call(span, note) is not None:
        demote(span)


def _repeated_call(span: Span, note: SpanNote) -> "ModelCall | None":
    """The call around `span`, if that stands for the same request. An adopted span is a call of its own."""
    if note.operation is None or not note.operation.is_model_call or note.own_content is not None:
        return None
    call = cast("ModelCall", note.operation)
    operation = model_operation(otel_spans.attributes_of(span))
    if operation is None or (operation == "embeddings") != (call.request.operation == "embeddings"):
        return None
    return call


def demote(span: AnySpan) -> None:
    model = otel_spans.attributes_of(span).get(names.REQUEST_MODEL)
    otel_spans.rename(span, f"model {model}" if model else "model", SpanKind.INTERNAL)
    otel_spans.remove_attributes(span, _NAMES_OF_A_MODEL)
    remove_usage(span)


@lru_cache(maxsize=1024)
def _is_usage(name: str) -> bool:
    return name.startswith(names.USAGE_PREFIX)


def remove_usage(span: AnySpan, keep: tuple[str, ...] = ()) -> None:
    counts = set(filter(_is_usage, otel_spans.attributes_of(span))).difference(keep)
    if counts:
        otel_spans.remove_attributes(span, counts)
