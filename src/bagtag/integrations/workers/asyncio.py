"""asyncio: workers that read a `Queue`, a `Runner` that is reused, and tasks started beside a generator."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import wraps
from typing import Any

from bagtag.compat.cpython import context_of_runner, context_of_task
from bagtag.compat.functions import wraps_preserving_kind
from bagtag.compat.otel_context import OTEL
from bagtag.compat.patching import Patches
from bagtag.context.jobs import Moved, move_to
from bagtag.context.scope import SCOPE, Visit, active_state, as_it_applies, generator_scopes, switch
from bagtag.context.state import State
from bagtag.integrations.workers.queues import note_try, noting_gets, noting_puts

_SUBMITTER = "_bagtag_submitter"

Method = Callable[..., Any]


def install(patches: Patches) -> None:
    # `put` and `get` end by calling these two.
    patches.replace("asyncio.queues:Queue.put_nowait", noting_puts)
    patches.replace("asyncio.queues:Queue.get_nowait", noting_gets)
    patches.replace("asyncio.queues:Queue.get", _on_behalf_of_the_caller)
    patches.replace("asyncio.runners:Runner.run", _in_the_submitters_request)
    patches.replace("asyncio.base_events:BaseEventLoop.create_task", _in_the_request_that_applies)
    patches.after_import(
        "uvloop", lambda: patches.replace("uvloop:Loop.create_task", _in_the_request_that_applies)
    )


def _on_behalf_of_the_caller(original: Method) -> Method:
    """`wait` and `wait_for` may run `get()` in a task of its own, though the job is the caller's."""

    def get(self: asyncio.Queue[Any]) -> Coroutine[Any, Any, Any]:
        state = active_state()
        if state is None:
            return original(self)  # type: ignore[no-any-return]
        try:
            caller = asyncio.current_task()
        except RuntimeError:  # No loop is running yet.
            caller = None
        return take(self, caller, state)

    @wraps(original)
    async def take(jobs: asyncio.Queue[Any], caller: asyncio.Task[Any] | None, state: State) -> Any:
        if jobs.empty():
            note_try(jobs, state)  # It may time out before it gets as far as `get_nowait`.
        item = await original(jobs)
        scope = SCOPE.get()
        if type(scope) is Moved and caller is not None and caller is not asyncio.current_task():
            context = context_of_task(caller)
            if context is not None:
                with suppress(RuntimeError):  # The two tasks share one context.
                    context.run(_follow, state, scope)
        return item

    return wraps_preserving_kind(get, original)  # type: ignore[no-any-return]


def _follow(earlier: State, moved: Moved) -> None:
    if active_state() is earlier:
        move_to(moved.state, inbound=moved.inbound)


def _in_the_submitters_request(original: Method) -> Method:
    """A runner copies the context variables once, and runs every coroutine in that copy."""

    @wraps(original)
    def run(self: asyncio.Runner, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("context") is None:
            _pass_request_to(self)
        return original(self, *args, **kwargs)

    return run


def _pass_request_to(runner: asyncio.Runner) -> None:
    scope, otel = as_it_applies()
    context = context_of_runner(runner)
    last = vars(runner).get(_SUBMITTER)
    vars(runner)[_SUBMITTER] = (scope, otel)
    if context is None:
        return  # It is about to make its copy.
    last_scope, last_otel = last or (context.get(SCOPE), context.get(OTEL))
    # For the same submitter, whatever one coroutine left current is still there for the next.
    if scope is not last_scope or (scope is not None and otel is not last_otel):
        with suppress(RuntimeError):  # The runner is running, and is about to say so.
            context.run(switch, scope, otel)


def _in_the_request_that_applies(original: Method) -> Method:
    @wraps(original)
    def create_task(*args: Any, **kwargs: Any) -> Any:
        if not generator_scopes:
            return original(*args, **kwargs)
        with Visit(*as_it_applies()):
            return original(*args, **kwargs)

    return create_task
