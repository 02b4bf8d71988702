"""One way to trace a call of any shape.

An integration writes a `begin` function, which looks at a call's arguments and starts an operation.
The call's shape decides when that happens, where the operation is current, and when it ends:

- `call` begins at the call, and `coroutine` when it is awaited. Each ends when it returns.
- `generator` and `async_generator` begin at the first read, in the request that made the call. They end
  with the last chunk, or when they are closed.
- `context_manager`, sync or async, begins when it is entered, in the request that made the call.
- `stream_object(...)` begins at the call. It ends with the last chunk, with a method that ends it, or
  when it is dropped.
- `outlasting(...)` begins at the call too, and leaves the ending to the integration.
"""

import inspect
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from types import CoroutineType
from typing import Any

from bagtag.compat.like_importlib_bootstrap import (
    Args,
    Begin,
    HandOver,
    Kwargs,
    Wrapper,
    call,
    coroutine,
    starting,
)
from bagtag.compat.patching import Patches, Target
from bagtag.context.scope import Snapshot
from bagtag.context.streams import Source, aisolate, isolate
from bagtag.tracing.blocks import TracedBlock
from bagtag.tracing.operations import Operation
from bagtag.tracing.stream_objects import follow

__all__ = [
    "Args",
    "Begin",
    "Kwargs",
    "Shape",
    "TracedStream",
    "Wrapper",
    "argument",
    "async_generator",
    "call",
    "context_manager",
    "coroutine",
    "generator",
    "outlasting",
    "start",
    "stream_object",
    "trace",
    "traced",
]

Shape = Callable[[Begin, Any, Any, Args, Kwargs], Any]
"""A `Wrapper` that is first given the `begin` function."""


def trace(patches: Patches, target: Target, begin: Begin, shape: Shape | None = None) -> None:
    """Trace a function, or a method of any kind.

    Give `shape` for a plain function that returns a stream, an awaitable or a context manager.
    """
    patches.wrap_with(target, lambda function: traced(begin, shape or _shape_of(function)))


def traced(begin: Begin, shape: Shape = call) -> Wrapper:
    """For an integration's own wrapper, which chooses the shape at each call."""
    return partial(shape, begin)


def start(begin: Begin, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    """What `begin` gives, or `None` if it fails."""
    with starting:
        return begin(instance, args, kwargs)
    return None


def argument(args: Args, kwargs: Kwargs, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def _shape_of(function: Any) -> Shape:
    """Decorators hide what a function is, so this looks beneath them."""
    while True:
        if inspect.iscoroutinefunction(function):
            return coroutine
        if inspect.isasyncgenfunction(function):
            return async_generator
        if inspect.isgeneratorfunction(function):
            return generator
        code = getattr(function, "__code__", None)
        if code is not None and code.co_qualname.startswith(("contextmanager.", "asynccontextmanager.")):
            return context_manager
        if not hasattr(function, "__wrapped__"):
            return call
        function = function.__wrapped__


def generator(begin: Begin, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    return isolate(TracedStream(begin, wrapped, instance, args, kwargs), Snapshot())


def async_generator(begin: Begin, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    return aisolate(TracedStream(begin, wrapped, instance, args, kwargs), Snapshot())


class TracedStream(Source):
    """A framework's generator, whose operation begins at the first read."""

    __slots__ = ("_args", "_begin", "_instance", "_kwargs", "_operation", "_wrapped")

    def __init__(self, begin: Begin, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> None:
        super().__init__()
        self._begin, self._wrapped = begin, wrapped
        self._instance, self._args, self._kwargs = instance, args, kwargs
        self._operation: Any = None

    def prepare(self) -> Awaitable[None] | None:
        begun = start(self._begin, self._instance, self._args, self._kwargs)
        if type(begun) is CoroutineType:
            return self._await(begun)
        self._operation = begun
        return None

    async def _await(self, begun: Awaitable[Any]) -> None:
        with starting:
            self._operation = await begun

    def open(self) -> Any:
        self.on_chunk = getattr(self._operation, "on_chunk", None)
        return self._wrapped(*self._args, **self._kwargs)

    def close(self, error: BaseException | None) -> None:
        if self._operation is not None:
            self._operation.end(error)


def stream_object(*, ends_with: Collection[str] = ()) -> Shape:
    """For a call that returns, perhaps when awaited, a stream with methods of its own.

    The caller gets a proxy, whose chunks and methods each run within the operation. `ends_with` names
    the methods after which the stream is over, beside `close` and `aclose`, and whose result is the
    operation's.
    """

    def hand_over(operation: Operation, stream: Any) -> Any:
        operation.leave()
        return follow(stream, operation, ends_with)

    return outlasting(hand_over)


def outlasting(hand_over: HandOver) -> Shape:
    """For a call, sync or async, whose work goes on after it has returned. `hand_over` sees to its end."""

    def shape(begin: Begin, wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        trace_call = coroutine if inspect.iscoroutinefunction(wrapped) else call
        try:
            return trace_call(begin, wrapped, instance, args, kwargs, hand_over)
        finally:
            del wrapped, instance, args, kwargs  # For the same reason as in `call`.

    return shape


def context_manager(
    begin: Begin,
    wrapped: Any,
    instance: Any,
    args: Args,
    kwargs: Kwargs,
    on_enter: Callable[[Any, Any], object] | None = None,
) -> Any:
    """The operation is current in the block's body, and its result is what the block was given.

    `on_enter` is shown the operation and that value as the body starts.
    """
    # Not a `partial`, since `begin` may still change the keywords.
    return TracedBlock(partial(begin, instance, args, kwargs), lambda: wrapped(*args, **kwargs), on_enter)
