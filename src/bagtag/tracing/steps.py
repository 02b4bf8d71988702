"""A step is one span, current in the code that it covers: a node, a model or tool call, or a retrieval."""

from collections.abc import Callable
from typing import Any

from opentelemetry import context as otel
from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Link, Span, SpanKind, StatusCode

from bagtag import names
from bagtag.context.scope import OTEL, SPAN_KEY
from bagtag.guard import Guard
from bagtag.tracing import failures, tracer
from bagtag.tracing.stamp import put

_SUBJECT_KEY = otel.create_key("bagtag.subject")
_starting, _describing, _ending = Guard("starting a span"), Guard("reading a result"), Guard("ending a span")

Attributes = dict[str, Any]


class Step:
    """Starts when it is made. Call `end` once, in the same task."""

    __slots__ = ("_token", "describe", "on_chunk", "span")

    def __init__(
        self, name: str, attributes: Attributes, kind: SpanKind = SpanKind.INTERNAL, subject: object = None
    ) -> None:
        """`subject` is the object being called, for `is_current`."""
        inner = Context(OTEL.get())
        self._start(name, attributes, kind, subject, inner)
        self._token = OTEL.set(inner)

    def _start(
        self,
        name: str | None,
        attributes: Attributes,
        kind: SpanKind,
        subject: object,
        context: Context,
        links: tuple[Link, ...] = (),
    ) -> None:
        """Start the span, unless it has no name, and make it the span of `context`."""
        self.describe: Callable[[Any], Attributes] | None = None
        """Gives attributes from the result, which is `None` for a stream or a failure."""
        self.on_chunk: Callable[[Any], None] | None = None
        """Is given each chunk of a stream. It must not raise."""
        self.span: Span = INVALID_SPAN
        if name is not None:
            with _starting:
                self.span = tracer.current.start_span(name, context, kind, attributes, links)
                dict.__setitem__(context, SPAN_KEY, self.span)
        dict.__setitem__(context, _SUBJECT_KEY, id(subject))

    def end(self, error: BaseException | None = None, result: Any = None) -> None:
        try:  # noqa: SIM105 - `suppress` would cost every span half a microsecond.
            OTEL.reset(self._token)
        except ValueError:
            pass  # The garbage collector is closing a coroutine, in a context that never held this span.
        self._finish(error, result, {}, error is not None and failures.outcome_of(error) == failures.FAILED)

    def _finish(self, error: BaseException | None, result: Any, attributes: Attributes, failed: bool) -> None:
        span, describe = self.span, self.describe
        self.describe = self.on_chunk = None
        if not span.is_recording():
            return
        if describe is not None:
            with _describing:
                attributes.update(describe(result))
        if failed and error is not None:
            with _describing:
                attributes[names.ERROR_TYPE] = failures.type_name(error)
                span.set_status(StatusCode.ERROR, type(error).__name__)
                description, event = failures.describe(error)
                span.set_status(StatusCode.ERROR, description)
                span.add_event("exception", event)
        elif names.ERROR_TYPE in attributes:
            span.set_status(StatusCode.ERROR, attributes[names.ERROR_TYPE])
        with _ending:
            if attributes:
                put(span, attributes)
            span.end()


def is_current(subject: object) -> bool:
    """Whether the innermost step is a call of `subject`, which one entry point has passed to another."""
    return OTEL.get().get(_SUBJECT_KEY) == id(subject)
