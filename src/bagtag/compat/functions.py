"""Wrappers that `inspect`, `pickle` and `copy` take for the function that they wrap.

A wrapper must be a plain function to note the request at the moment of the call, but frameworks ask
`inspect` whether they were given a coroutine or generator function. wrapt's proxies answer that
too, but their bound methods can be neither pickled, copied nor pushed on an `ExitStack`.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from functools import update_wrapper
from types import CodeType, FunctionType, MethodType
from typing import Any


async def _coroutine(*args: Any, **kwargs: Any) -> None: ...


def _generator(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


async def _async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[None]:
    yield


_KINDS: tuple[tuple[Callable[[Any], bool], CodeType], ...] = (
    (inspect.iscoroutinefunction, _coroutine.__code__),
    (inspect.isgeneratorfunction, _generator.__code__),
    (inspect.isasyncgenfunction, _async_generator.__code__),
)


class _Lookalike:
    # As a slot, `__call__` hands over to the wrapper without a frame of its own.
    __slots__ = ("__call__", "__dict__", "__weakref__")

    def __init__(self, wrapper: Any, code: CodeType) -> None:
        self.__call__ = wrapper
        update_wrapper(self, wrapper)
        self.__dict__.update(
            __wrapped__=wrapper.__wrapped__,
            __code__=code,
            __closure__=None,
            __defaults__=None,
            __kwdefaults__=None,
            __annotations__=wrapper.__annotations__,
            __globals__=getattr(wrapper.__wrapped__, "__globals__", {}),
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`mock`'s autospec and pydantic's models know a method by `isinstance`."""
        return FunctionType

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(self.__dict__["__qualname__"])


def wraps_preserving_kind(wrapper: Callable[..., Any], original: Any) -> Any:
    """`wrapper`, with the name, signature and kind of `original`."""
    update_wrapper(wrapper, original, updated=("__dict__",) if inspect.isroutine(original) else ())
    for is_kind, code in _KINDS:
        if is_kind(original):
            return _Lookalike(wrapper, code)
    return wrapper
