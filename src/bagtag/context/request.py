"""`request()`, `detached()` and `bind()`: saying which request a piece of code belongs to."""

import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any, Generic, TypeVar, cast

from opentelemetry import baggage, trace
from opentelemetry.context import Context

from bagtag import names
from bagtag.compat.functions import wraps_preserving_kind
from bagtag.compat.otel_context import OTEL, SPAN_KEY
from bagtag.context.blocks import enter_block
from bagtag.context.merge import merge
from bagtag.context.model import (
    UNSET,
    RequestContext,
    RequestLocals,
    construct_unvalidated,
    context_of,
    locals_of,
    maker_of,
    origins_of,
)
from bagtag.context.origins import MadeBy
from bagtag.context.scope import Scope, Snapshot, active, active_state, author_of, is_inbound
from bagtag.context.state import State
from bagtag.context.streams import bind_to
from bagtag.context.values import usable_id

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def received(
    context: RequestContext, remote_parent: Callable[[Context], Context] | None = None
) -> RequestContext:
    """`context` as a message gave it: a request for it takes nothing from its surroundings.

    `remote_parent` adds the sender's span and baggage to an OpenTelemetry context.
    """
    request_locals = RequestLocals()
    request_locals.remote_parent = remote_parent
    return construct_unvalidated(context.__dict__, origins_of(context), request_locals, MadeBy.MESSAGE)


def resolve_parent(*, new_request: bool) -> tuple[State | None, Context, str | None]:
    """What a scope that starts here builds on: a state, an OpenTelemetry context, and an id from baggage.

    A task outlives the scope that started it. It goes on working for that request, but a
    `new_request` in it is another job, and takes nothing from the first.
    """
    scope, base = active(), OTEL.get()
    if scope is not None and scope.state is not None:
        if not (new_request and scope.ended):
            return scope.state, base, None
        span = trace.get_current_span(base)
        if not span.is_recording() and not span.get_span_context().is_remote:
            base = Context()
    author = author_of(base)
    if not base or (author is not None and author.state is not None):
        return None, base, None
    return None, base, usable_id(baggage.get_baggage(names.REQUEST_ID, base))


def surroundings_of(
    given: RequestContext | None, *, new_request: bool
) -> tuple[State | None, RequestContext | None, Context]:
    """The state, the context and the OpenTelemetry context that a scope for `given` builds on."""
    if given is not None and maker_of(given) is MadeBy.MESSAGE:
        return None, None, _otel_for_message(given)
    outer, base, adopted_id = resolve_parent(new_request=new_request)
    if outer is not None:
        return outer, outer.context, base
    if adopted_id is not None:
        return None, construct_unvalidated({**UNSET, "request_id": adopted_id}), base
    return None, None, base


def _otel_for_message(message: RequestContext) -> Context:
    base = OTEL.get()
    author = author_of(base)
    around = active_state()
    if around is None and author is not None:
        around = author.state
    if around is not None:
        # The baggage is that request's. So is the span, which may be the parent if it is nobody else's.
        span = trace.get_current_span(base)
        if span.is_recording() and around.context.user_id in (None, message.user_id):
            base = Context({SPAN_KEY: span})
        else:
            base = Context()
    remote_parent = locals_of(message).remote_parent
    return base if remote_parent is None else remote_parent(base)


def open_scope(given: RequestContext | None) -> Scope:
    """A scope, not yet entered, for `given` merged with what surrounds it."""
    outer, enclosing, base = surroundings_of(given, new_request=True)
    if given is not None and enclosing is None and _is_complete(given):
        context = given
    else:
        context = merge(given, enclosing)
    state = new_state(context, outer, given)
    return Scope(state, state.into(base))


def new_state(context: RequestContext, outer: State | None, given: RequestContext | None) -> State:
    """The state of a block or run that starts here. One that starts afresh is still a caller's."""
    if outer is not None:
        return State(context, outer)
    state = State(context, inbound=is_inbound())
    if given is not None and maker_of(given) is MadeBy.MESSAGE:
        state.called_by_service = given.request_id is not None
    return state


def _is_complete(context: RequestContext) -> bool:
    return bool(context.request_id and context.created_at) and maker_of(context) is MadeBy.APPLICATION


