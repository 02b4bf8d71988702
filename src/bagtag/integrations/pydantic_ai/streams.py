"""Keeps a streamed run in the request that made it, and its context away from the reader."""

import sys
from contextlib import suppress
from types import TracebackType
from typing import Any

from bagtag.context.isolation import Room, Source, aisolate
from bagtag.context.request import await_in
from bagtag.context.scope import Snapshot, active_state
from bagtag.integrations.patches import Patches
from bagtag.integrations.pydantic_ai.runs import FRAMEWORK, infer_name
from bagtag.tracing.hooks import Args, Kwargs
from bagtag.tracing.runs import current_run

_AGENT = "pydantic_ai.agent.abstract:AbstractAgent"
_RESULT = "pydantic_ai.result:StreamedRunResult"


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
    return _RunStream(wrapped(*args, **kwargs))


class _RunStream:
    def __init__(self, native: Any) -> None:
        self._native = native
        self._made_in = Snapshot(FRAMEWORK)

    async def __aenter__(self) -> Any:
        self._room = room = Room(self._made_in)
        try:
            result = await room.wait(self._native.__aenter__())
        except BaseException:
            room.leave()
            raise
        result._bagtag = room.run(Snapshot)
        room.sync()
        self._result = result
        return result

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Any:
        room, native = self._room, self._native
        self._result.__dict__.pop("_bagtag", None)
        self.__dict__.clear()
        room.sync()
        try:
            return await room.wait(native.__aexit__(kind, error, traceback))
        finally:
            room.leave()


def _run_to_enter(result: Any) -> Snapshot | None:
    snapshot: Snapshot | None = result.__dict__.get("_bagtag")
    return None if snapshot is None or snapshot.state is active_state() else snapshot


class _Reading(Source):
    __slots__ = ()

    def close(self, error: BaseException | None) -> None:
        _after_reading(error)


def _after_reading(error: BaseException | None) -> None:
    """PydanticAI hides the reader's errors from the run, though most are the model's or a validator's."""
    if (run := current_run()) is not None and run.detail is not None:
        if isinstance(error, Exception):
            run.error = error
        with suppress(AttributeError):
            run.detail.result  # noqa: B018 - it marks a pause.


def _read_stream(wrapped: Any, result: Any, args: Args, kwargs: Kwargs) -> Any:
    stream, snapshot = wrapped(*args, **kwargs), _run_to_enter(result)
    return stream if snapshot is None else aisolate(_Reading(stream), snapshot)


async def _read(wrapped: Any, result: Any, args: Args, kwargs: Kwargs) -> Any:
    if (snapshot := _run_to_enter(result)) is None:
        return await wrapped(*args, **kwargs)
    with snapshot.scope():
        try:
            output = await wrapped(*args, **kwargs)
        except Exception as error:
            _after_reading(None if kwargs.get("allow_partial") else error)
            raise
        _after_reading(None)
        return output


def _run_stream_events(wrapped: Any, agent: Any, args: Args, kwargs: Kwargs) -> Any:
    infer_name(agent, kwargs, sys._getframe())
    events, made_in = wrapped(*args, **kwargs), Snapshot(FRAMEWORK)
    # The run starts in a task of its own, at the first read.
    if (run_agent := getattr(events, "_run_agent", None)) is not None:
        events._run_agent = lambda *args: await_in(made_in.scope(), run_agent(*args))
    return events
