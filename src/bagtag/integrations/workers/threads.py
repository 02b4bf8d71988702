"""A job in a thread pool belongs to the request that submitted it."""

import contextvars
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial, wraps
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.context.scope import SCOPE, Snapshot, Visit, active, as_it_applies, generator_scopes, switch

Method = Callable[..., Any]

POOL_METHODS = ("apply_async", "_map_async", "imap", "imap_unordered")
"""The methods of a `multiprocessing` pool that all its jobs pass through."""


def install(patches: Patches) -> None:
    def patch_pool() -> None:
        patches.replace("multiprocessing.pool:ThreadPool.__init__", in_no_request)
        for method in POOL_METHODS:
            patches.wrap(f"multiprocessing.pool:ThreadPool.{method}", _submit_to_pool)

    patches.wrap("concurrent.futures.thread:ThreadPoolExecutor.submit", _submit)
    patches.after_import("multiprocessing.pool", patch_pool)


def in_no_request(original: Method) -> Method:
    """For a method that starts workers, which would keep what is current for the rest of their lives."""

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if active() is None:
            return original(*args, **kwargs)
        with Visit(None):
            return original(*args, **kwargs)

    return method


def _submit(wrapped: Method, executor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args or _pickles_its_jobs(executor.__class__):
        return wrapped(*args, **kwargs)
    job, *arguments = args
    context = _context_brought_by(job)
    if context is not None and generator_scopes and context.get(SCOPE) is SCOPE.get():
        with suppress(RuntimeError):  # It is in use, so it is not a copy that was made for this job.
            context.run(switch, *as_it_applies())
    if active() is None:
        return wrapped(*args, **kwargs)
    if context is None:
        job = _in_this_request(job)
    # A thread may start here, and inherit what is current for the rest of its life.
    with Visit(None):
        return wrapped(job, *arguments, **kwargs)


def _context_brought_by(job: object) -> contextvars.Context | None:
    """asyncio and LangChain submit `Context.run`, which brings the request itself."""
    if type(job) is partial:
        job = job.func
    owner = getattr(job, "__self__", None)
    return owner if type(owner) is contextvars.Context else None


@lru_cache(maxsize=64)
def _pickles_its_jobs(executor: type) -> bool:
    return any(base.__name__ == "InterpreterPoolExecutor" for base in executor.__mro__)


def _submit_to_pool(wrapped: Method, pool: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return submit_wrapped(_in_this_request, wrapped, args, kwargs)


def submit_wrapped(wrap: Callable[[Method], Method], submit: Method, args: Any, kwargs: Any) -> Any:
    """Call one of `POOL_METHODS`, with `wrap(func)` in place of its function if a request is current."""
    if active() is not None:
        if args:
            args = (wrap(args[0]), *args[1:])
        elif "func" in kwargs:
            kwargs = {**kwargs, "func": wrap(kwargs["func"])}
    return submit(*args, **kwargs)


def _in_this_request(function: Method) -> Method:
    snapshot = Snapshot()

    def job(*args: Any, **kwargs: Any) -> Any:
        with snapshot.scope():
            return function(*args, **kwargs)

    return job
