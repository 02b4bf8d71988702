"""Reads Anthropic's Messages API, as JSON data or as the client's objects."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from bagtag.integrations.frameworks.model_apis import blocks
from bagtag.integrations.frameworks.model_apis.fields import (
    count,
    error_type,
    get,
    items,
    text,
    total,
    total_usage,
)
from bagtag.tracing.records import Message, Messages, ModelRequest, ModelResponse, ToolResultPart, Usage

_DELTA_FIELDS = {"text": "text", "thinking": "thinking", "partial_json": "input"}
"""The field of a delta, and the field of the block that it adds to."""


def read_request(body: Mapping[str, Any]) -> ModelRequest:
    def instructions() -> str | None:
        return (
            text(body, "system")
            or "\n\n".join(text(block, "text") for block in items(body, "system"))
            or None
        )

    return ModelRequest(
        text(body, "model"),
        parameters=body,
        messages=Messages(items(body, "messages"), read_message, instructions),
        tools=lambda: blocks.tool_definitions(body.get("tools")),
    )


def read_message(message: object) -> Iterator[Message]:
    """Tools' results come in a user's message. They get a message of their own, as in the other APIs."""
    role, parts = text(message, "role"), blocks.parts(get(message, "content"))
    for are_results, group in groupby(
        parts, lambda part: role == "user" and isinstance(part, ToolResultPart)
    ):
        yield Message("tool" if are_results else role, list(group))


def read_response(message: object) -> ModelResponse:
    reason, usage = get(message, "stop_reason"), get(message, "usage")
    # Compacting the history is billed as well, and is left out of the message's own counts.
    compactions = [each for each in items(usage, "iterations") if text(each, "type") == "compaction"]
    return ModelResponse(
        model=get(message, "model"),
        id=get(message, "id"),
        finish_reasons=[reason],
        usage=total_usage(map(_read_usage, [usage, *compactions])),
        service_tier=get(usage, "service_tier"),
        error=error_type(message),
        messages=lambda: [Message("assistant", blocks.parts(get(message, "content")), reason)],
    )


def _read_usage(usage: object) -> Usage:
    cache_read = count(usage, "cache_read_input_tokens")
    cache_write = count(usage, "cache_creation_input_tokens")
    return Usage(
        # Anthropic's own input count leaves out the cache.
        input_tokens=total(count(usage, "input_tokens"), cache_read, cache_write),
        output_tokens=count(usage, "output_tokens"),
        cache_read_tokens=cache_read,
        cache_write_tokens=cache_write,
        reasoning_tokens=count(usage, "output_tokens_details", "thinking_tokens"),
        cache_write_1h_tokens=count(usage, "cache_creation", "ephemeral_1h_input_tokens"),
    )


class EventJoiner:
    """Makes a stream's events into its message."""

    def __init__(self) -> None:
        self._message: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._blocks: dict[int | None, dict[str, Any]] = {}
        self._deltas: dict[tuple[int | None, str], list[str]] = {}

    def add(self, event: dict[str, Any]) -> bool:
        kind, index = event.get("type"), count(event, "index")
        if kind == "content_block_delta":
            for name, field in _DELTA_FIELDS.items():
                if piece := text(event, "delta", name):
                    self._deltas.setdefault((index, field), []).append(piece)
                    return True
        elif kind == "content_block_start" and isinstance(block := event.get("content_block"), dict):
            self._blocks[index] = block
            return bool(block.get("name") or block.get("text"))
        elif kind == "message_start":
            _update(self._message, event.get("message"))
            _update(self._usage, get(event, "message", "usage"))
        elif kind == "message_delta":
            _update(self._message, event.get("delta"))
            _update(self._usage, event.get("usage"))  # Each count is a total so far.
        elif kind == "error":
            self._message["error"] = event.get("error")
        return False

    def whole(self) -> dict[str, Any]:
        for (index, field), pieces in self._deltas.items():
            block = self._blocks.setdefault(index, {"type": field})
            block[field] = text(block, field) + "".join(pieces)
        self._deltas.clear()
        return self._message | {"content": list(self._blocks.values()), "usage": self._usage}


def _update(fields: dict[str, Any], news: object) -> None:
    if isinstance(news, dict):
        fields.update({name: value for name, value in news.items() if value is not None})
