"""The context of a run: what it is merged from, who may resume it, and how long it is current."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from time import perf_counter
from types import TracebackType
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context, create_key
from opentelemetry.trace import Span

from bagtag.compat.otel_context import OTEL, SPAN_KEY, put
from bagtag.context import carriers
from bagtag.context.labels import Labels as Labels
from bagtag.context.labels import labelled
from bagtag.context.merge import merge
from bagtag.context.model import (
    RequestContext,
    construct_unvalidated,
    locals_of,
    maker_of,
    origins_of,
    proven_user,
    tenant_of,
    with_fields,
)
from bagtag.context.origins import PROVISIONAL, MadeBy, Origin
from bagtag.context.provenance import is_from_run, may_act_for, thread_is_generated
from bagtag.context.request import new_state, surroundings_of
from bagtag.context.scope import Scope, Snapshot, active_state, current, is_inbound
from bagtag.context.state import LatestRun, State
from bagtag.context.values import usable_id

_WATCH_KEY = create_key("bagtag.watch")

_last_run_here: ContextVar[tuple[LatestRun, int, float] | None] = ContextVar("bagtag.last_run", default=None)
"""The last run that this task ended: its request's record, its trace id, and when it ended."""


def sources(
    given: RequestContext | None,
) -> tuple[RequestContext | None, RequestContext | None, State | None, Context]:
    """What a run that starts here builds on.

    That is what counts of `given`, the context in its carrier, and then the context, the state and the
    OpenTelemetry context that surround it.
    """
    claim = None
    if given is not None and maker_of(given) is MadeBy.JSON and is_inbound():
        claim, given = given, None
    new_request = given is not None and given.request_id != current().request_id
    outer, enclosing, otel = surroundings_of(given, new_request=new_request)
    if outer is not None and given is not None and is_from_run(given):
        given = None  # It is the enclosing run's own, or else another request's, in a copy of its carrier.
    if outer is not None and claim is not None and (outer.root or outer).trusted:
        enclosing = merge(outer.context, _as_header_would_say(claim))
    return given, enclosing, outer, otel


def _as_header_would_say(claim: RequestContext) -> RequestContext:
    fields = {**claim.__dict__, "request_id": None, "call_id": None}
    return construct_unvalidated(fields, {"session_id": Origin.CALLER, **origins_of(claim)})


