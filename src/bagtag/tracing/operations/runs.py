"""A run: the span, outcome and content policy of one call of an agent or a workflow.

`context.runs` decides whose request it is.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from time import perf_counter
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Link, NonRecordingSpan, SpanKind

from bagtag import names
from bagtag.compat import otel_context, otel_spans
from bagtag.compat.otel_context import SPAN_KEY
from bagtag.context.model import RequestContext
from bagtag.context.runs import RunScope
from bagtag.context.scope import Scope, Visit
from bagtag.context.state import State
from bagtag.context.values import usable_id
from bagtag.tracing import conventions, errors, messages, metrics, policy
from bagtag.tracing.current import OPERATION_KEY, is_same_party
from bagtag.tracing.operations.base import (
    Attributes,
    Operation,
    SpanStart,
    encode_content,
    starting,
)
from bagtag.tracing.policy import Policy
from bagtag.tracing.records import Approval, Content, Message, Messages, RunInfo, Text
from bagtag.tracing.stamping import more_metadata

_KINDS = {
    "agent": ("invoke_agent", names.AGENT_NAME, names.AGENT_DURATION_METRIC),
    "workflow": ("invoke_workflow", names.WORKFLOW_NAME, names.WORKFLOW_DURATION_METRIC),
}
_MAX_REPLIES = 16

_Metric = tuple[str, Attributes]
"""A metric's name and labels."""


