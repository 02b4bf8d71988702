"""A proxy for a stream that is an object with methods of its own, such as `cancel()` or `result()`."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterator
from functools import lru_cache
from typing import Any
from weakref import finalize

from bagtag.compat.functions import wraps_preserving_kind
from bagtag.guard import Guard
from bagtag.tracing.operations import Operation

_OPENING = ("__iter__", "__aiter__", "__enter__", "__aenter__", "__await__")
_CLOSING = ("close", "aclose", "__exit__", "__aexit__")
_STEPS = ("__next__", "__anext__", "send", "asend", "throw", "athrow")
_AWAITED = ("__anext__", "asend", "athrow", "aclose", "__aenter__", "__aexit__")
_SPECIAL = (*_OPENING, "__next__", "__anext__", "__exit__", "__aexit__", "__len__", "__bool__", "__getitem__")

_reading = Guard("reading a chunk")


def follow(stream: Any, operation: Operation, ends_with: Collection[str]) -> Any:
    """A stand-in for `stream` that does all its work within `operation`, and ends that with the stream."""
    return _Follower(operation, ends_with).proxy(stream, is_main=True)


class _Follower:
    """Shared by a stream's proxy and those of its iterators. When the last has gone, so has the reader."""

    def __init__(self, operation: Operation, ends_with: Collection[str]) -> None:
        self._operation = operation
        self._ends_with = ends_with
        self._dropped = finalize(self, operation.end, GeneratorExit())
        self._dropped.atexit = False

    def proxy(self, target: Any, *, is_main: bool) -> "_Proxy":
        cls: type = type(target)
        proxy = object.__new__(_proxy_class(cls))
        vars(proxy).update(bagtag_target=target, bagtag_follower=self, bagtag_is_main=is_main)
        return proxy

    def call(self, proxy: "_Proxy", name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            with self._operation.entered():
                result = method(*args, **kwargs)
        except BaseException as error:
            self._raised(name, error)
            raise
        if name == "__await__":
            return self._wait(proxy, name, _Awaiting(result)).__await__()
        if inspect.iscoroutine(result) or name in _AWAITED:
            return self._wait(proxy, name, result)
        return self._returned(proxy, name, result)

    async def _wait(self, proxy: "_Proxy", name: str, awaitable: Awaitable[Any]) -> Any:
        try:
            with self._operation.entered():
                result = await awaitable
        except BaseException as error:
            self._raised(name, error)
            raise
        return self._returned(proxy, name, result)

    def _raised(self, name: str, error: BaseException) -> None:
        if isinstance(error, StopIteration | StopAsyncIteration):
            self._end(None, None)
        elif name in _STEPS or name in _OPENING or name in _CLOSING or name in self._ends_with:
            self._end(error, None)

    def _returned(self, proxy: "_Proxy", name: str, result: Any) -> Any:
        operation = self._operation
        if name in _STEPS:
            if operation.on_chunk is not None:
                with _reading:
                    operation.on_chunk = operation.on_chunk(result) or operation.on_chunk
            return result
        if name in self._ends_with and name not in _CLOSING:
            self._end(None, result)
        elif name in _CLOSING and proxy.bagtag_is_main:
            self._end(GeneratorExit(), None)  # It would have ended already had it been read to its end.
        if result is proxy.bagtag_target:
            return proxy
        if name in ("__iter__", "__aiter__") or inspect.isgenerator(result) or inspect.isasyncgen(result):
            return self.proxy(result, is_main=False)
        return result

    def _end(self, error: BaseException | None, result: Any) -> None:
        self._dropped.detach()
        self._operation.end(error, result)


class _Awaiting:
    def __init__(self, steps: Iterator[Any]) -> None:
        self._steps = steps

    def __await__(self) -> Any:
        return self._steps


class _Proxy:
    bagtag_target: Any
    bagtag_follower: _Follower
    bagtag_is_main: bool

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Callers tell a stream from a whole reply by `isinstance`."""
        return type(self.bagtag_target)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.bagtag_target, name)
        if inspect.isgenerator(value) or inspect.isasyncgen(value):
            return self.bagtag_follower.proxy(value, is_main=False)
        if not inspect.isroutine(value):
            return value

        def method(*args: Any, **kwargs: Any) -> Any:
            return self.bagtag_follower.call(self, name, value, args, kwargs)

        return wraps_preserving_kind(method, value)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.bagtag_target, name, value)

    def __repr__(self) -> str:
        return repr(self.bagtag_target)


@lru_cache(maxsize=64)
def _proxy_class(cls: type) -> type[_Proxy]:
    """Python looks for special methods on the class, and a proxy must have only those of its stream."""

    def forward(name: str) -> Callable[..., Any]:
        def special(self: _Proxy, *args: Any) -> Any:
            return self.bagtag_follower.call(self, name, getattr(self.bagtag_target, name), args, {})

        return special

    return type(cls.__name__, (_Proxy,), {name: forward(name) for name in _SPECIAL if hasattr(cls, name)})
