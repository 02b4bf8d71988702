"""Which spans belong in Langfuse, and the attribute names that it reads."""

from datetime import UTC, datetime
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from bagtag import env, names
from bagtag.export.copies import attributes_of, copy_of, cut_to
from bagtag.export.destination import MAX_BATCH_BYTES
from bagtag.tracing.stamping import put

TAGS = "langfuse.trace.tags"
METADATA_PREFIX = "langfuse.trace.metadata."
"""Only what is under this prefix can be filtered on."""
APP_ROOT = "langfuse.internal.is_app_root"
IN_RUN = "gen_ai.bagtag.in_run"
"""The Langfuse SDK exports a span if it has any `gen_ai.*` attribute."""

MAX_VALUE_LENGTH = 200

_IDS = {
    names.REQUEST_ID: METADATA_PREFIX + "request_id",
    names.PARENT_ID: METADATA_PREFIX + "parent_id",
    names.AGENT_ID: METADATA_PREFIX + "agent_id",
}
_TYPES = {
    "invoke_agent": "agent",
    "invoke_workflow": "chain",
    "execute_tool": "tool",
    "chat": "generation",
    "text_completion": "generation",
    "retrieval": "retriever",
}
_CONTENT = {
    names.RETRIEVAL_QUERY: "langfuse.observation.input",
    names.RETRIEVAL_DOCUMENTS: "langfuse.observation.output",
}
_CHOSEN = "_bagtag_langfuse"


def choose(span: Any) -> bool:
    """Decide, as a span starts, whether it is a run, a model call or beneath one of those.

    The mark is on the span's context, which is all that its children are sure to be given.
    """
    held = span._attributes._dict
    if is_chosen(span._parent) or names.RUN_MODE in held or names.OPERATION in held:
        span._context.__dict__[_CHOSEN] = True
        return True
    return False


def is_chosen(span_context: Any) -> bool:
    return span_context is not None and _CHOSEN in span_context.__dict__


def pass_sdk_filter(span: Any) -> None:
    """Make the Langfuse SDK export a chosen span, as its children would be orphans without it."""
    if names.OPERATION not in span._attributes._dict:
        put(span, {IN_RUN: True})


class Mapper:
    def __init__(self) -> None:
        deployment = {
            "langfuse.environment": env.text("LANGFUSE_TRACING_ENVIRONMENT"),
            "langfuse.release": env.text("LANGFUSE_RELEASE"),
        }
        self._deployment = {name: value for name, value in deployment.items() if value}

    def map_in_place(self, span: Any) -> None:
        """Add Langfuse's names to a span that is ending, for the Langfuse SDK to export."""
        held = span._attributes._dict
        if is_chosen(span._context):
            pass_sdk_filter(span)  # A full span may have evicted the mark.
        elif names.REQUEST_ID not in held:
            return
        put(span, self._additions(span, held))

    def mapped_copy(self, span: ReadableSpan) -> ReadableSpan:
        """The span as Langfuse is to get it. Other destinations share the original."""
        held = attributes_of(span)
        attributes = held | self._additions(span, held)
        parent = span.parent
        if not is_chosen(parent):
            attributes[APP_ROOT] = True
            # Langfuse has a parent that was not chosen here only if it is the run that this one resumes.
            if parent is not None and not _resumes(span, parent.span_id):
                parent = None
        return cut_to(MAX_BATCH_BYTES, copy_of(span, attributes=attributes, parent=parent))

    def _additions(self, span: ReadableSpan, held: dict[str, Any]) -> dict[str, Any]:
        """What to add. What the application set through Langfuse stays, but for the ids."""
        added: dict[str, Any] = {}
        for name, value in self._deployment.items():
            if name not in span.resource.attributes:
                added[name] = value
        for name, value in held.items():
            if name.startswith(names.METADATA_PREFIX):
                text = str(value).lower() if isinstance(value, bool) else str(value)
                added[METADATA_PREFIX + name.removeprefix(names.METADATA_PREFIX)] = text[:MAX_VALUE_LENGTH]
            elif name in _CONTENT:
                added[_CONTENT[name]] = value
        if span.instrumentation_scope is not None and span.instrumentation_scope.name == names.SCOPE:
            added["langfuse.observation.type"] = _TYPES.get(held.get(names.OPERATION, ""), "chain")
            if (wait := held.get(names.TIME_TO_FIRST_CHUNK)) is not None:
                first = datetime.fromtimestamp((span.start_time or 0) / 1e9 + wait, UTC)
                added["langfuse.observation.completion_start_time"] = f'"{first.isoformat()}"'
        for name in added.keys() & held.keys():
            del added[name]
        for name, mapped in _IDS.items():
            added.pop(mapped, None)  # Metadata of the same name must not pass for an id.
            if name in held:
                added[mapped] = held[name]
        if tags := held.get(names.TAGS):
            theirs = held.get(TAGS)
            added[TAGS] = tuple(dict.fromkeys((*theirs, *tags))) if isinstance(theirs, tuple | list) else tags
        return added


def _resumes(span: ReadableSpan, parent_id: int) -> bool:
    return names.RUN_MODE in attributes_of(span) and any(
        link.context.span_id == parent_id for link in span.links
    )
