"""Prompts, replies, tool arguments and results, which are recorded only on request.

The work done here is bounded by the size limit, and not by the size of what is given.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json

from bagtag import runtime
from bagtag.context.carriers import FIELD
from bagtag.context.model import RequestContext

MAX_BYTES = 16 * 1024
"""The most that one attribute holds."""
CUT = "…[cut]"

_MAX_DEPTH = 16
_SCALARS = (int, float, date, time, timedelta, Decimal, UUID)
_COLLECTIONS = (list, tuple, set, frozenset)


def enabled() -> bool:
    return runtime.current.settings.content.capture is True


def encode(value: object) -> str:
    """Text as it is, and anything else as JSON, within `MAX_BYTES`."""
    if isinstance(value, str):
        data = value[: MAX_BYTES + 1].encode(errors="replace")
        if len(data) > MAX_BYTES:
            return data[: MAX_BYTES - len(CUT.encode())].decode(errors="ignore") + CUT
        return data.decode()
    return _json(_bounded(value), MAX_BYTES).decode()


def encode_messages(newest_first: Iterable[dict[str, Any]]) -> str:
    """As many of the newest messages as fit, as a JSON array in their original order.

    Build them with the functions below, which bound whatever came from the application.
    """
    kept: list[bytes] = []
    room = MAX_BYTES - 1
    for message in newest_first:
        encoded = _json(message, MAX_BYTES - 2)
        room -= len(encoded) + 1
        if room < 0:
            break
        kept.append(encoded)
    return (b"[" + b",".join(reversed(kept)) + b"]").decode()


def message(role: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": role, "parts": parts}


def text_part(text: object) -> dict[str, Any]:
    return {"type": "text", "content": _bounded(text)}


def tool_call_part(call_id: object, name: object, arguments: object) -> dict[str, Any]:
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": _bounded(arguments)}


def tool_result_part(call_id: object, response: object) -> dict[str, Any]:
    return {"type": "tool_call_response", "id": call_id, "response": _bounded(response)}


def _bounded(value: Any) -> Any:
    """JSON data, of about `MAX_BYTES` characters at most, that stands for `value`."""
    if type(value) is str and len(value) < MAX_BYTES:
        return value
    return _Cutter(MAX_BYTES).plain(value, 0)


def _json(data: object, limit: int) -> bytes:
    try:
        encoded = to_json(data, inf_nan_mode="strings")
    except PydanticSerializationError:  # Half of a surrogate pair, which the cutter mends.
        encoded = bytes(limit + 1)
    # Characters only approximate bytes, since escapes and other scripts take several.
    characters = limit
    while len(encoded) > limit:
        characters = characters * limit // len(encoded) - 64
        encoded = to_json(_Cutter(characters).plain(data, 0), inf_nan_mode="strings")
    return encoded


class _Cutter:
    """Copies JSON-like data until its characters are spent. It never runs an iterator or calls `repr`."""

    __slots__ = ("_left",)

    def __init__(self, characters: int) -> None:
        self._left = characters

    def plain(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            if len(value) > self._left:
                value = value[: max(self._left, 0)] + CUT
            self._left -= len(value) + 4
            return value if value.isascii() else value.encode(errors="replace").decode()
        self._left -= 4
        if value is None or isinstance(value, _SCALARS):
            return value
        if isinstance(value, Enum):
            return self.plain(value.value, depth)
        if depth < _MAX_DEPTH:
            if isinstance(value, _COLLECTIONS):
                return self._items(value, depth + 1)
            if (fields := _fields(value)) is not None:
                return self._pairs(fields, depth + 1)
        return f"<{type(value).__name__}>"

    def _items(self, items: Iterable[Any], depth: int) -> list[Any]:
        copy: list[Any] = []
        for item in items:
            if self._left <= 0:
                return [*copy, CUT]
            copy.append(self.plain(item, depth))
        return copy

    def _pairs(self, pairs: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        copy: dict[str, Any] = {}
        for key, item in pairs.items():
            if self._left <= 0:
                return {**copy, CUT: None}
            name = self.plain(key if isinstance(key, str) else str(key), depth)
            copy[name] = self.plain(item, depth)
        return copy


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a record, or `None` for any other object, and for a carrier or a context."""
    if isinstance(value, dict):
        fields = value
    elif isinstance(value, BaseModel) and not isinstance(value, RequestContext):
        declared = type(value).model_fields
        fields = {name: value.__dict__.get(name) for name, field in declared.items() if not field.exclude}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        return None
    return None if FIELD in fields else fields
