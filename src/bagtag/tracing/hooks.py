"""Turns an integration's `begin` function into a wrapper for a call or a stream, sync or async."""

from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

from bagtag.context.isolation import Source, aisolate, isolate
from bagtag.context.scope import Snapshot
from bagtag.guard import Guard
from bagtag.tracing.steps import Step

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Wrapper = Callable[[Any, Any, Args, Kwargs], Any]
Begin = Callable[[Any, Args, Kwargs], Any]
"""Given a call's instance, arguments and keywords, which it may change, starts a `Step` or returns `None`.

In an async wrapper it may return a coroutine that does so.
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


async def _started(starting: Awaitable[Step | None]) -> Step | None:
    with _guard:
        return await starting
    return None


def around_call(begin: Begin) -> Wrapper:
    def wrapper(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        step = start(begin, instance, args, kwargs)
        if step is None:
            return wrapped(*args, **kwargs)
        try:
            result = wrapped(*args, **kwargs)
        except BaseException as error:
            step.end(error)
            raise
        step.end(None, result)
        return result

    return wrapper


def around_acall(begin: Begin) -> Wrapper:
    async def wrapper(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        step = start(begin, instance, args, kwargs)
        if type(step) is CoroutineType:
            step = await _started(step)
        if step is None:
            return await wrapped(*args, **kwargs)
        try:
            result = await wrapped(*args, **kwargs)
        except BaseException as error:
            step.end(error)
            raise
        step.end(None, result)
        return result

    return wrapper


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
        self._step = await _started(starting)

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
