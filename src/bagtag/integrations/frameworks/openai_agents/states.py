"""A pause goes from a result to its `RunState`, and through that state's JSON to another process.

The JSON may pass through a client, so it gets only ids, and a context in the carrier is left out of it.
"""

from copy import copy
from dataclasses import is_dataclass
from typing import Any

from agents.run_state import RunState

from bagtag.compat.patching import Patches
from bagtag.context.carriers import FIELD
from bagtag.context.model import RequestContext
from bagtag.guard import Guard
from bagtag.tracing import pauses
from bagtag.tracing.operations import Run
from bagtag.tracing.pauses import Pause
from bagtag.tracing.wrappers import Args, Kwargs, argument

_PAUSE = "_bagtag_pause"
"""The attribute of a result or a state that holds the saved pause."""
_HAD_CONTEXT = "bagtag_carrier"
"""The key of the JSON which says that the carrier's empty `request_context` is bagtag's."""

_saving = Guard("saving an OpenAI Agents pause")


def install(patches: Patches) -> None:
    patches.wrap("agents.result:RunResult.to_state", _to_state)
    patches.wrap("agents.result:RunResultStreaming.to_state", _to_state)
    patches.wrap("agents.run_state:RunState.to_json", _to_json)
    patches.wrap("agents.run_state:RunState.from_json", _from_json)
    patches.wrap("agents.run_state:RunState._serialize_context_payload", _serialize_carrier)


def is_paused(result: Any) -> bool:
    return bool(result.interruptions or getattr(result, "checkpoint_reason", None))


def keep_pause(result: object, run: Run) -> None:
    setattr(result, _PAUSE, pauses.dump(run.context, run.span.get_span_context(), identity=False))


def pause_in(state: RunState[Any]) -> Pause | None:
    if not hasattr(state, _PAUSE):
        return None
    return pauses.load({pauses.KEY: getattr(state, _PAUSE)}, identity=False)


def _to_state(to_state: Any, result: object, args: Args, kwargs: Kwargs) -> Any:
    state = to_state(*args, **kwargs)
    with _saving:
        if hasattr(result, _PAUSE):
            setattr(state, _PAUSE, getattr(result, _PAUSE))
    return state


def _to_json(to_json: Any, state: RunState[Any], args: Args, kwargs: Kwargs) -> Any:
    saved = to_json(*args, **kwargs)
    with _saving:
        if hasattr(state, _PAUSE):
            saved[pauses.KEY] = getattr(state, _PAUSE)
        if _holds_context(_carrier_of(state)):
            saved[_HAD_CONTEXT] = True
    return saved


def _from_json(from_json: Any, owner: object, args: Args, kwargs: Kwargs) -> Any:
    # The SDK keeps the saved state out of an error's frames, so only these two values are held.
    saved = argument(args, kwargs, 1, "state_json")
    if not isinstance(saved, dict):
        return from_json(*args, **kwargs)
    return _restore(from_json(*args, **kwargs), saved.get(pauses.KEY), _HAD_CONTEXT in saved)


async def _restore(restoring: Any, pause: object, had_context: bool) -> Any:
    state = await restoring
    with _saving:
        if isinstance(pause, str):
            setattr(state, _PAUSE, pause)
        carrier = _carrier_of(state)
        if had_context and type(carrier) is dict and carrier.get(FIELD) == {}:
            state._context.context = carrier | {FIELD: RequestContext()}
    return state


def _serialize_carrier(serialize: Any, state: RunState[Any], args: Args, kwargs: Kwargs) -> Any:
    """Saves the carrier's `RequestContext` as `{}`. The SDK cannot write one, and would drop the rest too."""
    wrapper = None
    with _saving:
        if _holds_context(carrier := _carrier_of(state)):
            wrapper = state._context
            if is_dataclass(carrier) and not kwargs.get("context_serializer"):
                emptied: Any = copy(wrapper)
                emptied.context = copy(carrier)
                object.__setattr__(emptied.context, FIELD, {})
                state._context = emptied
    if wrapper is None:
        return serialize(*args, **kwargs)
    try:
        saved = serialize(*args, **kwargs)
    finally:
        state._context = wrapper
    with _saving:
        fields = saved[0]
        if fields and fields.get(FIELD) is not None:
            fields[FIELD] = {}
    return saved


def _carrier_of(state: RunState[Any]) -> Any:
    return getattr(getattr(state, "_context", None), "context", None)


def _holds_context(carrier: object) -> bool:
    value = carrier.get(FIELD) if isinstance(carrier, dict) else getattr(carrier, FIELD, None)
    return isinstance(value, RequestContext)
