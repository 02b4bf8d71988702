"""A Celery task belongs to the request that sent it. The broker is trusted, as the application's own."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery import signals  # type: ignore[import-untyped]
from opentelemetry.context import Context

from bagtag.compat.patching import Patches
from bagtag.context.scope import Scope, active_state, detached
from bagtag.export import exits
from bagtag.guard import Guard
from bagtag.propagation import jobs
from bagtag.propagation.headers import read
from bagtag.propagation.server import wait_for_spans

HEADER = "bagtag"

_in_prefork_child = ContextVar("bagtag.celery.prefork_child", default=False)
_guard = Guard("passing a request to a Celery task")


def install(patches: Patches) -> None:
    signals.before_task_publish.connect(_publish, weak=False)
    patches.on_undo(lambda: signals.before_task_publish.disconnect(_publish))
    # Not the prerun and postrun signals, which come in an order that other tracers' scopes do not nest in.
    patches.replace("celery.app.task:Task.__trace__", lambda _: property(_get_tracer, _set_tracer))
    patches.after_import("billiard.pool", lambda: patches.wrap("billiard.pool:Worker.workloop", _work))


def _publish(headers: dict[str, Any] | None = None, **_: object) -> None:
    state = active_state()
    if state is None or headers is None:
        return
    with _guard:
        # A retry brings the headers of the attempt before it. Any others are the application's.
        is_retry = HEADER in headers
        for name, value in jobs.headers().items():
            if is_retry or name not in headers:
                headers[name] = value
        headers[HEADER] = jobs.dump(state)


def _get_tracer(task: object) -> Any:
    """The function with which a worker runs the task, with its signals, logs and callbacks."""
    tracer = vars(task).get("__trace__")
    return tracer and partial(_run, tracer)


def _set_tracer(task: object, tracer: Any) -> None:
    vars(task)["__trace__"] = tracer


def _run(tracer: Any, uuid: str, args: Any, kwargs: Any, request: Mapping[str, Any] | None = None) -> Any:
    scope = detached()
    with _guard:
        scope = _scope_of(request or {})
    try:
        with scope:
            return tracer(uuid, args, kwargs, request)
    finally:
        if not _in_prefork_child.get():
            wait_for_spans()


def _work(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> Any:
    """A prefork child waits for a task's spans once it has reported the task, and again as it exits.

    If it waited within the task, a SIGTERM in that time would make Celery count a finished task as lost.
    """
    with _guard:
        worker.wait_for_job = _waiting_after_each_job(worker.wait_for_job)
        _in_prefork_child.set(True)
    try:
        return wrapped(*args, **kwargs)
    finally:
        # The parent kills a child as soon as it says that it is exiting, before any exit hook has run.
        exits.finish()


def _waiting_after_each_job(receive: Callable[[], object]) -> Callable[[], object]:
    had_job = False

    def wait_for_job() -> object:
        nonlocal had_job
        if had_job:
            wait_for_spans()
        job = receive()
        had_job = job is not None
        return job

    return wait_for_job


def _scope_of(request: Mapping[str, Any]) -> Scope:
    # Message protocol 1 keeps the headers apart.
    headers = request if HEADER in request else request.get("headers") or {}
    state = jobs.load(headers[HEADER]) if HEADER in headers else None
    return detached() if state is None else jobs.scope_of(state, read(headers), Context())
