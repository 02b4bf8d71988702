"""A run's span and context. Every way to run an agent passes through `Agent.iter`."""

import asyncio
import sys
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any

from pydantic_ai import AgentRun, DeferredToolRequests

from bagtag.compat.patching import Patches
from bagtag.context import carriers
from bagtag.context.scope import active
from bagtag.guard import Guard
from bagtag.integrations.frameworks.model_apis.fields import get, items
from bagtag.integrations.frameworks.pydantic_ai import conversation
from bagtag.tracing import pauses, wrappers
from bagtag.tracing.operations import Run
from bagtag.tracing.records import RunInfo
from bagtag.tracing.wrappers import Args, Kwargs, argument

FRAMEWORK = "pydantic_ai"

_RECENT = 16
"""How far back the history is searched, so that a long one costs nothing more."""
_guard = Guard("following a PydanticAI run")


def install(patches: Patches) -> None:
    patches.wrap("pydantic_ai.agent:Agent.iter", _iter)
    patches.require("pydantic_ai.agent:Agent._infer_name")
    patches.require("pydantic_ai.agent:Agent._get_deps")
    patches.replace("pydantic_ai.run:AgentRun.result", _watch_for_pause)


def infer_name(agent: Any, kwargs: Kwargs, wrapper: FrameType) -> None:
    """An agent is named after its variable in the calling frame, which would otherwise be ours."""
    if agent.name is None and kwargs.get("infer_name", True) and hasattr(agent, "_infer_name"):
        with _guard:
            agent._infer_name(wrapper)
            kwargs["infer_name"] = False


def _iter(wrapped: Any, agent: Any, args: Args, kwargs: Kwargs) -> Any:
    infer_name(agent, kwargs, sys._getframe())
    # The run is current in the block's body, which is what drives it.
    return wrappers.context_manager(_begin, wrapped, agent, args, kwargs, on_enter=_follow)


def _begin(agent: Any, args: Args, kwargs: Kwargs) -> Run:
    scope = active()
    info = RunInfo(
        name=agent.name or "agent",
        framework=FRAMEWORK,
        streaming=scope is not None and scope.streaming_framework == FRAMEWORK,
        user_id=kwargs.get("user_id"),
    )
    passed = kwargs.get("deps")
    deps = agent._get_deps(passed) if hasattr(agent, "_get_deps") else passed
    info.carrier, info.given = carriers.prepare(deps, agent.deps_type)
    if info.carrier is not None and deps is passed:
        kwargs["deps"] = info.carrier

    history, thread_id = kwargs.get("message_history"), kwargs.get("conversation_id")
    if (saved := kwargs.get("conversation")) is not None:
        history, thread_id = saved.messages, saved.conversation_id
    recent = list(islice(reversed(history or ()), _RECENT))
    if thread_id is None:
        thread_id = next(filter(None, (get(message, "conversation_id") for message in recent)), None)
    info.thread_id = None if thread_id == "new" else thread_id
    info.input = conversation.input_of(argument(args, kwargs, 0, "user_prompt"), recent)

    if (results := kwargs.get("deferred_tool_results")) is not None:
        response = _last_response(recent)
        info.resuming = True
        # History can pass through a browser, so it is never asked who the user is.
        info.pause = pauses.load(get(response, "metadata"), identity=False)
        info.approvals = conversation.approvals(results, items(response, "parts"))
        info.answer = conversation.answer(results)
    return Run(info)


def _follow(run: Run, agent_run: Any) -> None:
    agent_run._bagtag = run
    run.adopt_thread(agent_run.conversation_id)
    run.detail = agent_run
    run.on_end = partial(_note_result, run)


def is_instrumented(run: Run) -> bool:
    """Whether PydanticAI, or Logfire, makes the spans of the agent's own model and tool calls."""
    return (
        isinstance(run.detail, AgentRun)
        and getattr(run.detail.ctx.deps, "instrumentation_settings", None) is not None
    )


def _note_result(run: Run, agent_run: Any) -> None:
    if agent_run is None:  # The block raised.
        return
    result = agent_run.result
    if result is None:  # The block was left before the agent had finished.
        run.error = run.error or asyncio.CancelledError()
        return
    run.error = None  # The run has recovered from any error that its reader met.
    if not isinstance(result.output, DeferredToolRequests):
        run.output = conversation.output_of(result)


def _last_response(newest_first: Any) -> Any:
    return next((message for message in newest_first if get(message, "kind") == "response"), None)


def _watch_for_pause(original: Any) -> property:
    """The history is marked when the result first shows, since that is when callers save it."""

    def result(agent_run: Any) -> Any:
        found = original.__get__(agent_run)
        if found is not None and isinstance(found.output, DeferredToolRequests):
            with _guard:
                mark_pause(agent_run.__dict__.get("_bagtag"), found.output, agent_run.all_messages())
        return found

    return property(result, doc=original.__doc__)


def mark_pause(run: Run | None, requests: DeferredToolRequests, history: list[Any]) -> None:
    if run is None or not run.open:
        return
    run.mark_paused(conversation.question(requests))
    if response := _last_response(reversed(history)):
        saved = pauses.dump(run.context, run.span.get_span_context(), identity=False)
        response.metadata = {**(response.metadata or {}), pauses.KEY: saved}
