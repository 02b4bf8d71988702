"""Chains. They have no common entry point, so each class that composes runnables is hooked."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.context.scope import Snapshot, active
from bagtag.context.streams import bind_to, is_isolated
from bagtag.integrations.frameworks.langchain import calls
from bagtag.tracing import genai, hooks
from bagtag.tracing.hooks import Args, Kwargs, Wrapper, argument
from bagtag.tracing.runs import Run, current_run
from bagtag.tracing.steps import Step

_Hook = Callable[[str], None]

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
_LAZY_DELEGATES = {"base": ("Runnable", "RunnableBindingBase"), "configurable": ("DynamicRunnable",)}
_LAZY_METHODS = (
    *("stream", "astream", "transform", "atransform", "stream_events", "astream_events", "astream_log"),
    *("batch_as_completed", "abatch_as_completed"),
)


def install(patches: Patches) -> None:
    call, stream = partial(_begin, False), partial(_begin, True)
    hooks_by_method: dict[tuple[str, ...], _Hook] = {
        ("invoke", "batch"): partial(patches.trace, around=hooks.around_call, begin=call),
        ("ainvoke", "abatch"): partial(patches.trace, around=hooks.around_acall, begin=call),
        ("stream", "transform"): partial(patches.wrap, wrapper=_traced_stream(hooks.around_stream(stream))),
        ("astream", "atransform"): partial(
            patches.wrap, wrapper=_traced_stream(hooks.around_astream(stream))
        ),
    }
    remember: dict[tuple[str, ...], _Hook] = {_LAZY_METHODS: partial(patches.wrap, wrapper=_remember)}
    for classes, by_method in ((_CHAINS, hooks_by_method), (_LAZY_DELEGATES, remember)):
        for module, names in classes.items():
            path = f"langchain_core.runnables.{module}"
            patches.after_import(path, partial(_hook_own_methods, patches, path, names, by_method))


def _hook_own_methods(
    patches: Patches, module: str, classes: tuple[str, ...], by_method: dict[tuple[str, ...], _Hook]
) -> None:
    for name in classes:
        if found := patches.find(f"{module}:{name}"):
            for methods, hook in by_method.items():
                for method in vars(found[2]).keys() & methods:
                    hook(f"{module}:{name}.{method}")


def _begin(streaming: bool, chain: Any, args: Args, kwargs: Kwargs) -> Step | None:
    if current_run() is not None:
        return None
    name = calls.name_of(chain, argument(args, kwargs, 1, "config"))
    run = calls.start(None, genai.workflow(name), None, streaming=streaming)
    if streaming and isinstance(run, Run):
        run.scope.streaming_framework = calls.FRAMEWORK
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
    if scope is not None and scope.streaming_framework == calls.FRAMEWORK:
        return wrapped(*args, **kwargs)
    return bind_to(Snapshot(calls.FRAMEWORK), wrapped(*args, **kwargs))
