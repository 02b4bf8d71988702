"""A step is one span, current in the code that it covers: a node, a model or tool call, or a retrieval."""

from collections.abc import Callable
from typing import Any

from opentelemetry import context as otel
from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode

from bagtag import names, runtime
from bagtag.context.scope import OTEL, SPAN_KEY
from bagtag.context.streams import OnChunk
from bagtag.guard import Guard
from bagtag.tracing import errors
from bagtag.tracing.stamping import put

SUBJECT_KEY = otel.create_key("bagtag.subject")
_describing, _ending = Guard("describing a failure"), Guard("ending a span")

Attributes = dict[str, Any]


class Step:
    """Starts when it is made. Call `end` once, in the same task."""

    span: Span = INVALID_SPAN
    describe: Callable[[Any], Attributes] | None = None
    """Gives attributes from the result, which is `None` for a stream or a failure."""
    on_chunk: OnChunk | None = None

    def __init__(
        self, name: str, attributes: Attributes, kind: SpanKind = SpanKind.INTERNAL, subject: object = None
    ) -> None:
        """`subject` is the object being called, for `is_current`."""
        # The stamping processor sets the attributes, which saves the SDK checking and copying each one.
        context = Context({**OTEL.get(), SUBJECT_KEY: id(subject)})
        self.span = span = runtime.current.tracer.start_span(name, context, kind, attributes)
        dict.__setitem__(context, SPAN_KEY, span)
        self._token = OTEL.set(context)

    def end(self, error: BaseException | None = None, result: Any = None) -> None:
        try:  # noqa: SIM105 - `suppress` would cost every span two calls.
            OTEL.reset(self._token)
        except ValueError:
            pass  # The garbage collector is closing a coroutine, in a context that never held this span.
        self._finish(
            error if error is not None and errors.outcome_of(error) == errors.FAILED else None,
            result,
            None,
        )

    def _finish(self, failure: BaseException | None, result: Any, attributes: Attributes | None) -> None:
        span = self.span
        try:
            if not span.is_recording():
                return
            try:
                if self.describe is not None:
                    attributes = self.describe(result) | attributes if attributes else self.describe(result)
            finally:
                self.describe = self.on_chunk = None
                if attributes:
                    put(span, attributes)
                    if names.ERROR_TYPE in attributes:
                        span.set_status(StatusCode.ERROR, attributes[names.ERROR_TYPE])
                if failure is not None:
                    errors.record(span, failure)
                span.end()
        except Exception as error:
            _ending.report(error)


def is_current(subject: object) -> bool:
    """Whether the innermost step is a call of `subject`, which one entry point has passed to another."""
    return OTEL.get().get(SUBJECT_KEY) == id(subject)
