"""The frames that stand between a caller and the function that bagtag has wrapped.

A library aims a warning at its caller by counting frames, so a wrapper's frame would take the blame,
and Python would hide the application's deprecation warnings. `warnings` and `logging` do not count a
frame whose file name holds both `importlib` and `_bootstrap`. That is the reason for this file's name.

Each frame drops the call's arguments when an error passes through. Error trackers send the local
variables in a traceback, and a library such as OpenAI Agents may have taken care to keep its own out.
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

HandOver = Callable[[Any, Any], Any]
"""For work that goes on after the call. It is given the operation, to end later, and the call's result.

It returns what the caller gets.
"""

starting = Guard("starting to trace a call")


def around_function(original: Any, wrapper: Wrapper, enabled: object) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(original, None, args, kwargs) if enabled else original(*args, **kwargs)
        except BaseException:
            del args, kwargs
            raise

    return function


def around_method(original: Any, wrapper: Wrapper, enabled: object) -> Callable[..., Any]:
    bind = original.__get__

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Other libraries' wrappers of a method learn its instance only by being bound.
        bound = bind(self, type(self))
        try:
            return wrapper(bound, self, args, kwargs) if enabled else bound(*args, **kwargs)
        except BaseException:
            del self, bound, args, kwargs
            raise

    return method


def around_class_method(original: Any, wrapper: Wrapper, enabled: object) -> Callable[..., Any]:
    def class_method(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        bound = original.__get__(None, cls)
        try:
            return wrapper(bound, cls, args, kwargs) if enabled else bound(*args, **kwargs)
        except BaseException:
            del args, kwargs
            raise

    return class_method


def call(
    begin: Begin, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs, hand_over: HandOver | None = None
) -> Any:
    """A function's operation lasts until it returns."""
    operation: Ending | None = None
    with starting:
        operation = begin(instance, args, kwargs)
    try:
        result = wrapped(*args, **kwargs)
    except BaseException as error:
        del wrapped, instance, args, kwargs
        if operation is not None:
            operation.end(error)
        raise
    if operation is not None:
        if hand_over is not None:
            return hand_over(operation, result)
        operation.end(None, result)
    return result


async def coroutine(
    begin: Begin, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs, hand_over: HandOver | None = None
) -> Any:
    """A coroutine's operation begins when it is awaited."""
    operation: Ending | None = None
    with starting:
        begun = begin(instance, args, kwargs)
        operation = await begun if type(begun) is CoroutineType else begun
    try:
        result = await wrapped(*args, **kwargs)
    except BaseException as error:
        del wrapped, instance, args, kwargs
        if operation is not None:
            operation.end(error)
        raise
    if operation is not None:
        if hand_over is not None:
            return hand_over(operation, result)
        operation.end(None, result)
    return result
