"""A run's span and context. Every way to run an agent passes through `Agent.iter`."""

import sys
from itertools import islice
from types import FrameType, TracebackType
from typing import Any

from pydantic_ai import DeferredToolRequests

from bagtag.compat.patching import Patches
from bagtag.context import carriers
from bagtag.context.scope import Scope, Snapshot, active, active_state
from bagtag.context.values import usable_id
from bagtag.guard import Guard
from bagtag.tracing import errors, genai, hooks, pauses
from bagtag.tracing.hooks import Args, Kwargs
from bagtag.tracing.runs import Run

FRAMEWORK = "pydantic_ai"

_RECENT = 16
"""How far back the history is searched, so that a long one costs nothing more."""
_guard = Guard("following a PydanticAI run")


def install(patches: Patches) -> None:
    patches.wrap("pydantic_ai.agent:Agent.iter", _iter)
    patches.find("pydantic_ai.agent:Agent._infer_name")
    patches.find("pydantic_ai.agent:Agent._get_deps")
    patches.replace("pydantic_ai.run:AgentRun.result", _watch_for_pause)


def infer_name(agent: Any, kwargs: Kwargs, wrapper: FrameType) -> None:
    """An agent is named after its variable in the calling frame, which would otherwise be ours."""
    if agent.name is None and kwargs.get("infer_name", True) and hasattr(agent, "_infer_name"):
        with _guard:
            agent._infer_name(wrapper)
            kwargs["infer_name"] = False


def _iter(wrapped: Any, agent: Any, args: Args, kwargs: Kwargs) -> Any:
    infer_name(agent, kwargs, sys._getframe())
    return _Iter(wrapped, agent, args, kwargs)


class _Iter:
    """The run is current in the block's body, which is what drives it."""

    def __init__(self, *call: Any) -> None:
        self._call = call
        self._made_in = Snapshot()
        self._visit: Scope | None = None
        self._run: Run | None = None

    async def __aenter__(self) -> Any:
        wrapped, agent, args, kwargs = self._call
        if self._made_in.state is not active_state():
            self._visit = self._made_in.scope()
            self._visit.__enter__()
        self._run = run = hooks.start(_begin, agent, args, kwargs)
        try:
            self._native = wrapped(*args, **kwargs)
            self._agent_run = agent_run = await self._native.__aenter__()
        except BaseException as error:
            self._end(error)
            raise
        if run is not None:
            with _guard:
                _follow(run, agent_run)
        return agent_run

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Any:
        try:
            suppressed = await self._native.__aexit__(kind, error, traceback)
        except BaseException as raised:
            # PydanticAI's clean-up fails if another task closes the run, which is still a reader leaving.
            self._end(error if kind is GeneratorExit else raised)
            raise
        if self._run is not None and (suppressed or error is None):
            with _guard:
                if self._agent_run.result is None:
                    self._run.outcome = errors.CANCELLED
                else:
                    self._run.error = None
        self._end(None if suppressed else error)
        return suppressed

    def _end(self, error: BaseException | None) -> None:
        run, visit = self._run, self._visit
        self.__dict__.clear()
        if run is not None:
            run.end(error)
        if visit is not None:
            visit.__exit__(error and type(error), error, None)  # type: ignore[arg-type]


def _begin(agent: Any, args: Args, kwargs: Kwargs) -> Run:
    passed = kwargs.get("deps")
    deps = agent._get_deps(passed) if hasattr(agent, "_get_deps") else passed
    carrier, given = carriers.prepare(deps, agent.deps_type)
    if carrier is not None and deps is passed:
        kwargs["deps"] = carrier

    conversation = kwargs.get("conversation")
    history = (kwargs.get("message_history") if conversation is None else conversation.messages) or ()
    recent = list(islice(reversed(history), _RECENT))
    thread_id = kwargs.get("conversation_id") if conversation is None else conversation.conversation_id
    if thread_id is None:
        thread_id = next(
            filter(None, (getattr(message, "conversation_id", None) for message in recent)), None
        )
    resuming = kwargs.get("deferred_tool_results") is not None
    response = _last_response(recent) if resuming else None

    name, scope = agent.name or "agent", active()
    return Run(
        *genai.agent(name),
        known={
            "agent_id": usable_id(name),
            "framework": FRAMEWORK,
            "thread_id": None if thread_id == "new" else usable_id(thread_id),
            "user_id": usable_id(kwargs.get("user_id")),
        },
        streaming=scope is not None and scope.streaming_framework == FRAMEWORK,
        resuming=resuming,
        # History can pass through a browser, so it is never asked who the user is.
        pause=response and pauses.load(response.metadata, identity=False),
        carrier=carrier,
        given=given,
    )


def _follow(run: Run, agent_run: Any) -> None:
    agent_run._bagtag = run
    if getattr(agent_run.ctx.deps, "instrumentation_settings", None) is not None:
        run.recording = False  # PydanticAI, or Logfire, makes the model and tool spans.
    run.adopt_thread(usable_id(agent_run.conversation_id))
    run.detail = agent_run


def _last_response(newest_first: Any) -> Any:
    return next((message for message in newest_first if getattr(message, "kind", None) == "response"), None)


def _watch_for_pause(original: Any) -> property:
    """The history is marked when the result first shows, since that is when callers save it."""

    def result(agent_run: Any) -> Any:
        found = original.__get__(agent_run)
        if found is not None and isinstance(found.output, DeferredToolRequests):
            with _guard:
                mark_pause(agent_run.__dict__.get("_bagtag"), agent_run.all_messages())
        return found

    return property(result, doc=original.__doc__)


def mark_pause(run: Run | None, messages: list[Any]) -> None:
    if run is not None and run.open:
        run.outcome = errors.INTERRUPTED
        if response := _last_response(reversed(messages)):
            saved = pauses.dump(run.context, run.span.get_span_context(), identity=False)
            response.metadata = {**(response.metadata or {}), pauses.KEY: saved}
