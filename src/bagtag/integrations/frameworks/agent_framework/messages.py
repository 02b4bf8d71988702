"""Reads the framework's messages."""

from collections.abc import Iterator
from typing import Any

from bagtag.integrations.frameworks.model_apis.blocks import named_media
from bagtag.tracing.records import Media, Message, Part, Reasoning, Text, ToolCallPart, ToolResultPart


def as_list(given: object) -> list[Any]:
    """An agent takes text, a `Content`, a `Message`, a list of them, or nothing."""
    if isinstance(given, list | tuple):
        return list(given)
    return [] if given is None else [given]


def contents_of(item: Any) -> list[Any]:
    return [] if isinstance(item, str) else getattr(item, "contents", [item])


def read_message(item: Any) -> Iterator[Message]:
    if isinstance(item, str):
        yield Message("user", [Text(item)])
    else:
        yield Message(str(getattr(item, "role", "user")), parts_of(item))


def parts_of(item: Any) -> list[Part]:
    return [part for content in contents_of(item) if (part := _part(content)) is not None]


def plain(result: object) -> object:
    """A tool's result, or a workflow's output, with the framework's own objects as text and named media."""
    if isinstance(result, list):
        return [plain(item) for item in result]
    if not type(result).__module__.startswith("agent_framework."):
        return result
    if mime_type := getattr(result, "media_type", None):
        return named_media(mime_type)
    response = getattr(result, "agent_response", result)
    return getattr(response, "text", None) or type(result).__name__


def _part(content: Any) -> Part | None:
    match content.type:
        case "text":
            return Text(content.text)
        case "text_reasoning":
            return Reasoning(content.text) if content.text else None
        case "function_call":
            return ToolCallPart(content.call_id, content.name, content.arguments)
        case "function_result":
            return ToolResultPart(content.call_id, plain(content.result))
        case "data" | "uri":
            return named_media(content.media_type)
        case "usage" | "function_approval_request":  # An approval repeats the call beside it.
            return None
    return Media(content.type)
