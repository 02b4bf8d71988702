"""Makes copies of ended spans with the attributes that Langfuse reads.

Other destinations share the originals. What the application has set under Langfuse's names stays, but for
the ids. collector-config/langfuse.yaml does the same in the Collector, and a test compares the two.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from opentelemetry.sdk.trace import ReadableSpan

from bagtag import names
from bagtag.compat.otel_spans import attributes_of, copy_of
from bagtag.export.sinks.langfuse import attributes as langfuse
from bagtag.export.sinks.langfuse import messages
from bagtag.export.sinks.langfuse.selection import has_chosen_parent, is_chosen
from bagtag.settings.langfuse import LangfuseSettings

Attributes = dict[str, Any]

_TYPES = {
    "invoke_agent": "agent",
    "execute_tool": "tool",
    "chat": "generation",
    "text_completion": "generation",
    "generate_content": "generation",
    "embeddings": "embedding",
    "retrieval": "retriever",
}
_RENAMED = {
    names.PROMPT_NAME: langfuse.PROMPT_NAME,
    names.PROMPT_VERSION: langfuse.PROMPT_VERSION,
}
_STATUS_MESSAGES = {"interrupted": "Paused, waiting for an answer", "cancelled": "Cancelled"}

_CACHE_WRITES = (names.CACHE_WRITE_TOKENS, "gen_ai.usage.cache_write_input_tokens")
_KNOWN_USAGE = re.compile(
    r"cost|(input|output|prompt|completion|total)_tokens|reasoning\.output_tokens|input_cached_tokens"
    r"|(details\.)?cache_(read|creation|write)([._]input)?_tokens"
)
"""The `gen_ai.usage.*` keys that the server understands. It adds any other to the total."""

_TEXT_IDS = (*langfuse.ID_KEYS, names.THREAD_ID, names.PAUSED_USER_ID)
"""The user and the session are not among these, since Langfuse has exact columns for them."""
_MAY_BE_JSON = re.compile(r'\s*(["\[{]|(-?\d[\d.eE+-]*|true|false|null)\s*$)')


class _Layout(NamedTuple):
    """What can be told from the names of a span's attributes, which most spans share with many others."""

    ids: tuple[str, ...]
    metadata: tuple[tuple[str, str | None], ...]
    """The name of each, and Langfuse's name for it."""
    usage: tuple[str, ...]
    cache_writes: tuple[str, ...]
    unknown_usage: tuple[str, ...]


@lru_cache(maxsize=256)
def _layout(attribute_names: tuple[str, ...]) -> _Layout:
    metadata = []
    for name in attribute_names:
        if name.startswith(names.METADATA_PREFIX):
            key = langfuse.metadata_key(name.removeprefix(names.METADATA_PREFIX))
            metadata.append((name, key and langfuse.METADATA_PREFIX + key))
    usage = [name for name in attribute_names if name.startswith(names.USAGE_PREFIX)]
    return _Layout(
        ids=tuple(name for name in attribute_names if name in _TEXT_IDS),
        metadata=tuple(metadata),
        usage=tuple(usage),
        cache_writes=tuple(name for name in usage if name in _CACHE_WRITES),
        unknown_usage=tuple(
            name for name in usage if not _KNOWN_USAGE.fullmatch(name.removeprefix(names.USAGE_PREFIX))
        ),
    )


