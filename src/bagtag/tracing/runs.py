"""The lifecycle that every framework's runs share: merge the context, attach it, trace, and end."""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Link, NonRecordingSpan, SpanKind

from bagtag import names, runtime
from bagtag.context.model import RequestContext
from bagtag.context.runs import RunScope, current_run_scope
from bagtag.context.scope import (
    SPAN_KEY,
)
from bagtag.guard import Guard
from bagtag.tracing import errors, policy
from bagtag.tracing.pauses import Pause
from bagtag.tracing.stamping import more_metadata
from bagtag.tracing.steps import SUBJECT_KEY, Attributes, Step

_starting = Guard("starting a span")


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
        self._run = run = RunScope(
            self, known=known, carrier=carrier, given=given, resuming=resuming, paused=pause and pause.context
        )
        self.policy, self.instruments, self.own_metrics = policy.decide(run.context), None, ()
        attributes[names.RUN_MODE] = "resume" if resuming else "stream" if streaming else "run"
        if run.paused_user_id:
            attributes[names.PAUSED_USER_ID] = run.paused_user_id
        if more := more_metadata(run.context):
            attributes[names.MORE_METADATA] = more
        links = (Link(pause.span),) if pause and pause.span else ()
        if links and not trace.get_current_span(run.otel).get_span_context().is_valid:
            dict.__setitem__(run.otel, SPAN_KEY, NonRecordingSpan(links[0].context))
        run.enter()
        if name is not None:
            with _starting:
                self.span = runtime.current.tracer.start_span(name, run.otel, kind, attributes, links)
                run.set_span(self.span, {SUBJECT_KEY: id(subject)})
                self.recording = self.span.is_recording()
        self.sampled, self.traced_elsewhere = self.recording, False

    context = property(lambda self: self._run.context)
    state = property(lambda self: self._run.state)
    scope = property(lambda self: self._run.scope)

    def adopt_thread(self, thread_id: str | None) -> None:
        self._run.adopt_thread(thread_id)

    def end(self, error: BaseException | None = None, result: Any = None) -> None:
        self.open = False
        error, self.error = self.error or error, None
        outcome = self.outcome if error is None else errors.outcome_of(error)
        if outcome == errors.CANCELLED and self.outcome == errors.INTERRUPTED:
            outcome = errors.INTERRUPTED  # The reader left at the pause.
        self._run.exit(error)
        self.detail = None
        self._finish(error if outcome == errors.FAILED else None, result, {names.RUN_OUTCOME: outcome})


def current_run() -> Any:
    scope = current_run_scope()
    return scope and scope.owner


from bagtag.context.runs import trace_id as trace_id  # noqa: E402
