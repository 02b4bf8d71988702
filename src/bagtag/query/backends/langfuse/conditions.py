"""The conditions of Langfuse's `filter` parameter. All must hold for one row: there is no "or"."""

from collections.abc import Iterable
from typing import Any

from bagtag import names
from bagtag.export.sinks.langfuse.attributes import ID_KEYS, MAX_VALUE_LENGTH, metadata_key
from bagtag.query.model import Filters

Condition = dict[str, Any]

_RUN_OUTCOMES = {"interrupted": "interrupted", "resumed": "interrupted", "cancelled": "cancelled"}


def column_is(column: str, value: str) -> Condition:
    return {"type": "string", "column": column, "operator": "=", "value": value}


def column_in(column: str, values: Iterable[str]) -> Condition:
    return {"type": "stringOptions", "column": column, "operator": "any of", "value": list(values)}


def metadata_is(key: str, value: str) -> Condition:
    value = value[:MAX_VALUE_LENGTH]
    return {"type": "stringObject", "column": "metadata", "key": key, "operator": "=", "value": value}


def metadata_contains(key: str, value: str) -> Condition:
    return {"type": "stringObject", "column": "metadata", "key": key, "operator": "contains", "value": value}


def attribute_is(name: str, value: str) -> Condition:
    """Only server 4 has a key for each attribute."""
    return metadata_is(f"attributes.{name}", value)


def for_user_and_session(filters: Filters) -> list[Condition]:
    ids = {"userId": filters.user_id, "sessionId": filters.session_id}
    return [column_is(column, value) for column, value in ids.items() if value]


def for_labels(filters: Filters) -> list[Condition]:
    conditions = [
        {"type": "arrayOptions", "column": "tags", "operator": "any of", "value": [tag]}
        for tag in filters.tags
    ]
    for name, value in filters.metadata.items():
        # `True` may stand for the boolean, which is kept as `true`.
        if (key := metadata_key(name)) and value.lower() not in ("true", "false"):
            conditions.append(metadata_is(key, value))
    return conditions


def for_runs(filters: Filters) -> list[Condition]:
    """The outcome, the thread and the agent, which only server 4 can search by."""
    conditions = []
    if filters.failed:
        conditions.append(column_is("level", "ERROR"))
    elif filters.outcome in _RUN_OUTCOMES:
        conditions.append(attribute_is(names.RUN_OUTCOME, _RUN_OUTCOMES[filters.outcome]))
    if filters.thread_id:
        conditions.append(attribute_is(names.THREAD_ID, filters.thread_id))
    if filters.agent_id:
        conditions.append(metadata_is(ID_KEYS[names.AGENT_ID], filters.agent_id))
    return conditions
