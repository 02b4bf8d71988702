"""Which request is current, and for how long.

The scope has a context variable of its own, because other instrumentors replace the whole
OpenTelemetry context when they read a header. `switch` sets the two, and nothing else sets the first.
"""

from __future__ import annotations

from contextvars import ContextVar, Token
from enum import Enum
from types import FrameType, TracebackType

from opentelemetry.context import Context, create_key
from opentelemetry.trace import SpanKind

from bagtag.compat import cpython
from bagtag.compat.otel_context import OTEL, SPAN_KEY, fixed, overwrite, put
from bagtag.context.model import EMPTY, RequestContext
from bagtag.context.state import State

SCOPE: ContextVar[Scope | None] = ContextVar("bagtag.scope", default=None)
_AUTHOR_KEY = create_key("bagtag.scope")
"""In an OpenTelemetry context: the scope that it was made in."""

STREAMS_MODULE = "bagtag.context.streams"
"""What its frames call runs in a stream's own request, whoever is reading."""

generator_scopes: dict[FrameType, Scope] = {}
"""The innermost open `with request()` block of each generator that has one, by the generator's frame."""

Tokens = tuple["Token[Scope | None]", "Token[Context]"]


def switch(scope: Scope | None, otel: Context) -> Tokens:
    """Make `scope` and `otel` current, until `restore` or the next `switch`."""
    if generator_scopes and scope is not None:
        scope.within = running_generator() or scope.within
    return SCOPE.set(scope), OTEL.set(otel)


def restore(tokens: Tokens) -> bool:
    """Undo a `switch`. Returns false, and does nothing, in any task or thread but the one that switched."""
    try:
        SCOPE.reset(tokens[0])
    except ValueError:
        return False
    OTEL.reset(tokens[1])
    return True


class Life(Enum):
    OPEN = "open"
    ENDED = "ended"
    """Tasks that began in the scope still work for its request, but a new request inherits nothing."""
    REVOKED = "revoked"
    """It applies nowhere. Whoever still holds it is in the scope around it."""


_OPEN, _ENDED, _REVOKED = Life


class Scope:
    """One stretch of code in which a request, or none, is current.

    Use it once as a `with` block, or any number of times through `Visit` and then call `end`.

    Args:
        state: The request, or `None` for no request.
        otel: The OpenTelemetry context that goes with it. The scope owns it, and changes it in place.
        borrowed: Whether the request ends without waiting for this scope, as it does for a job.
        inbound: For a scope with no request, whether its work began with a caller outside the process.
        streaming_framework: The framework whose stream this lies in, if what runs here only feeds it.
    """

    outer: Scope | None = None
    within: Scope | None = None
    """The generator's block that was running when this scope was made current."""
    inner: Scope | None = None
    """For a generator's block, the scope that applies while the generator is at work."""
    _tokens: Tokens | None = None
    _outer_otel: Context | None = None

    def __init__(
        self,
        state: State | None,
        otel: Context,
        *,
        borrowed: bool = False,
        inbound: bool = False,
        streaming_framework: str | None = None,
    ) -> None:
        self.life = _OPEN
        self.state = state
        self.request = None if state is None else state.request
        """Who its work is for, as far as queues are concerned."""
        self.otel = otel
        self.inbound = inbound
        self.streaming_framework = streaming_framework
        self._holds_state = not borrowed
        if state is not None and not borrowed:
            state.open_scopes += 1
        put(otel, _AUTHOR_KEY, self)

    @property
    def ended(self) -> bool:
        return self.life is not _OPEN

    @property
    def revoked(self) -> bool:
        return self.life is _REVOKED

    def __enter__(self) -> None:
        self.outer = SCOPE.get()
        self._outer_otel = OTEL.get()
        self._tokens = switch(self, self.otel)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._tokens is None and not self.revoked:
            self.end()  # It is only ever visited.
            return
        # A generator can be closed by anyone at any time, so what was around it then may be long over.
        current = SCOPE.get()
        while current is not None and current is not self:
            current = current.outer
        if current is self and kind is not GeneratorExit and self._tokens and restore(self._tokens):
            self.close()
        else:
            self.revoke()

    def leave(self) -> None:
        """Undo `__enter__` without ending the scope."""
        if self._tokens is not None:
            restore(self._tokens)
        self.outer = self._tokens = self._outer_otel = None

    def end(self) -> None:
        """Note that the scope's work is over. It stays current wherever it is."""
        if self.life is _OPEN:
            self.life = _ENDED
        if self._holds_state:
            self._holds_state = False
            if self.state is not None:
                self.state.release()

    def close(self) -> None:
        """End the scope, and let go of what surrounded it, which its tasks would otherwise keep alive."""
        self.end()
        self.outer = self.within = self._tokens = self._outer_otel = None
        self.otel = Context()

    def revoke(self) -> None:
        """End the scope everywhere, including in tasks that cannot be reached from here."""
        self.end()
        self.life = _REVOKED
        self.outer = unrevoked(self.outer)
        overwrite(self.otel, self._outer_otel or Context())
        if SCOPE.get() is self:
            SCOPE.set(self.outer)
        self.within = self._tokens = None

    def move_to(self, state: State) -> None:
        """Stand for another request from now on, in every task that holds this scope."""
        if self._holds_state:
            state.open_scopes += 1
            if self.state is not None:
                self.state.release()
        self.state = state
        self.request = state.request

    def is_at_work_for(self, frame: FrameType) -> bool:
        """For a generator's block: whether it may have started the code whose outermost frame is `frame`."""
        return False


