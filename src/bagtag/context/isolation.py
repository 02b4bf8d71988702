"""Runs a generator in the request that made it, whoever reads it.

The generator gets a `contextvars.Context` of its own, so its request and its spans never reach the
reader, and spans that it keeps open across a `yield` can be closed from any task. Every other
context variable is copied both ways at each step, so the application sees a plain generator.
"""

import sys
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import suppress
from contextvars import Context, ContextVar, Token, copy_context
from gc import get_referents
from typing import Any, TypeVar

from bagtag.context.scope import OTEL, SCOPE, Snapshot

T = TypeVar("T")
_Tokens = dict[ContextVar[Any], Token[Any]]


class Source:
    """What a stream reads from. The methods are called inside the stream's request."""

    __slots__ = ("_stream", "on_chunk")

    def __init__(self, stream: Any = None) -> None:
        self._stream = stream
        self.on_chunk: Callable[[Any], None] | None = None

    def prepare(self) -> Awaitable[None] | None:
        """Called at the first read. An async stream awaits the result, if there is one."""
        return None

    def open(self) -> Any:
        """Returns the generator."""
        return self._stream

    def close(self, error: BaseException | None) -> None:
        """Called once if the stream was read at all, however it ends."""


class Room:
    """A stream's own `Context`, kept in step with its reader's."""

    __slots__ = ("_given", "_inner", "_reader", "_scope", "_seen", "_taken", "_versions", "run")

    def __init__(self, snapshot: Snapshot) -> None:
        # It starts empty because a variable can only be unset with the token that first set it.
        self._inner = Context()
        self.run = self._inner.run
        self._scope = snapshot.scope()
        self._given: _Tokens = {}
        self._taken: _Tokens = {}
        self._reader = copy_context()
        self.run(_carry, self._reader, Context(), self._given)
        self.run(self._scope.__enter__)
        self._remember()

    def _remember(self) -> None:
        self._reader, self._seen = copy_context(), self._inner.copy()
        self._versions = get_referents(self._reader, self._seen)

    def sync(self) -> None:
        # A context keeps its values in one immutable map, so the map's identity tells whether any has
        # changed. `==` would compare the application's objects, and take a new list for the old one.
        reader = copy_context()
        versions = get_referents(reader, self._inner)
        if versions[0] is not self._versions[0]:
            self.run(_carry, reader, self._reader, self._given)
        elif versions[1] is not self._versions[1]:
            _carry(self._inner, self._seen, self._taken)
        else:
            return
        self._remember()

    def leave(self, source: Source | None = None, error: BaseException | None = None) -> None:
        if source is not None:
            self.run(source.close, error)
        self._scope.close()
        self.sync()

    @types.coroutine
    def wait(self, awaitable: Any) -> Generator[Any, Any, Any]:
        """Await a coroutine, or one step of an async generator, inside the room."""
        resume, value = awaitable.send, None
        while True:
            try:
                waiting_for = self.run(resume, value)
            except StopIteration as done:
                return done.value
            finally:
                value = None
            try:
                resume, value = awaitable.send, (yield waiting_for)
            except BaseException as thrown:
                resume, value = awaitable.throw, thrown


def _carry(now: Context, before: Context, tokens: _Tokens) -> None:
    """Repeat in the running context what changed between `before` and `now`."""
    for variable, value in now.items():
        if (
            variable is not SCOPE
            and variable is not OTEL
            and before.get(variable, Token.MISSING) is not value
        ):
            token = variable.set(value)
            if token.old_value is Token.MISSING:
                tokens[variable] = token
    for variable in before:
        if variable not in now and variable in tokens:
            with suppress(ValueError):  # It was set for another reader.
                variable.reset(tokens.pop(variable))


def isolate(source: Source, snapshot: Snapshot) -> Generator[Any, Any, Any]:
    room = Room(snapshot)
    run, sync = room.run, room.sync
    value = None
    try:
        run(source.prepare)
        stream: Generator[Any, Any, Any] = run(source.open)
        resume: Callable[[Any], Any] = stream.send
        while True:
            try:
                chunk = run(resume, value)
            except StopIteration as done:
                result = done.value
                break
            if source.on_chunk is not None:
                source.on_chunk(chunk)
            sync()
            try:
                value = yield chunk
            except GeneratorExit:
                sync()
                run(stream.close)
                raise
            except BaseException as thrown:
                resume, value = stream.throw, thrown
            else:
                resume = stream.send
            sync()
    except BaseException as error:
        room.leave(source, error)
        raise
    finally:
        del value
    room.leave(source)
    return result


async def aisolate(source: Source, snapshot: Snapshot) -> AsyncGenerator[Any, Any]:
    room = Room(snapshot)
    wait, sync = room.wait, room.sync
    try:
        if (preparing := room.run(source.prepare)) is not None:
            await wait(preparing)
        stream: AsyncGenerator[Any, Any] = room.run(source.open)
        step = first_step(stream)
        while True:
            try:
                chunk = await wait(step)
            except StopAsyncIteration:
                break
            if source.on_chunk is not None:
                source.on_chunk(chunk)
            sync()
            try:
                step = stream.asend((yield chunk))
            except GeneratorExit:
                sync()
                await wait(stream.aclose())
                raise
            except BaseException as thrown:
                step = stream.athrow(thrown)
            sync()
    except BaseException as error:
        room.leave(source, error)
        raise
    room.leave(source)


def first_step(stream: AsyncGenerator[T, Any]) -> Awaitable[T]:
    """Start `stream` unseen by the event loop, which would close it at the same time as its wrapper does."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return stream.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def is_isolated(stream: Any) -> bool:
    code = getattr(stream, "gi_code", None) or getattr(stream, "ag_code", None)
    return code is isolate.__code__ or code is aisolate.__code__


def keep_in(snapshot: Snapshot, work: Any) -> Any:
    """Tie a generator of either kind, or a coroutine, to `snapshot`. Anything else is returned as it is."""
    if isinstance(work, types.GeneratorType):
        return isolate(Source(work), snapshot)
    if isinstance(work, types.AsyncGeneratorType):
        return aisolate(Source(work), snapshot)
    if isinstance(work, types.CoroutineType):
        return _await_in(snapshot, work)
    return work


async def _await_in(snapshot: Snapshot, coroutine: Any) -> Any:
    with snapshot.scope():
        return await coroutine
