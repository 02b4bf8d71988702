"""Reads `google.genai` contents, which ADK uses for every model."""

from collections.abc import Iterator
from typing import Any

from bagtag.integrations.frameworks.model_apis.blocks import named_media
from bagtag.tracing.records import Message, Part, Reasoning, Text, ToolCallPart, ToolResultPart


def read_content(content: Any) -> Iterator[Message]:
    parts = parts_of(content)
    if parts and all(isinstance(part, ToolResultPart) for part in parts):
        yield Message("tool", parts)
    else:
        yield Message("assistant" if content.role == "model" else "user", parts)


def parts_of(content: Any) -> list[Part]:
    return [part for given in getattr(content, "parts", None) or () if (part := _part(given)) is not None]


def _part(part: Any) -> Part | None:
    if part.text:
        return Reasoning(part.text) if part.thought else Text(part.text)
    if call := part.function_call:
        return ToolCallPart(call.id, call.name, call.args)
    if result := part.function_response:
        return ToolResultPart(result.id, result.response)
    if media := part.inline_data or part.file_data:
        return named_media(media.mime_type)
    if part.executable_code:
        return ToolCallPart(None, "code_execution", {"code": part.executable_code.code})
    if part.code_execution_result:
        return ToolResultPart(None, part.code_execution_result.output)
    return None
