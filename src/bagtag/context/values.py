"""Turns field values, as people pass them, into the one form that a context holds."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, NoReturn
from uuid import UUID

from pydantic_core import from_json, to_json

MAX_ID_LENGTH = 200
MAX_TAGS = 100
MAX_METADATA_BYTES = 64 * 1024


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("metadata is read-only; add to it with bagtag.request(metadata={...})")


class Metadata(dict[str, Any]):
    """A read-only dict: many requests may share one context's metadata."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Metadata, (dict(self),)


class MetadataList(list[Any]):
    """A read-only list within metadata."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return MetadataList, (list(self),)


NO_METADATA = Metadata()


def clean_id(value: object) -> str | None:
    if type(value) is not str:
        if value is None:
            return None
        if isinstance(value, Enum):
            value = value.value
        if isinstance(value, bool) or not isinstance(value, str | int | UUID):
            raise ValueError(f"must be a string, an integer or a UUID, not {type(value).__name__}")
    text = str(value).strip()
    if len(text) > MAX_ID_LENGTH:
        raise ValueError(f"is {len(text)} characters long; the limit is {MAX_ID_LENGTH}")
    text.encode()  # A lone surrogate raises a ValueError here, rather than in an exporter.
    return text or None


def usable_id(value: object) -> str | None:
    """An id from a framework or a peer: what `clean_id` would refuse counts as missing."""
    try:
        return clean_id(value)
    except ValueError:
        return None


def clean_tags(value: object, *, limited: bool = True) -> tuple[str, ...]:
    items: Any = value
    if type(value) is not list and (
        isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    ):
        items = (value,)
    tags = tuple(dict.fromkeys(filter(None, map(clean_id, items))))
    if limited and len(tags) > MAX_TAGS:
        raise ValueError(f"has {len(tags)} tags; the limit is {MAX_TAGS}")
    return tuple(sorted(tags)) if isinstance(value, (set, frozenset)) else tags


def clean_metadata(value: object, *, limited: bool = True) -> Metadata:
    if value is None:
        return NO_METADATA
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a mapping, not {type(value).__name__}")
    encoded = to_json(dict(value), inf_nan_mode="strings")
    if limited and len(encoded) > MAX_METADATA_BYTES:
        raise ValueError(f"is {len(encoded)} bytes as JSON; the limit is {MAX_METADATA_BYTES}")
    return Metadata({key: _read_only(item) for key, item in from_json(encoded).items()})


def _read_only(value: Any) -> Any:
    if type(value) is dict:
        return Metadata({key: _read_only(item) for key, item in value.items()})
    if type(value) is list:
        return MetadataList(map(_read_only, value))
    return value


ID_FIELDS = (
    "request_id",
    "agent_id",
    "thread_id",
    "framework",
    "user_id",
    "session_id",
    "parent_id",
    "call_id",
)
CLEANERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(ID_FIELDS, clean_id),
    "tags": clean_tags,
    "metadata": clean_metadata,
}
