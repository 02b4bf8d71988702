"""A graph's runs: their spans, their context, and how they end."""

import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from langgraph.errors import GraphInterrupt
from pydantic import BaseModel

from bagtag import runtime
from bagtag.compat.patching import Patches
from bagtag.context import carriers
from bagtag.context.scope import Snapshot
from bagtag.context.streams import bind_to
from bagtag.guard import Guard
from bagtag.integrations.frameworks.langchain.config import Config, labels_of, run_name
from bagtag.integrations.frameworks.langgraph import checkpoints, conversation
from bagtag.integrations.frameworks.langgraph.graph_run import GraphRun, current_graph_run
from bagtag.tracing import wrappers
from bagtag.tracing.operations import Run
from bagtag.tracing.records import RunInfo
from bagtag.tracing.wrappers import Args, Kwargs, Wrapper, argument

_Begin = Callable[[bool, Any, Args, Kwargs], Run | Awaitable[Run]]

_AGENT_MAKERS = ("langchain_create_agent", "deepagents")
_guard = Guard("reading how a graph ended")


def install(patches: Patches) -> None:
    _wrap_runs(patches, "langgraph.pregel.main:Pregel", _begin, _abegin)
    patches.after_import(
        "langgraph.pregel.remote",
        partial(_wrap_runs, patches, "langgraph.pregel.remote:RemoteGraph", _begin_remote, _begin_remote),
    )
    patches.wrap("langgraph.pregel.main:Pregel._apregel_stream_v3", _remember_until_awaited)
    patches.wrap("langgraph.pregel._loop:PregelLoop._suppress_interrupt", _note_the_ending)


def _wrap_runs(patches: Patches, cls: str, begin: _Begin, abegin: _Begin) -> None:
    wrappers.trace(patches, f"{cls}.invoke", partial(begin, False))
    wrappers.trace(patches, f"{cls}.ainvoke", partial(abegin, False))
    stream = wrappers.traced(partial(begin, True), wrappers.generator)
    patches.wrap(f"{cls}.stream", partial(_unless_invoked, stream))
    astream = wrappers.traced(partial(abegin, True), wrappers.async_generator)
    patches.wrap(f"{cls}.astream", partial(_unless_invoked, astream))


def _unless_invoked(traced: Wrapper, wrapped: Any, graph: Any, args: Args, kwargs: Kwargs) -> Any:
    """`invoke` reads `stream`, and the two are one run."""
    run = current_graph_run()
    if run is not None and run.detail.invoking is graph:
        run.detail.invoking = None
        return wrapped(*args, **kwargs)
    return traced(wrapped, graph, args, kwargs)


def _remember_until_awaited(wrapped: Any, graph: Any, args: Args, kwargs: Kwargs) -> Any:
    """Version 3 of `astream_events` makes its stream only when it is awaited.

    A wrapper of the public method would take the caller's place in its deprecation warning.
    """
    return bind_to(Snapshot(), wrapped(*args, **kwargs))


def _begin(streaming: bool, graph: Any, args: Args, kwargs: Kwargs) -> Run:
    thread = checkpoints.thread_to_resume(graph, args, kwargs)
    found = None if thread is None else checkpoints.find_pause(graph, thread)
    return _start_local(streaming, graph, args, kwargs, found)


def _abegin(streaming: bool, graph: Any, args: Args, kwargs: Kwargs) -> Run | Awaitable[Run]:
    thread = checkpoints.thread_to_resume(graph, args, kwargs)
    if thread is None:
        return _start_local(streaming, graph, args, kwargs, None)

    async def resume() -> Run:
        return _start_local(streaming, graph, args, kwargs, await checkpoints.afind_pause(graph, thread))

    return resume()


def _start_local(
    streaming: bool, graph: Any, args: Args, kwargs: Kwargs, found: checkpoints.Found | None
) -> Run:
    info = _describe(streaming, graph, args, kwargs)
    if (context := kwargs.get("context")) is not None:
        context = _as_schema(context, graph.context_schema)
        info.carrier, info.given = carriers.prepare(context, graph.context_schema)
        kwargs["context"] = context if info.carrier is None else info.carrier
    if found is not None and found.interrupts is not None:
        info.resuming, info.pause = True, found.pause
        info.approvals = conversation.approvals(argument(args, kwargs, 0, "input"), found.interrupts)
    return _start(info, graph)


def _begin_remote(streaming: bool, graph: Any, args: Args, kwargs: Kwargs) -> Run:
    """The context goes to a server, so it must hold only what the caller put there, even within a run."""
    info = _describe(streaming, graph, args, kwargs)
    context = kwargs.get("context")
    info.given = carriers.prepare(context)[1]
    if type(context) is carriers.RunDict:
        kwargs["context"] = context.shared
    run = _start(info, graph)
    run.forget_carriers()
    run.on_end = partial(_note_remote_result, run)
    return run


def _note_remote_result(run: Run, state: object) -> None:
    if isinstance(state, dict) and state.get("__interrupt__"):
        run.mark_paused(conversation.question(state["__interrupt__"]))
    else:
        run.output = conversation.output_of(state)


def _describe(streaming: bool, graph: Any, args: Args, kwargs: Kwargs) -> RunInfo:
    given = argument(args, kwargs, 0, "input")
    config, bound = argument(args, kwargs, 1, "config") or {}, graph.config or {}
    metadata = bound.get("metadata") or {}
    is_agent = metadata.get("ls_integration") in _AGENT_MAKERS
    bound_name = run_name(bound)
    own_name = str(metadata.get("lc_agent_name") or bound_name or graph.name)
    return RunInfo(
        name=run_name(config) or bound_name or own_name,
        framework="langchain" if is_agent else "langgraph",
        kind="agent" if is_agent else "workflow",
        streaming=streaming,
        agent_id=own_name,
        thread_id=_thread_id(config, bound),
        labels=labels_of(bound, config),
        input=conversation.input_of(given),
        answer=conversation.answer(given),
    )


def _start(info: RunInfo, graph: Any) -> Run:
    made_by = ((graph.config or {}).get("metadata") or {}).get("ls_integration")
    switched_off = made_by == "deepagents" and runtime.current.settings.is_switched_off("deepagents")
    run = Run(info, span=not switched_off)
    if switched_off:
        run.traced_elsewhere = True
    run.detail = GraphRun(None if info.streaming else graph, info.kind == "agent", info.streaming)
    return run


def _as_schema(context: Any, schema: Any) -> Any:
    """LangGraph makes a dict into the schema's class. That object is the carrier, so it is made here."""
    if not isinstance(context, dict) or not isinstance(schema, type):
        return context
    if issubclass(schema, BaseModel) or dataclasses.is_dataclass(schema):
        with suppress(Exception):  # LangGraph raises the same error, at its usual moment.
            return schema(**context)
    return context


def _thread_id(*configs: Config) -> object:
    for config in configs:
        thread_id = (config.get("configurable") or config).get("thread_id")
        if thread_id is not None:
            return thread_id
    return None


def _note_the_ending(wrapped: Any, loop: Any, args: Args, kwargs: Kwargs) -> Any:
    """The graph's loop ends here, streamed or not. Nothing else sees a static interrupt."""
    run, error = current_graph_run(), argument(args, kwargs, 1, "exc_value")
    if run is not None and isinstance(error, GraphInterrupt):
        with _guard:
            run.mark_paused(conversation.question(error.args[0] if error.args else ()))
    suppressed = wrapped(*args, **kwargs)
    if run is not None and error is None and run.records_content:
        with _guard:
            run.output = conversation.output_of(loop.output)
    return suppressed
