"""Messages as JSON in the schema of the GenAI conventions, which they follow at any size and limit.

A history that does not fit keeps its system prompt, its latest question and its newest messages, and
a part of the type `cut` says how many were left out. Only the two ends of a history are ever read.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from bagtag.tracing import conventions, json_text, media
from bagtag.tracing.json_text import dumps, shortened
from bagtag.tracing.payloads import Copier
from bagtag.tracing.policy import Policy
from bagtag.tracing.records import (
    Media,
    Message,
    Messages,
    Part,
    Reasoning,
    Text,
    ToolCallPart,
    ToolDefinition,
    ToolResultPart,
)

Data = dict[str, Any]

_SYSTEM_ROLES = ("system", "developer")
_MAX_SYSTEM = 4
"""How many of the first items may count as the system prompt."""
_RECENT = 8
"""How many of the messages after the latest question are shortened rather than left out."""
_SEARCHED = 256
"""How many items back the latest question is looked for."""
_READABLE = 200
"""Recent messages are left out before any text is cut shorter than this."""
_SMALLEST_PART = 16
_EMPTY_MESSAGE = 26
_TEXT_PARTS = (Text, Reasoning)
_CONTENT_FIELDS = ("content", "arguments", "response")


@dataclass(slots=True)
class _Entry:
    """One message that has been copied."""

    index: int
    """The position in the history of the item that it came from."""
    data: Data
    size: int
    rank: int = 0
    """The lowest is left out first."""


_OLDER, _RECENT_RANK, _NEWEST, _SYSTEM, _QUESTION = range(5)


def encode_history(history: Messages, policy: Policy, limit: int) -> str | None:
    """The value of `gen_ai.input.messages`, or `None` if there is nothing to record. Raises `MaskError`."""
    items = history.items() if callable(history.items) else history.items
    entries = _read_system_prompt(history, items, policy, limit)
    first = entries[-1].index + 1 if entries else 0
    entries += _read_newest(history, items, first, policy, limit)
    if not entries:
        return None
    # Reading stops only past the limit, so a history that is within it has been read whole.
    if _size(entries) <= limit:
        encoded = dumps(_data(entries))
        if len(encoded) <= limit:
            return encoded.decode()

    entries = _without_oldest(entries, limit)
    if _size(entries) <= limit:
        encoded = dumps(_with_gaps(entries, len(items)))
        if len(encoded) <= limit:
            return encoded.decode()
    while entries:
        kept = _with_gaps(entries, len(items))
        spare = min(entries, key=_importance)
        least = _READABLE if spare.rank <= _RECENT_RANK else min(_READABLE, limit // 16)
        if (fitted := json_text.fit(partial(_shortened, kept), limit, least)) is not None:
            return fitted
        entries = [entry for entry in entries if entry is not spare]
    return _only_a_cut(limit, {})


def encode_replies(replies: Iterable[Message], policy: Policy, limit: int, *, whole: bool) -> str | None:
    """The value of `gen_ai.output.messages`. `whole` is false if the call failed or was left early."""
    copies = []
    size = 0
    for reply in replies:
        entry = _copy(0, reply, policy, limit)
        entry.data["finish_reason"] = conventions.finish_reason(reply.finish_reason) or _reason(reply, whole)
        copies.append(entry.data)
        size += entry.size
    if not copies:
        return None
    if size <= limit and len(encoded := dumps(copies)) <= limit:
        return encoded.decode()
    fitted = json_text.fit(partial(_shortened, copies), limit)
    return fitted or _only_a_cut(limit, {"role": "assistant", "finish_reason": copies[0]["finish_reason"]})


def encode_tools(tools: Iterable[ToolDefinition], policy: Policy, limit: int) -> str | None:
    """The value of `gen_ai.tool.definitions`. Half a schema would mislead, so each fits or is left out."""
    definitions = [(tool, {"type": "function", "name": str(tool.name)}) for tool in tools]
    if definitions and not policy.masks:
        # They are sent with every request, and are JSON data already, so the usual case is not copied.
        whole = dumps([data | _details(tool) for tool, data in definitions])
        if len(whole) <= limit:
            return whole.decode()
    room = limit - len(dumps([data for _, data in definitions]))
    for field in ("description", "parameters"):
        for tool, data in definitions:
            value = getattr(tool, field)
            if value and room > 0:
                copy = Copier(policy, limit).copy(value)
                size = len(dumps(copy)) + len(field) + 4
                if size <= room:
                    data[field] = copy
                    room -= size
    copies = [data for _, data in definitions]
    if room < 0:
        return json_text.fit(lambda count: copies[:count], limit)
    return dumps(copies).decode() if copies else None


def _details(tool: ToolDefinition) -> Data:
    fields = {"description": tool.description, "parameters": tool.parameters}
    return {name: value for name, value in fields.items() if value}


def _reason(reply: Message, whole: bool) -> str:
    """The schema wants a finish reason on each reply, and not every library gives one."""
    if not whole:
        return "error"
    return "tool_call" if ToolCallPart in map(type, reply.parts) else "stop"


def _read_system_prompt(history: Messages, items: Sequence[Any], policy: Policy, limit: int) -> list[_Entry]:
    entries = []
    instructions = history.instructions() if history.instructions else None
    if instructions:
        entries.append(_copy(-1, Message("system", [Text(instructions)]), policy, limit, _SYSTEM))
    for index in range(min(len(items), _MAX_SYSTEM)):
        messages = list(history.read(items[index]))
        if not messages or any(message.role not in _SYSTEM_ROLES for message in messages):
            break
        entries += [_copy(index, message, policy, limit, _SYSTEM) for message in messages]
    return entries


def _read_newest(
    history: Messages, items: Sequence[Any], first: int, policy: Policy, limit: int
) -> list[_Entry]:
    """As many of the newest messages as may fit, and the latest question, oldest first."""
    entries: list[_Entry] = []
    size = 0
    has_question = False
    unread = False
    for index, message in _newest_first(history, items, first):
        if not has_question and _is_question(message):
            rank = _QUESTION
            has_question = True
        elif index == first and message.role in _SYSTEM_ROLES:
            rank = _SYSTEM
        elif not entries:
            rank = _NEWEST
        elif not has_question and len(entries) < _RECENT:
            rank = _RECENT_RANK
        elif size <= limit:
            rank = _OLDER
        elif has_question or index < len(items) - _SEARCHED:
            unread = index > first or entries[-1].index > first
            break
        else:
            continue
        entries.append(_copy(index, message, policy, limit, rank))
        # A long message that must stay will be cut, and leaves room for short ones before it.
        size += entries[-1].size if rank == _OLDER else min(entries[-1].size, limit // 4)

    # The first item may hold the system prompt beside a question, and that question may be the only one.
    if unread:
        for message in reversed(list(history.read(items[first]))):
            if message.role in _SYSTEM_ROLES:
                entries.append(_copy(first, message, policy, limit, _SYSTEM))
            elif not has_question and _is_question(message):
                entries.append(_copy(first, message, policy, limit, _QUESTION))
    entries.reverse()
    return entries


def _newest_first(history: Messages, items: Sequence[Any], first: int) -> Iterator[tuple[int, Message]]:
    for index in reversed(range(first, len(items))):
        for message in reversed(list(history.read(items[index]))):
            yield index, message


def _is_question(message: Message) -> bool:
    """Some providers send a tool's result as the user's message."""
    return message.role == "user" and ToolResultPart not in map(type, message.parts)


def _copy(index: int, message: Message, policy: Policy, limit: int, rank: int = _OLDER) -> _Entry:
    copier = Copier(policy, limit)
    given = message.parts
    if len(given) > 2:
        given = json_text.both_ends(list(given), max(2, limit // _SMALLEST_PART), Media("cut"))
    parts = []
    for part in given:
        parts.append(_copy_part(part, copier))
    size = copier.size + _SMALLEST_PART * len(parts) + _EMPTY_MESSAGE
    return _Entry(index, {"role": str(message.role), "parts": parts}, size, rank)


def _copy_part(part: Part, copier: Copier) -> Data:
    if isinstance(part, _TEXT_PARTS):
        content = part.content
        content = copier.text(content) if type(content) is str else _as_text(copier.copy(content))
        return {"type": "text" if type(part) is Text else "reasoning", "content": content}
    if isinstance(part, ToolCallPart):
        arguments = copier.copy(json_text.parsed(part.arguments))
        name = conventions.text(part.name) or ""
        return {"type": "tool_call", "id": conventions.text(part.id), "name": name, "arguments": arguments}
    if isinstance(part, ToolResultPart):
        response = copier.copy(part.response)
        return {"type": "tool_call_response", "id": conventions.text(part.id), "response": response}
    if isinstance(part, Media):
        return media.as_data(part)
    return {"type": type(part).__name__}


def _as_text(data: object) -> str:
    if isinstance(data, str):
        return data
    return "" if data is None else dumps(data).decode()


def _size(entries: Iterable[_Entry]) -> int:
    return sum(map(attrgetter("size"), entries))


def _data(entries: Iterable[_Entry]) -> list[Data]:
    return list(map(attrgetter("data"), entries))


def _importance(entry: _Entry) -> tuple[int, int]:
    """Of several system messages the first matters most, and of any others the last."""
    return entry.rank, -entry.index if entry.rank == _SYSTEM else entry.index


def _without_oldest(entries: list[_Entry], limit: int) -> list[_Entry]:
    """Leave out the older messages that do not fit whole. They always get a quarter of the room."""
    needed = [entry for entry in entries if entry.rank != _OLDER]
    if _size(needed) > limit:
        room = limit // 4
    else:
        gaps = 3 * len(dumps(_gap(10**6)))
        room = max(limit - gaps - len(dumps(_data(needed))), limit // 4)
    # Reading stopped near the limit, so most of them usually fit, and only the rest are measured singly.
    older: deque[_Entry] = deque()
    estimate = 0
    for entry in reversed(entries):
        if entry.rank == _OLDER:
            estimate += entry.size
            if estimate > room:
                break
            older.appendleft(entry)
    size = len(dumps(_data(older))) - 1
    while older and size > room:
        size -= len(dumps(older.popleft().data)) + 1
    kept = set(map(id, older))
    return [entry for entry in entries if entry.rank != _OLDER or id(entry) in kept]


def _with_gaps(entries: list[_Entry], count: int) -> list[Data]:
    messages = []
    previous = -1
    for entry in entries:
        if entry.index > previous + 1:
            messages.append(_gap(entry.index - previous - 1))
        messages.append(entry.data)
        previous = entry.index
    if count > previous + 1:
        messages.append(_gap(count - previous - 1))
    return messages


def _gap(count: int) -> Data:
    return {"role": "system", "parts": [{"type": "cut", "messages": count}]}


def _shortened(messages: list[Data], cap: int) -> list[Data]:
    """Only content is cut, so each part keeps the fields that its type requires."""
    copies = []
    for message in messages:
        parts = []
        for part in json_text.both_ends(message["parts"], max(2, cap // _SMALLEST_PART), {"type": "cut"}):
            parts.append(
                part | {name: shortened(part[name], cap) for name in _CONTENT_FIELDS if name in part}
            )
        copies.append(message | {"parts": parts})
    return copies


def _only_a_cut(limit: int, fields: Data) -> str | None:
    encoded = dumps([{"role": "system", "parts": [{"type": "cut"}], **fields}])
    return encoded.decode() if len(encoded) <= limit else None
