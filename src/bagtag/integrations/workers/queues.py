"""A job that has outlived its request leaves it when it takes another request's job from a `queue.Queue`."""

from abc import ABCMeta
from collections.abc import Callable
from functools import lru_cache, wraps
from types import ModuleType
from typing import Any, Literal

from bagtag.compat.patching import Patches
from bagtag.context.jobs import QueueLog
from bagtag.context.scope import active
from bagtag.context.state import State

LOG = "_bagtag_log"
"""The attribute in which a queue keeps its `QueueLog`."""

Method = Callable[..., Any]


def install(patches: Patches) -> None:
    # `put_nowait` and `get_nowait` call these, and the other kinds of queue inherit them.
    patches.replace("queue:Queue.put", noting_puts)
    patches.replace("queue:Queue.get", noting_gets)
    patches.replace("queue:SimpleQueue", _subclass_that_notes)
    patches.replace("concurrent.futures.thread:queue", _ModuleForPools)


class _ModuleForPools:
    """`queue`, as thread pools see it. Each of their jobs brings its request, so their queues need no log."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    @property
    def SimpleQueue(self) -> Any:
        current = self._module.SimpleQueue  # gevent may have replaced it since.
        return getattr(current, "bagtag_original", current)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@lru_cache(maxsize=256)
def _may_hold_jobs(kind: Any) -> bool:
    """A LIFO queue is how a pool keeps its connections."""
    return not any(base.__name__ == "LifoQueue" for base in kind.__mro__)


def new_log(jobs: Any) -> QueueLog | Literal[False]:
    """False for a queue that needs none."""
    return vars(jobs).setdefault(LOG, _may_hold_jobs(jobs.__class__) and QueueLog())  # type: ignore[no-any-return]


def note_try(jobs: object, request: State) -> None:
    log = getattr(jobs, LOG, None)
    if log is None:
        log = new_log(jobs)
    if log and log.last_taker is not request:
        log.note_try(request)


def noting_puts(original: Method) -> Method:
    @wraps(original)
    def put(self: Any, item: object, *args: Any, **kwargs: Any) -> Any:
        scope = active()
        log = None
        if scope is not None and scope.request and (log := getattr(self, LOG, None) or new_log(self)):
            # Another thread may take the item before `original` has returned.
            log.note_put(item, scope.request, self)
        try:
            # Passing empty `*args` and `**kwargs` on would cost as much as everything else here.
            return original(self, item, *args, **kwargs) if args or kwargs else original(self, item)
        except BaseException:
            if log:
                log.forget(item, -1)
            raise

    return put


def noting_gets(original: Method) -> Method:
    @wraps(original)
    def get(self: Any, *args: Any, **kwargs: Any) -> Any:
        log = getattr(self, LOG, None)
        scope = active()
        request = None if scope is None else scope.request
        if request is not None and (not log or log.last_taker is not request):
            note_try(self, request)
        item = original(self, *args, **kwargs) if args or kwargs else original(self)
        log = log or getattr(self, LOG, None)
        if log and log.put_by:
            putter = log.forget(item)
            if putter is not None and putter is not request and scope is not None and scope.state is not None:
                log.note_taken(putter, scope.state)
        return item

    return get


def _subclass_that_notes(original: Any) -> type:
    """`SimpleQueue` is written in C and cannot be changed, so only queues made from now on are followed."""
    attributes = {
        "__module__": "queue",
        "__doc__": original.__doc__,
        "bagtag_original": original,
        "put": noting_puts(original.put),
        "put_nowait": noting_puts(original.put_nowait),
        "get": noting_gets(original.get),
        "get_nowait": noting_gets(original.get_nowait),
    }

    def recognise(cls: type, other: type) -> Any:
        """Queues made earlier are still instances of `queue.SimpleQueue`."""
        return True if cls is subclass and original in other.__mro__ else NotImplemented

    subclass = ABCMeta(
        original.__name__, (original,), {**attributes, "__subclasshook__": classmethod(recognise)}
    )
    return subclass
