"""Chains. They have no common entry point, so each class that composes runnables is hooked."""

from functools import partial
from importlib import import_module
from typing import Any

from bagtag.context.isolation import is_isolated, keep_in
from bagtag.context.scope import Snapshot, active
from bagtag.integrations.langchain import calls
from bagtag.integrations.patches import Patches
from bagtag.tracing import genai, hooks
from bagtag.tracing.hooks import Args, Kwargs, Wrapper, argument
from bagtag.tracing.runs import Run, current_run
from bagtag.tracing.steps import Step

_CHAINS = {
    "base": (
        "RunnableSequence",
        "RunnableParallel",
        "RunnableLambda",
        "RunnableGenerator",
        "RunnableEachBase",
    ),
    "branch": ("RunnableBranch",),
    "fallbacks": ("RunnableWithFallbacks",),
    "passthrough": ("RunnableAssign",),
    "retry": ("RunnableRetry",),
    "router": ("RouterRunnable",),
}

# These reach a traced call only when they are first read, which may be in another request.
_GO_BETWEENS = {"base": ("Runnable", "RunnableBindingBase"), "configurable": ("DynamicRunnable",)}
_LAZY_METHODS = (
    *("stream", "astream", "transform", "atransform", "stream_events", "astream_events", "astream_log"),
    *("batch_as_completed", "abatch_as_completed"),
)


def install(patches: Patches) -> None:
    stream = _traced_stream(hooks.around_stream(partial(_begin, True)))
    astream = _traced_stream(hooks.around_astream(partial(_begin, True)))
    call, acall = hooks.around_call(partial(_begin, False)), hooks.around_acall(partial(_begin, False))
    traced = {"invoke": call, "batch": call, "stream": stream, "transform": stream}
    traced |= {"ainvoke": acall, "abatch": acall, "astream": astream, "atransform": astream}
    remembered: dict[str, Wrapper] = dict.fromkeys(_LAZY_METHODS, _remember)
    for classes, wrappers in ((_CHAINS, traced), (_GO_BETWEENS, remembered)):
        for module, names in classes.items():
            path = f"langchain_core.runnables.{module}"
            patches.after_import(path, partial(_wrap_own_methods, path, names, wrappers, patches))


def _wrap_own_methods(
    module: str, classes: tuple[str, ...], wrappers: dict[str, Wrapper], patches: Patches
) -> None:
    for cls in classes:
        if patches.find(f"{module}:{cls}"):
            for method in wrappers.keys() & vars(getattr(import_module(module), cls)):
                patches.wrap(f"{module}:{cls}.{method}", wrappers[method])


def _begin(streaming: bool, chain: Any, args: Args, kwargs: Kwargs) -> Step | None:
    if current_run() is not None:
        return None
    name = calls.name_of(chain, argument(args, kwargs, 1, "config"))
    run = calls.start(None, genai.workflow(name), None, streaming=streaming)
    if streaming and isinstance(run, Run):
        run.scope.feeds = calls.FRAMEWORK
    return run


def _traced_stream(traced: Wrapper) -> Wrapper:
    def wrapper(wrapped: Any, chain: Any, args: Args, kwargs: Kwargs) -> Any:
        if current_run() is not None:
            return _remember(wrapped, chain, args, kwargs)
        # Not all are generators: some refuse the call at once, or pass it to another hooked method.
        stream = wrapped(*args, **kwargs)
        return stream if is_isolated(stream) else traced(lambda *_, **__: stream, chain, args, kwargs)

    return wrapper


def _remember(wrapped: Any, runnable: Any, args: Args, kwargs: Kwargs) -> Any:
    scope = active()
    if scope is not None and scope.feeds == calls.FRAMEWORK:
        return wrapped(*args, **kwargs)
    return keep_in(Snapshot(calls.FRAMEWORK), wrapped(*args, **kwargs))
