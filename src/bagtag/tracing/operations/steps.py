"""What every step of a run shares, and the plainest one: a graph's node."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import Token
from functools import lru_cache, partial
from time import perf_counter
from typing import Any, TypedDict, Unpack

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.util.types import AttributeValue

from bagtag import names
from bagtag.compat import otel_spans
from bagtag.compat.otel_context import OTEL, SPAN_KEY, put, with_values
from bagtag.context.scope import Scope, Visit, active
from bagtag.tracing import errors, metrics
from bagtag.tracing.current import ADOPTER, OPERATION_KEY, SpanNote, policy_for
from bagtag.tracing.operations.base import (
    Attributes,
    Operation,
    SpanStart,
    starting,
)
from bagtag.tracing.operations.runs import Run
from bagtag.tracing.records import Node, RunInfo


class Placement(TypedDict, total=False):
    """The keywords of every step, which say where its facts go. By default it makes a span."""

    subject: object
    """The object being called, for `is_current`."""
    own_run: RunInfo | None
    """If no run is open, the step is this run too, and the two share one span."""
    traced_elsewhere: bool
    """Another tracer makes its span, so it is only measured."""
    span: Span | None
    """The library's own span, to adopt. The step changes no context, and ends when that span does."""


class Step(Operation):
    run: Run | None = None
    """The run that it is part of."""
    read_result: Callable[[Any], Any] | None = None
    """Turns the result, or `None` for a stream or a failure, into this kind of step's record.

    It is called only if the step is sampled or measured. Without it, `end` is given the record.
    """

    _own_run: Run | None = None
    _owns_span = False
    _adopted: Attributes | None = None
    """For an adopted span: what the step has written on it."""
    _token: Token[Context] | None = None
    _otel: Context | None = None
    _scope: Scope | None = None

    def _start(
        self,
        start: SpanStart,
        *,
        subject: object = None,
        own_run: RunInfo | None = None,
        traced_elsewhere: bool = False,
        span: Span | None = None,
    ) -> None:
        self.subject = subject
        scope = active()
        state = None if scope is None else scope.state
        run: Run | None = None if state is None or state.run is None else state.run.owner
        if run is None and own_run is not None and span is None:
            run = self._own_run = Run(own_run, span=True if traced_elsewhere else start)
            scope, state = run.scope, run.state
        self.run, self._scope = run, scope
        if run is None:
            self.instruments = metrics.instruments()
        else:
            self.instruments, self.own_metrics = run.instruments, run.own_metrics
            traced_elsewhere = traced_elsewhere or run.traced_elsewhere

        otel = self._otel = with_values(OTEL.get(), {OPERATION_KEY: self})
        # Someone's span processor may raise, and the step must still be able to end.
        with starting:
            if span is not None:
                self._adopt(span, start)
            elif traced_elsewhere or (run is not None and not run.sampled):
                pass
            elif self._own_run is not None:
                self.span, self.sampled = self._own_run.span, True
                self._set = otel_spans.writer_for(self.span)
            else:
                put(otel, SPAN_KEY, self._start_span(start, otel, state))
                self._owns_span = True
            if self.sampled:
                self.policy = policy_for(state)
                self._describe_start()
        if span is None:
            self.current_span = otel.get(SPAN_KEY)
            self._token = OTEL.set(otel)
        self._started = perf_counter()

    def _describe_start(self) -> None:
        """Put the rest of what is known at the start on the span, which is sampled."""

    def _adopt(self, span: Span, start: SpanStart) -> None:
        self.span, self.sampled = span, span.is_recording()
        self._otel = None
        self._adopted = {}
        self._set = partial(_set_and_note, span, self._adopted)
        self._set(start.attributes)
        # With no provider, every library is handed one shared span.
        if span.get_span_context().is_valid:
            setattr(span, ADOPTER, self)
            otel_spans.before_end(span, partial(self._end_with_its_span, sys.exception()))

    def _end_with_its_span(self, older_error: BaseException | None) -> None:
        """A library ends a failed span while the error is on its way. An unsampled span shows no more."""
        raised = sys.exception()
        if raised is older_error:
            raised = None
        status = getattr(self.span, "status", None)
        if status is not None and status.status_code is StatusCode.ERROR:
            if raised is None and self._error_type is None:
                self.fail(otel_spans.attributes_of(self.span).get(names.ERROR_TYPE, "_OTHER"))
        elif status is not None and isinstance(raised, Exception):
            raised = None
        self.end(raised)

    @property
    def adopted(self) -> bool:
        return self._adopted is not None

    def leave(self) -> None:
        self._restore_span()
        if self._own_run is not None:
            self._own_run.leave()

    def _restore_span(self) -> None:
        token, self._token = self._token, None
        if token is not None:
            try:  # noqa: SIM105 - `suppress` would cost every span two calls.
                OTEL.reset(token)
            except ValueError:
                pass  # It is being ended from another task, or by the garbage collector.

    def entered(self) -> AbstractContextManager[object]:
        return nullcontext() if self._otel is None else Visit(self._scope, self._otel)

    def _end(self, result: Any) -> None:
        self._restore_span()
        try:
            if self.is_observed:
                self._report(result)
        finally:
            own_run = self._own_run
            self.read_result = self.run = self._own_run = self._otel = self._scope = None
            if self._owns_span:
                if self.sampled:
                    self.span.end()
            elif own_run is not None:
                if self._error_type is not None:
                    own_run.fail(self._error_type)
                own_run.end(self.error)
            elif self._adopted is not None:
                vars(self.span).pop(ADOPTER, None)

    def _report(self, result: Any) -> None:
        # The library may have ended the span that was adopted, or the application one of bagtag's.
        self.sampled = self.sampled and self.span.is_recording()
        if self.sampled and self._adopted is not None:
            self._keep_own_facts(self._adopted)
        record = None
        try:
            record = result if self.read_result is None else self.read_result(result)
        finally:  # A result that cannot be read costs only its own details.
            self._describe_result(record)
            error_type = None
            if self.error is not None or self._error_type is not None:
                error_type = self._failure_type(errors.FAILED)
            if error_type is not None and self.sampled:
                if self._adopted is not None:
                    self._record_adopted_failure(error_type)
                elif self._owns_span:  # Otherwise its own run records it, on the span that they share.
                    self._record_failure(error_type)
            if self.instruments is not None:
                self._measure(self.instruments, record, error_type)

    def _keep_own_facts(self, written: Attributes) -> None:
        """The library may have written over them since the start."""
        otel_spans.set_attributes(self.span, written)
        note = otel_spans.note_of(self.span) or SpanNote()
        note.own_content = written
        otel_spans.set_note(self.span, note)

    def _record_adopted_failure(self, error_type: str) -> None:
        status = getattr(self.span, "status", None)
        if status is None or status.status_code is not StatusCode.ERROR:
            self._record_failure(error_type)
        elif names.ERROR_TYPE not in otel_spans.attributes_of(self.span):
            self._set({names.ERROR_TYPE: error_type})
        if self.error is not None and (note := otel_spans.note_of(self.span)) is not None:
            note.failure = errors.describe(self.error, self.policy)

    def _describe_result(self, record: Any) -> None:
        """Take in the record, which may be of any type, and put it on the span if that is sampled."""

    def _measure(self, instruments: metrics.Instruments, record: Any, error_type: str | None) -> None:
        """Record this kind of step's metrics, if it has any."""


def _set_and_note(span: Span, written: Attributes, attributes: Mapping[str, AttributeValue]) -> None:
    written.update(attributes)
    otel_spans.set_attributes(span, attributes)


class NodeStep(Step):
    def __init__(self, node: Node, **placement: Unpack[Placement]) -> None:
        self._node = node
        self._start(_node_start(node.name), **placement)

    def _describe_start(self) -> None:
        self._set(node_attributes(self._node))


@lru_cache(maxsize=256)
def _node_start(name: str) -> SpanStart:
    return SpanStart(f"node {name}", SpanKind.INTERNAL, {})


def node_attributes(node: Node) -> Attributes:
    attributes: Attributes = {names.NODE: str(node.name)}
    if type(node.step) is int:
        attributes[names.NODE_STEP] = node.step
    return attributes
