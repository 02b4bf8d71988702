"""The lifecycle that every framework's runs share: merge the context, attach it, trace, and end."""

from collections.abc import Mapping
from contextvars import ContextVar
from time import perf_counter
from typing import Any

from opentelemetry import context as otel
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, NonRecordingSpan, SpanKind

from bagtag import names, runtime
from bagtag.context import carriers
from bagtag.context.merge import merge
from bagtag.context.model import Provenance, RequestContext, construct_unvalidated, locals_of, provenance_of
from bagtag.context.request import from_baggage
from bagtag.context.scope import (
    NOWHERE,
    OTEL,
    SCOPE,
    SPAN_KEY,
    Scope,
    Snapshot,
    State,
    active_state,
    current,
    resolve_parent,
)
from bagtag.guard import Guard
from bagtag.tracing import errors
from bagtag.tracing.pauses import Pause
from bagtag.tracing.stamping import more_metadata
from bagtag.tracing.steps import SUBJECT_KEY, Attributes, Step

_starting = Guard("starting a span")
_WATCH_KEY = otel.create_key("bagtag.watch")
_last_here: ContextVar[tuple[list[Any], int, float] | None] = ContextVar("bagtag.last_run", default=None)
"""The request, trace id and end time of the last run in this task."""


class Run(Step):
    """A step that also has a context of its own. With no `name` it makes no spans."""

    outcome = errors.COMPLETED
    """How the run ends if nothing is raised. Integrations set it when they see a pause."""
    error: BaseException | None = None
    """What really ended the run, if the framework raises something else through it, or nothing."""
    detail: Any = None
    """For the integration that made the run."""
    recording = False
    """Whether the steps of this run get spans."""
    open = True

    def __init__(
        self,
        name: str | None,
        attributes: Attributes,
        kind: SpanKind = SpanKind.INTERNAL,
        subject: object = None,
        *,
        known: Mapping[str, str | None],
        streaming: bool = False,
        resuming: bool = False,
        pause: Pause | None = None,
        carrier: object = None,
        given: RequestContext | None = None,
    ) -> None:
        """`known` is what the framework knows. `carrier` and `given` come from `carriers.prepare`."""
        given, enclosing, outer, base = sources(given)
        watch: Watch | None = OTEL.get().get(_WATCH_KEY)  # type: ignore[assignment]
        if watch is not None and watch.run is None:
            watch.run = self
            if watch.paused is not None and resuming:
                pause = Pause(watch.paused, None if pause is None else pause.span)
        attributes[names.RUN_MODE] = "resume" if resuming else "stream" if streaming else "run"
        links: tuple[Link, ...] = ()
        if pause is None:
            context = merge(given, enclosing, known=known)
        else:
            context = _resumed(pause.context, given, enclosing, known, is_inbound(outer, base))
            if pause.context.user_id not in (None, context.user_id):
                attributes[names.PAUSED_USER_ID] = pause.context.user_id
            if pause.span is not None:
                links = (Link(pause.span),)
        if context.metadata and (more := more_metadata(context)):
            attributes[names.MORE_METADATA] = more

        self.context, self._outer = context, outer
        self.state = state = State(context, outer)
        state.run = self
        if carrier is None and state.carriers:
            carrier = state.carriers[0][0]  # Subgraphs and subagents are handed their parent's.
        elif type(carrier) is carriers.RunDict:
            carrier[carriers.FIELD] = context
        if carrier is not None:
            state.carriers = ((carrier, self), *state.carriers)
        self.scope = scope = Scope(state, state.into(base))
        if links and not trace.get_current_span(base).get_span_context().is_valid:
            dict.__setitem__(scope.otel, SPAN_KEY, NonRecordingSpan(links[0].context))
        scope.__enter__()
        if name is not None:
            try:
                self.span = runtime.current.tracer.start_span(name, scope.otel, kind, attributes, links)
            except Exception as error:  # Someone's span processor. The run still has its context.
                _starting.report(error)
            else:
                dict.update(scope.otel, {SPAN_KEY: self.span, SUBJECT_KEY: id(subject)})
                self.recording = self.span.is_recording()
        self.trace_id = self.span.get_span_context().trace_id
        if self.trace_id:
            state.latest[0] = (self.trace_id, perf_counter())
            if outer is not None:
                outer.latest[0] = state.latest[0]

    def adopt_thread(self, thread_id: str | None) -> None:
        """Take the thread id that the framework made up, in place of one that this run made up."""
        context, state, outer = self.context, self.state, self._outer
        inherited = outer is not None and outer.context.thread_id == context.thread_id
        if thread_id and provenance_of(context) & Provenance.THREAD_GENERATED and not inherited:
            fields = {**context.__dict__, "thread_id": thread_id}
            self.context = state.context = construct_unvalidated(
                fields, provenance_of(context), locals_of(context)
            )

    def end(self, error: BaseException | None = None, result: Any = None) -> None:
        self.open = False
        error, self.error = self.error or error, None
        outcome = self.outcome if error is None else errors.outcome_of(error)
        if outcome == errors.CANCELLED and self.outcome == errors.INTERRUPTED:
            outcome = errors.INTERRUPTED  # The reader left at the pause.
        scope, outer = self.scope, self._outer
        scope.__exit__(error and type(error), error, None)  # type: ignore[arg-type]
        # The state refers to this run, and tasks that outlive the run keep the state.
        del self.scope, self.state, self._outer
        self.detail = None
        if outer is not None and outer.run is None and not scope.revoked:
            _last_here.set((outer.latest, self.trace_id, perf_counter()))
        self._finish(error if outcome == errors.FAILED else None, result, {names.RUN_OUTCOME: outcome})


