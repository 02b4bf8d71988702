"""Turns Langfuse's observations back into the spans that they were made from.

Langfuse keeps a span's attributes in the observation's metadata, as text: server 3 in an `attributes` object,
and server 4 under keys that begin `attributes.`, whose values it parses as JSON where it can.
"""

import json
from collections.abc import Mapping
from datetime import UTC
from typing import Any

from langfuse.api import ObservationV2

from bagtag import names
from bagtag.query.matching import as_text
from bagtag.query.model import Span
from bagtag.query.summary import langfuse_tokens

_TEXT = {
    *names.ID_FIELDS.values(),
    names.PAUSED_USER_ID,
    names.NODE,
    names.AGENT_NAME,
    names.WORKFLOW_NAME,
    names.TOOL_NAME,
    names.TOOL_CALL_ID,
}
_ADDED_FOR_LANGFUSE = ("langfuse.", "gen_ai.bagtag.")


def parsed(text: str) -> Any:
    """A metadata value as Langfuse hands it back."""
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return text


def to_span(row: ObservationV2, known: Mapping[str, str]) -> Span:
    """`known` holds ids that the observation was found by, to mend those that Langfuse took for numbers."""
    metadata = row.metadata or {}
    attributes = _attributes(_section(metadata, "attributes")) or _from_columns(row)
    for name, text in {names.USER_ID: row.user_id, names.SESSION_ID: row.session_id, **known}.items():
        if text and name in attributes and _same(attributes[name], parsed(text)):
            attributes[name] = text
    attributes |= {name: as_text(attributes[name]) for name in _TEXT & attributes.keys()}

    name, operation = row.name or "", attributes.get(names.OPERATION)
    content = names.INPUT_MESSAGES, names.OUTPUT_MESSAGES
    if operation == "execute_tool":
        content = names.TOOL_ARGUMENTS, names.TOOL_RESULT
        if name == attributes.get(names.TOOL_NAME):
            name = f"{operation} {name}"
    elif operation == "retrieval":
        content = names.RETRIEVAL_QUERY, names.RETRIEVAL_DOCUMENTS
    for attribute, value in zip(content, (row.input, row.output), strict=True):
        if value not in (None, ""):
            attributes[attribute] = as_text(value)

    service = _section(metadata, "resourceAttributes").get("service.name")
    return Span(
        trace_id=row.trace_id or "",
        span_id=row.id,
        parent_span_id=row.parent_observation_id or None,
        name=name,
        start=row.start_time.astimezone(UTC),
        end=(row.end_time or row.start_time).astimezone(UTC),
        status="error" if row.level == "ERROR" else "ok",
        attributes=attributes,
        status_message=row.status_message or None,
        service=None if service is None else as_text(service),
    )


def _same(found: Any, known: Any) -> bool:
    return bool(found == known) or as_text(found) == as_text(known)


def _section(metadata: dict[str, Any], name: str) -> dict[str, Any]:
    if isinstance(nested := metadata.get(name), dict):
        return {k: parsed(v) if isinstance(v, str) and k not in _TEXT else v for k, v in nested.items()}
    return {k.removeprefix(f"{name}."): v for k, v in metadata.items() if k.startswith(f"{name}.")}


def _attributes(values: dict[str, Any]) -> dict[str, Any]:
    def was_text(name: str, value: Any) -> bool:
        is_metadata = name.startswith(names.METADATA_PREFIX)
        return value is None or isinstance(value, dict) or (is_metadata and isinstance(value, list))

    return {
        name: as_text(value) if was_text(name, value) else value
        for name, value in values.items()
        if not name.startswith(_ADDED_FOR_LANGFUSE)
    }


def _from_columns(row: ObservationV2) -> dict[str, Any]:
    """Langfuse keeps no attributes for the spans that its own SDK makes."""
    metadata, (read, written) = row.metadata or {}, langfuse_tokens(row.usage_details or {})
    attributes = {
        names.REQUEST_ID: metadata.get("request_id"),
        names.PARENT_ID: metadata.get("parent_id"),
        names.USER_ID: row.user_id,
        names.SESSION_ID: row.session_id,
        names.REQUEST_MODEL: getattr(row, "model", None),  # The 4.x client has it only if it was sent.
        names.INPUT_TOKENS: read,
        names.OUTPUT_TOKENS: written,
    }
    return {name: value for name, value in attributes.items() if value not in (None, "")}
