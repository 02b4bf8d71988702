"""Turns an integration's `begin` function into a wrapper for a call or a stream, sync or async."""

from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

from bagtag.context.scope import Snapshot
from bagtag.context.streams import Source, aisolate, isolate
from bagtag.guard import Guard
from bagtag.tracing.steps import Step

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Wrapper = Callable[[Any, Any, Args, Kwargs], Any]
"""Called with the wrapped function, its instance, and the call's arguments and keywords."""
Begin = Callable[[Any, Args, Kwargs], Any]
"""Given a call's first argument, its others and its keywords, starts a `Step` or returns `None`.

It may change the keywords. In an async wrapper it may return a coroutine that does so.
"""

_guard = Guard("starting to trace a call")


def argument(args: Args, kwargs: Kwargs, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def start(begin: Begin, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    try:
        return begin(instance, args, kwargs)
    except Exception as error:
        _guard.report(error)
        return None


def around_call(function: Any, begin: Begin, enabled: object = True) -> Any:
    """`function`, traced while `enabled` is true. A method's instance is the first argument."""

    def traced(*args: Any, **kwargs: Any) -> Any:
        try:
            step = begin(args[0], args[1:], kwargs) if enabled and args else None
        except Exception as error:
            _guard.report(error)
            step = None
        if step is None:
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            step.end(error)
            raise
        step.end(None, result)
        return result

    return traced


def around_acall(function: Any, begin: Begin, enabled: object = True) -> Any:
    async def traced(*args: Any, **kwargs: Any) -> Any:
        try:
            step = begin(args[0], args[1:], kwargs) if enabled and args else None
            if type(step) is CoroutineType:
                step = await step
        except Exception as error:
            _guard.report(error)
            step = None
        if step is None:
            return await function(*args, **kwargs)
        try:
            result = await function(*args, **kwargs)
        except BaseException as error:
            step.end(error)
            raise
        step.end(None, result)
        return result

    return traced


class TracedStream(Source):
    """A framework's stream, whose step begins at the first read."""

    __slots__ = ("_args", "_begin", "_instance", "_kwargs", "_step", "_wrapped")

    def __init__(self, begin: Begin, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> None:
        super().__init__()
        self._begin, self._wrapped = begin, wrapped
        self._instance, self._args, self._kwargs = instance, args, kwargs
        self._step: Step | None = None

    def prepare(self) -> Awaitable[None] | None:
        step = start(self._begin, self._instance, self._args, self._kwargs)
        if type(step) is CoroutineType:
            return self._await(step)
        self._step = step
        return None

    async def _await(self, starting: Awaitable[Step | None]) -> None:
        with _guard:
            self._step = await starting

    def open(self) -> Any:
        self.on_chunk = getattr(self._step, "on_chunk", None)
        return self._wrapped(*self._args, **self._kwargs)

    def close(self, error: BaseException | None) -> None:
        if self._step is not None:
            self._step.end(error)


def around_stream(begin: Begin) -> Wrapper:
    return lambda *call: isolate(TracedStream(begin, *call), Snapshot())


def around_astream(begin: Begin) -> Wrapper:
    return lambda *call: aisolate(TracedStream(begin, *call), Snapshot())
