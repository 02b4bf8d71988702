"""What is known about a request while work for it is under way."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context

from bagtag import names, runtime
from bagtag.compat.otel_context import BAGGAGE_KEY, with_values
from bagtag.context.model import (
    RequestContext,
    construct_unvalidated,
    locals_of,
    origins_of,
    owner_of,
    proven_session,
    proven_user,
    tenant_of,
)
from bagtag.context.origins import MadeBy

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import Span as SdkSpan
    from opentelemetry.trace import Span

    from bagtag.context.runs import RunScope
    from bagtag.tracing.current import SpanNote


class LatestRun:
    """The last run that a request started. All the states of that request share one."""

    trace_id: int = 0
    started: float = 0.0


class State:
    """A request, or a block or run within one. Its tasks, streams and jobs all share this object."""

    stamp: dict[str, Any] | None = None
    """The context as span attributes, once a span has needed them."""
    baggage_header: Any = None
    """The context as baggage, once a call has needed it."""
    saved: str | None = None
    """The context as a run writes it to each checkpoint, once one has needed it."""
    root: State | None = None
    """The outermost state, if that is not this one."""
    outer: State | None = None
    """The state that this one was opened in, until it ends."""
    run: RunScope | None = None
    """The innermost run."""
    carriers: tuple[tuple[object, RunScope], ...] = ()
    """Each enclosing run that has a carrier, innermost first."""
    open_scopes = 0
    """The scopes that keep this state from ending. Those of jobs and streams only borrow it."""

    # A server sets these on the root.
    trusted = False
    """Whether the caller is believed about who is asking."""
    identified: RequestContext | None = None
    """What `identify()` has said."""
    first_users_stamp: dict[str, Any] | None = None
    """The request's attributes as they were before `identify()` replaced its first user with another."""
    config_is_claim = False
    """Whether the caller wrote the framework's whole configuration."""
    server_span: Span | None = None
    connection: State | None = None
    """For a turn on a WebSocket, the state of the connection."""
    called_by_service = False
    """Whether the request id came in another process's baggage, so that a run there may have asked."""

    on_end: Callable[[], object] | None = None
    """Is called when the last of `open_scopes` has ended."""

    _request: State | None = None
    user_from: State | None = None
    """The outermost state around this one that has its user."""

    def __init__(self, context: RequestContext, outer: State | None = None, *, inbound: bool = False) -> None:
        self.context = context
        self.baggage: dict[str, object] = {}
        self.inbound = inbound
        """Whether a caller outside the process is asking, as opposed to a worker or a script."""
        self.owner = owner = owner_of(context)
        """The context's tenant and proven user."""
        request_id = context.request_id
        if request_id is not None and owner != (request_locals := locals_of(context)).owner:
            request_locals.lend_to(owner)
        if outer is None:
            self.latest = LatestRun()
            return
        self.inbound = inbound or outer.inbound
        self.outer = outer
        self.root = outer.root or outer
        self.run = outer.run
        self.carriers = outer.carriers
        user, outer_user = owner[1], outer.owner[1]
        if user is not None and user == outer_user:
            self.user_from = outer.user_from or outer
        same_id = request_id == outer.context.request_id
        self.latest = outer.latest if same_id else LatestRun()
        if same_id and owner == outer.owner:
            self._request = outer.request

    @property
    def request(self) -> State:
        """The outermost state that has this one's request id, user and tenant."""
        return self._request or self

    @property
    def has_ended(self) -> bool:
        """Whether work in this state has outlived its request, or the one that its user came from."""
        if self.run is not None and self.run.open:
            return False
        return not self.request.open_scopes or not (self.user_from or self.request).open_scopes

    def release(self) -> None:
        """One of `open_scopes` has ended."""
        self.open_scopes -= 1
        if self.open_scopes:
            return
        self.outer = None
        if self.on_end is not None:
            self.on_end()
        pipeline = runtime.current.pipeline
        if pipeline is not None and self._request is None:
            pipeline.request_finished()

    def refines(self, other: State) -> bool:
        """Whether this state was opened within `other`, and is not for somebody else."""
        state: State | None = self
        while state is not None and state is not other:
            state = state.outer
        if state is None:
            return False
        same_user = proven_user(other.context) in (None, self.context.user_id)
        return same_user and tenant_of(other.context) in (None, tenant_of(self.context))

    def note_anonymous_span(self, span: SdkSpan, note: SpanNote) -> None:
        """Called on the root when a span starts with no user. A server's request may yet learn who it was."""

    def update(self, context: RequestContext) -> None:
        """Replace the context, in every task and thread that is working on this request."""
        if self.run is not None and self.run.context is self.context:
            context = construct_unvalidated(
                context.__dict__, origins_of(context), locals_of(context), MadeBy.RUN
            )
            self.run.context = context
        self.context, self.owner = context, owner_of(context)
        self.stamp = self.baggage_header = self.saved = None
        locals_of(context).hand_to(self.owner, proven_session(context))
        self._write_baggage()

    def into(self, base: Context) -> Context:
        """A copy of `base` with this request in its baggage."""
        inherited: Any = base.get(BAGGAGE_KEY)
        if inherited:
            self.baggage.update(inherited)
        self._write_baggage()
        return with_values(base, {BAGGAGE_KEY: self.baggage})

    def _write_baggage(self) -> None:
        members = self.baggage
        members.pop(names.REQUEST_ID, None)
        for name in list(members):
            if names.is_context_name(name):
                del members[name]
        members[names.REQUEST_ID] = self.context.request_id
        shared_baggage = runtime.current.shared_baggage
        if shared_baggage is not None:
            members.update(shared_baggage(self.context))
