"""asyncio: workers that read a `Queue`, a `Runner` that is reused, and tasks started beside a generator."""

import asyncio
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from types import CodeType
from typing import Any

from bagtag.compat.cpython import calling_frame, context_of_runner, context_of_task
from bagtag.compat.functions import wraps_preserving_kind
from bagtag.compat.otel_context import OTEL
from bagtag.compat.patching import Patches
from bagtag.context.jobs import Moved, move_to
from bagtag.context.scope import SCOPE, Visit, active, active_state, as_it_applies, generator_scopes, switch
from bagtag.context.state import State
from bagtag.integrations.workers.queues import note_try, noting_gets, noting_puts

_LANGGRAPH_QUEUES = "langgraph._internal._queue"
_SUBMITTER = "_bagtag_submitter"

Method = Callable[..., Any]


def install(patches: Patches) -> None:
    get = inspect.unwrap(asyncio.Queue.get).__code__
    following = partial(_following_new_tasks, get)
    unpatched = {name: getattr(asyncio.Queue, name) for name in ("put_nowait", "get_nowait")}
    # `put` and `get` end by calling these two.
    patches.replace("asyncio.queues:Queue.put_nowait", noting_puts)
    patches.replace("asyncio.queues:Queue.get_nowait", noting_gets)
    patches.replace("asyncio.queues:Queue.get", _noting_waits)
    patches.replace("asyncio.runners:Runner.run", _in_the_submitters_request)
    patches.replace("asyncio.base_events:BaseEventLoop.create_task", following)
    patches.after_import(_LANGGRAPH_QUEUES, partial(_spare_langgraph, patches, unpatched))
    if sys.version_info < (3, 12):
        patches.replace("asyncio.tasks:ensure_future", _following_wait_for)
    patches.after_import("uvloop", lambda: patches.replace("uvloop:Loop.create_task", following))


def _spare_langgraph(patches: Patches, unpatched: dict[str, Method]) -> None:
    """Each chunk of a stream passes through a queue of LangGraph's, which only ever serves that one run."""

    def spare(name: str, method: Method) -> Method:
        return unpatched[name] if method is getattr(asyncio.Queue, name) else method

    for name in unpatched:
        patches.replace(f"{_LANGGRAPH_QUEUES}:AsyncQueue.{name}", partial(spare, name))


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
        # As with `asyncio.wait`, the task takes a job on its caller's behalf.
        if getattr(coro, "cr_code", None) is queue_get:
            _let_caller_follow(task)
        return task

    return create_task


def _following_wait_for(original: Method) -> Method:
    """Before Python 3.12, `wait_for` runs its coroutine in a task, though that is the caller's own work."""

    @wraps(original)
    def ensure_future(coro_or_future: Any, **options: Any) -> Any:
        task = original(coro_or_future, **options)
        caller = calling_frame(1)
        if task is not coro_or_future and caller is not None and caller.f_code.co_name == "wait_for":
            _let_caller_follow(task)
        return task

    return ensure_future


def _let_caller_follow(task: asyncio.Task[Any]) -> None:
    state = active_state()
    if state is None:
        return
    follow = partial(_follow, asyncio.current_task(task.get_loop()), state)
    if task.done():  # It was started eagerly.
        follow(task)
    else:
        task.add_done_callback(follow)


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
