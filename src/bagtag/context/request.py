"""`request()` and `bind()`: saying which request a piece of code belongs to."""

import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from bagtag.compat.functions import wraps_preserving_kind
from bagtag.context.merge import merge
from bagtag.context.model import (
    UNSET,
    RequestContext,
    construct_unvalidated,
    from_keywords,
    locals_of,
    provenance_of,
)
from bagtag.context.scope import Scope, Snapshot, State, resolve_parent
from bagtag.context.streams import bind_to

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def open_scope(given: RequestContext | None) -> Scope:
    """A scope, not yet entered, for `given` merged with what surrounds it."""
    outer, base, adopted = resolve_parent(new_request=True)
    if given is not None and (remote_parent := locals_of(given).remote_parent):
        base = remote_parent(base)
    enclosing = outer.context if outer else from_baggage(adopted) if adopted else None
    if (
        given is None
        or enclosing is not None
        or not (given.request_id and given.created_at)
        or provenance_of(given)
    ):
        given = merge(given, enclosing)
    state = State(given, outer)
    return Scope(state, state.into(base))


def from_baggage(request_id: str) -> RequestContext:
    return construct_unvalidated({**UNSET, "request_id": request_id})


class Request:
    """What `request()` returns: a `with` block, an `async with` block or a decorator."""

    __slots__ = ("_given", "_scope")

    def __init__(self, given: RequestContext | None) -> None:
        self._given = given
        self._scope: Scope | None = None

    def __enter__(self) -> RequestContext:
        if self._scope is not None:
            raise RuntimeError("This request() is already open; call bagtag.request() for each block")
        self._scope = scope = open_scope(self._given)
        scope.__enter__()
        return scope.state.context  # type: ignore[union-attr]

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        scope, self._scope = self._scope, None
        if scope is not None:
            scope.__exit__(kind, error, traceback)

    async def __aenter__(self) -> RequestContext:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        given = self._given
        # Each call is a request of its own, made when it is called and not when it was decorated.
        timeless = given and given.model_copy(update={"created_at": None})
        return _each_call_in(lambda: open_scope(timeless), function)


def request(context: RequestContext | None = None, **fields: Any) -> Request:
    """Make a context current: `context` with `fields` laid over it, merged with the enclosing one.

    It opens no span. An invalid field raises a `ValueError` that names it.
    """
    if context is not None and not isinstance(context, RequestContext):
        raise TypeError(
            f"request() takes a RequestContext or keywords, not {type(context).__name__}: "
            "write request(request_id=...), or @request() with the brackets"
        )
    if context is None or not context:
        return Request(from_keywords(fields) if fields else None)
    if fields:
        extra = RequestContext(**fields)
        update = {name: value for name in fields if (value := getattr(extra, name))}
        if extra.tags:
            update["tags"] = context.tags + extra.tags
        if extra.metadata:
            update["metadata"] = context.metadata | extra.metadata
        context = context.model_copy(update=update)
    return Request(context)


def bind(target: T) -> T:
    """Tie a function, coroutine or generator to the current request, wherever and whenever it runs."""
    snapshot = Snapshot()
    if inspect.isgenerator(target) or inspect.isasyncgen(target) or inspect.iscoroutine(target):
        return cast(T, bind_to(snapshot, target))
    if callable(target):
        return _each_call_in(snapshot.scope, target)
    raise TypeError(f"bind() takes a function, a coroutine or a generator, not {type(target).__name__}")


def _each_call_in(new_scope: Callable[[], Scope], function: F) -> F:
    def call(*args: Any, **kwargs: Any) -> Any:
        with new_scope():
            result = function(*args, **kwargs)
            snapshot = Snapshot()
        return bind_to(snapshot, result)

    return cast(F, wraps_preserving_kind(call, function))
