"""The content blocks of OpenAI, Anthropic, Bedrock, Gemini and LangChain, as message parts.

LangChain passes each provider's blocks through unchanged, so one reader has to know them all.
"""

from collections.abc import Iterator

from bagtag.integrations.frameworks.model_apis.fields import get, items, text
from bagtag.tracing.records import Media, Part, Reasoning, Text, ToolCallPart, ToolDefinition, ToolResultPart

_TEXT = frozenset({"text", "input_text", "output_text"})
_REASONING = frozenset({"reasoning", "thinking", "reasoning_content"})
_TOOL_CALLS = frozenset(
    {
        *("tool_call", "tool_call_chunk", "invalid_tool_call", "server_tool_call"),
        *("function_call", "custom_tool_call", "mcp_call"),
        *("tool_use", "server_tool_use", "mcp_tool_use"),
    }
)
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("audio", "input_audio", "output_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("file", "input_file", "document", "media", "text-plain"), "file"),
}
_MEDIA_PAYLOADS = frozenset({"base64", "data", "source", "file_data", *_MEDIA})
_NOT_SAID = frozenset({"cachePoint", "cache_point", "input_json_delta"})


def parts(content: object) -> list[Part]:
    """A message's content, which is text or a list of blocks."""
    if isinstance(content, str):
        return [Text(content)] if content else []
    blocks = content if isinstance(content, (list, tuple)) else (content,)
    return [part for block in blocks for part in _parts_of(block)]


def _parts_of(block: object) -> Iterator[Part]:
    if not block:
        return
    if isinstance(block, str):
        yield Text(block)
        return
    kind = _kind_of(block)
    if kind in _TEXT or kind == "refusal":
        if said := text(block, "text") or text(block, "refusal"):
            yield Text(said)
    elif kind in _REASONING:
        if thought := _reasoning(block):
            yield Reasoning(thought)
    elif kind in _TOOL_CALLS:
        yield _tool_call(block)
    elif kind.endswith(("tool_result", "_call_output")):
        call_id = text(block, "tool_use_id") or text(block, "call_id") or text(block, "tool_call_id")
        yield ToolResultPart(call_id or None, tool_result(get(block, "content") or get(block, "output")))
    elif kind not in _NOT_SAID:
        yield _media(block, kind)


def _kind_of(block: object) -> str:
    if kind := text(block, "type"):
        return kind
    if isinstance(block, dict):
        return str(next(iter(block)))  # Bedrock names a block by its one key.
    return type(block).__name__


def _reasoning(block: object) -> str:
    sections = items(block, "summary") or items(block, "content")
    return (
        text(block, "reasoning")
        or text(block, "thinking")
        or text(block, "reasoning_content", "text")
        or "\n\n".join(filter(None, (text(section, "text") for section in sections)))
    )


def _tool_call(block: object) -> ToolCallPart:
    given = (get(block, name) for name in ("arguments", "args", "input"))
    arguments = next((each for each in given if each is not None), None)
    return ToolCallPart(text(block, "call_id") or text(block, "id") or None, text(block, "name"), arguments)


def _media(block: object, kind: str) -> Media:
    url = text(block, "image_url", "url") or text(block, "image_url") or text(block, "url")
    mime_type = text(block, "mime_type") or text(block, "mimeType") or text(block, "source", "media_type")
    if not mime_type and url.startswith("data:"):
        mime_type = url[5:100].partition(",")[0].partition(";")[0]
    return named_media(mime_type, _MEDIA.get(kind, kind))


def named_media(mime_type: str | None, kind: str = "file") -> Media:
    """Media of the kind that its type shows, or else of `kind`."""
    family = (mime_type or "").partition("/")[0]
    return Media(family if family in ("image", "audio", "video") else kind, mime_type or None)


def tool_result(value: object) -> object:
    """What a tool gave the model, with media named. Anything else is the application's data, and stays."""
    if isinstance(value, list):
        return [_unless_media(item) for item in value]
    return _unless_media(value)


def _unless_media(value: object) -> object:
    # The type alone is not enough: a directory listing also has entries of type `file`.
    if isinstance(value, dict) and text(value, "type") in _MEDIA and not _MEDIA_PAYLOADS.isdisjoint(value):
        return _media(value, value["type"])
    return value


def tool_definitions(tools: object) -> Iterator[ToolDefinition]:
    """The tools that a request offers, in any provider's shape."""
    for tool in items(tools):
        if declarations := items(tool, "function_declarations"):
            yield from tool_definitions(declarations)
            continue
        tool = get(tool, "function") or get(tool, "toolSpec") or get(tool, "custom") or tool
        schema = (
            get(tool, "parameters")
            or get(tool, "parameters_json_schema")
            or get(tool, "input_schema")
            or get(tool, "inputSchema", "json")
        )
        # A provider's own tool, such as web search, has only a type. Its other fields may hold credentials.
        if name := text(tool, "name") or text(tool, "type"):
            yield ToolDefinition(name, text(tool, "description") or None, schema)
