"""Turns the application's values into text for one attribute: copied, masked, and cut to fit.

There are two passes. `Copier` makes plain JSON data in which each string is masked and still whole.
`json_text.fit` then shortens the longest strings and lists until the JSON is within the limit. The work is
bounded by that limit, and not by the size of what is given.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from bagtag.context.carriers import FIELD
from bagtag.context.model import RequestContext
from bagtag.tracing import media
from bagtag.tracing.json_text import CUT, cut_text, dumps, fit, placeholder, shortened
from bagtag.tracing.policy import Policy
from bagtag.tracing.records import Media, Reasoning, Text

MAX_BYTES = 16 * 1024
"""The most that one attribute holds."""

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
        return placeholder(value)

    def _record(self, value: object, fields: Mapping[Any, Any], depth: int) -> Any:
        if FIELD in fields:  # A carrier holds the application's clients and keys.
            return placeholder(value)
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