class _Block(Generic[T]):
    """A `with` or `async with` block of the application's."""

    _scope: Scope | None = None

    def _open(self) -> tuple[Scope, T]:
        raise NotImplementedError

    def __enter__(self) -> T:
        if self._scope is not None:
            raise RuntimeError("This block is already open; call bagtag.request() for each block")
        scope, result = self._open()
        self._scope = enter_block(scope)
        return result

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        scope, self._scope = self._scope, None
        if scope is not None:
            scope.__exit__(kind, error, traceback)

    async def __aenter__(self) -> T:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)


class Request(_Block[RequestContext]):
    """What `request()` returns: a `with` block, an `async with` block or a decorator."""

    def __init__(self, given: RequestContext | None, *, dated: bool = False) -> None:
        self._given = given
        self._dated = dated

    def _open(self) -> tuple[Scope, RequestContext]:
        scope = open_scope(self._given)
        return scope, cast(State, scope.state).context

    def __call__(self, function: F) -> F:
        def call(*args: Any, **kwargs: Any) -> Any:
            with open_scope(self._given_for_one_call()):
                result = function(*args, **kwargs)
                # A coroutine or a generator has not started yet, and its request lasts until it is done.
                return bind_to(Snapshot(keeps_open=True), result)

        return cast(F, wraps_preserving_kind(call, function))

    def _given_for_one_call(self) -> RequestContext | None:
        """Each call is a request of its own, with its own time and its own store."""
        given = self._given
        if given is None:
            return None
        fields = given.__dict__ if self._dated else {**given.__dict__, "created_at": None}
        request_locals = RequestLocals()
        request_locals.remote_parent = locals_of(given).remote_parent
        return construct_unvalidated(fields, origins_of(given), request_locals, maker_of(given))


def request(context: RequestContext | None = None, **fields: Any) -> Request:
    """Make a context current, as a `with` block or a decorator. It opens no span.

    Args:
        context: A context to start from. One from `extract()` takes nothing from the enclosing request;
            any other is merged with it.
        **fields: The fields of `RequestContext`, which are laid over `context`.

    Raises:
        ValueError: A field is invalid. The message names it.

    Example:
        >>> with bagtag.request(user_id="u-123", tags="beta") as context:
        ...     assert bagtag.current() is context
    """
    if context is not None and not isinstance(context, RequestContext):
        raise TypeError(
            f"request() takes a RequestContext or keywords, not {type(context).__name__}: "
            "write request(request_id=...), or @request() with the brackets"
        )
    if context is not None and not context and maker_of(context) is not MadeBy.MESSAGE:
        context = None
    if not fields:
        return Request(context)
    given = context_of(fields)
    if context is not None:
        given = _laid_over(context, given, fields)
    return Request(given, dated="created_at" in fields)


def _laid_over(context: RequestContext, extra: RequestContext, fields: dict[str, Any]) -> RequestContext:
    update = {name: getattr(extra, name) for name in fields if getattr(extra, name)}
    if extra.tags:
        update["tags"] = context.tags + extra.tags
    if extra.metadata:
        update["metadata"] = context.metadata | extra.metadata
    return context.model_copy(update=update)


class Detached(_Block[None]):
    """What `detached()` returns."""

    def _open(self) -> tuple[Scope, None]:
        return Scope(None, Context()), None


def detached() -> Detached:
    """A `with` block that has no request and no span. Start long-lived workers in one.

    Example:
        >>> with bagtag.detached():
        ...     worker = asyncio.create_task(poll_for_ever())
    """
    return Detached()


def bind(target: T) -> T:
    """Tie work to the current request, wherever and whenever it runs.

    Args:
        target: A function, a coroutine or a generator of either kind.

    Example:
        >>> threading.Thread(target=bagtag.bind(send_receipt)).start()
    """
    snapshot = Snapshot()
    if inspect.isgenerator(target) or inspect.isasyncgen(target) or inspect.iscoroutine(target):
        return cast(T, bind_to(snapshot, target))
    if not callable(target):
        raise TypeError(f"bind() takes a function, a coroutine or a generator, not {type(target).__name__}")

    def call(*args: Any, **kwargs: Any) -> Any:
        with snapshot.scope():
            result = target(*args, **kwargs)
        return bind_to(snapshot, result)

    return cast(T, wraps_preserving_kind(call, target))
