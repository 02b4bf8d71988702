"""A call of an agent, a graph or a swarm is a run.

Its pause is kept with Strands' own record of the interrupt. A session manager saves that on the server,
the application never reads it, and Strands clears it once the run has gone on.
"""

from asyncio import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from strands import Agent
from strands.agent import AgentResult
from strands.hooks import BeforeMultiAgentInvocationEvent
from strands.multiagent.base import MultiAgentResult

from bagtag.compat.patching import Patches
from bagtag.context import carriers
from bagtag.guard import Guard
from bagtag.integrations.frameworks.strands.messages import as_messages, read_message
from bagtag.tracing import pauses, wrappers
from bagtag.tracing.operations import Run, current_run
from bagtag.tracing.records import Messages, RunInfo
from bagtag.tracing.wrappers import Args, Kwargs, argument

_PAUSE = "bagtag.pause"
"""The other keys of the record are the ids of a graph's nodes."""
_RESTORE = "_on_before_multi_agent_invocation"

_reading = Guard("reading a run of Strands")


@dataclass(slots=True)
class _Call:
    target: object
    """The agent, graph or swarm."""
    reads_own_stream: bool
    """`invoke_async` is about to call `stream_async`, which is the same run."""


def install(patches: Patches) -> None:
    for module, name in (
        ("agent.agent", "Agent"),
        ("multiagent.graph", "Graph"),
        ("multiagent.swarm", "Swarm"),
    ):
        patches.wrap(f"strands.{module}:{name}.invoke_async", _invoke)
        patches.wrap(f"strands.{module}:{name}.stream_async", _stream)
    patches.wrap("strands.interrupt:_InterruptState.activate", _save_pause)
    patches.require(f"strands.session:SnapshotSessionManager.{_RESTORE}")


def _invoke(invoke: Any, target: object, args: Args, kwargs: Kwargs) -> Any:
    return _traced_call(invoke, target, *_carrier_by_name(target, args, kwargs))


def _stream(stream: Any, target: object, args: Args, kwargs: Kwargs) -> Any:
    call = getattr(current_run(), "detail", None)
    if isinstance(call, _Call) and call.target is target and call.reads_own_stream:
        call.reads_own_stream = False
        return stream(*args, **kwargs)
    return _traced_stream(stream, target, *_carrier_by_name(target, args, kwargs))


def _carrier_by_name(target: object, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """A graph or a swarm also takes it by position, where it could not be replaced."""
    if len(args) == 2 and not isinstance(target, Agent) and "invocation_state" not in kwargs:
        return args[:1], kwargs | {"invocation_state": args[1]}
    return args, kwargs


async def _begin(target: Any, args: Args, kwargs: Kwargs, *, streaming: bool) -> Run:
    if isinstance(target, Agent):
        info = RunInfo(name=target.name, framework="strands", streaming=streaming)
        asked, sessions = argument(args, kwargs, 0, "prompt"), getattr(target, "_session_manager", None)
    else:
        info = RunInfo(name=target.id, framework="strands", kind="workflow", streaming=streaming)
        asked, sessions = argument(args, kwargs, 0, "task"), target.session_manager
    info.thread_id = getattr(sessions, "session_id", None)  # Without a manager, an agent's own is random.

    blocks = asked if isinstance(asked, list) else []
    answers = [block["interruptResponse"] for block in blocks if _is_answer(block)]
    if answers:
        info.resuming, info.answer = True, lambda: [answer["response"] for answer in answers]
        if not isinstance(target, Agent):
            await _restore(target, sessions)
        with _reading:
            if saved := target._interrupt_state.context.get(_PAUSE):
                info.pause = pauses.load({pauses.KEY: saved}, identity=True)
    else:
        info.input = Messages(partial(as_messages, asked), read_message)

    info.carrier, info.given = carriers.prepare(kwargs.get("invocation_state"))
    if info.carrier is not None:
        kwargs["invocation_state"] = info.carrier

    run = Run(info)
    run.detail = _Call(target, reads_own_stream=not streaming)
    if streaming:
        run.on_chunk = partial(_read_event, run)
    else:
        run.on_end = partial(_read_result, run)
    return run


_traced_call = wrappers.traced(partial(_begin, streaming=False), wrappers.coroutine)
_traced_stream = wrappers.traced(partial(_begin, streaming=True), wrappers.async_generator)


async def _restore(team: object, sessions: object) -> None:
    """A snapshot of a graph or a swarm is loaded once, as its first call begins. The run needs it sooner."""
    if restore := getattr(sessions, _RESTORE, None):
        with suppress(Exception):  # The team will try again, and raise the same error to its caller.
            await restore(BeforeMultiAgentInvocationEvent(team))


def _is_answer(block: object) -> bool:
    return isinstance(block, dict) and "interruptResponse" in block


def _read_event(run: Run, event: Any) -> None:
    if isinstance(event, dict) and isinstance(event.get("result"), AgentResult | MultiAgentResult):
        with _reading:
            _read_result(run, event["result"])
            run.mark_finished()


def _read_result(run: Run, result: Any) -> None:
    if result is None:
        return
    state = result.stop_reason if isinstance(result, AgentResult) else result.status.value
    if state in ("interrupt", "interrupted", "checkpoint"):
        questions = result.interrupts or ()
        run.mark_paused(lambda: [{"name": asked.name, "reason": asked.reason} for asked in questions])
    elif state == "cancelled":
        run.error = CancelledError()
    elif state == "failed":
        run.fail("workflow_failed")
    elif getattr(result, "structured_output", None) is not None:
        run.output = lambda: result.structured_output
    else:
        run.output = Messages(partial(_last_reply, result), read_message)


def _last_reply(result: Any) -> list[Any]:
    if isinstance(result, AgentResult):
        return [result.message]
    order = getattr(result, "execution_order", None) or getattr(result, "node_history", None)
    last = result.results.get(order[-1].node_id) if order else None
    return [reply.message for reply in last.get_agent_results()[-1:]] if last else []


def _save_pause(activate: Any, record: Any, args: Args, kwargs: Kwargs) -> Any:
    with _reading:
        if (run := current_run()) is not None:
            record.context[_PAUSE] = pauses.dump(run.context, run.span.get_span_context(), identity=True)
    return activate(*args, **kwargs)
