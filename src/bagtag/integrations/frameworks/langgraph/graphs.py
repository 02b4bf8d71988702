"""Spans for a graph's runs and nodes."""

import dataclasses
from collections.abc import Mapping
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
from bagtag.context.values import usable_id
from bagtag.integrations.frameworks.langchain.other_tracers import traced_elsewhere
from bagtag.integrations.frameworks.langgraph import checkpoints
from bagtag.tracing import errors, genai, hooks
from bagtag.tracing.hooks import Args, Kwargs, Wrapper, argument
from bagtag.tracing.runs import Run, current_run
from bagtag.tracing.steps import Step

_NOT_PAUSED = checkpoints.Found()
_UNTRACED = frozenset({"__start__"})
_UNTRACED_IN_AGENTS = _UNTRACED | {"model", "tools"}


def install(patches: Patches) -> None:
    _wrap_runs(patches, "langgraph.pregel.main:Pregel", _begin, _abegin)
    patches.after_import(
        "langgraph.pregel.remote",
        lambda: _wrap_runs(patches, "langgraph.pregel.remote:RemoteGraph", _begin_remote, _begin_remote),
    )
    patches.wrap("langgraph.pregel.main:Pregel._apregel_stream_v3", _remember_until_awaited)
    patches.trace("langgraph.pregel._runner:run_with_retry", hooks.around_call, _begin_node)
    patches.trace("langgraph.pregel._runner:arun_with_retry", hooks.around_acall, _begin_node)
    patches.wrap("langgraph.pregel._loop:PregelLoop._suppress_interrupt", _watch_for_pause)


def _wrap_runs(patches: Patches, cls: str, begin: Any, abegin: Any) -> None:
    patches.trace(f"{cls}.invoke", hooks.around_call, partial(begin, False))
    patches.trace(f"{cls}.ainvoke", hooks.around_acall, partial(abegin, False))
    patches.wrap(f"{cls}.stream", _unless_invoked(hooks.around_stream(partial(begin, True))))
    patches.wrap(f"{cls}.astream", _unless_invoked(hooks.around_astream(partial(abegin, True))))


def _unless_invoked(traced: Wrapper) -> Wrapper:
    """`invoke` reads `stream`, and the two are one run."""

    def wrapper(wrapped: Any, graph: Any, args: Args, kwargs: Kwargs) -> Any:
        run = current_run()
        if run is not None and type(run.detail) is checkpoints.GraphRun and run.detail.invoking is graph:
            run.detail.invoking = None
            return wrapped(*args, **kwargs)
        return traced(wrapped, graph, args, kwargs)

    return wrapper


def _remember_until_awaited(wrapped: Any, graph: Any, args: Args, kwargs: Kwargs) -> Any:
    """Version 3 of `astream_events` makes its stream only when it is awaited.

    A wrapper of the public method would take the caller's place in its deprecation warning.
    """
    return bind_to(Snapshot(), wrapped(*args, **kwargs))


def _begin(streaming: bool, graph: Any, args: Args, kwargs: Kwargs) -> Run:
    config = checkpoints.thread_to_resume(graph, args, kwargs)
    found = _NOT_PAUSED if config is None else checkpoints.find_pause(graph, config)
    return _start(streaming, graph, args, kwargs, found)


def _abegin(streaming: bool, graph: Any, args: Args, kwargs: Kwargs) -> Any:
    config = checkpoints.thread_to_resume(graph, args, kwargs)
    if config is None:
        return _start(streaming, graph, args, kwargs)

    async def resume() -> Run:
        return _start(streaming, graph, args, kwargs, await checkpoints.afind_pause(graph, config))

    return resume()


