"""A job in a thread pool belongs to the request that submitted it."""

from typing import Any

from bagtag.context.scope import Snapshot, active_state, detached
from bagtag.integrations.patches import Patches

_POOL = "multiprocessing.pool"


def install(patches: Patches) -> None:
    def hook_pool() -> None:
        for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
            patches.wrap(f"{_POOL}:ThreadPool.{method}", _submit_to_pool)

    patches.wrap("concurrent.futures.thread:ThreadPoolExecutor.submit", _submit)
    patches.after_import(_POOL, hook_pool)


def _submit(wrapped: Any, executor: object, args: Any, kwargs: Any) -> Any:
    # A job for another interpreter is pickled.
    if active_state() is None or not args or _pickles(executor):
        return wrapped(*args, **kwargs)
    job = _in_this_request(args[0])
    # A thread may start here, and inherit what is current for the rest of its life.
    with detached():
        return wrapped(job, *args[1:], **kwargs)


def _pickles(executor: object) -> bool:
    return any(base.__name__ == "InterpreterPoolExecutor" for base in type(executor).__mro__)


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