def sources(
    given: RequestContext | None,
) -> tuple[RequestContext | None, RequestContext | None, State | None, Context]:
    """What a run that starts here merges, and the state and OpenTelemetry context around it."""
    outer, base, adopted = resolve_parent(
        new_request=given is not None and given.request_id != current().request_id
    )
    if outer is None:
        return given, from_baggage(adopted) if adopted else None, None, base
    if given is not None and provenance_of(given) & Provenance.FROM_RUN:
        given = None  # The enclosing run's own, or else another request's, in a copy of its carrier.
    return given, outer.context, outer, base


def is_inbound(outer: State | None, base: Context) -> bool:
    """Whether a caller outside the process is asking, as opposed to a worker or a script."""
    if outer is not None and outer.inbound:
        return True
    return getattr(trace.get_current_span(base), "kind", None) is SpanKind.SERVER


def _resumed(
    paused: RequestContext,
    given: RequestContext | None,
    enclosing: RequestContext | None,
    known: Mapping[str, str | None],
    inbound: bool,
) -> RequestContext:
    """The paused user goes on if that user resumes, or a worker that names nobody does."""
    itself = merge(given, enclosing, known=known, paused_id=paused.request_id)
    inherits = not inbound if itself.user_id is None else itself.user_id == paused.user_id
    return merge(given, enclosing, paused, known=known, paused_id=paused.request_id) if inherits else itself


class Watch:
    """A `with` block that learns which run started in it. `paused` is a context kept from the pause."""

    def __init__(self, paused: RequestContext | None = None) -> None:
        self.paused = paused
        self.run: Run | None = None

    def __enter__(self) -> None:
        self._scope = Snapshot().scope()
        dict.__setitem__(self._scope.otel, _WATCH_KEY, self)
        self._scope.__enter__()

    def __exit__(self, *error: Any) -> None:
        self.__dict__.pop("_scope").__exit__(*error)


def current_run() -> Run | None:
    # A revoked scope needs no check: its run is either over, or is that of the scope around it.
    run = (SCOPE.get() or NOWHERE).run
    return run if run and run.open else None


def trace_id() -> str | None:
    """The current trace's id as 32 hex digits, or else that of the request's latest run, or `None`."""
    found = trace.get_current_span().get_span_context().trace_id
    if not found and (state := active_state()) is not None and state.latest[0] is not None:
        found, started = state.latest[0]
        # Among runs that overlapped, a task means its own.
        own = _last_here.get()
        if own is not None and own[0] is state.latest and own[2] > started:
            found = own[1]
    return f"{found:032x}" if found else None
