"""A call of `Runner` is one run. Within it, each agent is the `agent_id` of its own work.

A pause is kept in the event that asks. Events also go to the caller, so it is saved as ids only.
"""

from asyncio import CancelledError
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent

from bagtag import names
from bagtag.compat.patching import Patches
from bagtag.context.scope import Snapshot, current, is_inbound
from bagtag.context.streams import bind_to
from bagtag.guard import Guard
from bagtag.integrations.frameworks.google_adk.messages import read_content
from bagtag.tracing import pauses, wrappers
from bagtag.tracing.operations import Run, current_run
from bagtag.tracing.pauses import Pause
from bagtag.tracing.records import Approval, Messages, RunInfo
from bagtag.tracing.wrappers import Args, Kwargs

_CONFIRMATION = "adk_request_confirmation"
_OWN_METRICS = frozenset(
    {
        names.MODEL_DURATION_METRIC,
        names.TOKEN_METRIC,
        names.TOOL_DURATION_METRIC,
        names.AGENT_DURATION_METRIC,
        names.WORKFLOW_DURATION_METRIC,
    }
)

_reading = Guard("reading an event of Google ADK")


def install(patches: Patches) -> None:
    patches.wrap("google.adk.runners:Runner.run", _run_in_a_thread)
    wrappers.trace(patches, "google.adk.runners:Runner.run_async", _begin)
    wrappers.trace(patches, "google.adk.runners:Runner.run_live", _begin)
    patches.wrap("google.adk.runners:Runner._get_output_event", _save_pause)
    patches.wrap("google.adk.agents:BaseAgent.run_async", _run_agent)
    patches.wrap("google.adk.agents:BaseAgent.run_live", _run_agent)


def _run_in_a_thread(run: Any, runner: object, args: Args, kwargs: Kwargs) -> Any:
    """At its first read this generator calls `run_async`, in a copy of the reader's context."""
    return bind_to(Snapshot(), run(*args, **kwargs))


async def _begin(runner: Any, args: Args, kwargs: Kwargs) -> Run:
    message, root = kwargs.get("new_message"), runner.agent
    mode = getattr(kwargs.get("run_config"), "streaming_mode", None)
    info = RunInfo(
        name=root.name,
        framework="google_adk",
        kind="agent" if isinstance(root, BaseAgent) else "workflow",
        streaming="live_request_queue" in kwargs or getattr(mode, "value", None) is not None,
    )
    answers = [
        part.function_response for part in getattr(message, "parts", None) or () if part.function_response
    ]
    if answers:
        info.resuming = True
        asking = await _asking_events(runner, kwargs, {answer.id for answer in answers})
        info.pause, info.approvals = _pause_in(asking), list(_approvals(answers, asking))
        if len(info.approvals) < len(answers):
            info.answer = lambda: [answer.response for answer in answers]
    elif message is not None:
        info.input = Messages([message], read_content)
    else:
        info.resuming = bool(kwargs.get("invocation_id"))

    # An agent that is called as a tool gets a runner of its own, with a session that is thrown away.
    if type(runner).__module__ != "google.adk.tools.agent_tool":
        session = kwargs.get("session")
        info.thread_id = session.id if session else kwargs.get("session_id")
        # That user owns the session. A caller who answers its question may be anyone.
        if not (info.resuming and is_inbound()):
            info.user_id = session.user_id if session else kwargs.get("user_id")

    run = Run(info)
    run.own_metrics = _OWN_METRICS
    events = _Events(run, ends_with_reply=isinstance(root, LlmAgent), abort=kwargs.get("abort_signal"))
    run.on_chunk, run.on_end = events.read, events.end
    return run


async def _asking_events(runner: Any, kwargs: Kwargs, answered: set[str]) -> list[Any]:
    # The runner is about to load the session too, and will raise the same error to its caller.
    with suppress(Exception):
        session = await runner.session_service.get_session(
            app_name=runner.app_name,
            user_id=kwargs["user_id"],
            session_id=kwargs["session_id"],
            config=getattr(kwargs.get("run_config"), "get_session_config", None),
        )
        return [event for event in session.events if answered & set(event.long_running_tool_ids or ())]
    return []


def _pause_in(asking: list[Any]) -> Pause | None:
    return pauses.load(asking[-1].custom_metadata, identity=False) if asking else None


def _approvals(answers: list[Any], asking: list[Any]) -> Iterator[Approval]:
    questions = {call.id: call.args or {} for event in asking for call in event.get_function_calls()}
    for answer in answers:
        confirmed = (answer.response or {}).get("confirmed")
        if answer.name == _CONFIRMATION and isinstance(confirmed, bool):
            call = questions.get(answer.id, {}).get("originalFunctionCall", {})
            yield Approval("approved" if confirmed else "rejected", call.get("name"), call.get("id"))


def _question(call: Any) -> dict[str, object]:
    if call.name == _CONFIRMATION and (original := (call.args or {}).get("originalFunctionCall")):
        return {"name": original.get("name"), "arguments": original.get("args")}
    return {"name": call.name, "arguments": call.args}


class _Events:
    """Follows the events of one run. How it ended shows only in the last of them."""

    def __init__(self, run: Run, *, ends_with_reply: bool, abort: Any) -> None:
        self._run, self._ends_with_reply, self._abort = run, ends_with_reply, abort
        self._last: Any = None
        self._questions: list[object] = []

    def read(self, event: Any) -> None:
        self._last = event
        with _reading:
            if event.partial:
                return
            if event.long_running_tool_ids:
                calls = [
                    call for call in event.get_function_calls() if call.id in event.long_running_tool_ids
                ]
                self._questions += map(_question, calls)
                self._run.mark_paused(lambda: self._questions)
            elif event.output is not None:
                self._run.output = lambda: event.output
            elif event.content and event.is_final_response():
                self._run.output = Messages([event.content], read_content)

    def end(self, result: object) -> None:
        run, last = self._run, self._last
        if self._abort is not None and self._abort.is_set():
            run.error = run.error or CancelledError()
        elif last is None or last.partial:
            return
        elif last.error_code and not last.content and not isinstance(run.error, Exception):
            run.fail(last.error_code)
        elif self._ends_with_reply and last.content and last.is_final_response():
            run.mark_finished()  # ADK's own tutorials stop reading here.


def _save_pause(get_event: Any, runner: object, args: Args, kwargs: Kwargs) -> Any:
    """Each event passes through here, between the plugins and the session."""
    event = get_event(*args, **kwargs)
    with _reading:
        if event.long_running_tool_ids and (run := current_run()) is not None:
            saved = pauses.dump(run.context, run.span.get_span_context(), identity=False)
            event.custom_metadata = {**(event.custom_metadata or {}), pauses.KEY: saved}
    return event


def _run_agent(run: Any, agent: Any, args: Args, kwargs: Kwargs) -> Any:
    """Sub-agents may work at the same time, so each has a scope of its own. ADK makes their spans."""
    if current_run() is None or current().agent_id == agent.name:
        return run(*args, **kwargs)
    return _traced_agent(run, agent, args, kwargs)


def _begin_agent(agent: Any, args: Args, kwargs: Kwargs) -> Run:
    run = Run(RunInfo(name=agent.name, framework="google_adk"), span=False)
    run.own_metrics = _OWN_METRICS
    return run


_traced_agent = wrappers.traced(_begin_agent, wrappers.async_generator)
