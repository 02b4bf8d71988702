"""A job that has outlived its request leaves it when it takes another request's job from a `queue.Queue`."""

import queue
from abc import ABCMeta
from collections.abc import Callable
from functools import wraps
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.context.jobs import QueueLog
from bagtag.context.scope import active_state

_LOG = "_bagtag_log"

Method = Callable[..., Any]


def install(patches: Patches) -> None:
    # `put_nowait` and `get_nowait` call these, and the other kinds of queue inherit them.
    patches.replace("queue:Queue.put", lambda put: noting_puts(put, queue.LifoQueue))
    patches.replace("queue:Queue.get", lambda get: noting_gets(get, queue.LifoQueue))
    patches.replace("queue:SimpleQueue", _subclass_that_notes)


def log_of(jobs: object, stack: type | tuple[()]) -> QueueLog | None:
    """The queue's log, made if need be. A `stack` has none: it is how pools keep their connections."""
    attributes = jobs.__dict__
    if _LOG not in attributes:
        attributes.setdefault(_LOG, None if isinstance(jobs, stack) else QueueLog())
    return attributes[_LOG]  # type: ignore[no-any-return]


def noting_puts(original: Method, stack: type | tuple[()] = ()) -> Method:
    @wraps(original)
    def put(self: Any, item: object, *args: Any, **kwargs: Any) -> Any:
        state = active_state()
        if state is None or (log := log_of(self, stack)) is None:
            return original(self, item, *args, **kwargs)
        # Another thread may take the item before `original` has returned.
        log.note_put(item, state, self)
        try:
            return original(self, item, *args, **kwargs)
        except BaseException:
            log.forget(item, -1)
            raise

    return put


def noting_gets(original: Method, stack: type | tuple[()] = ()) -> Method:
    @wraps(original)
    def get(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = active_state()
        if state is not None and (log := log_of(self, stack)) is not None:
            log.note_try(state)
        item = original(self, *args, **kwargs)
        log = self.__dict__.get(_LOG)
        if log is not None and log.put_by:
            log.note_taken(item, state)
        return item

    return get


def _subclass_that_notes(original: Any) -> type:
    """`SimpleQueue` is written in C and cannot be changed, so only queues made from now on are followed."""
    attributes = {
        "__module__": original.__module__,
        "__doc__": original.__doc__,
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
