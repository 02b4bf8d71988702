"""Turns the application's values into text for one attribute: copied, masked, and cut to fit.

There are two passes. `Copier` makes plain JSON data in which each string is masked and still whole.
`fit` then shortens the longest strings and lists until the JSON is within the limit. The work is
bounded by that limit, and not by the size of what is given.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, from_json, to_json

from bagtag.context.carriers import FIELD
from bagtag.context.model import RequestContext
from bagtag.tracing import media
from bagtag.tracing.policy import Policy
from bagtag.tracing.records import Media, Reasoning, Text

MAX_BYTES = 16 * 1024
"""The most that one attribute holds."""
CUT = "…[cut]…"

_CUT_BYTES = len(CUT.encode())
_MAX_DEPTH = 16
_LONG = 1024
"""A string counts for at most this much of a `Copier`'s budget, so that what follows it is still seen."""
_SCALARS = (int, float, date, time, timedelta, Decimal, UUID)
_COLLECTIONS = (list, tuple, set, frozenset)


def encode(value: object, policy: Policy, limit: int = MAX_BYTES) -> str | None:
    """Text as it is, and anything else as JSON, within `limit` bytes. Raises `MaskError`."""
    copier = Copier(policy, limit)
    data = copier.copy(value)
    if isinstance(data, str):
        return cut_text(data, limit)
    if copier.size <= limit and len(encoded := dumps(data)) <= limit:
        return encoded.decode()
    return fit(lambda cap: shortened(data, cap), limit)


def parsed(value: object) -> object:
    """The data in JSON text for an object or an array, or else `value` as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return from_json(value)
        except (ValueError, TypeError):
            pass
    return value


class Copier:
    """Copies values as JSON data until its budget is spent. It never runs an iterator or calls `repr`."""

    __slots__ = ("_budget", "_policy", "size")

    def __init__(self, policy: Policy, limit: float) -> None:
        self._policy = policy
        self._budget = 2 * limit
        self.size = 0
        """Roughly the characters of JSON so far, on the low side."""

    def text(self, text: str) -> str:
        text = media.removed_from(text)
        if self._policy.masks:
            text = self._policy.mask(text)
        size = len(text) + 2
        self.size += size
        self._budget -= size if size < _LONG else _LONG
        return text

    def copy(self, value: Any, depth: int = 0) -> Any:
        if type(value) is str:
            return self.text(value)
        self.size += 2
        self._budget -= 4
        if depth < _MAX_DEPTH:
            if type(value) is dict:
                return self._record(value, value, depth + 1)
            if isinstance(value, _COLLECTIONS):
                return self._items(value, depth + 1)
        if isinstance(value, Enum):
            return self.copy(value.value, depth)
        if value is None or isinstance(value, _SCALARS):
            return value
        if isinstance(value, Media):
            return media.as_data(value)
        if isinstance(value, Text | Reasoning):
            return self.copy(value.content, depth)
        if isinstance(value, str | PurePath):
            return self.text(str(value))
        if depth < _MAX_DEPTH and (fields := _fields(value)) is not None:
            return self._record(value, fields, depth + 1)
        return _type_name(value)

    def _record(self, value: object, fields: Mapping[Any, Any], depth: int) -> Any:
        if FIELD in fields:  # A carrier holds the application's clients and keys.
            return _type_name(value)
        found = media.in_block(fields)
        return self._pairs(fields, depth) if found is None else media.as_data(found)

    def _items(self, items: Iterable[Any], depth: int) -> list[Any]:
        copy: list[Any] = []
        for item in items:
            if self._budget <= 0:
                return [*copy, CUT]
            copy.append(self.copy(item, depth))
        return copy

    def _pairs(self, pairs: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        copy: dict[str, Any] = {}
        for key, item in pairs.items():
            if self._budget <= 0:
                return {**copy, CUT: None}
            # Keys can be content too, as in a table by e-mail address.
            name = self.text(key) if type(key) is str else str(self.copy(key, _MAX_DEPTH))
            if name in copy:
                name = f"{name} ({len(copy) + 1})"
            copy[name] = self.copy(item, depth)
        return copy


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a record, or `None` for any other object, and for a context."""
    if isinstance(value, dict):
        return value
    if isinstance(value, BaseModel) and not isinstance(value, RequestContext):
        declared = type(value).model_fields
        return {name: vars(value).get(name) for name, field in declared.items() if not field.exclude}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def dumps(data: object) -> bytes:
    try:
        return to_json(data, inf_nan_mode="strings", fallback=_type_name)
    except (PydanticSerializationError, UnicodeError):
        return to_json(_mended(data), inf_nan_mode="strings", fallback=_type_name)


def _type_name(value: object) -> str:
    return f"<{type(value).__name__}>"


def _mended(data: Any) -> Any:
    """Half of a surrogate pair is legal in a Python string, and cannot be encoded."""
    if isinstance(data, str):
        return data.encode(errors="replace").decode()
    if isinstance(data, list):
        return [_mended(item) for item in data]
    if isinstance(data, dict):
        return {_mended(key): _mended(item) for key, item in data.items()}
    return data


def cut_text(text: str, limit: int) -> str:
    """`text` within `limit` bytes. What is lost is the middle, since a question is often at the end."""
    start = text[: limit + 1].encode(errors="replace")
    if len(start) <= limit:
        return start.decode()
    half = (limit - _CUT_BYTES) // 2
    if half < 1:
        return start[:limit].decode(errors="ignore")
    end = text[-half:].encode(errors="replace")
    return start[:half].decode(errors="ignore") + CUT + end[-half:].decode(errors="ignore")


def shortened(data: Any, cap: int) -> Any:
    """`data` with each string cut to about `cap` characters, and each list and dict in proportion."""
    if isinstance(data, str):
        if len(data) <= cap + len(CUT):
            return data
        half = cap // 2
        return data[:half] + CUT + data[len(data) - half :]
    if isinstance(data, list):
        return [shortened(item, cap) for item in both_ends(data, cap // 8, CUT)]
    if isinstance(data, dict):
        pairs = both_ends(list(data.items()), cap // 4, (CUT, None))
        return {shortened(key, cap): shortened(item, cap) for key, item in pairs}
    return data


def both_ends(items: list[Any], most: int, gap: object) -> list[Any]:
    """The first and last of `items`, `most` in all, with `gap` in place of the rest."""
    if len(items) <= most:
        return items
    return [*items[: most - most // 2], gap, *items[len(items) - most // 2 :]]


def fit(build: Callable[[int], object], limit: int, least: int = 0) -> str | None:
    """The JSON of `build(cap)` for about the largest cap that fits, or `None` if even `least` does not."""
    best = dumps(build(least))
    if len(best) > limit:
        return None
    fits, too_large = least, limit + 1
    while too_large - fits > 1 + fits // 16:
        cap = (fits + too_large) // 2
        encoded = dumps(build(cap))
        if len(encoded) <= limit:
            fits, best = cap, encoded
        else:
            too_large = cap
    return best.decode()
