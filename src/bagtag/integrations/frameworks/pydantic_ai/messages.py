"""PydanticAI's messages, requests and responses, in the conventions' terms."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai.messages import BinaryContent, FileUrl, ToolReturn, UploadedFile

from bagtag.integrations.frameworks.model_apis.blocks import named_media
from bagtag.integrations.frameworks.model_apis.fields import finish_reason, get, items, text
from bagtag.tracing.records import (
    Media,
    Message,
    Messages,
    ModelRequest,
    ModelResponse,
    Part,
    Reasoning,
    Text,
    ToolCallPart,
    ToolDefinition,
    ToolResultPart,
    Usage,
)

_SYSTEM_PARTS = ("system-prompt", "instruction-delta")


def read_request(model: Any, history: Sequence[Any], settings: Any, parameters: Any) -> ModelRequest:
    def instructions() -> str | None:
        parts = items(parameters, "instruction_parts")
        return "\n\n".join(part.content for part in parts) or get(history and history[-1], "instructions")

    def tools() -> Iterator[ToolDefinition]:
        for tool in (*items(parameters, "function_tools"), *items(parameters, "output_tools")):
            yield ToolDefinition(tool.name, tool.description, tool.parameters_json_schema)

    return ModelRequest(
        model.model_name,
        model.system,
        parameters={**(model.settings or {}), **(settings or {})},
        server_url=model.base_url,
        messages=Messages(history, read_message, instructions),
        tools=tools,
    )


def read_response(response: Any) -> ModelResponse:
    if response is None:
        return ModelResponse()
    details = response.provider_details or {}
    reason = finish_reason(
        response.finish_reason or details.get("finish_reason"),
        calls_tools=bool(response.tool_calls),
    )
    return ModelResponse(
        model=response.model_name,
        id=response.provider_response_id,
        finish_reasons=[reason],
        usage=read_usage(response.usage),
        service_tier=details.get("service_tier"),
        messages=lambda: [Message("assistant", _reply_parts(response), reason)],
    )


def read_usage(usage: Any) -> Usage | None:
    # A model that reports nothing has zeros.
    if not (usage.input_tokens or usage.output_tokens):
        return None
    return Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=getattr(usage, "output_reasoning_tokens", 0)
        or usage.details.get("reasoning_tokens"),
        cache_write_1h_tokens=getattr(usage, "cache_write_1h_tokens", 0),
    )


def read_message(message: Any) -> Iterator[Message]:
    if message.kind == "response":
        yield Message("assistant", _reply_parts(message))
        return
    for part in message.parts:
        content = get(part, "content")
        if part.part_kind in ("tool-return", "retry-prompt") and part.tool_name:
            yield Message("tool", [ToolResultPart(part.tool_call_id, tool_result(content))])
        elif content:
            is_system = part.part_kind in _SYSTEM_PARTS or "Instruction" in type(part).__name__
            yield Message("system" if is_system else "user", prompt_parts(content))


def prompt_parts(content: object) -> list[Part]:
    """What a user said: text, or a list of text and files."""
    parts: list[Part] = []
    for item in items(content) or [content]:
        if isinstance(item, str):
            parts.append(Text(item))
        elif isinstance(media := _unless_media(item), Media):
            parts.append(media)
        # Text with metadata has `content`, and a validation error that is sent back has `msg`.
        elif said := text(item, "content") or text(item, "msg"):
            parts.append(Text(said))
    return parts


def _reply_parts(response: Any) -> list[Part]:
    parts: list[Part] = []
    for part in response.parts:
        kind = part.part_kind
        if kind in ("text", "thinking"):
            if part.content:
                parts.append(Text(part.content) if kind == "text" else Reasoning(part.content))
        elif kind in ("tool-call", "builtin-tool-call"):
            parts.append(ToolCallPart(part.tool_call_id, part.tool_name, part.args))
        elif kind == "builtin-tool-return":
            parts.append(ToolResultPart(part.tool_call_id, tool_result(part.content)))
        elif kind == "file":
            parts.append(named_media(part.content.media_type))
        else:
            parts.append(Media(kind))
    return parts


def tool_result(value: object) -> object:
    """What a tool gave the model, with media named."""
    if isinstance(value, ToolReturn):  # Its metadata is for the application, and not for the model.
        value = value.return_value
    if isinstance(value, (list, tuple)):
        return [_unless_media(item) for item in value]
    return _unless_media(value)


def _unless_media(value: object) -> object:
    if isinstance(value, BinaryContent):
        return named_media(value.media_type)
    if isinstance(value, FileUrl):
        kind = text(value, "kind").removesuffix("-url")
        return Media("file" if kind == "document" else kind)
    if isinstance(value, UploadedFile):
        return Media("file")
    return value
