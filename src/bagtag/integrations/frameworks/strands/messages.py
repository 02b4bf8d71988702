"""Reads Strands' messages, which have the shape of Bedrock's Converse API."""

from collections.abc import Iterator
from typing import Any

from bagtag.tracing.records import Media, Message, Part, Reasoning, Text, ToolCallPart, ToolResultPart

_MEDIA = ("image", "audio", "video", "document")


def as_messages(prompt: Any) -> list[Any]:
    """An agent takes text, a list of blocks, a list of messages, or nothing."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": [{"text": prompt}]}]
    if not isinstance(prompt, list) or not prompt:
        return []
    return prompt if "role" in prompt[0] else [{"role": "user", "content": prompt}]


def read_message(message: Any) -> Iterator[Message]:
    parts = [part for block in message["content"] if (part := _part(block)) is not None]
    only_results = parts and all(isinstance(part, ToolResultPart) for part in parts)
    yield Message("tool" if only_results else message["role"], parts)


def tool_output(result: Any) -> object:
    values = [_media(block) or block.get("text", block.get("json")) for block in result.get("content", ())]
    return values[0] if len(values) == 1 else values


def _part(block: Any) -> Part | None:
    if "text" in block:
        return Text(block["text"])
    if call := block.get("toolUse"):
        return ToolCallPart(call.get("toolUseId"), call["name"], call.get("input"))
    if result := block.get("toolResult"):
        return ToolResultPart(result.get("toolUseId"), tool_output(result))
    if thought := block.get("reasoningContent", {}).get("reasoningText", {}).get("text"):
        return Reasoning(thought)
    if cited := block.get("citationsContent"):
        return Text("".join(piece.get("text", "") for piece in cited.get("content", ())))
    return _media(block)


def _media(block: Any) -> Media | None:
    for kind in _MEDIA:
        if kind in block:
            return Media("file" if kind == "document" else kind)
    return None
