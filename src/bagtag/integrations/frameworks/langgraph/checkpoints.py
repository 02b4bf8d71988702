"""Keeps a run's context in its checkpoints, and finds it again when the run is resumed."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from langgraph.types import Command

from bagtag.compat.patching import Patches
from bagtag.context.model import EMPTY, RequestContext
from bagtag.guard import Guard, logger
from bagtag.integrations.frameworks.langgraph.graph_run import current_graph_run
from bagtag.tracing import pauses
from bagtag.tracing.pauses import Pause
from bagtag.tracing.wrappers import Args, Kwargs, argument

Config = dict[str, Any]

_GRAPH = "langgraph.pregel.main:Pregel"
_MAX_EDITS = 100
_saving = Guard("saving the context in a checkpoint")
_hiding = Guard("hiding the context that a checkpoint holds")
_showing = ContextVar("bagtag.showing_saved_context", default=False)


class Found(NamedTuple):
    interrupts: tuple[Any, ...] | None = None
    """`None` if the thread is not paused, and empty at a static interrupt."""
    pause: Pause | None = None
    """What the paused run saved."""


def install(patches: Patches) -> None:
    # This late, the context reaches the checkpointer alone, and no stream chunk or callback.
    for name in ("SyncPregelLoop", "AsyncPregelLoop"):
        loop = f"langgraph.pregel._loop:{name}"
        found = patches.find(loop)
        if found and hasattr(found[2], "_checkpointer_put_after_previous"):  # Its name early in 1.2.
            patches.wrap(f"{loop}._checkpointer_put_after_previous", _save)
        else:
            patches.wrap(f"{loop}._put_checkpoint_after_previous", _save)
    # Whoever reads a thread's state or stream may be another user than the one who paused it.
    patches.wrap("langgraph.pregel._loop:map_debug_checkpoint", _hide_in_stream)
    patches.wrap(f"{_GRAPH}._prepare_state_snapshot", _hide_in_state)
    patches.wrap(f"{_GRAPH}._aprepare_state_snapshot", _ahide_in_state)
    patches.wrap(f"{_GRAPH}.bulk_update_state", _refuse_a_forged_context)
    patches.wrap(f"{_GRAPH}.abulk_update_state", _refuse_a_forged_context)


def _save(wrapped: Any, loop: Any, args: Args, kwargs: Kwargs) -> Any:
    with _saving:
        run = current_graph_run()
        if run is not None and not loop.is_nested:
            if run.state.saved is None:
                run.state.saved = pauses.dump(run.context, run.span.get_span_context(), identity=True)
            *before, metadata, versions = args
            if "source" in metadata:
                args = (*before, {**metadata, pauses.KEY: run.state.saved}, versions)
    return wrapped(*args, **kwargs)


def _without_context(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key != pauses.KEY}


def _hide_in_stream(wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> Any:
    for chunk in wrapped(*args, **kwargs):
        with _hiding:
            chunk["metadata"] = _without_context(chunk["metadata"])
        yield chunk


def _hide_in_state(wrapped: Any, graph: Any, args: Args, kwargs: Kwargs) -> Any:
    return _as_shown(wrapped(*args, **kwargs))


async def _ahide_in_state(wrapped: Any, graph: Any, args: Args, kwargs: Kwargs) -> Any:
    return _as_shown(await wrapped(*args, **kwargs))


def _as_shown(state: Any) -> Any:
    with _hiding:
        if state.metadata and pauses.KEY in state.metadata and not _showing.get():
            return state._replace(metadata=_without_context(state.metadata))
    return state


def _refuse_a_forged_context(wrapped: Any, graph: Any, args: Args, kwargs: Kwargs) -> Any:
    """Checkpointers save a config's own values as metadata, and a client may have written the config."""
    with _saving:
        config = argument(args, kwargs, 0, "config")
        for part in ("metadata", "configurable"):
            if pauses.KEY in (config.get(part) or ()):
                config = {**config, part: _without_context(config[part])}
        config = _without_context(config)
        if args:
            args = (config, *args[1:])
        else:
            kwargs = {**kwargs, "config": config}
    return wrapped(*args, **kwargs)


