"""Attributes as OTLP's protobuf. They are most of a span, and most of them repeat."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

_MAX_ENTRIES = 4096
_MAX_BYTES_EACH = 256
_CONTENT = re.compile("input|output|message|argument|result|prompt|completion|content|query|instruction")


class AttributeCache(dict[tuple[str, Any, type], bytes]):
    """For each attribute that has been seen lately, the bytes of a span that has only that attribute.

    The value's type is part of the key, since `1`, `True` and `1.0` are equal.
    """

    def encode(self, attributes: Mapping[str, Any]) -> bytes:
        """The bytes of a span that has only these attributes."""
        values = attributes.values()
        try:
            # `map` and `zip` keep this loop out of Python, which halves the cost of a span.
            return b"".join(map(self.__getitem__, zip(attributes, values, map(type, values), strict=False)))
        except TypeError:  # A dict or a list cannot be a key.
            return b"".join(map(_serialized, attributes, values))

    def __missing__(self, key: tuple[str, Any, type]) -> bytes:
        name, value, kind = key
        if kind is str and len(value) <= _MAX_BYTES_EACH and value.isascii():
            data: bytes = _before_text(name, len(value)) + value.encode()
        else:
            data = _serialized(name, value)
        if len(data) <= _MAX_BYTES_EACH and _may_keep(name, value):
            if len(self) >= _MAX_ENTRIES:
                self.clear()
            self[key] = data
        return data


def _may_keep(name: str, value: object) -> bool:
    if isinstance(value, str):
        return not _may_be_content(name)
    if isinstance(value, tuple):  # `(1,)` is equal to `(True,)`, and of the same type.
        return not _may_be_content(name) and all(type(item) is str for item in value)
    if isinstance(value, float):
        return value != 0  # `0.0` is equal to `-0.0`.
    return isinstance(value, int)


@lru_cache(maxsize=_MAX_ENTRIES)
def _may_be_content(name: str) -> bool:
    """Prompts and replies seldom repeat, and must not stay in memory once they have been sent."""
    return _CONTENT.search(name) is not None


@lru_cache(maxsize=_MAX_ENTRIES)
def _before_text(name: str, length: int) -> bytes:
    """A text attribute ends with its text, and the rest is the same for all of one length, such as ids."""
    return _serialized(name, "x" * length).removesuffix(b"x" * length)


def _serialized(name: str, value: object) -> bytes:
    message = Span()
    _set_value(message.attributes.add(key=valid_text(name)).value, value)
    return message.SerializeToString()


def add_attributes(pairs: Any, attributes: Mapping[str, object] | None) -> None:
    for name, value in (attributes or {}).items():
        _set_value(pairs.add(key=valid_text(name)).value, value)


def _set_value(message: AnyValue, value: object) -> None:
    if isinstance(value, str):
        message.string_value = valid_text(value)
    elif isinstance(value, bool):
        message.bool_value = value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        message.int_value = value
    elif isinstance(value, float):
        message.double_value = value
    elif isinstance(value, bytes):
        message.bytes_value = value
    elif value is None:
        message.SetInParent()
    elif isinstance(value, tuple | Sequence):
        message.array_value.SetInParent()
        for item in value:
            _set_value(message.array_value.values.add(), item)
    elif isinstance(value, Mapping):
        message.kvlist_value.SetInParent()
        add_attributes(message.kvlist_value.values, value)
    else:
        message.string_value = valid_text(value)


def valid_text(value: object) -> str:
    """`value` as text that UTF-8 can hold. A lone surrogate, as in an odd file name, becomes an escape."""
    text = value if isinstance(value, str) else str(value)
    if text.isascii():
        return text
    return text.encode(errors="backslashreplace").decode()
