"""Chains. They have no common entry point, so each class that composes runnables is hooked."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.context.scope import Snapshot, active
from bagtag.context.streams import bind_to, is_isolated
from bagtag.integrations.frameworks.langchain import messages, values
from bagtag.integrations.frameworks.langchain.config import FRAMEWORK, common_to, own_run
from bagtag.integrations.frameworks.model_apis.fields import get
from bagtag.tracing import wrappers
from bagtag.tracing.operations import Run, current_run
from bagtag.tracing.wrappers import Args, Kwargs, Wrapper, argument

_Hook = Callable[[str], None]

_RUNNABLES = "langchain_core.runnables"
_CHAINS = {
    f"{_RUNNABLES}.base": (
        "RunnableSequence",
        "RunnableParallel",
        "RunnableLambda",
        "RunnableGenerator",
        "RunnableEachBase",
    ),
    f"{_RUNNABLES}.branch": ("RunnableBranch",),
    f"{_RUNNABLES}.fallbacks": ("RunnableWithFallbacks",),
    f"{_RUNNABLES}.passthrough": ("RunnableAssign",),
    f"{_RUNNABLES}.retry": ("RunnableRetry",),
    f"{_RUNNABLES}.router": ("RouterRunnable",),
    "langchain_classic.chains.base": ("Chain",),
    "langchain_classic.agents.agent": ("AgentExecutor",),
}

# These reach a traced call only when they are first read, which may be in another request.
_LAZY_DELEGATES = {
    f"{_RUNNABLES}.base": ("Runnable", "RunnableBindingBase"),
    f"{_RUNNABLES}.configurable": ("DynamicRunnable",),
}
_LAZY_METHODS = (
    *("stream", "astream", "transform", "atransform", "stream_events", "astream_events", "astream_log"),
    *("batch_as_completed", "abatch_as_completed"),
)


def install(patches: Patches) -> None:
    def stream_hook(begin: Any, shape: Any) -> _Hook:
        return partial(patches.wrap, wrapper=partial(_trace_stream, wrappers.traced(begin, shape)))

    traced: dict[tuple[str, ...], _Hook] = {
        ("invoke", "ainvoke"): partial(wrappers.trace, patches, begin=_begin_call),
        ("batch", "abatch"): partial(wrappers.trace, patches, begin=_begin_batch),
        ("stream", "transform"): stream_hook(_begin_stream, wrappers.generator),
        ("astream", "atransform"): stream_hook(_begin_stream, wrappers.async_generator),
    }
    remembered: dict[tuple[str, ...], _Hook] = {_LAZY_METHODS: partial(patches.wrap, wrapper=_remember)}
    for classes, hooks in ((_CHAINS, traced), (_LAZY_DELEGATES, remembered)):
        for module, names in classes.items():
            patches.after_import(module, partial(_hook_own_methods, patches, module, names, hooks))


def _hook_own_methods(
    patches: Patches, module: str, classes: tuple[str, ...], hooks: dict[tuple[str, ...], _Hook]
) -> None:
    for name in classes:
        if found := patches.find(f"{module}:{name}"):
            for methods, hook in hooks.items():
                for method in vars(found[2]).keys() & methods:
                    hook(f"{module}:{name}.{method}")


def _start(chain: Any, given: object, config: Any, *, streaming: bool = False) -> Run | None:
    # `with_retry` wraps the chain that holds the name.
    name = get(chain.__dict__, "bound", "config", "run_name") or chain.get_name()
    info = own_run(str(name), config, streaming=streaming)
    if info is None:
        return None
    if "agent" in chain.__dict__ and "tools" in chain.__dict__:  # The classic `AgentExecutor`.
        info.kind = "agent"
    info.input = values.input_of(given)
    return Run(info)


def _begin_call(chain: Any, args: Args, kwargs: Kwargs) -> Run | None:
    if current_run() is not None:
        return None
    given = argument(args, kwargs, 0, "input")
    run = _start(chain, given, argument(args, kwargs, 1, "config"))
    if run is not None:
        run.on_end = partial(_note_result, run, given)
    return run


def _note_result(run: Run, given: object, result: object) -> None:
    if run.records_content:
        run.output = values.output_of(result, given)
    # With `include_raw`, a structured reply that cannot be parsed is returned with its error.
    if isinstance(result, dict) and isinstance(result.get("parsing_error"), Exception):
        run.error = result["parsing_error"]


def _begin_batch(chain: Any, args: Args, kwargs: Kwargs) -> Run | None:
    if current_run() is not None:
        return None
    config = argument(args, kwargs, 1, "config")
    run = _start(chain, None, common_to(config) if isinstance(config, (list, tuple)) else config)
    if run is not None and kwargs.get("return_exceptions"):
        run.on_end = partial(_note_returned_error, run)
    return run


def _note_returned_error(run: Run, results: list[object] | None) -> None:
    for result in results or ():
        if isinstance(result, Exception):
            run.error = result
            return


def _begin_stream(chain: Any, args: Args, kwargs: Kwargs) -> Run | None:
    given = argument(args, kwargs, 0, "input")
    run = _start(chain, given, argument(args, kwargs, 1, "config"), streaming=True)
    if run is None:
        return None
    run.scope.streaming_framework = FRAMEWORK
    if run.records_content:
        chunks: list[object] = []
        run.on_chunk = chunks.append
        run.on_end = lambda _: _note_result(run, given, messages.joined(chunks))
    return run


def _trace_stream(traced: Wrapper, wrapped: Any, chain: Any, args: Args, kwargs: Kwargs) -> Any:
    if current_run() is not None:
        return _remember(wrapped, chain, args, kwargs)
    # Not all are generators: some refuse the call at once, or pass it to another hooked method.
    stream = wrapped(*args, **kwargs)
    if is_isolated(stream):
        return stream
    return traced(lambda *_, **__: stream, chain, args, kwargs)


def _remember(wrapped: Any, runnable: Any, args: Args, kwargs: Kwargs) -> Any:
    scope = active()
    if scope is not None and scope.streaming_framework == FRAMEWORK:
        return wrapped(*args, **kwargs)
    return bind_to(Snapshot(FRAMEWORK), wrapped(*args, **kwargs))
