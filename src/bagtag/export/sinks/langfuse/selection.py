"""Which spans belong in Langfuse: each run or model call, and all beneath it."""

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span

from bagtag import names
from bagtag.compat.otel_spans import AnySpan, attributes_of, has_flag, set_flag
from bagtag.export.sinks.langfuse.attributes import SDK_SCOPE

_CHOSEN = "bagtag_langfuse"


def choose(span: Span, parent_context: Context | None) -> bool:
    """Decide as a span starts, and flag it for its children."""
    if has_flag(span.parent, _CHOSEN) or _parent_has_become_chosen(span, parent_context) or _is_gen_ai(span):
        set_flag(span.context, _CHOSEN)
        return True
    return False


def choose_if_from_sdk(span: Span) -> None:
    """For when bagtag sends what the application traces with Langfuse's SDK, such as by `@observe`."""
    if sdk_key_of(span) is not None:
        set_flag(span.context, _CHOSEN)


def sdk_key_of(span: ReadableSpan) -> str | None:
    """The public key of the Langfuse client that made this span, if one did."""
    scope = span.instrumentation_scope
    if scope is None or scope.name != SDK_SCOPE:
        return None
    return str((scope.attributes or {}).get("public_key"))


def _parent_has_become_chosen(span: Span, parent_context: Context | None) -> bool:
    """Some frameworks name a span's operation only after they have started it."""
    if span.parent is None or not _is_gen_ai(trace.get_current_span(parent_context)):
        return False
    set_flag(span.parent, _CHOSEN)
    return True


def is_chosen(span: ReadableSpan) -> bool:
    return has_flag(span.context, _CHOSEN) or _is_gen_ai(span)


def has_chosen_parent(span: ReadableSpan) -> bool:
    return has_flag(span.parent, _CHOSEN)


def _is_gen_ai(span: AnySpan) -> bool:
    attributes = attributes_of(span)
    return names.OPERATION in attributes or names.RUN_MODE in attributes
