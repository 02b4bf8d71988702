"""A call of an agent is a run. Its pause is kept in the session, as ids only: a client may hold that."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from agent_framework import AgentMiddlewareLayer, AgentResponse
from agent_framework.observability import AgentTelemetryLayer

from bagtag.compat.patching import Patches
from bagtag.context import carriers
from bagtag.guard import Guard
from bagtag.integrations.frameworks.agent_framework import streams, workflows
from bagtag.integrations.frameworks.agent_framework.messages import as_list, contents_of, read_message
from bagtag.tracing import pauses, wrappers
from bagtag.tracing.operations import Run, current_run
from bagtag.tracing.records import Approval, Messages, RunInfo
from bagtag.tracing.wrappers import Args, Kwargs, argument

_ANSWERS = ("function_approval_response", "function_result", "computer_tool_result")

_reading = Guard("reading an Agent Framework update")


def install(patches: Patches) -> None:
    # An agent is made of layers, each with a `run` that calls the next. Only its outermost one is traced.
    for target, outer_layers in {
        "agent_framework:AgentMiddlewareLayer.run": (),
        "agent_framework.observability:AgentTelemetryLayer.run": (AgentMiddlewareLayer,),
        "agent_framework:RawAgent.run": (AgentMiddlewareLayer, AgentTelemetryLayer),
        "agent_framework:WorkflowAgent.run": (),
        "agent_framework:FunctionalWorkflowAgent.run": (),
    }.items():
        patches.wrap(target, partial(_run, outer_layers))


def _run(outer_layers: tuple[type, ...], run: Any, agent: Any, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(agent, outer_layers):
        return run(*args, **kwargs)
    if kwargs.get("stream"):
        return streams.traced(_begin, run, agent, args, kwargs)
    return _traced_call(run, agent, args, kwargs)


def _begin(agent: Any, args: Args, kwargs: Kwargs) -> Run:
    asked, session = as_list(argument(args, kwargs, 0, "messages")), kwargs.get("session")
    info = RunInfo(
        name=agent.name or "agent",
        framework="agent_framework",
        streaming=bool(kwargs.get("stream")),
        input=Messages(asked, read_message),
    )
    enclosing = current_run()
    # The framework makes up a session for an agent that is a tool or a workflow's executor.
    if session is not None and (enclosing is None or enclosing.context.framework != info.framework):
        info.thread_id = session.session_id

    answers = [content for item in asked[-1:] for content in contents_of(item) if content.type in _ANSWERS]
    if answers or kwargs.get("responses"):
        info.resuming, info.approvals = True, list(_approvals(answers))
        info.pause = pauses.load(session and session.state, identity=False)

    info.carrier, info.given = carriers.prepare(workflows.unmark(kwargs.get(workflows.CARRIER)))
    if info.carrier is not None:
        kwargs[workflows.CARRIER] = info.carrier

    run = Run(info)
    run.on_end = partial(_read_response, run, session)
    if info.streaming:
        run.on_chunk = partial(_read_update, run, session)
    return run


_traced_call = wrappers.traced(_begin, wrappers.coroutine)


def _approvals(answers: list[Any]) -> Iterator[Approval]:
    for answer in answers:
        if answer.type == "function_approval_response":
            call = answer.function_call
            yield Approval("approved" if answer.approved else "rejected", call.name, call.call_id)


def _read_update(run: Run, session: Any, update: Any) -> None:
    """A reader may leave as soon as it is asked."""
    with _reading:
        if update.user_input_requests:
            _pause(run, session, update.user_input_requests)


def _read_response(run: Run, session: Any, response: Any) -> None:
    if not isinstance(response, AgentResponse):  # A middleware may answer with anything, or nothing.
        return
    if response.user_input_requests:
        _pause(run, session, response.user_input_requests)
        return
    run.output = Messages(response.messages[-1:], read_message)
    if session is not None:
        session.state.pop(pauses.KEY, None)


def _pause(run: Run, session: Any, requests: list[Any]) -> None:
    calls = [request.function_call or request for request in requests]
    run.mark_paused(lambda: [{"name": call.name or call.type, "arguments": call.arguments} for call in calls])
    if session is not None:
        session.state[pauses.KEY] = pauses.dump(run.context, run.span.get_span_context(), identity=False)
