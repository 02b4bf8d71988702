"""Turns: each message that a WebSocket receives starts a new request and trace.

Applications receive and answer in many arrangements of tasks, so a turn is made current in two ways.
The task that receives gets a scope for that turn alone, and so do the tasks that it starts to answer
it. Tasks that never receive, such as a handler behind a reader task, follow the latest turn.
"""

import asyncio
from time import time_ns
from weakref import WeakSet

from opentelemetry import context as otel
from opentelemetry.context import Context

from bagtag import runtime
from bagtag.compat.otel_context import BAGGAGE_KEY, SPAN_KEY, put, remove
from bagtag.context.model import with_fields
from bagtag.context.scope import SCOPE, Scope, Visit, active, switch
from bagtag.context.state import State
from bagtag.propagation.inbound import Inbound, inbound_of
from bagtag.propagation.server import record_outcome
from bagtag.tracing import errors


class _TurnScope(Scope):
    """A receiving task's scope, which lasts until that task receives again."""


class Turns:
    """The turns of one connection. `scope` is the one that the application was called in."""

    def __init__(self, connection: Inbound, scope: Scope) -> None:
        self.client_left = False
        self.is_open = False
        self._connection = connection
        self._scope = scope
        self._latest = connection
        self._started_at = time_ns()
        self._accepted_in: Context | None = None
        self._receivers: dict[asyncio.Task[object] | None, _TurnScope] = {}
        self._turn_scopes: WeakSet[_TurnScope] = WeakSet()

    def accepted(self) -> None:
        """The handler's OpenTelemetry context holds the connection's server span, which turns must drop."""
        self.is_open = True
        self._accepted_in = otel.get_current()

    def start(self) -> None:
        """Call it in the task that has received a message."""
        turn = self._latest = self._connection.next_turn()
        self._started_at = time_ns()
        task = _current_task()
        current = active()
        around = current.outer if isinstance(current, _TurnScope) else current

        # A task that used to receive, and has left that to another, is now a handler behind a reader.
        self._receivers = {
            other: scope for other, scope in self._receivers.items() if other is task or not _is_done(other)
        }
        following = [scope for other, scope in self._receivers.items() if other is not task]
        for scope in {self._scope, around, *following}:
            if scope is not None and not scope.ended and self._may_move(scope):
                _move(scope, turn)
        if self._accepted_in is not None:
            _give_to_turn(self._accepted_in, turn)

        if current is SCOPE.get() and around is not None and self._may_move(around):
            state = turn if around.ended or around.state is None else around.state
            self._enter(task, state, around)

    def finish(self, error: BaseException | None) -> None:
        for scope in self._turn_scopes:
            scope.end()
        self._receivers.clear()
        self.is_open = False
        self._connection.native = None  # The connection has no outcome of its own.
        if isinstance(error, Exception) and not self.client_left:
            with Visit(self._scope):
                record_outcome(self._latest, "WebSocket", errors.FAILED, error, {}, self._started_at)

    def waiting(self) -> None:
        """The application is ready for another message, so it has probably answered the last."""
        pipeline = runtime.current.pipeline
        if pipeline is not None and self._latest is not self._connection:
            pipeline.request_finished()

    def _may_move(self, scope: Scope) -> bool:
        """A run stays in the turn in which it began, and so does a block with a request id of its own."""
        state = scope.state
        request = inbound_of(state)
        if state is None or request is None or (request.connection or request) is not self._connection:
            return False
        in_run = state.run is not None and state.run.open
        return not in_run and state.context.request_id == request.context.request_id

    def _enter(self, task: asyncio.Task[object] | None, state: State, around: Scope) -> None:
        # It stays open with the connection, since a task that answers it may start after the next message.
        scope = _TurnScope(state, Context(otel.get_current()))
        _give_to_turn(scope.otel, state)
        scope.outer = around
        self._receivers[task] = scope
        self._turn_scopes.add(scope)
        switch(scope, scope.otel)


def _move(scope: Scope, turn: Inbound) -> None:
    state: State = turn
    if scope.state is not None and scope.state.root is not None:
        # A `request()` block around the loop says who the connection is for, as `identify()` would.
        ids = turn.context
        context = with_fields(
            scope.state.context, request_id=ids.request_id, parent_id=None, created_at=ids.created_at
        )
        state = State(context, turn)
    scope.move_to(state)
    _give_to_turn(scope.otel, state)


def _give_to_turn(context: Context, state: State) -> None:
    """Give an OpenTelemetry context the turn's baggage and no span, for every task that holds it."""
    put(context, BAGGAGE_KEY, state.into(context)[BAGGAGE_KEY])
    remove(context, SPAN_KEY)


def _current_task() -> asyncio.Task[object] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # The server runs on threads, or on Trio.
        return None


def _is_done(task: asyncio.Task[object] | None) -> bool:
    return task is not None and task.done()