def _begin_remote(streaming: bool, graph: Any, args: Args, kwargs: Kwargs) -> Run:
    """The context goes to a server, so it must hold only what the caller put there, even within a run."""
    given = carriers.prepare(context := kwargs.get("context"))[1]
    if type(context) is carriers.RunDict:
        kwargs["context"] = context.shared
    run = _run(streaming, graph, argument(args, kwargs, 1, "config"), _NOT_PAUSED, None, given)
    run.state.carriers = ()
    return run


def _start(
    streaming: bool, graph: Any, args: Args, kwargs: Kwargs, found: checkpoints.Found = _NOT_PAUSED
) -> Run:
    carrier = given = None
    if (context := kwargs.get("context")) is not None:
        context = _as_schema(context, graph.context_schema)
        carrier, given = carriers.prepare(context, graph.context_schema)
        kwargs["context"] = context if carrier is None else carrier
    return _run(streaming, graph, argument(args, kwargs, 1, "config"), found, carrier, given)


def _run(streaming: bool, graph: Any, config: Any, found: checkpoints.Found, carrier: Any, given: Any) -> Run:
    config, bound = config or {}, graph.config or {}
    metadata = bound.get("metadata") or {}
    made_by = metadata.get("ls_integration")
    is_agent = made_by in ("langchain_create_agent", "deepagents")
    name = str(metadata.get("lc_agent_name") or bound.get("run_name") or graph.name)
    label, attributes, kind = (genai.agent if is_agent else genai.workflow)(
        str(config.get("run_name") or name)
    )
    silenced = made_by == "deepagents" and runtime.current.settings.is_switched_off("deepagents")
    run = Run(
        None if silenced else label,
        attributes,
        kind,
        known={
            "agent_id": usable_id(name),
            "framework": "langchain" if is_agent else "langgraph",
            "thread_id": _thread_id(config) or _thread_id(bound),
        },
        streaming=streaming,
        resuming=found.interrupts is not None,
        pause=found.pause,
        carrier=carrier,
        given=given,
    )
    run.detail = checkpoints.GraphRun(
        None if streaming else graph, _UNTRACED_IN_AGENTS if is_agent else _UNTRACED
    )
    return run


def _as_schema(context: Any, schema: Any) -> Any:
    """LangGraph makes a dict into the schema's class. That object is the carrier, so it is made here."""
    if not isinstance(context, dict) or not isinstance(schema, type):
        return context
    if issubclass(schema, BaseModel) or dataclasses.is_dataclass(schema):
        with suppress(Exception):  # LangGraph raises the same error, at its usual moment.
            return schema(**context)
    return context


def _thread_id(config: Mapping[str, Any]) -> str | None:
    thread_id = (config.get("configurable") or config).get("thread_id")
    return None if thread_id is None else usable_id(thread_id)


class _Node:
    """Watches a node for a pause: nothing else sees one whose reader leaves at the interrupt's chunk."""

    __slots__ = ("_run", "_step")

    def __init__(self, run: Run, step: Step | None) -> None:
        self._run, self._step = run, step

    def end(self, error: BaseException | None = None, result: Any = None) -> None:
        if isinstance(error, GraphInterrupt):
            self._run.outcome = errors.INTERRUPTED
        if self._step is not None:
            self._step.end(error)


def _begin_node(task: Any, args: Args, kwargs: Kwargs) -> Step | _Node | None:
    run = current_run()
    if run is None or not run.recording or type(run.detail) is not checkpoints.GraphRun:
        return None
    step = None
    if task.name not in run.detail.untraced_nodes and not traced_elsewhere(task.config.get("callbacks")):
        step = Step(*genai.node(task.name))
    return _Node(run, step) if run.detail.streaming else step


def _watch_for_pause(wrapped: Any, loop: Any, args: Args, kwargs: Kwargs) -> Any:
    """The only place that sees a static interrupt."""
    if (
        isinstance(argument(args, kwargs, 1, "exc_value"), GraphInterrupt)
        and (run := current_run()) is not None
    ):
        run.outcome = errors.INTERRUPTED
    return wrapped(*args, **kwargs)
