"""Keeps a streamed run in the request that made it, and its context away from the reader."""

import sys
from collections.abc import AsyncIterator
from types import TracebackType
from typing import Any

from pydantic_ai import DeferredToolRequests

from bagtag.compat.patching import Patches
from bagtag.context.scope import Scope, Snapshot, active_state, restore, switch
from bagtag.context.streams import IsolatedContext, bind_to, first_step
from bagtag.guard import Guard
from bagtag.integrations.frameworks.pydantic_ai.runs import FRAMEWORK, infer_name, mark_pause
from bagtag.tracing.operations import current_run
from bagtag.tracing.wrappers import Args, Kwargs

_AGENT = "pydantic_ai.agent.abstract:AbstractAgent"
_RESULT = "pydantic_ai.result:StreamedRunResult"
_guard = Guard("following a PydanticAI stream")


def install(patches: Patches) -> None:
    patches.wrap(f"{_AGENT}.run_stream", _run_stream)
    patches.wrap(f"{_AGENT}.run_stream_events", _run_stream_events)
    # Reading the result runs output validators and the last tools, so it goes back into the run.
    for method in ("stream_output", "stream_text", "stream_response"):
        patches.wrap(f"{_RESULT}.{method}", _read_stream)
    for method in ("get_output", "validate_response_output", "cancel"):
        patches.wrap(f"{_RESULT}.{method}", _read)


def _run_stream(wrapped: Any, agent: Any, args: Args, kwargs: Kwargs) -> Any:
    infer_name(agent, kwargs, sys._getframe())
    return Isolated(wrapped(*args, **kwargs), Snapshot(FRAMEWORK))


class Isolated:
    """Enters and leaves `native` in the request that made it. The block's body stays in its own."""

    def __init__(self, native: Any, made_in: Snapshot) -> None:
        self._native, self._made_in = native, made_in

    async def __aenter__(self) -> Any:
        self._isolated = isolated = IsolatedContext(self._made_in)
        self._around = isolated.run(current_run)
        try:
            result = await isolated.wait(self._native.__aenter__())
        except BaseException:
            isolated.leave()
            raise
        result._bagtag = isolated.run(Snapshot)
        isolated.sync()
        self._result = result
        return result

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Any:
        isolated, native, around = self._isolated, self._native, self._around
        self._result.__dict__.pop("_bagtag", None)
        self.__dict__.clear()
        isolated.sync()
        if kind is GeneratorExit and (run := isolated.run(current_run)) and run is not around:
            run.error = run.error or error
        try:
            return await isolated.wait(native.__aexit__(kind, error, traceback))
        finally:
            isolated.leave()


def _run_to_enter(result: Any) -> Snapshot | None:
    snapshot: Snapshot | None = result.__dict__.get("_bagtag")
    return None if snapshot is None or snapshot.state is active_state() else snapshot


def _after_reading(result: Any, error: BaseException | None) -> None:
    if (run := current_run()) is None or run.detail is None:
        return
    # PydanticAI hides the reader's errors from the run, though these are the model's or a validator's.
    if isinstance(error, Exception):
        run.error = error
    with _guard:
        output = getattr(run.detail.result, "output", None)
        if isinstance(output, DeferredToolRequests):
            mark_pause(run, output, result.all_messages())  # The reader has a history of its own.


def _read_stream(wrapped: Any, result: Any, args: Args, kwargs: Kwargs) -> Any:
    stream, snapshot = wrapped(*args, **kwargs), _run_to_enter(result)
    return stream if snapshot is None else _read_in(snapshot.scope(), stream, result)


async def _read_in(scope: Scope, stream: Any, result: Any) -> AsyncIterator[Any]:
    """Visits the run for each chunk. Isolation would copy the variables that PydanticAI sets each time."""
    step = first_step(stream)
    try:
        while True:
            outside = switch(scope, scope.otel)
            try:
                chunk = await step
            except StopAsyncIteration:
                _after_reading(result, None)
                return
            except Exception as error:
                _after_reading(result, error)
                raise
            finally:
                restore(outside)
            yield chunk
            step = anext(stream)
    finally:
        scope.end()
        await stream.aclose()


async def _read(wrapped: Any, result: Any, args: Args, kwargs: Kwargs) -> Any:
    if (snapshot := _run_to_enter(result)) is None:
        return await wrapped(*args, **kwargs)
    with snapshot.scope():
        try:
            output = await wrapped(*args, **kwargs)
        except Exception as error:
            _after_reading(result, None if kwargs.get("allow_partial") else error)
            raise
        _after_reading(result, None)
        return output


def _run_stream_events(wrapped: Any, agent: Any, args: Args, kwargs: Kwargs) -> Any:
    infer_name(agent, kwargs, sys._getframe())
    events, made_in = wrapped(*args, **kwargs), Snapshot(FRAMEWORK)
    # The run starts in a task of its own, at the first read.
    if (run_agent := getattr(events, "_run_agent", None)) is not None:
        events._run_agent = lambda *args: bind_to(made_in, run_agent(*args))
    return events