class Visit:
    """A `with` block that makes a scope current without ending it. It can be used again and again.

    Each visit goes on where the last one stopped, with any span that was left current. `Visit(None)`
    has no request and no span.
    """

    __slots__ = ("_otel", "_scope", "_tokens")

    def __init__(self, scope: Scope | None, otel: Context | None = None) -> None:
        if otel is None:
            otel = Context() if scope is None else scope.otel
        self._scope = scope
        self._otel = otel

    def __enter__(self) -> None:
        if self._scope is None and generator_scopes:
            self._scope = detached()  # In a generator's block, only a scope outranks the generator's.
        self._tokens = switch(self._scope, self._otel)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        inside = SCOPE.get(), OTEL.get()
        # This fails when the garbage collector closes a coroutine, in the midst of some other request.
        if restore(self._tokens):
            self._scope, self._otel = inside


def active() -> Scope | None:
    """The scope that applies here."""
    scope = SCOPE.get()
    if generator_scopes:
        return _active_among_generators(scope)
    while scope is not None and scope.life is _REVOKED:
        scope = scope.outer
    return scope


def running_generator() -> Scope | None:
    """The block of the innermost generator that is running the code here."""
    return generator_scopes.get(cpython.innermost(generator_scopes, STREAMS_MODULE))


def unrevoked(scope: Scope | None) -> Scope | None:
    """`scope`, or the nearest around it that has not been revoked."""
    while scope is not None and scope.life is _REVOKED:
        scope = scope.outer
    return scope


def _active_among_generators(scope: Scope | None) -> Scope | None:
    """The stack says which generator is running, since it may be resumed in any task or thread."""
    frame = cpython.innermost(generator_scopes, STREAMS_MODULE)
    running = generator_scopes.get(frame)
    scope = unrevoked(scope)
    while scope is not None and scope.inner is not None:
        if running is None and scope.is_at_work_for(frame):
            return scope.inner
        if scope is running:
            break
        scope = unrevoked(scope.outer)
    if running is not None and (scope is None or scope is running or scope.within is not running):
        return running.inner
    return scope


def as_it_applies() -> tuple[Scope | None, Context]:
    """The scope and OpenTelemetry context that apply here, in a form that means the same anywhere.

    A new task or job is given these, since it could not tell a generator's body from its reader.
    """
    return active(), fixed(OTEL.get())


def active_state() -> State | None:
    """The request that applies here."""
    scope = SCOPE.get()
    # Every hook asks this, so the usual case is answered without another call.
    if scope is not None and scope.life is not _REVOKED and not generator_scopes:
        return scope.state
    scope = active()
    return None if scope is None else scope.state


def current() -> RequestContext:
    """The context of the current request, or `RequestContext.EMPTY` outside one.

    Example:
        >>> with bagtag.request(user_id="u-123"):
        ...     assert bagtag.current().user_id == "u-123"
    """
    state = active_state()
    return EMPTY if state is None else state.context


def open_states() -> list[State]:
    """The states of the scopes that are open here, innermost first."""
    states: list[State] = []
    scope = active()
    while scope is not None:
        if scope.state is not None and not scope.revoked:
            states.append(scope.state)
        scope = scope.outer
    if states and states[-1].outer is not None:
        # A stream, a job or a generator's block was not entered where its request was.
        state: State | None = states[-1].outer
        while state is not None:
            states.append(state)
            state = state.outer
    return states


def is_inbound() -> bool:
    """Whether a caller outside the process is asking, as opposed to a worker or a script."""
    scope = active()
    if scope is not None and (scope.inbound or (scope.state is not None and scope.state.inbound)):
        return True
    span = OTEL.get().get(SPAN_KEY)
    return span is not None and getattr(span, "kind", None) is SpanKind.SERVER


def author_of(context: Context) -> Scope | None:
    """The scope in which an OpenTelemetry context was made."""
    return context.get(_AUTHOR_KEY)  # type: ignore[return-value]


def saved_in(context: Context) -> Scope | None:
    """The scope of the request that `context` was saved in, if that should replace the current one."""
    author: Scope | None = context.get(_AUTHOR_KEY)  # type: ignore[assignment]
    if author is None or author is OTEL.get().get(_AUTHOR_KEY) or author.state is None or author.revoked:
        return None
    state = active_state()
    if state is not None and state.refines(author.state):
        return None
    return author


def state_for(parent_context: Context | None) -> State | None:
    """The request of a span that is started with `parent_context`."""
    author = None if parent_context is None else saved_in(parent_context)
    return active_state() if author is None else author.state


class Snapshot:
    """The current request and span, kept in order to be current again somewhere else.

    With `keeps_open`, the work that it is kept for is the request's own, which does not end before it.
    """

    __slots__ = ("_ended", "_inbound", "_keeps_open", "_otel", "_streaming_framework", "state")

    def __init__(self, streaming_framework: str | None = None, *, keeps_open: bool = False) -> None:
        self._keeps_open = keeps_open
        scope = active()
        self.state = None if scope is None else scope.state
        self._ended = scope is not None and scope.ended
        self._inbound = scope is not None and scope.inbound
        self._otel = Context(OTEL.get())
        self._streaming_framework = streaming_framework

    def scope(self) -> Scope:
        """A new scope, not yet entered, for that request and span."""
        scope = Scope(
            self.state,
            Context(self._otel),
            borrowed=not self._keeps_open,
            inbound=self._inbound,
            streaming_framework=self._streaming_framework,
        )
        if self._ended:
            scope.end()
        return scope


def detached() -> Scope:
    """A scope with no request and no span."""
    return Scope(None, Context())
