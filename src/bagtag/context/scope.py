"""Which request is current, and for how long.

The scope has a context variable of its own, because other instrumentors replace the whole
OpenTelemetry context when they read a header. Every scope sets both.
"""

from __future__ import annotations

from contextvars import ContextVar, Token
from types import TracebackType
from typing import Any

from opentelemetry import baggage, trace
from opentelemetry import context as otel
from opentelemetry.context import Context

from bagtag import names, runtime
from bagtag.context.model import EMPTY, RequestContext
from bagtag.context.values import usable_id


def _find_otel_variable() -> ContextVar[Context]:
    token = otel.attach(otel.get_current())
    otel.detach(token)
    return token.var


SCOPE: ContextVar[Scope | None] = ContextVar("bagtag.scope", default=None)
OTEL = _find_otel_variable()
(BAGGAGE_KEY,) = baggage.clear(Context())
(SPAN_KEY,) = trace.set_span_in_context(trace.INVALID_SPAN, Context())
_AUTHOR_KEY = otel.create_key("bagtag.scope")


class State:
    """What is known about the request that a scope stands for. Streams and jobs share it with that scope."""

    __slots__ = (
        "baggage",
        "baggage_header",
        "carriers",
        "context",
        "inbound",
        "latest",
        "root",
        "run",
        "stamp",
    )

    def __init__(self, context: RequestContext, outer: State | None = None, *, inbound: bool = False) -> None:
        self.context = context
        self.baggage: dict[str, object] = {}
        self.stamp: dict[str, Any] | None = None
        """The context as span attributes, once a span has needed them."""
        self.baggage_header: Any = None
        """The context as baggage, once a call has needed it."""
        self.inbound: bool = inbound or (outer is not None and outer.inbound)
        """Whether a caller outside the process began this request."""
        self.root: State | None = outer and (outer.root or outer)
        """The outermost state, if that is not this one."""
        self.run: Any = outer and outer.run
        """The innermost run."""
        self.carriers: tuple[tuple[object, Any], ...] = outer.carriers if outer else ()
        """Each enclosing run that has a carrier, as `(carrier, run)`, innermost first."""
        same_request = outer is not None and outer.context.request_id == context.request_id
        self.latest: list[Any] = outer.latest if outer and same_request else [None]
        """One cell for the whole request, which holds the trace of its latest run."""

    def update(self, context: RequestContext) -> None:
        """Replace the context, in every task and thread that is working on this request."""
        if self.run is not None and self.run.context is self.context:
            self.run.context = context
        self.context = context
        self.stamp = self.baggage_header = None
        self._write_baggage()

    def into(self, base: Context) -> Context:
        """`base` with this request in its baggage."""
        self.baggage.update(base.get(BAGGAGE_KEY) or ())  # type: ignore[call-overload]
        self._write_baggage()
        return Context({**base, BAGGAGE_KEY: self.baggage})

    def _write_baggage(self) -> None:
        members = self.baggage
        if len(members) > (names.REQUEST_ID in members):
            for name in [*filter(names.is_context_name, members)]:
                del members[name]
        members[names.REQUEST_ID] = self.context.request_id
        if (shared_baggage := runtime.current.shared_baggage) is not None:
            members.update(shared_baggage(self.context))


class Scope:
    """One stretch of code in which a request, or none, is current. Use it once, as a `with` block.

    It takes ownership of `otel_context`.
    """

    __slots__ = (
        "_outer_otel",
        "_token",
        "ended",
        "otel",
        "outer",
        "revoked",
        "run",
        "state",
        "streaming_framework",
    )

    def __init__(
        self,
        state: State | None,
        otel_context: Context,
        *,
        ended: bool = False,
        streaming_framework: str | None = None,
    ) -> None:
        self.state = state
        self.run: Any = state and state.run
        self.otel = otel_context
        self.outer: Scope | None = None
        self.ended = ended
        """Tasks that began in the scope still see it, but a new request inherits nothing from it."""
        self.revoked = False
        """It was left from somewhere other than where it was entered, and applies nowhere."""
        self.streaming_framework = streaming_framework
        """The framework whose stream this scope lies within, if what runs here only feeds that stream."""

    def __enter__(self) -> None:
        self.outer = SCOPE.get()
        self._outer_otel = OTEL.get()
        self._token: Token[Scope | None] = SCOPE.set(self)
        dict.__setitem__(self.otel, _AUTHOR_KEY, self)
        OTEL.set(self.otel)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.ended = True
        top = SCOPE.get()
        if kind is not GeneratorExit and (top is self or self._is_under(top)):
            try:
                SCOPE.reset(self._token)
            except ValueError:
                pass
            else:
                OTEL.set(self._outer_otel)
                self.close()
                return
        # A generator was suspended in this scope, so whoever read it still holds both values, possibly
        # in a task that cannot be reached from here. They are changed in place instead.
        self.revoked = True
        dict.clear(self.otel)
        dict.update(self.otel, self._outer_otel)
        if top is self:
            SCOPE.set(self.outer)

    def close(self) -> None:
        """End the scope without restoring anything, and let go of what surrounded it."""
        self.ended = True
        self.outer = None
        del self._token, self._outer_otel, self.otel

    def _is_under(self, top: Scope | None) -> bool:
        while top is not None and top is not self:
            top = top.outer
        return top is self


NOWHERE = Scope(None, Context())


def active() -> Scope | None:
    scope = SCOPE.get()
    while scope is not None and scope.revoked:
        scope = scope.outer
    return scope


def active_state() -> State | None:
    scope = SCOPE.get()
    if scope is not None and scope.revoked:
        scope = active()
    return None if scope is None else scope.state


def current() -> RequestContext:
    """The context of the current request, or `RequestContext.EMPTY` outside one."""
    state = active_state()
    return EMPTY if state is None else state.context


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
    author: Any = base.get(_AUTHOR_KEY)
    if not base or (author is not None and author.state is not None and author.ended):
        return None, base, None
    return None, base, usable_id(baggage.get_baggage(names.REQUEST_ID, base))


class Snapshot:
    """The current request and span, kept in order to be current again somewhere else."""

    __slots__ = ("_ended", "_otel", "_streaming_framework", "state")

    def __init__(self, streaming_framework: str | None = None) -> None:
        self._streaming_framework = streaming_framework
        scope = active()
        self.state = None if scope is None else scope.state
        self._ended = scope is not None and scope.ended
        self._otel = Context(OTEL.get())

    def scope(self) -> Scope:
        return Scope(
            self.state, Context(self._otel), ended=self._ended, streaming_framework=self._streaming_framework
        )


def detached() -> Scope:
    """A `with` block that has no request and no span. Start long-lived workers in one."""
    return Scope(None, Context())
