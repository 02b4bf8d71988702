"""Pieces of SQL that searches and totals share. Whatever a user typed is a bound parameter."""

from collections.abc import Iterable
from datetime import datetime

from bagtag import names
from bagtag.analysis.summary import NOTABLE_NAMES
from bagtag.query.model import Filters

# The server reads a parameter as it reads a field of a tab-separated file.
_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r", "\0": "\\0"})


class Parameters:
    """The values of one statement. Each method keeps a value, and returns its placeholder."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}

    def text(self, value: str) -> str:
        return self._add(value.translate(_ESCAPES), "String")

    def time(self, value: datetime) -> str:
        microseconds = max(round(value.timestamp() * 1e6), 0)
        return f"fromUnixTimestamp64Micro({self._add(str(microseconds), 'Int64')})"

    def as_query(self) -> dict[str, str]:
        return {f"param_{name}": value for name, value in self._values.items()}

    def _add(self, value: str, kind: str) -> str:
        name = f"p{len(self._values)}"
        self._values[name] = value
        return f"{{{name}:{kind}}}"


def attribute(name: str) -> str:
    """A span's attribute, which is empty if it is missing. `name` is one of bagtag's constants."""
    return f"SpanAttributes['{name}']"


def one_of(constants: Iterable[str]) -> str:
    return "[" + ", ".join(f"'{each}'" for each in sorted(constants)) + "]"


REQUEST_ID = attribute(names.REQUEST_ID)
FAILED = "StatusCode IN ('Error', 'STATUS_CODE_ERROR')"
NOTABLE = f"({FAILED} OR hasAny(mapKeys(SpanAttributes), {one_of(NOTABLE_NAMES)}))"


def labels(filters: Filters, bound: Parameters, window: str) -> list[str]:
    """The conditions that some span of a request must meet, each of them exactly."""
    ids = {
        names.THREAD_ID: filters.thread_id,
        names.SESSION_ID: filters.session_id,
        names.USER_ID: filters.user_id,
        names.AGENT_ID: filters.agent_id,
    }
    conditions = [f"{attribute(name)} = {bound.text(value)}" for name, value in ids.items() if value]
    for key, value in filters.metadata.items():
        conditions.append(_has_metadata(key, value, bound))
    for tag in filters.tags:
        conditions.append(f"has(JSONExtract({attribute(names.TAGS)}, 'Array(String)'), {bound.text(tag)})")
    for name, value in filters.feedback.items():
        conditions.append(_was_rated(bound.text(name), bound.text(value), window))
    return conditions


def hints(filters: Filters, bound: Parameters) -> list[str]:
    """Conditions that some span of every match meets, though not every such request is a match."""
    conditions = []
    if filters.since:
        conditions.append(f"Timestamp >= {bound.time(filters.since)}")
    if filters.until:
        conditions.append(f"Timestamp < {bound.time(filters.until)}")
    if filters.notable:
        conditions.append(NOTABLE)
    if filters.failed:
        conditions.append(FAILED)
    elif filters.outcome in ("interrupted", "resumed"):
        conditions.append(f"{attribute(names.RUN_OUTCOME)} = 'interrupted'")
    elif filters.outcome == "cancelled":
        conditions.append("has(mapValues(SpanAttributes), 'cancelled')")
    return conditions


def _has_metadata(key: str, value: str, bound: Parameters) -> str:
    spelled = value.lower() if value.lower() in ("true", "false") else value
    wanted = f"({bound.text(value)}, {bound.text(spelled)})"
    own = f"SpanAttributes[{bound.text(names.METADATA_PREFIX + key)}]"
    # Keys past the limit on attributes are together in one JSON object.
    overflow = f"JSONExtract({attribute(names.MORE_METADATA)}, {bound.text(key)}, 'String')"
    return f"({own} IN {wanted} OR {overflow} IN {wanted})"


def _was_rated(name: str, value: str, window: str) -> str:
    """Feedback is a span in the trace that it rates, and the latest of a name replaces the others."""
    return f"""({REQUEST_ID}, TraceId) IN (
        SELECT {attribute(names.FEEDBACK_REQUEST_ID)} AS rated, TraceId FROM otel_traces
        WHERE {window} AND {attribute(names.FEEDBACK_NAME)} = {name}
        GROUP BY rated, TraceId
        HAVING lowerUTF8(argMax({attribute(names.FEEDBACK_VALUE)}, Timestamp) AS latest) = {value}
            OR toFloat64OrNull(latest) = toFloat64OrNull({value})
    )"""
