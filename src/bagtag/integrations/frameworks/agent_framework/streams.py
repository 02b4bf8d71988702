"""Keeps a `ResponseStream` in the run that made it, whoever reads it.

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
from bagtag.tracing.operations import Run
from bagtag.tracing.wrappers import Args, Begin, Kwargs


def traced(begin: Begin, function: Any, instance: object, args: Args, kwargs: Kwargs) -> Any:
    """The framework starts its span at the call, so the run starts then too."""
    run = wrappers.start(begin, instance, args, kwargs)
    if run is None:
        return function(*args, **kwargs)
    try:
        stream = function(*args, **kwargs)
    except BaseException as error:
        run.end(error)
        raise
    if not isinstance(stream, ResponseStream):
        run.end()
        return stream
    within_run = Snapshot()
    run.leave()
    if type(stream) is not ResponseStream:
        # It is another run's stream, passed on as it is, or of a class that must not be replaced.
        stream = ResponseStream.from_awaitable(stream)
    stream.__class__ = _TracedStream
    stream._bagtag = reading = _Reading(run, within_run)
    weakref.finalize(stream, reading.drop).atexit = False
    return stream


class _Reading:
    """Does each step of one stream within its run. It never refers to the stream, which may be dropped."""

    def __init__(self, run: Run, within_run: Snapshot) -> None:
        self.run = run
        self.busy = False
        """The stream's methods call each other, and only the outermost call enters and ends the run."""
        self._within_run = within_run
        self._isolated: IsolatedContext | None = None

    async def step(self, awaitable: Any) -> Any:
        if self.busy or not self.run.open:
            return await awaitable
        isolated = self._isolated = self._isolated or IsolatedContext(self._within_run)
        isolated.sync()
        self.busy = True
        try:
            return await isolated.wait(awaitable)
        except StopAsyncIteration:
            raise
        except BaseException as error:
            self.run.end(error)
            raise
        finally:
            self.busy = False
            isolated.sync()

    def end(self, error: BaseException | None, response: object = None) -> None:
        if not self.busy:
            self.run.end(error, response)

    def drop(self) -> None:
        self.run.end(GeneratorExit())


class _TracedStream(ResponseStream):  # type: ignore[misc]
    _bagtag: _Reading

    async def __anext__(self) -> Any:
        reading = self._bagtag
        try:
            update = await reading.step(super().__anext__())
        except StopAsyncIteration:
            if reading.run.open and not reading.busy:
                reading.end(None, await super().get_final_response())  # The stream has made it by now.
            raise
        if reading.run.on_chunk is not None:
            reading.run.on_chunk(update)
        return update

    def __await__(self) -> Generator[Any, None, Any]:
        if self._bagtag.busy or not self._bagtag.run.open:
            return super().__await__()  # type: ignore[no-any-return]
        return self._bagtag.step(super().__await__()).__await__()

    async def get_final_response(self) -> Any:
        response = await self._bagtag.step(super().get_final_response())
        self._bagtag.end(None, response)
        return response

    async def close(self, exc: BaseException | None = None) -> None:
        await self._bagtag.step(super().close(exc))
        self._bagtag.end(exc or GeneratorExit())
