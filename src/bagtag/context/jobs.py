"""Notices when work that one request started has turned into a worker for other requests.

Connection pools are queues too, and a background task that takes a connection is still its request's.
What tells them apart is that whoever puts a job in a queue never tries to take one out.
"""

from typing import Any
from weakref import WeakSet

from opentelemetry.context import Context

from bagtag.context.model import EMPTY, tenant_of
from bagtag.context.scope import SCOPE, Scope, switch
from bagtag.context.state import State

_SLACK = 1024


class QueueLog:
    """Which request put each item in one queue, and which have tried to take one. It needs no lock."""

    last_taker: State | None = None
    _earlier_takers: WeakSet[State] | None = None
    _limit = _SLACK

    def __init__(self) -> None:
        self.put_by: dict[int, list[State]] = {}
        """By the item's id. The same object may be in the queue several times."""

    def note_put(self, item: object, request: State, queue: Any) -> None:
        requests = self.put_by.setdefault(id(item), [])
        requests.append(request)
        if len(self.put_by) + len(requests) > self._limit:
            self._forget_all_but(queue.qsize(), requests)

    def note_try(self, request: State) -> None:
        # Most queues only ever serve one request, and a set would cost more than all the rest.
        if self.last_taker is not None:
            if self._earlier_takers is None:
                self._earlier_takers = WeakSet()
            self._earlier_takers.add(request)
            self._earlier_takers.add(self.last_taker)
        self.last_taker = request

    def forget(self, item: object, position: int = 0) -> State | None:
        """`item` has left the queue, or never got in. Returns the request that put it there."""
        requests = self.put_by.pop(id(item), None)
        if not requests:
            return None
        request = requests.pop(position)
        if requests:
            self.put_by.setdefault(id(item), requests)
        return request

    def note_taken(self, putter: State, taker: State) -> None:
        """Work in `taker` has taken an item from another request. Decide whose it is from now on."""
        if putter.connection is not None and putter.connection is (taker.connection or taker):
            # One task of a WebSocket receives the messages, and hands them to another.
            move_to(putter, inbound=putter.inbound)
        elif taker.has_ended and not self._has_tried(putter) and not _is_own(putter, taker):
            move_to(None, inbound=taker.inbound)

    def _has_tried(self, request: State) -> bool:
        return request is self.last_taker or request in (self._earlier_takers or ())

    def _forget_all_but(self, waiting: int, of_one_item: list[State]) -> None:
        """Items can leave unseen, as when a subclass drops repeats or the application clears the deque."""
        keep = waiting + _SLACK // 4
        del of_one_item[:-keep]
        for key in list(self.put_by)[:-keep]:
            self.put_by.pop(key, None)
        self._limit = 4 * keep

    def __reduce__(self) -> tuple[Any, ...]:
        return QueueLog, ()


def _is_own(putter: State, taker: State) -> bool:
    """Whether the job is from the taker's own request, or from one that it made for the same user."""
    theirs, ours = putter.context, taker.context
    if theirs.user_id != ours.user_id or tenant_of(theirs) != tenant_of(ours):
        return False
    return ours.request_id in (theirs.request_id, theirs.parent_id)


class Moved(Scope):
    """The scope of work that has left the request that it began in, for the rest of its task or job."""


def move_to(state: State | None, *, inbound: bool) -> None:
    """Go on in `state`, or in no request. Work that a caller began stays a caller's if `inbound` is set."""
    otel = Context() if state is None else state.into(Context())
    scope = Moved(state, otel, borrowed=True, inbound=inbound)
    # What it puts in a queue from now on is somebody else's job, so it counts as a request of its own.
    scope.request = scope.request or State(EMPTY)
    outer = SCOPE.get()
    scope.outer = outer.outer if type(outer) is Moved else outer
    switch(scope, otel)
