"""The life of an operation, and the one way by which content gets onto its span."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Link, Span, SpanKind, StatusCode
from opentelemetry.util.types import AttributeValue

from bagtag import names, runtime
from bagtag.compat import otel_spans
from bagtag.context.state import State
from bagtag.context.streams import OnChunk
from bagtag.guard import Guard
from bagtag.tracing import errors, payloads
from bagtag.tracing.metrics import Instruments
from bagtag.tracing.policy import MaskError, Policy
from bagtag.tracing.records import Content

T = TypeVar("T")
Attributes = dict[str, AttributeValue]

starting = Guard("starting a span")
describing = Guard("describing a call")
ending = Guard("ending a span")
_recording = Guard("recording content")


@dataclass(frozen=True, slots=True)
class SpanStart:
    """Many spans share one, so its attributes must not be changed."""

    name: str
    kind: SpanKind
    attributes: Attributes
    """The few that a sampler sees. The rest are set once the span is known to be sampled."""


class Operation(ABC):
    """One piece of an agent's work. It starts, and becomes current, when it is made.

    Usually the same task then calls `end`. If the work goes on after the call has returned, that task
    calls `leave`, later code runs under `entered`, and `end` is called from anywhere.
    """

    is_model_call = False

    span: Span = INVALID_SPAN
    current_span: object = None
    """The span that is current within it, which is an outer one if it has none of its own."""
    subject: object = None
    """The object being called, for `is_current`."""
    open = True
    sampled = False
    """Whether its span is being recorded."""
    policy: Policy
    instruments: Instruments | None = None
    """`None` while metrics are off."""
    to_stamp: tuple[State | None, Attributes] | None = None
    """While its span is starting: its request and first attributes, for `stamping` to take."""

    # For the integration to set.
    detail: Any = None
    """Anything that the integration needs to keep until the end."""
    error: BaseException | None = None
    """What really ended it, if the framework raises something else through it, or nothing."""
    on_chunk: OnChunk | None = None
    on_end: Callable[[Any], object] | None = None
    """Is given the result, or `None` for a stream or a failure, before anything else happens at the end."""
    own_metrics: Collection[str] = ()
    """The names of the metrics that the library records itself. Steps inherit them from their run."""

    _error_type: str | None = None
    _set: Callable[[Mapping[str, AttributeValue]], object]
    """Sets attributes on its span. Only a sampled operation may call it."""

    @property
    def is_observed(self) -> bool:
        """False if neither a span nor a metric will show it, so that its details need not be read."""
        return self.sampled or self.instruments is not None

    @property
    def records_content(self) -> bool:
        """For an integration that would have to collect something, such as a stream's chunks."""
        return self.sampled and self.policy.capture

    @abstractmethod
    def leave(self) -> None:
        """Stop being current in the task that started it, without ending."""

    @abstractmethod
    def entered(self) -> AbstractContextManager[object]:
        """A `with` block, for any task or thread, in which this operation and its request are current."""

    def fail(self, error_type: str) -> None:
        """Make it end as a failure although nothing is raised. `error_type` is never content."""
        self._error_type = error_type

    def end(self, error: BaseException | None = None, result: Any = None) -> None:
        """End it, unless it has ended. Cancellation and a framework's control flow are not failures."""
        if not self.open:
            return
        if self.error is None:
            self.error = error
        if self.on_end is not None:
            on_end, self.on_end = self.on_end, None
            with describing:
                on_end(result)
            if not self.open:  # The callback ended it.
                return
        self.open = False
        with ending:
            try:
                self._end(result)
            finally:
                # Tasks that began in it keep it, and must not keep the application's objects.
                self.detail = self.error = self.on_chunk = self.subject = None

    @abstractmethod
    def _end(self, result: Any) -> None: ...

    def _start_span(
        self, start: SpanStart, parent: Context, state: State | None, links: tuple[Link, ...] = ()
    ) -> Span:
        """`parent` must hold this operation."""
        current = runtime.current
        # The SDK checks and copies the attributes that it is given, which adds a third to a span's start.
        if current.sampler_reads_attributes:
            for_sampler, self.to_stamp = start.attributes.copy(), (state, {})
        else:
            for_sampler, self.to_stamp = None, (state, start.attributes)
        try:
            span = self.span = current.tracer.start_span(start.name, parent, start.kind, for_sampler, links)
        finally:
            left, self.to_stamp = self.to_stamp, None
        if span.is_recording():
            self.sampled = True
            self._set = otel_spans.writer_for(span)
            if left is not None:  # The provider has no processor of bagtag's.
                self._set(left[1])
        return span

    def _set_content(
        self, name: str, encode: Callable[[T, Policy, int], str | None], source: T | None
    ) -> None:
        """Content that cannot be read or masked costs this attribute alone."""
        if source is None or not self.policy.capture:
            return
        limit = otel_spans.value_length_limit(self.span)
        limit = payloads.MAX_BYTES if limit is None else min(limit, payloads.MAX_BYTES)
        with _recording:
            try:
                encoded = encode(source, self.policy, limit)
            except MaskError:
                return
            if encoded is not None:
                self._set({name: encoded})

    def _failure_type(self, outcome: str) -> str | None:
        if self.error is not None and outcome == errors.FAILED:
            failed = errors.outcome_of(self.error) == errors.FAILED
            return errors.type_name(self.error) if failed else self._error_type
        return self._error_type

    def _record_failure(self, error_type: str) -> None:
        if self.error is not None and errors.outcome_of(self.error) == errors.FAILED:
            errors.record(self.span, self.error, self.policy)
        else:
            self._set({names.ERROR_TYPE: error_type})
            self.span.set_status(StatusCode.ERROR, error_type)


def encode_content(content: Content, policy: Policy, limit: int) -> str | None:
    value = content()
    return None if value is None else payloads.encode(value, policy, limit)
