"""A call of `Runner` is one run, however many agents it is handed off to."""

from asyncio import CancelledError
from collections.abc import Iterator
from functools import partial
from typing import Any

from agents.run_context import RunContextWrapper
from agents.run_state import RunState

from bagtag.compat.patching import Patches
from bagtag.context import carriers
from bagtag.guard import Guard
from bagtag.integrations.frameworks.model_apis.fields import get
from bagtag.integrations.frameworks.openai.responses import read_input
from bagtag.integrations.frameworks.openai_agents import states
from bagtag.integrations.frameworks.openai_agents.other_tracers import Traced, traced_by_others
from bagtag.tracing import wrappers
from bagtag.tracing.operations import Run
from bagtag.tracing.records import Approval, RunInfo
from bagtag.tracing.wrappers import Args, Kwargs, argument

_reading = Guard("reading an OpenAI Agents run")


def install(patches: Patches) -> None:
    wrappers.trace(patches, "agents.run:AgentRunner.run", _begin)
    streamed = wrappers.outlasting(_follow_task)
    wrappers.trace(patches, "agents.run:AgentRunner.run_streamed", partial(_begin, streaming=True), streamed)
    for field in ("_context", "_conversation_id", "_current_agent", "_current_step"):
        patches.require(f"agents.run_state:RunState.{field}")
    for field in ("_cancel_mode", "_stored_exception"):
        patches.require(f"agents.result:RunResultStreaming.{field}")


def _begin(runner: object, args: Args, kwargs: Kwargs, *, streaming: bool = False) -> Run:
    agent, asked = argument(args, kwargs, 0, "starting_agent"), argument(args, kwargs, 1, "input")
    info = RunInfo(
        name=agent.name, framework="openai_agents", streaming=streaming, thread_id=_thread_id(kwargs)
    )
    context = kwargs.get("context")
    if isinstance(asked, RunState):
        info.resuming, info.pause = True, states.pause_in(asked)
        with _reading:
            info.name = (asked._current_agent or agent).name
            info.thread_id = asked._conversation_id or info.thread_id
            info.approvals = list(_approvals(asked))
            if context is None and asked._context is not None:
                context = asked._context.context
                if type(context) is carriers.RunDict:
                    context = context.shared  # The paused run's own dict still holds that run's context.
    else:
        info.input = read_input(asked)

    if isinstance(context, RunContextWrapper):
        # An agent that is called as a tool gets its caller's carrier in this form.
        info.carrier, info.given = carriers.prepare(context.context)
        if info.carrier is not context.context:
            info.carrier = None  # A run's own dict could only be put there by changing the wrapper.
    else:
        info.carrier, info.given = carriers.prepare(context)
        if info.carrier is not None and info.carrier is not context:
            kwargs["context"] = info.carrier

    run = Run(info)
    run.on_end = partial(_read_result, run)
    with _reading:
        run.detail = traced_by_others(kwargs.get("run_config"))
        run.traced_elsewhere = run.detail is Traced.ALL_STEPS
    return run


def _thread_id(kwargs: Kwargs) -> object:
    session_id = getattr(kwargs.get("session"), "session_id", None)
    return kwargs.get("conversation_id") or session_id or get(kwargs.get("run_config"), "group_id")


def _approvals(state: RunState[Any]) -> Iterator[Approval]:
    """An agent that is a tool reports its own. `get_approval_status` is no use here: it changes the state."""
    for asked in getattr(state._current_step, "interruptions", ()):
        if asked.agent is state._current_agent:
            approved = state._context.is_tool_approved(asked.name, asked.call_id)
            if approved is not None:
                yield Approval("approved" if approved else "rejected", asked.name, asked.call_id)


def _read_result(run: Run, result: Any) -> None:
    if result is None:
        return
    if states.is_paused(result):
        run.mark_paused(
            lambda: [{"name": asked.name, "arguments": asked.arguments} for asked in result.interruptions]
        )
        states.keep_pause(result, run)
    else:
        run.output = lambda: result.final_output


def _follow_task(run: Run, result: Any) -> Any:
    """`run_streamed` returns at once. The run goes on in a task, which inherits it, apart from the reader."""
    run.leave()
    with _reading:
        result.run_loop_task.add_done_callback(lambda task: _end_stream(run, result))
    return result


def _end_stream(run: Run, result: Any) -> None:
    error = None
    with _reading:
        error = _error_of(result)
    run.end(error, result)


def _error_of(result: Any) -> BaseException | None:
    """What the reader will be told. The task itself often ends quietly."""
    error: BaseException | None = result.run_loop_exception or result._stored_exception
    if error is not None or result.final_output is not None or states.is_paused(result):
        return error
    if result.run_loop_task.cancelled() or result._cancel_mode != "none":
        return CancelledError()
    return None
