"""Scratch space that the agents of one user's session, or of one request, share."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self, TypeVar, overload
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from cachetools import TTLCache
from pydantic import TypeAdapter

from bagtag.compat.forks import new_lock

T = TypeVar("T")

MAX_STORE_BYTES = 16 * 2**20
MAX_TOTAL_BYTES = 128 * 2**20
MAX_SESSIONS = 2048
IDLE_SECONDS = 3600

_lock = new_lock()


class Store:
    """Values by key, in memory and never exported. Safe to use from any thread.

    Example:
        >>> with bagtag.request(user_id="u-1", session_id="s-1") as context:
        ...     context.store.set("scores", [1, 2])
    """

    def __init__(self, cache: StoreCache, key: Hashable) -> None:
        self._cache = ref(cache)
        self._items: dict[str, tuple[Any, int]] = {}
        self.key = key
        self.size = 0
        """Roughly the bytes that the values held when they were set."""

    def set(self, key: str, value: Any) -> None:
        """Keep `value` itself, not a copy. Past the size limit, raises `ValueError` and changes nothing."""
        size = _size_of((key, value))
        with _lock:
            total = self.size + size - self._items.get(key, (None, 0))[1]
            if total > MAX_STORE_BYTES:
                raise ValueError(
                    f"Cannot store {key!r}: a store holds at most {MAX_STORE_BYTES // 2**20} MiB"
                )
            self._items[key] = (value, size)
            self.size = total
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
        if type is None:
            return item[0]
        return _adapter(type).validate_python(item[0])

    def contains(self, key: str) -> bool:
        """Whether `key` has a value, even if that is `None`."""
        return key in self._items

    __contains__ = contains

    def remove(self, key: str) -> None:
        """Forget `key`, if it is there."""
        with _lock:
            self.size -= self._items.pop(key, (None, 0))[1]
            self._touch()

    def clear(self) -> None:
        """Forget every key."""
        with _lock:
            self._items.clear()
            self.size = 0
            self._touch()

    def copy_from(self, other: Store) -> None:
        """Set what `other` holds, as far as it fits."""
        with _lock:
            for key, (value, _) in list(other._items.items()):
                with suppress(ValueError):
                    self.set(key, value)

    def _touch(self) -> None:
        cache = self._cache()
        if cache is not None:
            cache.note_use(self)


class StoreCache:
    """Stores by key, within the limits. One that is dropped lives on while somebody still holds it."""

    def __init__(self) -> None:
        self.alive: WeakValueDictionary[Hashable, Store] = WeakValueDictionary()
        self.recent: TTLCache[Hashable, Store] = TTLCache(MAX_TOTAL_BYTES, IDLE_SECONDS, getsizeof=_weight)

    def get(self, key: Hashable) -> Store:
        store = self.alive.get(key)
        if store is None:
            store = self.alive[key] = Store(self, key)
        return store

    def note_use(self, store: Store) -> None:
        if store.size:
            self.recent[store.key] = store
        else:
            self.recent.pop(store.key, None)

    def rename(self, store: Store, key: Hashable) -> None:
        self.recent.pop(store.key, None)
        del self.alive[store.key]
        store.key = key
        self.alive[key] = store
        self.note_use(store)


def _weight(store: Store) -> int:
    # A small store counts as a fixed share of the bytes, so that one limit serves for their number too.
    return max(store.size, MAX_TOTAL_BYTES // MAX_SESSIONS)


sessions = StoreCache()
"""Contexts work without `setup()`, so these belong to the process."""


Owner = tuple[str | None, str | None]
"""The tenant and the user whose a store is."""


def _adds_to(owner: Owner, earlier: Owner) -> bool:
    """Whether `owner` says more than `earlier` does, and contradicts none of it."""
    return owner != earlier and earlier[0] in (None, owner[0]) and earlier[1] in (None, owner[1])


class RequestStores:
    """The stores of one request, which may serve several users. A pickle of it is empty."""

    owner: Owner = (None, None)
    """The first tenant and user that the request turned out to be for."""
    _private: StoreCache | None = None
    _first: Store
    _held: WeakKeyDictionary[object, Store]

    def get(self, holder: object, owner: Owner, session: str | None) -> Store:
        """The store for that owner and session. It is not dropped while `holder` is alive."""
        with _lock:
            is_first = self._private is None
            if self._private is None:
                self._private = StoreCache()
                self._held = WeakKeyDictionary()
            store = self._private.get(owner) if session is None else sessions.get((owner, session))
            if is_first:
                self._first = store
            self._held[holder] = store
            return store

    def lend_to(self, owner: Owner) -> None:
        """A block or run within the request is for `owner`. The first such starts from what is stored."""
        if not _adds_to(owner, self.owner):
            return
        if self._private is None:  # Most requests never use a store, and need not wait for the lock.
            self.owner = owner
            return
        with _lock:
            stored = self._pass_to(owner)
            if stored is not None:
                self._private.get(owner).copy_from(stored)

    def hand_to(self, owner: Owner, session: str | None) -> None:
        """The request itself has turned out to be `owner`'s. The first such takes over its store."""
        with _lock:
            stored = self._pass_to(owner)
            if stored is None or self._private is None:
                return
            if session is not None:
                sessions.get((owner, session)).copy_from(stored)
                return
            # Code that holds the store goes on using it. A context from before keeps a copy.
            earlier = stored.key
            self._private.rename(stored, owner)
            self._private.get(earlier).copy_from(stored)

    def _pass_to(self, owner: Owner) -> Store | None:
        """Note the new owner, and return the store of the one before, if this is the first to follow it."""
        earlier = self.owner
        if not _adds_to(owner, earlier):
            return None
        self.owner = owner
        if self._private is None:
            return None
        return self._private.alive.get(earlier)

    def __reduce__(self) -> tuple[Any, ...]:
        return RequestStores, ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


@lru_cache(maxsize=256)
def _adapter(type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(type)


def _size_of(value: object) -> int:
    """Roughly the memory that `value` holds through containers, dataclasses and pydantic models."""
    size = 0
    seen = set()
    pending = [value]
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
