"""A job in a process pool belongs to the request that submitted it, and the pool's workers to none.

A plain `Process` that is forked in a request is treated as a task is: it keeps the request, unless it
turns out to be a worker.
"""

import mmap
from collections.abc import Callable
from functools import wraps
from multiprocessing.process import BaseProcess, current_process
from typing import Any

from opentelemetry import baggage
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from bagtag import runtime
from bagtag.compat.cpython import pool_workers_result_pipe
from bagtag.compat.otel_context import BAGGAGE_KEY, OTEL, with_values
from bagtag.compat.patching import Patches
from bagtag.context.jobs import move_to
from bagtag.context.model import with_fields
from bagtag.context.scope import Scope, Visit, active, active_state, is_inbound
from bagtag.context.state import State
from bagtag.integrations.workers.threads import POOL_METHODS, in_no_request, submit_wrapped

Method = Callable[..., Any]

_W3C = TraceContextTextMapPropagator()


def install(patches: Patches) -> None:
    def patch_executor() -> None:
        patches.wrap("concurrent.futures.process:ProcessPoolExecutor.submit", _submit)

    def patch_pool() -> None:
        patches.replace("multiprocessing.pool:Pool.__init__", in_no_request)
        for method in POOL_METHODS:
            patches.wrap(f"multiprocessing.pool:Pool.{method}", _submit_to_pool)

    def patch_queues() -> None:
        patches.replace("multiprocessing.queues:Queue.get", _leaving_an_ended_request)
        patches.replace("multiprocessing.queues:SimpleQueue.get", _leaving_an_ended_request)

    def patch_pipes() -> None:
        patches.replace("multiprocessing.connection:_ConnectionBase.send_bytes", _sending_spans_first)

    def patch_managers() -> None:
        patches.replace("multiprocessing.managers:BaseManager.start", in_no_request)

    patches.replace("multiprocessing.process:BaseProcess.start", _telling_the_child_of_the_end)
    patches.after_import("multiprocessing.connection", patch_pipes)
    patches.after_import("concurrent.futures.process", patch_executor)
    patches.after_import("multiprocessing.pool", patch_pool)
    patches.after_import("multiprocessing.queues", patch_queues)
    patches.after_import("multiprocessing.managers", patch_managers)


class Job:
    """A function with the current request and span, in a form that can be pickled."""

    def __init__(self, function: Method) -> None:
        state = active_state()
        self.function = function
        # A copy, since the application's own subclass of `RequestContext` may not pickle.
        self.context = None if state is None else with_fields(state.context)
        self.inbound = is_inbound()
        self.baggage = {name: str(value) for name, value in baggage.get_all().items()}
        self.trace_headers: dict[str, str] = {}
        _W3C.inject(self.trace_headers)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        otel = with_values(_W3C.extract(self.trace_headers, Context()), {BAGGAGE_KEY: self.baggage})
        if self.context is None:
            scope = Scope(None, otel, inbound=self.inbound)
        else:
            state = State(self.context, inbound=self.inbound)
            scope = Scope(state, state.into(otel))
        with scope:
            return self.function(*args, **kwargs)


def _submit(wrapped: Method, executor: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if active() is None or not args:
        return wrapped(*args, **kwargs)
    job = Job(args[0])
    # The workers are forked here, at the first job.
    with Visit(None):
        return wrapped(job, *args[1:], **kwargs)


def _submit_to_pool(wrapped: Method, pool: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if any(base.__name__ == "ThreadPool" for base in type(pool).__mro__):
        return wrapped(*args, **kwargs)
    return submit_wrapped(Job, wrapped, args, kwargs)


def _sending_spans_first(original: Method) -> Method:
    """A pool may end its workers as soon as it has their results, so a job's spans go before its result.

    This is done at the worker's end, since only the worker may have called `setup()`.
    """

    @wraps(original)
    def send_bytes(self: object, *args: Any, **kwargs: Any) -> Any:
        pipeline = runtime.current.pipeline
        if pipeline is not None and self is pool_workers_result_pipe(current_process()):
            pipeline.job_finished()
        return original(self, *args, **kwargs)

    return send_bytes


class _EndFlag:
    """One byte that a request shares with the children forked in it, and sets when it ends."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 1)

    def __call__(self) -> None:
        self._memory[0] = 1

    def is_set(self) -> bool:
        return bool(self._memory[0])


class _Forked(Scope):
    """The scope of a forked child, whose own copy of the request would never end."""

    flag: _EndFlag

    @property
    def ended(self) -> bool:
        return self.flag.is_set()


def _telling_the_child_of_the_end(original: Method) -> Method:
    @wraps(original)
    def start(self: BaseProcess) -> Any:
        parent = active()
        if parent is None or parent.state is None or isinstance(parent, _Forked):
            return original(self)
        request = parent.state.request
        if not isinstance(request.on_end, _EndFlag):
            request.on_end = _EndFlag()
        if parent.state.has_ended:
            request.on_end()
        scope = _Forked(parent.state, Context(OTEL.get()), borrowed=True)
        scope.flag = request.on_end
        # A forked child never returns from this call, so it stays in the scope.
        with Visit(scope):
            return original(self)

    return start


def _leaving_an_ended_request(original: Method) -> Method:
    """Nothing says whose job this is, so a child that has outlived its request takes it for another's."""

    @wraps(original)
    def get(*args: Any, **kwargs: Any) -> Any:
        item = original(*args, **kwargs)
        scope = active()
        if isinstance(scope, _Forked) and scope.ended and scope.state is not None:
            move_to(None, inbound=scope.state.inbound)
        return item

    return get
