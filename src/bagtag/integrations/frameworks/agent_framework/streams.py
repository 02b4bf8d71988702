"""Keeps a `ResponseStream` in the run or model call that made it, whoever reads it.

Callers use its many methods, which return the stream itself, and the framework asks for its class. A
proxy would be dropped at the first `await stream`, so the stream is given a subclass instead.
"""

import weakref
from collections.abc import Generator
from typing import Any

from agent_framework import ResponseStream

from bagtag.context.scope import Snapshot
from bagtag.context.streams import IsolatedContext
from bagtag.tracing import wrappers
from bagtag.tracing.operations import Operation
from bagtag.tracing.wrappers import Args, Begin, Kwargs


def traced(begin: Begin, function: Any, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """The framework starts its span at the call, so the operation starts then too."""
    return wrappers.call(begin, function, instance, args, kwargs, _follow)


def _follow(operation: Operation, stream: Any) -> Any:
    if not isinstance(stream, ResponseStream):
        operation.end()
        return stream
    inside = Snapshot()
    operation.leave()
    if type(stream) is not ResponseStream:
        # It is another operation's stream, passed on as it is, or of a class that must not be replaced.
        stream = ResponseStream.from_awaitable(stream)
    stream.__class__ = _TracedStream
    stream._bagtag = reading = _Reading(operation, inside)
    weakref.finalize(stream, reading.drop).atexit = False
    return stream


class _Reading:
    """Does each step of a stream within its operation. It never refers to the stream, or keeps it alive."""

    def __init__(self, operation: Operation, inside: Snapshot) -> None:
        self.operation = operation
        self.busy = False
        """The stream's methods call each other, and only the outermost call enters and ends the operation."""
        self._inside = inside
        self._isolated: IsolatedContext | None = None

    async def step(self, awaitable: Any) -> Any:
        if self.busy or not self.operation.open:
            return await awaitable
        isolated = self._isolated = self._isolated or IsolatedContext(self._inside)
        isolated.sync()
        self.busy = True
        try:
            return await isolated.wait(awaitable)
        except StopAsyncIteration:
            raise
        except BaseException as error:
            self.operation.end(error)
            raise
        finally:
            self.busy = False
            isolated.sync()

    def end(self, error: BaseException | None, response: object = None) -> None:
        if not self.busy:
            self.operation.end(error, response)

    def drop(self) -> None:
        self.operation.end(GeneratorExit())


class _TracedStream(ResponseStream):  # type: ignore[misc]
    _bagtag: _Reading

    async def __anext__(self) -> Any:
        reading = self._bagtag
        try:
            update = await reading.step(super().__anext__())
        except StopAsyncIteration:
            if reading.operation.open and not reading.busy:
                reading.end(None, await super().get_final_response())  # The stream has made it by now.
            raise
        if reading.operation.on_chunk is not None:
            reading.operation.on_chunk(update)
        return update

    def __await__(self) -> Generator[Any, None, Any]:
        if self._bagtag.busy or not self._bagtag.operation.open:
            return super().__await__()  # type: ignore[no-any-return]
        return self._bagtag.step(super().__await__()).__await__()

    async def get_final_response(self) -> Any:
        response = await self._bagtag.step(super().get_final_response())
        self._bagtag.end(None, response)
        return response

    async def close(self, exc: BaseException | None = None) -> None:
        await self._bagtag.step(super().close(exc))
        self._bagtag.end(exc or GeneratorExit())
