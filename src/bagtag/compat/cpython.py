"""What bagtag reads of CPython's frames, context variables and process pools."""

import gc
import sys
from collections.abc import AsyncIterator, Callable, Container, Generator, Sequence
from contextlib import suppress
from contextvars import Context, ContextVar
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_ITERABLE_COROUTINE
from opcode import opmap
from types import FrameType, coroutine
from typing import Any

from bagtag.compat.checks import check

_ASYNC = CO_COROUTINE | CO_ASYNC_GENERATOR
_SUSPENDABLE = _ASYNC | CO_GENERATOR
_RESUME_AFTER_AWAIT = 3


def _map_follows_the_values() -> bool:
    context = Context()
    (before,) = gc.get_referents(context)
    unchanged = gc.get_referents(context.copy())[0] is before
    context.run(ContextVar[int]("probe").set, 1)
    return unchanged and gc.get_referents(context)[0] is not before


def _always_new(context: Context) -> Sequence[object]:
    return (object(),)


versions_of: Callable[[Context], Sequence[object]] = _always_new
"""`versions_of(context)[0]` stays the same object for as long as no variable in `context` is set.

A context keeps its values in one immutable map, and this finds it. `==` would compare the
application's objects, and take a new list for the old one. The context must not be entered.
"""
if check(
    "the map inside contextvars.Context",
    _map_follows_the_values,
    fallback="A stream compares every context variable at each chunk, which is slower.",
):
    versions_of = gc.get_referents


def context_of_task(task: Any) -> Context | None:
    """The context that an asyncio task runs in, which has no public name before Python 3.12."""
    if hasattr(task, "get_context"):
        return task.get_context()  # type: ignore[no-any-return]
    return next((held for held in gc.get_referents(task) if type(held) is Context), None)


def context_of_runner(runner: object) -> Context | None:
    """The context that an `asyncio.Runner` runs its coroutines in, once it has one."""
    return next((held for held in vars(runner).values() if type(held) is Context), None)


def pool_workers_result_pipe(process: Any) -> object:
    """The pipe on which `process` sends its results, if it is a worker of a standard pool."""
    target = getattr(process, "_target", None)
    if getattr(target, "__module__", None) not in ("multiprocessing.pool", "concurrent.futures.process"):
        return None
    results = getattr(process, "_args", ())[1:2]
    return getattr(results[0], "_writer", None) if results else None


def calling_frame(depth: int) -> FrameType | None:
    """The frame `depth` calls above the function that asks, or `None` if frames cannot be followed."""
    if not _CAN_FOLLOW_FRAMES:
        return None
    return sys._getframe(depth + 1)


def is_generator(frame: FrameType) -> bool:
    """Whether `frame` yields values to a reader, as opposed to being a coroutine written with `yield`."""
    code = frame.f_code
    if code.co_flags & CO_ITERABLE_COROUTINE or code.co_name == "__await__":
        return False
    return bool(code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR))


def is_in_yield_from(frame: FrameType) -> bool:
    """Whether `frame`, which has called a generator, is a generator that passes on all that it yields."""
    if not frame.f_code.co_flags & CO_GENERATOR:
        return False
    instructions, position = frame.f_code.co_code, frame.f_lasti
    while instructions[position] == opmap["CACHE"]:
        position -= 2
    return instructions[position] in (opmap["SEND"], opmap["YIELD_VALUE"], opmap["RESUME"])


def is_working(generator: FrameType) -> bool:
    """Whether a generator is running or is in an `await`, as opposed to being stopped at a `yield`."""
    if generator.f_back is not None:
        return True
    instructions = generator.f_code.co_code
    # Python 3.13 stops on the instruction that resumes, and older versions just before it.
    for position in (generator.f_lasti, generator.f_lasti + 2):
        if instructions[position : position + 1] == bytes([opmap["RESUME"]]):
            return instructions[position + 1] & 3 == _RESUME_AFTER_AWAIT
    return False


def innermost(frames: Container[FrameType], stop_at_module: str) -> FrameType:
    """The nearest of `frames` on the current task's stack, or else the frame at which the search stopped.

    The search stops at a frame of the named module, and at the task's outermost coroutine.
    """
    frame = sys._getframe(1)
    while frame not in frames and frame.f_globals.get("__name__") != stop_at_module:
        caller = frame.f_back
        if caller is None:
            break
        if frame.f_code.co_flags & _ASYNC and not caller.f_code.co_flags & _SUSPENDABLE:
            break
        frame = caller
    return frame


def _frames_show_what_a_generator_does() -> bool:
    @coroutine
    def pause() -> Generator[None, None, None]:
        yield

    async def generator() -> AsyncIterator[None]:
        await pause()
        yield

    def drive() -> bool:
        stream: Any = generator()
        step = stream.asend(None)
        step.send(None)
        while_awaiting = is_working(stream.ag_frame)
        with suppress(StopIteration):
            step.send(None)
        at_yield = is_working(stream.ag_frame)
        with suppress(StopIteration):
            stream.aclose().send(None)
        return while_awaiting and not at_yield and sys._getframe().f_code is drive.__code__

    return drive()


_CAN_FOLLOW_FRAMES = check(
    "generator frames",
    _frames_show_what_a_generator_does,
    fallback="A `with request()` block in a generator also applies to its reader; use the decorator.",
)
