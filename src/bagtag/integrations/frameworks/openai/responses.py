"""Reads the Responses API, as JSON data or as the client's objects."""

from collections.abc import Iterator, Mapping
from typing import Any

from bagtag.integrations.frameworks.model_apis import blocks
from bagtag.integrations.frameworks.model_apis.fields import count, error_type, fields_of, get, items, text
from bagtag.integrations.frameworks.openai.usage import read_usage
from bagtag.tracing.records import Message, Messages, ModelRequest, ModelResponse, ToolResultPart

_CALLS_FOR_THE_APPLICATION = frozenset(
    {
        "function_call",
        "custom_tool_call",
        "computer_call",
        "local_shell_call",
        "shell_call",
        "apply_patch_call",
    }
)
_FIELD_OF_DELTA = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "content",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.function_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
}


def read_request(body: Mapping[str, Any]) -> ModelRequest:
    return ModelRequest(
        text(body, "model"),
        parameters=body,
        messages=read_input(body.get("input"), text(body, "instructions")),
        tools=lambda: blocks.tool_definitions(body.get("tools")),
    )


def read_input(given: object, instructions: str | None = None) -> Messages:
    """A request's `input`, which is text or a list of items."""
    history = [{"role": "user", "content": given}] if isinstance(given, str) else items(given)
    return Messages(history, read_item, lambda: instructions or None)


def read_item(item: object) -> Iterator[Message]:
    if role := text(item, "role"):
        yield Message("system" if role == "developer" else role, blocks.parts(get(item, "content")))
    elif parts := blocks.parts([item]):
        yield Message("tool" if isinstance(parts[0], ToolResultPart) else "assistant", parts)


def read_response(response: object) -> ModelResponse:
    fields, reason = fields_of(response), _finish_reason(response)

    def messages() -> Iterator[Message]:
        said = [message for item in items(response, "output") for message in read_item(item)]
        yield Message("assistant", [part for message in said for part in message.parts], reason)

    return ModelResponse(
        model=fields.get("model"),
        id=fields.get("id"),
        finish_reasons=[reason],
        usage=read_usage(fields.get("usage")),
        service_tier=fields.get("service_tier"),
        error=error_type(response),
        messages=messages,
    )


def _finish_reason(response: object) -> str | None:
    """This API has a status in place of a finish reason."""
    status = text(response, "status")
    if status == "failed":
        return "error"
    if status == "incomplete":
        reason = text(response, "incomplete_details", "reason")
        return "length" if reason in ("", "max_output_tokens") else reason
    if status != "completed":
        return None
    if any(text(item, "type") in _CALLS_FOR_THE_APPLICATION for item in items(response, "output")):
        return "tool_call"
    return "stop"


class EventJoiner:
    """Makes a stream's events into its response. The last event has it whole, unless the stream broke off."""

    def __init__(self) -> None:
        self._response: dict[str, Any] = {}
        self._items: dict[int | None, dict[str, Any]] = {}
        self._deltas: dict[tuple[int | None, str], list[str]] = {}

    def add(self, event: dict[str, Any]) -> bool:
        kind, index = text(event, "type"), count(event, "output_index")
        if field := _FIELD_OF_DELTA.get(kind):
            self._deltas.setdefault((index, field), []).append(text(event, "delta"))
        elif isinstance(event.get("item"), dict):
            self._items[index] = event["item"]
        elif isinstance(event.get("response"), dict):
            self._response = event["response"]
        elif kind == "error" or event.get("error"):
            self._response["error"] = event.get("error") or event
        return bool(event.get("delta") or get(event, "item", "name"))

    def whole(self) -> dict[str, Any]:
        if self._response.get("output"):
            return self._response
        for (index, field), pieces in self._deltas.items():
            item = self._items.setdefault(index, {"role": "assistant"})
            item[field] = "".join(pieces)
        return self._response | {"output": list(self._items.values())}
