"""Scratch space that the agents of one user's session share."""

import sys
import threading
from collections import deque
from functools import lru_cache
from typing import Any, TypeVar, overload
from weakref import WeakValueDictionary

from cachetools import TTLCache
from pydantic import TypeAdapter

from bagtag.context.model import Provenance, RequestContext, locals_of, provenance_of, tenant_of

T = TypeVar("T")

MAX_STORE_BYTES = 16 * 2**20
MAX_TOTAL_BYTES = 128 * 2**20
MAX_SESSIONS = 2048
IDLE_SECONDS = 3600


class Store:
    """Values by key, in memory and never exported. Safe to use from any thread."""

    def __init__(self, session: object = None) -> None:
        self._session = session
        self._items: dict[str, tuple[Any, int]] = {}
        self._bytes = 0

    def set(self, key: str, value: Any) -> None:
        """Keep `value` itself, not a copy. Past the size limit, raises `ValueError` and changes nothing."""
        size = _size_of((key, value))
        with _lock:
            total = self._bytes + size - self._items.get(key, (None, 0))[1]
            if total > MAX_STORE_BYTES:
                raise ValueError(
                    f"Cannot store {key!r}: a store holds at most {MAX_STORE_BYTES // 2**20} MiB"
                )
            self._items[key], self._bytes = (value, size), total
            self._touch()

    @overload
    def get(self, key: str, type: type[T]) -> T | None: ...
    @overload
    def get(self, key: str, type: Any = None) -> Any: ...
    def get(self, key: str, type: Any = None) -> Any:
        """The value, or `None` if there is none. With `type`, pydantic validates it as that type."""
        with _lock:
            item = self._items.get(key)
            self._touch()
        if item is None:
            return None
        return item[0] if type is None else _adapter(type).validate_python(item[0])

    def contains(self, key: str) -> bool:
        return key in self._items

    __contains__ = contains

    def remove(self, key: str) -> None:
        with _lock:
            self._bytes -= self._items.pop(key, (None, 0))[1]
            self._touch()

    def clear(self) -> None:
        with _lock:
            self._items.clear()
            self._bytes = 0
            self._touch()

    def _touch(self) -> None:
        if self._items and self._session is not None:
            _recent[self._session] = self
        else:
            _recent.pop(self._session, None)


_lock = threading.RLock()
# `_recent` keeps stores alive between requests. One that it drops lives on while a request is using it.
_sessions: WeakValueDictionary[object, Store] = WeakValueDictionary()
_recent: TTLCache[object, Store] = TTLCache(
    MAX_TOTAL_BYTES, IDLE_SECONDS, getsizeof=lambda store: max(store._bytes, MAX_TOTAL_BYTES // MAX_SESSIONS)
)


def store_of(context: RequestContext) -> Store:
    if not context:
        raise LookupError("There is no store outside a request; use it in a run or in bagtag.request()")
    anyone_could_ask = context.user_id is None and provenance_of(context) & Provenance.SESSION_FROM_CALLER
    shared = context.session_id is not None and not anyone_could_ask
    session = (tenant_of(context), context.user_id, context.session_id) if shared else None
    held = locals_of(context).stores
    with _lock:
        if session not in held:
            held[session] = _sessions.setdefault(session, Store(session)) if shared else Store()
        return held[session]


@lru_cache(maxsize=256)
def _adapter(type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(type)


def _size_of(value: object) -> int:
    """Roughly the memory that `value` holds through containers, dataclasses and pydantic models."""
    size, seen, pending = 0, set(), [value]
    while pending and size <= MAX_STORE_BYTES:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        size += sys.getsizeof(item)
        if isinstance(item, str | int | float):
            continue
        if isinstance(item, dict):
            pending += (*item, *item.values())
        elif isinstance(item, list | tuple | set | frozenset | deque):
            pending += item
        else:
            fields = getattr(type(item), "__pydantic_fields__", None) or getattr(
                type(item), "__dataclass_fields__", ()
            )
            pending += (getattr(item, name, None) for name in fields)
    return size