class Mapper:
    def __init__(self, settings: LangfuseSettings) -> None:
        deployment = {langfuse.ENVIRONMENT: settings.environment, langfuse.RELEASE: settings.release}
        self.deployment = {name: value for name, value in deployment.items() if value}

    def for_project(self, span: ReadableSpan) -> tuple[Attributes, bool]:
        """For bagtag's own sending, which leaves out the spans above a run.

        Returns the attributes, and whether the span is to lose its parent.
        """
        attributes = self._attributes(span)
        _map_content(attributes)
        if has_chosen_parent(span):
            return attributes, False
        attributes[langfuse.APP_ROOT] = True
        _name_trace(span, attributes)
        # A span with no parent gives the trace its name, input and output. Those stay the caller's, or
        # the paused run's.
        is_called = attributes.get(names.RUN_CALLER) == "service"
        return attributes, not is_called and not _continues_paused_trace(span)

    def for_exporter(self, span: ReadableSpan) -> ReadableSpan:
        """For an OTLP exporter that points at Langfuse, and sends every span."""
        attributes = self._attributes(span)
        _map_content(attributes)
        if _name_trace(span, attributes):
            _give_trace_content(span, attributes)
        return copy_of(span, attributes=attributes)

    def for_client(self, span: ReadableSpan, deployment: Attributes, *, masks_spans: bool) -> ReadableSpan:
        """For a client of the Langfuse SDK, which has marked the outermost span that it will send.

        Its `mask_otel_spans` finds content by the attribute's name, so then no content gets another name.
        """
        attributes = self._attributes(span)
        attributes |= {name: value for name, value in deployment.items() if name not in attributes_of(span)}
        if is_chosen(span) and names.OPERATION not in attributes:
            attributes[langfuse.IN_RUN] = True
        is_named = langfuse.APP_ROOT in attributes and _name_trace(span, attributes)
        if not masks_spans:
            _map_content(attributes)
            if is_named:
                _give_trace_content(span, attributes)
        return copy_of(span, attributes=attributes)

    def _attributes(self, span: ReadableSpan) -> Attributes:
        attributes = dict(attributes_of(span))
        layout = _layout(tuple(attributes))
        for name, value in self.deployment.items():
            if name not in span.resource.attributes:
                attributes.setdefault(name, value)
        _map_request(attributes, layout)
        scope = span.instrumentation_scope.name if span.instrumentation_scope else ""
        if scope == names.SCOPE:
            _map_own_span(span, attributes)
        _map_usage(scope, attributes, layout)
        return attributes


def _map_request(attributes: Attributes, layout: _Layout) -> None:
    exact = {name: attributes[name] for name in layout.ids if _comes_back_changed(attributes[name])}
    for name, theirs in layout.metadata:
        value = attributes[name]
        if _comes_back_changed(value):
            exact[name] = value
        if theirs:
            text = str(value).lower() if isinstance(value, bool) else str(value)
            attributes.setdefault(theirs, text[: langfuse.MAX_VALUE_LENGTH])
    if exact:
        # Encoded twice, so that the server's own parsing leaves the object as text, and `2.0` a float.
        attributes[langfuse.EXACT] = messages.to_json(messages.to_json(exact))
    for name, key in langfuse.ID_KEYS.items():
        if name in attributes:
            attributes[langfuse.METADATA_PREFIX + key] = attributes[name]
    if tags := attributes.get(names.TAGS):
        theirs = attributes.get(langfuse.TAGS)
        if isinstance(theirs, tuple | list):
            tags = tuple(dict.fromkeys((*theirs, *tags)))
        attributes[langfuse.TAGS] = tags


def _comes_back_changed(value: object) -> bool:
    """Langfuse keeps each value as text, and parses it as JSON when it is read."""
    if isinstance(value, str):
        return _MAY_BE_JSON.match(value) is not None
    if isinstance(value, float):
        return value.is_integer()
    return isinstance(value, int) and abs(value) >= 2**53


def _map_own_span(span: ReadableSpan, attributes: Attributes) -> None:
    attributes.setdefault(langfuse.TYPE, _TYPES.get(attributes.get(names.OPERATION, ""), "chain"))
    for name, theirs in _RENAMED.items():
        if name in attributes:
            attributes.setdefault(theirs, attributes[name])
    if names.NODE in attributes and names.NODE_STEP in attributes:
        attributes.setdefault(langfuse.NODE, attributes[names.NODE])
        attributes.setdefault(langfuse.NODE_STEP, attributes[names.NODE_STEP])
    if message := _STATUS_MESSAGES.get(attributes.get(names.RUN_OUTCOME, "")):
        attributes.setdefault(langfuse.LEVEL, "WARNING")
        attributes.setdefault(langfuse.STATUS_MESSAGE, message)
    if (wait := attributes.get(names.TIME_TO_FIRST_CHUNK)) is not None:
        first_chunk = datetime.fromtimestamp((span.start_time or 0) / 1e9 + wait, UTC)
        attributes.setdefault(langfuse.COMPLETION_START, f'"{first_chunk.isoformat()}"')


def _map_usage(scope: str, attributes: Attributes, layout: _Layout) -> None:
    """Leave only counts that Langfuse will add up once."""
    operation = attributes.get(names.OPERATION)
    # Google ADK wraps each model call in a span with no operation, which has the same model and counts.
    wraps_model_call = scope == "gcp.vertex.agent" and operation is None
    if wraps_model_call:
        attributes.setdefault(langfuse.TYPE, "span")
    if wraps_model_call or operation == "invoke_workflow":
        for name in layout.usage:
            del attributes[name]
        return
    for name in layout.cache_writes:
        attributes[langfuse.CACHE_WRITE_TOKENS] = attributes.pop(name)
    if scope != "pydantic-ai":  # The server has rules of its own for that scope's keys.
        for name in layout.unknown_usage:
            attributes.pop(name, None)
    if attributes.get(names.CACHE_WRITE_1H_TOKENS) and names.INPUT_TOKENS in attributes:
        attributes.setdefault(langfuse.USAGE_DETAILS, _usage_details(attributes))


