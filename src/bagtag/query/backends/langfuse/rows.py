"""Turns Langfuse's observations and scores back into the spans that they were made from.

Langfuse keeps a span's attributes in the observation's metadata, as text: server 3 in an `attributes` object,
and server 4 under keys that begin `attributes.`, whose values it parses as JSON where it can.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from bagtag import names
from bagtag.analysis.calls import langfuse_tokens
from bagtag.analysis.spans import Span, as_text, json_object
from bagtag.export.sinks.langfuse import attributes as langfuse
from bagtag.export.sinks.langfuse import messages
from bagtag.guard import warn_once

Row = dict[str, Any]

_TEXT = {
    *names.ID_FIELDS.values(),
    names.PAUSED_USER_ID,
    names.NODE,
    names.AGENT_NAME,
    names.WORKFLOW_NAME,
    names.TOOL_NAME,
    names.TOOL_CALL_ID,
    names.REQUEST_MODEL,
    names.RESPONSE_MODEL,
    names.PAUSE_QUESTION,
    names.RESUME_ANSWER,
    names.FEEDBACK_REQUEST_ID,
    names.FEEDBACK_NAME,
    names.FEEDBACK_COMMENT,
    names.FEEDBACK_USER_ID,
}
_ADDED_FOR_LANGFUSE = ("langfuse.", langfuse.IN_RUN)
_ODD = (*messages.WRONG_SHAPE, OverflowError)


def parsed(text: str) -> Any:
    """A metadata value as Langfuse hands it back."""
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def to_spans(rows: Iterable[Row], known: Mapping[str, str] | None = None) -> list[Span]:
    """`known` holds attributes that the rows were found by. A row that makes no sense is left out."""
    spans = []
    for row in rows:
        # Without these it is no observation at all, which is the server's fault and is raised.
        trace_id, span_id = row["traceId"], row["id"]
        try:
            spans.append(_to_span(row, trace_id or "", span_id, known or {}))
        except _ODD:
            warn_once(
                "Langfuse has an observation that cannot be read, in trace %r; it is left out", trace_id
            )
    return spans


def _to_span(row: Row, trace_id: str, span_id: str, known: Mapping[str, str]) -> Span:
    metadata = json_object(row.get("metadata"))
    attributes = _attributes(_section(metadata, "attributes")) or _from_columns(row, metadata)
    _restore_text(
        attributes, {names.USER_ID: row.get("userId"), names.SESSION_ID: row.get("sessionId"), **known}
    )
    attributes |= _exact(metadata)
    attributes |= _content(row, attributes)
    if langfuse.CACHE_WRITE_TOKENS in attributes:
        attributes[names.CACHE_WRITE_TOKENS] = attributes.pop(langfuse.CACHE_WRITE_TOKENS)
    if row.get("environment") not in (None, "default"):
        attributes[langfuse.ENVIRONMENT] = row["environment"]

    name = as_text(row.get("name") or "")
    if attributes.get(names.OPERATION) == "execute_tool" and name == attributes.get(names.TOOL_NAME):
        name = f"execute_tool {name}"
    failed = row.get("level") == "ERROR"
    service = _section(metadata, "resourceAttributes").get("service.name")
    return Span(
        trace_id=trace_id,
        span_id=span_id,
        parent_span_id=row.get("parentObservationId") or None,
        name=name,
        start=_time(row["startTime"]),
        end=_time(row.get("endTime") or row["startTime"]),
        status="error" if failed else "ok",
        attributes=attributes,
        status_message=as_text(row["statusMessage"]) if failed and row.get("statusMessage") else None,
        service=None if service is None else as_text(service),
    )


def _exact(metadata: Row) -> Row:
    value = metadata.get(langfuse.EXACT_KEY)
    return json_object(parsed(value) if isinstance(value, str) else value)


def _time(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(UTC)


def _section(metadata: Row, name: str) -> Row:
    if isinstance(nested := metadata.get(name), dict):
        return {k: parsed(v) if isinstance(v, str) and k not in _TEXT else v for k, v in nested.items()}
    return {k.removeprefix(f"{name}."): v for k, v in metadata.items() if k.startswith(f"{name}.")}


def _attributes(values: Row) -> Row:
    def was_text(name: str, value: object) -> bool:
        is_metadata = name.startswith(names.METADATA_PREFIX)
        return value is None or isinstance(value, dict) or (is_metadata and isinstance(value, list))

    return {
        name: as_text(value) if was_text(name, value) else value
        for name, value in values.items()
        if not name.startswith(_ADDED_FOR_LANGFUSE)
    }


def _from_columns(row: Row, metadata: Row) -> Row:
    """Langfuse keeps no attributes for the spans that its own SDK makes."""
    tokens = langfuse_tokens(json_object(row.get("usageDetails")))
    attributes = {name: metadata.get(key) for name, key in langfuse.ID_KEYS.items()} | {
        names.USER_ID: row.get("userId"),
        names.SESSION_ID: row.get("sessionId"),
        names.REQUEST_MODEL: row.get("model") or row.get("providedModelName"),
        names.INPUT_TOKENS: tokens.input,
        names.OUTPUT_TOKENS: tokens.output,
        names.CACHED_TOKENS: tokens.cache_read,
        names.CACHE_WRITE_TOKENS: tokens.cache_write,
        names.REASONING_TOKENS: tokens.reasoning,
    }
    return {name: value for name, value in attributes.items() if value}


def _restore_text(attributes: Row, texts: Mapping[str, str | None]) -> None:
    """Put back the text that Langfuse took for JSON, where a column or a filter has it exactly."""
    for name, text in texts.items():
        if text and name in attributes:
            found, meant = attributes[name], parsed(text)
            if found == meant or as_text(found) == as_text(meant):
                attributes[name] = text
    for name in _TEXT & attributes.keys():
        attributes[name] = as_text(attributes[name])


def _content(row: Row, attributes: Row) -> Row:
    given, returned = (
        as_text(row[side]) if row.get(side) not in (None, "") else None for side in ("input", "output")
    )
    operation = attributes.get(names.OPERATION)
    if operation == "execute_tool":
        content = {names.TOOL_ARGUMENTS: given, names.TOOL_RESULT: returned}
    elif operation == "retrieval":
        content = {names.RETRIEVAL_QUERY: given, names.RETRIEVAL_DOCUMENTS: returned}
    else:
        content = {names.INPUT_MESSAGES: given, names.OUTPUT_MESSAGES: returned}
        # A pause's question and a resume's answer stood in for messages that the run did not have.
        if given and names.RESUME_ANSWER in attributes and not _is_messages(given):
            content = content | {names.INPUT_MESSAGES: None, names.RESUME_ANSWER: given}
        if returned and names.PAUSE_QUESTION in attributes and not _is_messages(returned):
            content = content | {names.OUTPUT_MESSAGES: None, names.PAUSE_QUESTION: returned}
    if operation in names.MODEL_OPERATIONS and given and not _is_messages(given):
        with suppress(*messages.WRONG_SHAPE):
            content[names.INPUT_MESSAGES], content[names.TOOL_DEFINITIONS] = messages.conventional_input(
                given
            )
            content[names.OUTPUT_MESSAGES] = returned and messages.conventional_output(returned)
    return {name: value for name, value in content.items() if value is not None}


def _is_messages(text: str) -> bool:
    value = parsed(text)
    return isinstance(value, list) and all(isinstance(each, dict) and "parts" in each for each in value)


def feedback_spans(scores: Iterable[Row]) -> list[Span]:
    """The scores that `bagtag.feedback` made. Others do not say which request they rate."""
    spans = []
    for score in scores:
        with suppress(*_ODD):
            rated = _exact(json_object(score.get("metadata")))
            if names.FEEDBACK_REQUEST_ID in rated:
                spans.append(_feedback_span(score, rated))
    return spans


def _feedback_span(score: Row, rated: Row) -> Span:
    value = score["value"]
    if score["dataType"] == "BOOLEAN":
        value = bool(value)
    elif score["dataType"] == "CATEGORICAL":
        value = score.get("stringValue") or value
    attributes = rated | {names.FEEDBACK_NAME: score["name"], names.FEEDBACK_VALUE: value}
    if score.get("comment"):
        attributes[names.FEEDBACK_COMMENT] = score["comment"]
    time = _time(score["timestamp"])
    trace_id = score.get("traceId") or score["subject"]["id"]
    return Span(trace_id, score["id"], None, f"feedback {score['name']}", time, time, attributes=attributes)
