"""LangChain's messages, and a run's input and output, in the conventions' terms."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import add
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages

from bagtag.integrations.frameworks.model_apis import blocks
from bagtag.integrations.frameworks.model_apis.fields import text
from bagtag.tracing.records import Message, Messages, Part, Reasoning, ToolCallPart, ToolResultPart

_ROLES = {"human": "user", "ai": "assistant", "developer": "system", "function": "tool"}
_SPEAKERS = frozenset({*_ROLES, *_ROLES.values()})


def read_message(given: object) -> list[Message]:
    """A message, or anything that LangChain takes for one: text, a pair or a dict."""
    message = _as_message(given)
    if message is None:
        return []
    if isinstance(message, ToolMessage):
        return [Message("tool", [ToolResultPart(message.tool_call_id, blocks.tool_result(message.content))])]
    if message.type == "remove":
        return []
    return [Message(_role(message), parts_of(message))]


def _as_message(given: Any) -> BaseMessage | None:
    if isinstance(given, BaseMessage):
        return given
    try:
        return convert_to_messages([given])[0]
    except Exception:  # It raises many kinds, and the framework tells the application itself.
        return None


def _role(message: BaseMessage) -> str:
    role: str = message.__dict__.get("role") or message.type.removesuffix("MessageChunk").lower()
    return _ROLES.get(role, role)


def parts_of(message: BaseMessage) -> list[Part]:
    fields = message.__dict__
    extra = fields["additional_kwargs"]
    parts = blocks.parts(fields["content"] or extra.get("refusal") or "")
    if extra and not any(isinstance(part, Reasoning) for part in parts):
        if thought := text(extra, "reasoning_content"):
            parts.insert(0, Reasoning(thought))
        elif isinstance(extra.get("reasoning"), dict):
            parts[:0] = blocks.parts([extra["reasoning"]])

    # A stream's chunks have the arguments as the model wrote them, where LangChain would mend broken JSON.
    calls = fields.get("tool_call_chunks")
    if not calls:
        calls = [*(fields.get("tool_calls") or ()), *(fields.get("invalid_tool_calls") or ())]
    if calls and parts:
        # Most providers leave each call in the content as well.
        ids = {call.get("id") for call in calls}
        parts = [part for part in parts if not (isinstance(part, ToolCallPart) and part.id in ids)]
    for call in calls:
        parts.append(ToolCallPart(call.get("id"), call.get("name") or "", call.get("args")))
    return parts


def joined(chunks: Sequence[Any]) -> Any:
    """A stream's chunks as one value. Chunks that cannot be added up each replace the one before."""
    if len(chunks) <= 1:
        return chunks[0] if chunks else None
    if all(isinstance(chunk, str) for chunk in chunks):
        return "".join(chunks)
    if all(map(_is_only_text, chunks)):  # This is far cheaper than LangChain's own merge.
        return type(chunks[0])(content="".join([chunk.content for chunk in chunks]))
    try:
        if chunks[0].__class__.__name__ == "AIMessageChunk":
            return chunks[0] + list(chunks[1:])
        return chunks[-1] if isinstance(chunks[0], (list, int, float)) else reduce(add, chunks)
    except TypeError:
        return chunks[-1]


def _is_only_text(chunk: Any) -> bool:
    return (
        chunk.__class__.__name__ == "AIMessageChunk"
        and type(chunk.content) is str
        and not chunk.tool_call_chunks
        and not chunk.additional_kwargs
    )


def new_messages(history: object) -> Messages:
    return Messages(partial(after_the_last_reply, history), read_message)


def after_the_last_reply(history: object) -> list[BaseMessage]:
    """Many callers send the whole conversation each time."""
    given = history if isinstance(history, list) else [history]
    new: list[BaseMessage] = []
    for message in filter(None, map(_as_message, reversed(given))):
        if _role(message) == "assistant":
            break
        new.append(message)
    return new[::-1]


def last_reply(history: object) -> Messages:
    def unless_it_is_the_question() -> Sequence[Any]:
        last = _as_message(history[-1]) if isinstance(history, list) and history else None
        return [last] if last is not None and _role(last) in ("assistant", "tool") else []

    return Messages(unless_it_is_the_question, read_message)


def holds_messages(value: object) -> bool:
    """Whether `value` is a message, or a list that ends with one in any of LangChain's forms."""
    if not isinstance(value, list) or not value:
        return isinstance(value, BaseMessage)
    last = value[-1]
    if isinstance(last, tuple) and len(last) == 2:
        last = {"role": last[0]}
    return isinstance(last, BaseMessage) or (isinstance(last, dict) and text(last, "role") in _SPEAKERS)
