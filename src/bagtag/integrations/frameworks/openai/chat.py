"""Reads chat completions and text completions, as JSON data or as the client's objects."""

from collections.abc import Iterator, Mapping
from typing import Any

from bagtag.integrations.frameworks.model_apis import blocks
from bagtag.integrations.frameworks.model_apis.fields import (
    count,
    error_type,
    fields_of,
    finish_reason,
    get,
    items,
    text,
)
from bagtag.integrations.frameworks.openai.usage import read_usage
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
    ToolResultPart,
)

_TEXT_FIELDS = ("content", "refusal", "reasoning_content", "reasoning")


def read_request(body: Mapping[str, Any]) -> ModelRequest:
    return ModelRequest(
        text(body, "model"),
        parameters=body,
        messages=Messages(items(body, "messages"), read_message),
        tools=lambda: blocks.tool_definitions(body.get("tools") or body.get("functions")),
    )


def read_text_request(body: Mapping[str, Any]) -> ModelRequest:
    prompts = items(body, "prompt") or [body.get("prompt")]
    return ModelRequest(
        text(body, "model"),
        operation="text_completion",
        parameters=body,
        messages=Messages(prompts, _read_prompt),
    )


def _read_prompt(prompt: object) -> Iterator[Message]:
    if isinstance(prompt, str):  # It can also be token ids.
        yield Message("user", [Text(prompt)])


def read_message(message: object) -> Iterator[Message]:
    role = text(message, "role")
    if role in ("tool", "function"):
        result = blocks.tool_result(get(message, "content"))
        yield Message("tool", [ToolResultPart(get(message, "tool_call_id"), result)])
    else:
        yield Message("system" if role == "developer" else role, _parts(message))


def _parts(message: object) -> list[Part]:
    parts: list[Part] = []
    # Servers that copy the API have two names for reasoning.
    if thought := text(message, "reasoning_content") or text(message, "reasoning"):
        parts.append(Reasoning(thought))
    parts += blocks.parts(get(message, "content") or get(message, "refusal"))
    if get(message, "audio"):
        parts.append(Media("audio"))
    for call in items(message, "tool_calls"):
        function = get(call, "function") or get(call, "custom")
        arguments = get(function, "arguments") or get(function, "input")
        parts.append(ToolCallPart(get(call, "id"), text(function, "name"), arguments))
    if function := get(message, "function_call"):
        parts.append(ToolCallPart(None, text(function, "name"), get(function, "arguments")))
    return parts


def read_response(completion: object) -> ModelResponse:
    fields = fields_of(completion)
    choices = items(fields.get("choices"))
    reasons = []
    for choice in map(fields_of, choices):
        calls_tools = bool(fields_of(choice.get("message")).get("tool_calls"))
        reasons.append(finish_reason(choice.get("finish_reason"), calls_tools=calls_tools))

    def messages() -> Iterator[Message]:
        for choice, reason in zip(choices, reasons, strict=True):
            message = get(choice, "message") or {"content": get(choice, "text")}
            yield Message("assistant", _parts(message), reason)

    return ModelResponse(
        model=fields.get("model"),
        id=fields.get("id"),
        finish_reasons=reasons,
        usage=read_usage(fields.get("usage")),
        service_tier=fields.get("service_tier"),
        error=error_type(completion),
        messages=messages,
    )


class _Choice:
    """One choice of a stream, in pieces."""

    def __init__(self) -> None:
        self.finish_reason: object = None
        self._texts: dict[str, list[str]] = {}
        self._calls: list[dict[str, Any]] = []
        self._call_at: dict[int | None, dict[str, Any]] = {}
        self._has_audio = False

    def add(self, delta: dict[str, Any]) -> bool:
        holds_something = False
        for name, piece in delta.items():
            if not piece:
                continue
            if name in _TEXT_FIELDS and isinstance(piece, str):
                self._texts.setdefault(name, []).append(piece)
            elif name == "tool_calls":
                for call in items(piece):
                    self._add_call(call)
            elif name == "function_call":
                self._add_call({"function": piece})
            elif name == "audio":
                self._has_audio = True
            else:
                continue
            holds_something = True
        return holds_something

    def _add_call(self, piece: object) -> None:
        index, call_id = count(piece, "index"), text(piece, "id") or None
        call = self._call_at.get(index)
        # Some servers give every call the same index, or none, and only the id shows a new one.
        if call is None or (call_id and call["id"] and call_id != call["id"]):
            call = self._call_at[index] = {"id": None, "name": "", "arguments": []}
            self._calls.append(call)
        function = get(piece, "function") or get(piece, "custom")
        call["id"] = call["id"] or call_id
        call["name"] = call["name"] or text(function, "name")
        call["arguments"].append(text(function, "arguments") or text(function, "input"))

    def whole(self) -> dict[str, Any]:
        message: dict[str, Any] = {name: "".join(pieces) for name, pieces in self._texts.items()}
        message["audio"] = self._has_audio
        message["tool_calls"] = [
            {"id": call["id"], "function": {"name": call["name"], "arguments": "".join(call["arguments"])}}
            for call in self._calls
        ]
        return {"message": message, "finish_reason": self.finish_reason}


class ChunkJoiner:
    """Makes a stream's chunks into the completion that the server meant."""

    def __init__(self) -> None:
        self._completion: dict[str, Any] = {}
        self._choices: dict[int, _Choice] = {}

    def add(self, event: dict[str, Any]) -> bool:
        # The latest value wins: usage is a total even where a server sends it with every chunk.
        for name in ("id", "model", "service_tier", "usage", "error"):
            if value := event.get(name):
                self._completion[name] = value
        holds_something = False
        for piece in items(event, "choices"):
            index = count(piece, "index") or 0
            if index not in self._choices:
                self._choices[index] = _Choice()
            choice = self._choices[index]
            delta = get(piece, "delta")
            if choice.add(delta if isinstance(delta, dict) else {"content": get(piece, "text")}):
                holds_something = True
            choice.finish_reason = get(piece, "finish_reason") or choice.finish_reason
        return holds_something

    def whole(self) -> dict[str, Any]:
        return self._completion | {
            "choices": [self._choices[index].whole() for index in sorted(self._choices)]
        }
