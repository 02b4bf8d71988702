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
from typing import Any, TypeVar

from bagtag.compat.cpython import versions_of
from bagtag.compat.otel_context import OTEL
from bagtag.context.scope import SCOPE, Snapshot

T = TypeVar("T")
OnChunk = Callable[[Any], Any]
"""Is given each chunk, and must not raise. It may return another function, to be given the rest."""
_Tokens = dict[ContextVar[Any], Token[Any]]


class Source:
    """What a stream reads from. The methods are called inside the stream's request."""

    __slots__ = ("_stream", "on_chunk")

    def __init__(self, stream: Any = None) -> None:
        self._stream = stream
        self.on_chunk: OnChunk | None = None

    def prepare(self) -> Awaitable[None] | None:
        """Called at the first read. An async stream awaits the result, if there is one."""
        return None

    def open(self) -> Any:
        """Returns the generator."""
        return self._stream

    def close(self, error: BaseException | None) -> None:
        """Called once if the stream was read at all, however it ends."""


class IsolatedContext:
    """A stream's own `Context`, kept in step with its reader's.

    `run` and `wait` do one piece of the stream's work in it. Call `sync` whenever the work passes
    between the stream and its reader, and `leave` at the end.
    """

    __slots__ = ("_given", "_reader", "_scope", "_seen", "_taken", "inner", "inner_map", "reader_map")

    def __init__(self, snapshot: Snapshot) -> None:
        # It starts empty because a variable can only be unset with the token that first set it.
        self.inner = Context()
        self._scope = snapshot.scope()
        self._given: _Tokens = {}
        self._taken: _Tokens = {}
        self._reader = copy_context()
        self.run(_carry, self._reader, Context(), self._given)
        self.run(self._scope.__enter__)
        self._remember()

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return self.inner.run(function, *args, **kwargs)

    def _remember(self) -> None:
        self._reader, self._seen = copy_context(), self.inner.copy()
        self.reader_map = versions_of(self._reader)[0]
        self.inner_map = versions_of(self._seen)[0]

    def sync(self) -> None:
        """Pass on what the reader, or else the stream, has set since the last call."""
        reader = copy_context()
        stream_changed = versions_of(self.inner)[0] is not self.inner_map
        reader_changed = versions_of(reader)[0] is not self.reader_map
        if stream_changed:
            _carry(self.inner, self._seen, self._taken)
        if reader_changed:
            self.run(_carry, reader, self._reader, self._given)
        if stream_changed or reader_changed:
            self._remember()

    def leave(self, source: Source | None = None, error: BaseException | None = None) -> None:
        if source is not None:
            self.run(source.close, error)
        self._scope.close()
        self.sync()

    async def wait(self, awaitable: Any) -> Any:
        """Await a coroutine, or one step of an async generator, in the stream's context."""
        try:
            return await self.go_on(awaitable, self.run(awaitable.send, None))
        except StopIteration as done:
            return done.value

    @types.coroutine
    def go_on(self, awaitable: Any, waiting_for: Any) -> Generator[Any, Any, Any]:
        """The rest of `wait`, once `awaitable` has been suspended."""
        send = awaitable.send
        while True:
            try:
                resume, value = send, (yield waiting_for)
            except BaseException as thrown:
                resume, value = awaitable.throw, thrown
            try:
                waiting_for = self.inner.run(resume, value)
            except StopIteration as done:
                return done.value
            finally:
                value = None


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
    isolated = IsolatedContext(snapshot)
    run, inner = isolated.inner.run, isolated.inner
    value = None
    try:
        run(source.prepare)
        stream: Generator[Any, Any, Any] = run(source.open)
        resume: Callable[[Any], Any] = stream.send
        on_chunk = source.on_chunk
        while True:
            try:
                chunk = run(resume, value)
            except StopIteration as done:
                result = done.value
                break
            if on_chunk is not None:
                on_chunk = on_chunk(chunk) or on_chunk
            if versions_of(inner)[0] is not isolated.inner_map:
                isolated.sync()
            try:
                value = yield chunk
            except GeneratorExit:
                isolated.sync()
                run(stream.close)
                raise
            except BaseException as thrown:
                resume, value = stream.throw, thrown
            else:
                resume = stream.send
            if versions_of(copy_context())[0] is not isolated.reader_map:
                isolated.sync()
    except BaseException as error:
        isolated.leave(source, error)
        raise
    finally:
        del value
    isolated.leave(source)
    return result


async def aisolate(source: Source, snapshot: Snapshot) -> AsyncGenerator[Any, Any]:
    isolated = IsolatedContext(snapshot)
    run, inner = isolated.inner.run, isolated.inner
    try:
        if (preparing := run(source.prepare)) is not None:
            await isolated.wait(preparing)
        stream: AsyncGenerator[Any, Any] = run(source.open)
        step: Any = first_step(stream)
        on_chunk = source.on_chunk
        while True:
            try:
                chunk = await isolated.go_on(step, run(step.send, None))
            except StopIteration as done:  # The chunk was ready.
                chunk = done.value
            except StopAsyncIteration:
                break
            if on_chunk is not None:
                on_chunk = on_chunk(chunk) or on_chunk
            if versions_of(inner)[0] is not isolated.inner_map:
                isolated.sync()
            try:
                step = stream.asend((yield chunk))
            except GeneratorExit:
                isolated.sync()
                await isolated.wait(stream.aclose())
                raise
            except BaseException as thrown:
                step = stream.athrow(thrown)
            if versions_of(copy_context())[0] is not isolated.reader_map:
                isolated.sync()
    except BaseException as error:
        isolated.leave(source, error)
        raise
    isolated.leave(source)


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


def bind_to(snapshot: Snapshot, work: Any) -> Any:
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