class RunScope:
    """The context of one run. Call `enter`, and later `exit` once, from anywhere.

    Args:
        owner: Whatever traces the run. `current_run_scope().owner` finds it again.
        known: What the framework knows, by field name.
        labels: What the framework's configuration says.
        carrier: The object whose `request_context` answers for this run, from `carriers.prepare`.
        given: The context that the caller had put in it.
        resuming: Whether this run resumes a pause.
        paused: The context that the paused run saved.
    """

    open = True
    trace_id = 0
    paused_user_id: str | None = None
    """The paused run's user, if this run resumes it as anybody else."""
    resumed_by_another = False
    """Whether this run resumes a pause as a user or tenant that is not the paused run's."""

    def __init__(
        self,
        owner: Any = None,
        *,
        known: Mapping[str, str | None],
        labels: Labels | None = None,
        carrier: object = None,
        given: RequestContext | None = None,
        resuming: bool = False,
        paused: RequestContext | None = None,
    ) -> None:
        self.owner = owner
        watch = OTEL.get().get(_WATCH_KEY)
        if isinstance(watch, Watch) and watch.run is None:
            watch.run = self
            if resuming and watch.paused is not None:
                paused = watch.paused

        given, enclosing, outer, base = sources(given)
        paused_id = None if paused is None else paused.request_id
        context = merge(given, enclosing, known=known, paused_id=paused_id)
        if paused is not None and may_act_for(context, paused, inbound=is_inbound()):
            context = merge(given, enclosing, paused, known=known, paused_id=paused_id)
        if labels is not None:
            context = labelled(context, labels)
        if paused is not None:
            self._compare_with(paused, context)

        self.context = context
        self.outer: RunScope | None = None
        """The run that this one lies in, until this one ends."""
        if outer is not None and outer.run is not None and outer.run.open:
            self.outer = outer.run
        self.outermost = self.outer is None
        self._outer = outer
        self.state = state = new_state(context, outer, given)
        state.run = self
        self.called_by_service = (state.root or state).called_by_service or (
            outer is None and enclosing is not None
        )
        """Whether the request id came from another process."""
        self._attach(carrier)
        self.otel = state.into(base)
        """The OpenTelemetry context that the run's span starts from."""
        self.scope = Scope(state, self.otel)

    def enter(self) -> None:
        self.scope.__enter__()

    def leave(self) -> None:
        """Stop being current, in the task that entered, but stay open for `Visit(self.scope)`."""
        self.scope.leave()

    def set_span(self, span: Span) -> None:
        """Make the run's span current within the run."""
        put(self.otel, SPAN_KEY, span)
        self.trace_id = trace_id = span.get_span_context().trace_id
        if trace_id:
            latest = self.state.latest
            latest.trace_id, latest.started = trace_id, perf_counter()
            if self._outer is not None and (around := self._outer.latest) is not latest:
                around.trace_id, around.started = trace_id, latest.started

    def adopt_thread(self, thread_id: str | None) -> None:
        """Take the thread id that the framework made up, in place of one that this run made up."""
        inherited = self._outer is not None and self._outer.context.thread_id == self.context.thread_id
        if self.open and thread_id and thread_is_generated(self.context) and not inherited:
            origins = {**origins_of(self.context), "thread_id": Origin.GENERATED}
            fields = {**self.context.__dict__, "thread_id": thread_id}
            self.context = construct_unvalidated(fields, origins, locals_of(self.context), MadeBy.RUN)
            # A made-up thread is on no span and in no header, so the state's caches still hold.
            self.state.context = self.context

    def set_agent(self, name: object) -> None:
        """Another agent takes over the run, unless the application has named the agent itself.

        Spans that are open now get the new name too when they end. `agent_scope` leaves them alone.
        """
        if self.open:
            self.state.update(_with_agent(self.state.context, name))

    def forget_carriers(self) -> None:
        """Within this run, every carrier shows only what the application put in it."""
        self.state.carriers = ()

    def exit(self, error: BaseException | None = None) -> None:
        if not self.open:
            return
        self.open = False
        scope, outer = self.scope, self._outer
        scope.__exit__(None if error is None else type(error), error, None)
        if not scope.revoked:
            scope.close()  # One that was left early still refers to itself, and would keep the carrier.
        if outer is not None and outer.run is None and active_state() is outer:
            _last_run_here.set((outer.latest, self.trace_id, perf_counter()))
        # The state refers to this object, and tasks that outlive the run keep the state.
        del self.scope, self.state, self.otel
        self._outer = self.outer = self.owner = None

    def _compare_with(self, paused: RequestContext, context: RequestContext) -> None:
        # A label that names the paused user does not make the resumer that user.
        resumer = context.user_id if proven_user(paused) is None else proven_user(context)
        if paused.user_id not in (None, resumer):
            self.paused_user_id = paused.user_id
        other_tenant = tenant_of(paused) not in (None, tenant_of(context))
        self.resumed_by_another = self.paused_user_id is not None or other_tenant

    def _attach(self, carrier: object) -> None:
        state = self.state
        if carrier is None and state.carriers:
            carrier = state.carriers[0][0]  # Subgraphs and subagents are handed their parent's.
        elif carrier is not None:
            carriers.fill(carrier, self.context)
        if carrier is not None:
            # Only open runs, or a run that starts its own successor would keep all those before it.
            around = state.carriers and [(held, run) for held, run in state.carriers if run.open]
            state.carriers = ((carrier, self), *around)


def _with_agent(context: RequestContext, name: object) -> RequestContext:
    agent_id = usable_id(name)
    if agent_id is None or origins_of(context).get("agent_id") not in PROVISIONAL:
        return context
    return with_fields(context, agent_id=agent_id)


def agent_scope(name: object) -> Scope:
    """A scope, not yet entered, for the part of the current run that the agent `name` does."""
    outer = active_state()
    if outer is None:
        return Snapshot().scope()
    state = State(_with_agent(outer.context, name), outer)
    return Scope(state, state.into(OTEL.get()))


def current_run_scope() -> RunScope | None:
    """The innermost run that is under way here."""
    state = active_state()
    if state is None or state.run is None or not state.run.open:
        return None
    return state.run


class Watch:
    """A `with` block that learns which run started in it. `paused` is a context kept from the pause."""

    def __init__(self, paused: RequestContext | None = None) -> None:
        self.paused = paused
        self.run: RunScope | None = None

    def __enter__(self) -> None:
        self._scope = Snapshot().scope()
        put(self._scope.otel, _WATCH_KEY, self)
        self._scope.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._scope.__exit__(kind, error, traceback)
        del self._scope


def trace_id() -> str | None:
    """The current trace's id as 32 hex digits, or else that of the request's latest run, or `None`.

    When runs overlap, it is the trace of the run that this task started.

    Example:
        >>> with bagtag.request():
        ...     agent.run_sync("Hello")
        ...     trace_id = bagtag.trace_id()
    """
    found = trace.get_current_span().get_span_context().trace_id
    if not found and (state := active_state()) is not None:
        found = state.latest.trace_id
        request, own_trace_id, ended = _last_run_here.get() or (None, 0, 0.0)
        if request is state.latest and ended > state.latest.started:
            found = own_trace_id
    return f"{found:032x}" if found else None
