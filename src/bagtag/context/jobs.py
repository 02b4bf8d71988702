"""Notices when work that one request started has turned into a worker for other requests.

Connection pools are queues too, and a background task that takes a connection is still its request's.
What tells them apart is that whoever puts a job in a queue never tries to take one out.
"""

from typing import Any
from weakref import WeakSet

from opentelemetry.context import Context

from bagtag.context.model import proven_user, tenant_of
from bagtag.context.scope import SCOPE, Scope, switch
from bagtag.context.state import State

_SLACK = 1024


class QueueLog:
    """Which request put each item in one queue, and which have tried to take one. It needs no lock."""

    __slots__ = ("_last_taker", "_limit", "_takers", "put_by")

    def __init__(self) -> None:
        self.put_by: dict[int, list[State]] = {}
        """By the item's id. The same object may be in the queue several times."""
        self._takers: WeakSet[State] = WeakSet()
        self._last_taker: State | None = None
        self._limit = _SLACK

    def note_put(self, item: object, state: State, queue: Any) -> None:
        self.put_by.setdefault(id(item), []).append(state.request)
        if len(self.put_by) > self._limit:
            self._forget_all_but(queue.qsize())

    def note_try(self, state: State) -> None:
        request = state.request
        if request is not self._last_taker:
            self._last_taker = request
            self._takers.add(request)

    def forget(self, item: object, position: int = 0) -> State | None:
        """`item` has left the queue, or never got in. Returns the request that put it there."""
        requests = self.put_by.pop(id(item), None)
        if not requests:
            return None
        request = requests.pop(position)
        if requests:
            self.put_by.setdefault(id(item), requests)
        return request

    def note_taken(self, item: object, state: State | None) -> None:
        """Leave the current request if it is over, and `item` is another request's job."""
        putter = self.forget(item)
        if putter is None or state is None or not state.has_ended or putter in self._takers:
            return
        if not _is_own(putter, state):
            leave_request(state)

    def _forget_all_but(self, waiting: int) -> None:
        """Items can leave unseen, as when the application empties the queue's own deque."""
        keep = waiting + _SLACK // 2
        for key in list(self.put_by)[:-keep]:
            self.put_by.pop(key, None)
        self._limit = 2 * keep

    def __reduce__(self) -> tuple[Any, ...]:
        return QueueLog, ()


def _is_own(putter: State, taker: State) -> bool:
    """Whether the job is from the taker's own request, or from one that it made for the same user."""
    if taker.root is putter or putter is taker.request:
        return proven_user(putter.context) in (None, proven_user(taker.context))
    theirs, ours = putter.context, taker.context
    if theirs.user_id != ours.user_id or tenant_of(theirs) != tenant_of(ours):
        return False
    return ours.request_id in (theirs.request_id, theirs.parent_id)


class Left(Scope):
    """The scope of work that has left its request. It lasts for the rest of the task or job."""


def leave_request(state: State) -> None:
    """Go on in no request. Work that a caller began is still a caller's, and never passes for a worker."""
    scope = Left(None, Context(), inbound=state.inbound)
    scope.outer = SCOPE.get()
    switch(scope, scope.otel)