class Run(Operation):
    outcome: str = errors.COMPLETED
    """How the run ends if nothing is raised."""
    output: Messages | Content | None = None
    """The reply, and never the whole state. Anything but `Messages` counts as one message."""
    traced_elsewhere = False
    """Set this if another tracer makes the spans of the run's steps."""

    _question: Content | None = None
    _finished = False
    _metric: _Metric | None = None

    def __init__(self, info: RunInfo, subject: object = None, *, span: bool | SpanStart = True) -> None:
        """With `span=False` it only has a context. A step that is a run of its own gives its `SpanStart`."""
        self.subject = subject
        self.managed_prompts: dict[int, object] = {}
        """For an integration: the managed prompts that the run has formatted, by a hash of what they gave."""
        self._started = perf_counter()
        agent_id = usable_id(info.name if info.agent_id is None else info.agent_id)
        self._run = run = RunScope(
            self,
            known={
                "agent_id": agent_id,
                "framework": info.framework,
                "thread_id": None if info.thread_id is None else usable_id(info.thread_id),
                "user_id": None if info.user_id is None else usable_id(info.user_id),
                "session_id": None if info.session_id is None else usable_id(info.session_id),
            },
            labels=info.labels,
            carrier=info.carrier,
            given=info.given,
            resuming=info.resuming,
            paused=info.pause and info.pause.context,
        )
        outer: Run | None = None if run.outer is None else run.outer.owner
        if outer is not None and is_same_party(outer.context, run.context):
            self.policy = outer.policy
        else:
            self.policy = policy.decide(run.context)
        self.instruments = metrics.instruments() if outer is None else outer.instruments
        otel_context.put(run.otel, OPERATION_KEY, self)
        run.enter()

        if span is False:
            self.current_span = run.otel.get(SPAN_KEY)
            if outer is not None:
                self.sampled, self.traced_elsewhere = outer.sampled, outer.traced_elsewhere
                self.own_metrics = outer.own_metrics
            return
        if span is True:
            span, self._metric = _start_and_metric(info.kind, conventions.text(info.name), agent_id)
        with starting:  # Someone's span processor may raise. The run still has its context.
            self._begin_span(span, info)
            if self.sampled:
                self._describe(info, is_nested=outer is not None)

    @property
    def context(self) -> RequestContext:
        return self._run.context

    @property
    def state(self) -> State:
        return self._run.state

    @property
    def scope(self) -> Scope:
        return self._run.scope

    def leave(self) -> None:
        self._run.leave()

    def entered(self) -> AbstractContextManager[object]:
        return Visit(self._run.scope) if self.open else nullcontext()

    def mark_paused(self, question: Content | None = None) -> None:
        """The run stops to wait for someone. `question` gives what it asks."""
        self.outcome = errors.INTERRUPTED
        self._question = question or self._question

    def mark_finished(self) -> None:
        """The final answer has been given, so a reader who leaves now does not cancel the run."""
        self._finished = True

    def add_approvals(self, approvals: Sequence[Approval]) -> None:
        """For decisions that are known only once the run has begun."""
        if approvals and self.sampled and self.open:
            before: Any = otel_spans.attributes_of(self.span)
            columns: dict[str, list[str]] = {
                names.APPROVAL_DECISIONS: [each.decision for each in approvals],
                names.APPROVAL_TOOLS: [conventions.text(each.tool) or "" for each in approvals],
                names.APPROVAL_CALL_IDS: [conventions.text(each.call_id) or "" for each in approvals],
            }
            for name, added in columns.items():
                earlier: tuple[str, ...] = before.get(name, ())
                self._set({name: (*earlier, *added)})

    def set_agent(self, name: str) -> None:
        """Another agent takes over within this run, as in a handoff."""
        self._run.set_agent(name)

    def adopt_thread(self, thread_id: object) -> None:
        """Take the thread id that the framework made up, in place of one that this run made up."""
        self._run.adopt_thread(usable_id(thread_id))

    def forget_carriers(self) -> None:
        """For a run whose carrier goes to a server, and so must hold only what the caller put there."""
        self._run.forget_carriers()

    def _begin_span(self, start: SpanStart, info: RunInfo) -> None:
        paused_span = info.pause and info.pause.span
        if paused_span is None:
            span = self._start_span(start, self._run.otel, self._run.state)
        else:
            parent = self._parent_of_resume(NonRecordingSpan(paused_span))
            span = self._start_span(start, parent, self._run.state, (Link(paused_span),))
        self.current_span = span
        self._run.set_span(span)

    def _parent_of_resume(self, paused: NonRecordingSpan) -> Context:
        """A resume with no trace of its own goes on in the paused trace, unless someone else resumes.

        Back ends such as Langfuse give a whole trace to the last user that they see in it.
        """
        otel = self._run.otel
        around = trace.get_current_span(otel).get_span_context()
        if not self._run.resumed_by_another:
            return otel if around.is_valid else otel_context.with_values(otel, {SPAN_KEY: paused})
        if around.trace_id == paused.get_span_context().trace_id:
            return otel_context.with_values(otel, {SPAN_KEY: INVALID_SPAN})
        return otel

    def _describe(self, info: RunInfo, *, is_nested: bool) -> None:
        mode = "stream" if info.streaming else "run"
        attributes: Attributes = {names.RUN_MODE: "resume" if info.resuming else mode}
        if is_nested:
            attributes[names.RUN_CALLER] = "run"
        elif self._run.called_by_service:
            attributes[names.RUN_CALLER] = "service"
        if self._run.paused_user_id is not None:
            attributes[names.PAUSED_USER_ID] = self._run.paused_user_id
        if self._run.context.metadata and (more := more_metadata(self.context)):
            attributes[names.MORE_METADATA] = more
        self._set(attributes)
        if info.approvals:
            self.add_approvals(info.approvals)
        if self.policy.capture:
            self._set_content(names.INPUT_MESSAGES, _encode_input, info.input)
            self._set_content(names.RESUME_ANSWER, encode_content, info.answer)

    def _end(self, result: Any) -> None:
        self._run.exit(self.error)
        outcome = self._outcome()
        error_type = self._failure_type(outcome)
        is_recording = self.span.is_recording()
        try:
            if self._metric is not None and self.instruments is not None:
                self.instruments.record_duration(self, *self._metric, self._started, error_type)
            if is_recording:
                self._describe_end(outcome, error_type)
        finally:
            self.output = self._question = None
            if is_recording:
                self.span.end()

    def _outcome(self) -> str:
        outcome = self.outcome if self.error is None else errors.outcome_of(self.error)
        if outcome == errors.CANCELLED and (self._finished or self.outcome == errors.INTERRUPTED):
            outcome = self.outcome  # The reader left at the pause, or had the whole answer.
        return outcome if self._error_type is None else errors.FAILED

    def _describe_end(self, outcome: str, error_type: str | None) -> None:
        self._set({names.RUN_OUTCOME: outcome})
        if error_type is not None:
            self._record_failure(error_type)
        if self.policy.capture:
            whole = outcome in (errors.COMPLETED, errors.INTERRUPTED)
            self._set_content(names.OUTPUT_MESSAGES, partial(_encode_output, whole=whole), self.output)
            self._set_content(names.PAUSE_QUESTION, encode_content, self._question)


@lru_cache(maxsize=256)
def _start_and_metric(kind: str, name: str | None, agent_id: str | None) -> tuple[SpanStart, _Metric]:
    operation, name_attribute, metric = _KINDS[kind]
    name = name or kind
    attributes: Attributes = {names.OPERATION: operation, name_attribute: name}
    # The name of one call may hold an id, which must not become a label.
    labels: Attributes = {names.OPERATION: operation, name_attribute: agent_id or name}
    return SpanStart(f"{operation} {name}", SpanKind.INTERNAL, attributes), (metric, labels)


def _encode_input(given: Messages | Content, policy: Policy, limit: int) -> str | None:
    if not isinstance(given, Messages):
        given = Messages(_as_messages("user", given), lambda message: (message,))
    return messages.encode_history(given, policy, limit)


def _encode_output(given: Messages | Content, policy: Policy, limit: int, *, whole: bool) -> str | None:
    if isinstance(given, Messages):
        items = given.items() if callable(given.items) else given.items
        replies = [message for item in items[-_MAX_REPLIES:] for message in given.read(item)]
    else:
        replies = _as_messages("assistant", given)
    return messages.encode_replies(replies, policy, limit, whole=whole)


def _as_messages(role: str, content: Content) -> list[Message]:
    value: Any = content()
    return [] if value is None else [Message(role, [Text(value)])]
