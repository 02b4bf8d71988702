"""asyncio: workers that read a `Queue`, a `Runner` that is reused, and tasks started beside a generator."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from types import CodeType
from typing import Any

from bagtag.compat.cpython import context_of_runner, context_of_task, is_called_by_wait_for
from bagtag.compat.functions import wraps_preserving_kind
from bagtag.compat.otel_context import OTEL
from bagtag.compat.patching import Patches
from bagtag.context.jobs import Moved, move_to
from bagtag.context.scope import SCOPE, Visit, active, active_state, as_it_applies, generator_scopes, switch
from bagtag.context.state import State
from bagtag.integrations.workers.queues import note_try, noting_gets, noting_puts

_SUBMITTER = "_bagtag_submitter"

Method = Callable[..., Any]


def install(patches: Patches) -> None:
    get = inspect.unwrap(asyncio.Queue.get).__code__
    following = partial(_following_new_tasks, get)
    # `put` and `get` end by calling these two.
    patches.replace("asyncio.queues:Queue.put_nowait", noting_puts)
    patches.replace("asyncio.queues:Queue.get_nowait", noting_gets)
    patches.replace("asyncio.queues:Queue.get", _noting_waits)
    patches.replace("asyncio.runners:Runner.run", _in_the_submitters_request)
    patches.replace("asyncio.base_events:BaseEventLoop.create_task", following)
    patches.after_import("uvloop", lambda: patches.replace("uvloop:Loop.create_task", following))


def _noting_waits(original: Method) -> Method:
    """A `get` that times out never gets as far as `get_nowait`, but it is a try all the same."""

    def get(self: asyncio.Queue[Any]) -> Any:
        if self.empty() and (scope := active()) is not None and scope.request is not None:
            note_try(self, scope.request)
        return original(self)

    return wraps_preserving_kind(get, original)  # type: ignore[no-any-return]


def _following_new_tasks(queue_get: CodeType, original: Method) -> Method:
    @wraps(original)
    def create_task(self: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> Any:
        if generator_scopes:
            with Visit(*as_it_applies()):
                task = original(self, coro, **options)
        else:
            task = original(self, coro, **options)
        # `wait` and `wait_for` run `get()` in a task of its own, though the job is the caller's.
        for_the_caller = getattr(coro, "cr_code", None) is queue_get or is_called_by_wait_for()
        if for_the_caller and (state := active_state()) is not None:
            follow = partial(_follow, asyncio.current_task(self), state)
            if task.done():  # It was started eagerly.
                follow(task)
            else:
                task.add_done_callback(follow)
        return task

    return create_task


def _follow(caller: asyncio.Task[Any] | None, state: State, getter: asyncio.Task[Any]) -> None:
    """If taking a job moved `getter` out of `state`, move its caller too."""

    def move() -> None:
        if isinstance(moved, Moved) and active_state() is state:
            move_to(moved.state, inbound=moved.inbound)

    getters_context = context_of_task(getter)
    moved = None if getters_context is None else getters_context.get(SCOPE)
    if not isinstance(moved, Moved) or caller is None:
        return
    if caller is asyncio.current_task():
        move()
    elif (callers_context := context_of_task(caller)) is not None:
        callers_context.run(move)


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
