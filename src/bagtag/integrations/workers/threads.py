"""A job in a thread pool belongs to the request that submitted it."""

import contextvars
from functools import lru_cache, partial
from typing import Any

from opentelemetry.context import Context

from bagtag.compat.patching import Patches
from bagtag.context.scope import OTEL, SCOPE, Snapshot, active_state

_POOL = "multiprocessing.pool"


def install(patches: Patches) -> None:
    def hook_pool() -> None:
        for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
            patches.wrap(f"{_POOL}:ThreadPool.{method}", _submit_to_pool)

    patches.wrap("concurrent.futures.thread:ThreadPoolExecutor.submit", _submit)
    patches.after_import(_POOL, hook_pool)


def _submit(wrapped: Any, executor: Any, args: Any, kwargs: Any) -> Any:
    # A job for another interpreter is pickled.
    if active_state() is None or not args or _pickles(executor.__class__):
        return wrapped(*args, **kwargs)
    job = args[0]
    # asyncio and LangChain submit `Context.run`, which brings the request itself.
    if type(getattr(job.func if type(job) is partial else job, "__self__", None)) is not contextvars.Context:
        job = _in_this_request(job)
    # A thread may start here, and inherit what is current for the rest of its life.
    scope, otel = SCOPE.set(None), OTEL.set(Context())
    try:
        return wrapped(job, *args[1:], **kwargs)
    finally:
        SCOPE.reset(scope)
        OTEL.reset(otel)


@lru_cache(maxsize=64)
def _pickles(executor: Any) -> bool:
    return any(base.__name__ == "InterpreterPoolExecutor" for base in executor.__mro__)


def _submit_to_pool(wrapped: Any, pool: object, args: Any, kwargs: Any) -> Any:
    def submit(func: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapped(_in_this_request(func), *args, **kwargs)

    return (wrapped if active_state() is None else submit)(*args, **kwargs)


def _in_this_request(function: Any) -> Any:
    snapshot = Snapshot()

    def job(*args: Any, **kwargs: Any) -> Any:
        with snapshot.scope():
            return function(*args, **kwargs)

    return job
