"""The frames that stand between a caller and the function that bagtag has wrapped.

A library aims a warning at its caller by counting frames, so a wrapper's frame would take the blame,
and Python would hide the application's deprecation warnings. `warnings` and `logging` do not count a
frame whose file name holds both `importlib` and `_bootstrap`. That is the reason for this file's name.
"""

from collections.abc import Callable
from types import CoroutineType
from typing import Any, Protocol

from bagtag.guard import Guard

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Wrapper = Callable[[Any, Any, Args, Kwargs], Any]
"""Is given the wrapped function, bound if it is a method, its instance, the arguments and the keywords."""


class Ending(Protocol):
    def end(self, error: BaseException | None = None, result: Any = None) -> None: ...


Begin = Callable[[Any, Args, Kwargs], Any]
"""Is given a call's instance, arguments and keywords, which it may change. Gives an operation or `None`.

The instance is the class for a class method, and `None` for a function or a static method. Where the
call is async, it may give a coroutine that gives one of those.
"""

starting = Guard("starting to trace a call")


def around_function(original: Any, wrapper: Wrapper, enabled: object) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if not enabled:
            return original(*args, **kwargs)
        return wrapper(original, None, args, kwargs)

    return function


def around_method(original: Any, wrapper: Wrapper, enabled: object) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Other libraries' wrappers of a method learn its instance only by being bound.
        bound = original.__get__(self, type(self))
        if not enabled:
            return bound(*args, **kwargs)
        return wrapper(bound, self, args, kwargs)

    return method


def around_class_method(original: Any, wrapper: Wrapper, enabled: object) -> Callable[..., Any]:
    def class_method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        bound = original.__get__(None, cls)
        if not enabled:
            return bound(*args, **kwargs)
        return wrapper(bound, cls, args, kwargs)

    return class_method


def call(begin: Begin, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    """A function's operation lasts until it returns."""
    operation: Ending | None = None
    with starting:
        operation = begin(instance, args, kwargs)
    if operation is None:
        return wrapped(*args, **kwargs)
    try:
        result = wrapped(*args, **kwargs)
    except BaseException as error:
        operation.end(error)
        raise
    operation.end(None, result)
    return result


async def coroutine(begin: Begin, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    """A coroutine's operation begins when it is awaited."""
    operation: Ending | None = None
    with starting:
        begun = begin(instance, args, kwargs)
        operation = await begun if type(begun) is CoroutineType else begun
    if operation is None:
        return await wrapped(*args, **kwargs)
    try:
        result = await wrapped(*args, **kwargs)
    except BaseException as error:
        operation.end(error)
        raise
    operation.end(None, result)
    return result
