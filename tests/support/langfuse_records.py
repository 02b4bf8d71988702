"""What Langfuse's server makes of a span, modelled on the ingestion code of version 4.16.

It keeps times to the millisecond, no links or events, a tool's name in place of its span's, and attributes as
text inside the metadata.
"""

import json
import re
from datetime import UTC, datetime, timedelta

_METADATA = ("langfuse.observation.metadata.", "langfuse.trace.metadata.")
_CONTENT = (
    ("langfuse.observation.input", "langfuse.observation.output"),
    ("gen_ai.input.messages", "gen_ai.output.messages"),
    ("gen_ai.tool.call.arguments", "gen_ai.tool.call.result"),
)
_NOT_KEPT = {"langfuse.trace.input", "langfuse.trace.output", *(name for pair in _CONTENT for name in pair)}
_TYPES = {
    "chat": "generation",
    "generate_content": "generation",
    "embeddings": "embedding",
    "invoke_agent": "agent",
    "execute_tool": "tool",
}


def as_text(value):
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, separators=",:", ensure_ascii=False)


def parsed(text):
    """As JavaScript would: it has one type of number, and the server keeps long integers as text."""

    def integer(digits):
        return int(digits) if abs(int(digits)) < 2**53 else digits

    def number(digits):
        value = float(digits)
        if abs(value) == float("inf"):
            return digits
        return int(value) if value.is_integer() and abs(value) < 2**53 else value

    def refuse(word):
        raise ValueError(word)

    try:
        return json.loads(text, parse_int=integer, parse_float=number, parse_constant=refuse)
    except ValueError:
        return text


def environment(name):
    name = (name or "").lower()[:40]
    return name if re.fullmatch(r"[a-z0-9_-]+", name) else "default"


def observation(span):
    held = span["attributes"]

    def first(*names):
        return next((held[name] for name in names if held.get(name)), None)

    def anywhere(name):
        return held.get(name) or span["resource"].get(name)

    given, returned = next((map(held.get, pair) for pair in _CONTENT if first(*pair)), (None, None))
    kept = {k: as_text(v) for k, v in held.items() if k not in _NOT_KEPT and not k.startswith(_METADATA)}
    if given and (tools := kept.pop("gen_ai.tool.definitions", None)):
        messages = parsed(given)
        given = as_text(
            (messages if isinstance(messages, dict) else {"messages": messages}) | {"tools": parsed(tools)}
        )
    own, of_trace = (
        {k.removeprefix(prefix): v for k, v in held.items() if k.startswith(prefix)} for prefix in _METADATA
    )
    sections = {"resourceAttributes": span["resource"], "scope": {"name": span["scope"]}}
    if span["scope"] != "langfuse-sdk":
        sections["attributes"] = kept
    model = first("gen_ai.response.model", "gen_ai.request.model")
    kind = first("langfuse.observation.type") or _TYPES.get(first("gen_ai.operation.name"))
    is_root = span["parent_span_id"] is None or bool(first("langfuse.internal.is_app_root"))
    return {
        "id": span["span_id"],
        "traceId": span["trace_id"],
        "parentObservationId": span["parent_span_id"],
        "isRootObservation": is_root,
        "projectId": span.get("project", "test"),
        "type": (kind or ("generation" if model else "span")).upper(),
        "name": first("gen_ai.tool.name") or span["name"],
        "traceName": first("langfuse.trace.name"),
        "traceInput": first("langfuse.trace.input"),
        "traceOutput": first("langfuse.trace.output"),
        "startTime": _time(span["start"]),
        "endTime": _time(span["end"]),
        "level": first("langfuse.observation.level") or ("ERROR" if span["status"] == "error" else "DEFAULT"),
        "statusMessage": first("langfuse.observation.status_message") or span["status_message"],
        "environment": environment(
            anywhere("langfuse.environment") or anywhere("deployment.environment.name")
        ),
        "release": anywhere("langfuse.release"),
        "userId": first("langfuse.user.id", "user.id", "langfuse.trace.metadata.langfuse_user_id") or "",
        "sessionId": first("langfuse.session.id", "session.id", "gen_ai.conversation.id") or "",
        "tags": held.get("langfuse.trace.tags", []),
        "input": given,
        "output": returned,
        "model": model,
        "modelParameters": {
            name.removeprefix("gen_ai.request."): value
            for name, value in held.items()
            if name.startswith("gen_ai.request.") and name != "gen_ai.request.model"
        },
        "promptName": first("langfuse.observation.prompt.name"),
        "promptVersion": first("langfuse.observation.prompt.version"),
        "usageDetails": _usage(held),
        "traceMetadata": of_trace,
        # Metadata that is named like one of the server's sections overwrites it.
        "metadata": sections | own | of_trace,
    }


def _usage(held):
    """Counts that do not overlap. The server prices each, and their sum is the total."""
    if held.get("gen_ai.operation.name") == "invoke_agent":
        return {}
    if exact := held.get("langfuse.observation.usage_details"):
        return json.loads(exact)
    counts = {k.removeprefix("gen_ai.usage."): v for k, v in held.items() if k.startswith("gen_ai.usage.")}

    def take(*names):
        return max(counts.pop(name, 0) for name in names)

    take("total_tokens", "cost")
    read = take("cache_read.input_tokens", "cache_read_input_tokens")
    written = take("cache_creation.input_tokens", "cache_creation_input_tokens")
    reasoning = take("reasoning.output_tokens")
    known = {
        "input": max(take("input_tokens", "prompt_tokens") - read - written, 0),
        "output": max(take("output_tokens", "completion_tokens") - reasoning, 0),
        "input_cached_tokens": read,
        "input_cache_creation": written,
        "output_reasoning_tokens": reasoning,
    }
    return {name: count for name, count in (counts | known).items() if count}


def _time(nanoseconds):
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=nanoseconds // 10**6)


def traces(observations):
    """Each span overwrites what the one before it said about their trace, but tags add up."""
    found = {}
    for row in sorted(observations, key=lambda row: row["startTime"]):
        new = {"id": row["traceId"], "timestamp": row["startTime"], "tags": [], "metadata": {}}
        trace = found.setdefault(
            row["traceId"], new | dict.fromkeys(("userId", "sessionId", "name", "input", "output"))
        )
        said = {"name": row["traceName"], "input": row["traceInput"], "output": row["traceOutput"]}
        if row["parentObservationId"] is None:
            said = {name: value or row[name] for name, value in said.items()}
        said |= {"userId": row["userId"], "sessionId": row["sessionId"]}
        trace |= {name: value for name, value in said.items() if value}
        trace["tags"] = sorted({*trace["tags"], *row["tags"]})
        trace["metadata"] |= {key: as_text(value) for key, value in row["traceMetadata"].items()}
    return list(found.values())


def is_score(body):
    value = body.get("value")
    is_number = type(value) in (int, float)
    valid = {
        "BOOLEAN": is_number and value in (0, 1),
        "NUMERIC": is_number,
        "CATEGORICAL": isinstance(value, str),
    }
    return bool(body.get("name") and body.get("traceId") and valid.get(body.get("dataType")))


def score(event):
    """The target is not checked, and the environment is not taken from the trace."""
    body = event["body"]
    return body | {"environment": environment(body.get("environment")), "timestamp": event["timestamp"]}