def _usage_details(attributes: Attributes) -> str:
    """Counts that do not overlap. Only so can Langfuse be told of the dearer writes to an hour's cache."""
    read, written = attributes.get(names.CACHED_TOKENS, 0), attributes.get(langfuse.CACHE_WRITE_TOKENS, 0)
    for_an_hour = attributes[names.CACHE_WRITE_1H_TOKENS]
    counts = {
        "input": attributes[names.INPUT_TOKENS] - read - written,
        "input_cache_creation": written - for_an_hour,
        "input_cache_creation_1h": for_an_hour,
        "input_cached_tokens": read,
        "output": attributes.get(names.OUTPUT_TOKENS, 0),
    }
    return messages.to_json(counts)


def _map_content(attributes: Attributes) -> None:
    """Once either of Langfuse's own names is set it ignores the conventions', so both are set together."""
    if langfuse.INPUT in attributes or langfuse.OUTPUT in attributes:
        return
    if _needs_openai_shape(attributes):
        with suppress(*messages.WRONG_SHAPE):  # Langfuse then shows the messages as they are.
            _use_openai_shape(attributes)
    elif names.RETRIEVAL_QUERY in attributes or names.RETRIEVAL_DOCUMENTS in attributes:
        _set_content(
            attributes, attributes.get(names.RETRIEVAL_QUERY), attributes.get(names.RETRIEVAL_DOCUMENTS)
        )
    elif names.PAUSE_QUESTION in attributes or names.RESUME_ANSWER in attributes:
        _set_content(
            attributes,
            attributes.get(names.INPUT_MESSAGES, attributes.get(names.RESUME_ANSWER)),
            attributes.get(names.OUTPUT_MESSAGES, attributes.get(names.PAUSE_QUESTION)),
        )


def _needs_openai_shape(attributes: Attributes) -> bool:
    if attributes.get(names.OPERATION) not in names.MODEL_OPERATIONS:
        return False
    texts = [
        str(attributes[name]) for name in (names.INPUT_MESSAGES, names.OUTPUT_MESSAGES) if name in attributes
    ]
    return any(
        names.TOOL_DEFINITIONS in attributes or '"tool_call' in text or '"reasoning"' in text
        for text in texts
    )


def _use_openai_shape(attributes: Attributes) -> None:
    request = (names.INPUT_MESSAGES, names.SYSTEM_INSTRUCTIONS, names.TOOL_DEFINITIONS)
    reply = attributes.get(names.OUTPUT_MESSAGES)
    _set_content(
        attributes,
        messages.openai_input(*map(attributes.get, request)),
        reply and messages.openai_output(reply),
    )
    for name in (*request, names.OUTPUT_MESSAGES):
        attributes.pop(name, None)


def _set_content(attributes: Attributes, given: str | None, returned: str | None) -> None:
    if given is not None:
        attributes[langfuse.INPUT] = given
    if returned is not None:
        attributes[langfuse.OUTPUT] = returned


def _name_trace(span: ReadableSpan, attributes: Attributes) -> bool:
    """Name the trace for this span, and say so, if it is a run that no other run in its trace called."""
    is_called = names.RUN_CALLER in attributes and span.parent is not None
    if names.RUN_MODE not in attributes or is_called:
        return False
    if name := attributes.get(names.AGENT_NAME) or attributes.get(names.WORKFLOW_NAME):
        attributes.setdefault(langfuse.TRACE_NAME, name)
    return True


def _give_trace_content(span: ReadableSpan, attributes: Attributes) -> None:
    """A trace takes its input and output from the span with no parent, which may be a server's."""
    if span.parent is None or attributes[names.RUN_MODE] == "resume":
        return
    if names.INPUT_MESSAGES in attributes:
        attributes.setdefault(langfuse.TRACE_INPUT, attributes[names.INPUT_MESSAGES])
    if names.OUTPUT_MESSAGES in attributes:
        attributes.setdefault(langfuse.TRACE_OUTPUT, attributes[names.OUTPUT_MESSAGES])


def _continues_paused_trace(span: ReadableSpan) -> bool:
    parent = span.parent
    if parent is None or names.RUN_MODE not in attributes_of(span):
        return False
    return any(link.context.span_id == parent.span_id for link in span.links)