def thread_to_resume(graph: Any, args: Args, kwargs: Kwargs) -> Config | None:
    """The config of the thread that this call may be resuming, or `None` if it cannot be a resume."""
    given = argument(args, kwargs, 0, "input")
    if given is not None and not isinstance(given, Command):
        return None
    config = argument(args, kwargs, 1, "config") or {}
    keys = {**(graph.config or {}).get("configurable", {}), **config, **(config.get("configurable") or {})}
    if "__pregel_task_id" in keys or keys.get("thread_id") is None:
        return None  # A subgraph: the run around it has been linked.
    if not graph.checkpointer and "__pregel_checkpointer" not in keys:
        return None
    wanted = ["thread_id", "__pregel_checkpointer"]
    if not keys.get("checkpoint_ns"):
        wanted.append("checkpoint_id")
    own = {key: value for key, value in (config.get("configurable") or {}).items() if "checkpoint" not in key}
    return {"configurable": own | {key: keys[key] for key in wanted if keys.get(key) is not None}}


def _search(config: Any) -> Generator[Any, Any, Found]:
    """Yields the config of each state that it needs, and is sent that state."""
    state = yield config
    if not state.tasks:
        return Found()
    interrupts = state.interrupts
    # `update_state` writes checkpoints outside any run. The one that they edit has the context.
    for _ in range(_MAX_EDITS):
        metadata = state.metadata or {}
        if pauses.KEY in metadata or metadata.get("source") != "update" or not state.parent_config:
            break
        parent = {**config["configurable"], **state.parent_config["configurable"]}
        state = yield {"configurable": parent}
    # Edits to a finished thread begin a new turn, which inherits nothing.
    return Found(interrupts, pauses.load(state.metadata, identity=True) if state.tasks else None)


@contextmanager
def _showing_the_context() -> Iterator[None]:
    token = _showing.set(True)
    try:
        yield
    finally:
        _showing.reset(token)


def read(graph: Any, config: Any) -> Found:
    """Whether the thread is paused, and what the paused run saved."""
    search = _search(config)
    with _showing_the_context():
        try:
            config = next(search)
            while True:
                config = search.send(graph.get_state(config))
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]


async def aread(graph: Any, config: Any) -> Found:
    """`read` for an async checkpointer."""
    search = _search(config)
    with _showing_the_context():
        try:
            config = next(search)
            while True:
                config = search.send(await graph.aget_state(config))
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]


def find_pause(graph: Any, config: Config) -> Found:
    try:
        return read(graph, config)
    except Exception:
        logger.debug("The checkpointer failed; the run will meet the same error", exc_info=True)
        return Found()


async def afind_pause(graph: Any, config: Config) -> Found:
    try:
        return await aread(graph, config)
    except Exception:
        logger.debug("The checkpointer failed; the run will meet the same error", exc_info=True)
        return Found()


def paused_context(graph: Any, config: Any) -> RequestContext:
    """The context of the run that is paused on this thread, or `RequestContext.EMPTY`.

    Pass it to `request()`, or in the carrier, to resume as the paused user.

    Args:
        graph: A compiled graph with a checkpointer, or a LangChain or Deep agent.
        config: The config that names the thread.

    Example:
        >>> with bagtag.request(bagtag.paused_context(graph, config)):
        ...     graph.invoke(Command(resume="yes"), config)
    """
    pause = read(graph, config).pause
    return EMPTY if pause is None else pause.context


async def apaused_context(graph: Any, config: Any) -> RequestContext:
    """`paused_context` for an async checkpointer."""
    pause = (await aread(graph, config)).pause
    return EMPTY if pause is None else pause.context
