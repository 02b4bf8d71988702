"""The life of one request at a server, from its headers to its outcome.

The ASGI and WSGI middleware and the MCP server all follow it: make an `Exchange`, run the application
in its scope, tell it what became of the response, and call `finish`.
"""

from collections.abc import Iterable, Mapping
from time import time_ns

from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode

from bagtag import names, runtime
from bagtag.context.scope import Scope, active_state, detached
from bagtag.guard import Guard
from bagtag.propagation.foundry import Foundry
from bagtag.propagation.inbound import Inbound, Target, inbound_of
from bagtag.tracing import errors

KEY = "bagtag.request"
"""Where an ASGI scope or a WSGI environ holds its `Inbound`."""

# A caller can send any word as the method, and a span's name must not hold it.
_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT"))

_reading = Guard("reading a request's headers")
_finishing = Guard("recording a request's outcome")


def begun_further_out(native: Mapping[str, object], target: Target) -> Inbound | None:
    """The request that another middleware has already begun for this ASGI scope or WSGI environ."""
    request = native.get(KEY)
    if isinstance(request, Inbound):
        return request
    # An adapter between ASGI and WSGI builds a new mapping, as when Flask is mounted in FastAPI.
    request = inbound_of(active_state())
    if request is None or request.target is None:
        return None
    outer = request.target
    if outer.interface != target.interface and (outer.method, outer.path) == (target.method, target.path):
        return request
    return None


class Exchange:
    """A request and its response.

    With `outer`, it only decides anew what is believed: the exchange that began the request reports it.
    """

    def __init__(
        self,
        headers: Mapping[str, str],
        *,
        trusted: bool,
        foundry: Foundry | None,
        target: Target | None = None,
        outer: Inbound | None = None,
    ) -> None:
        self.request = outer or Inbound(target)
        scope = None
        with _reading:
            scope = self.request.read(headers, trusted=trusted, foundry=foundry)
        self.scope: Scope = scope or detached()
        self._method = target and target.method
        self.route: str | None = None
        self._started_at = time_ns()
        self.is_nested = outer is not None
        self._reports = not self.is_nested
        self._status: int | None = None
        self._unsent_bytes: int | None = None
        self._client_left = False

    @property
    def has_responded(self) -> bool:
        return self._status is not None

    @property
    def has_failed(self) -> bool:
        return self._status is not None and self._status >= 400

    def response_started(self, status: int, headers: Iterable[tuple[str, str]]) -> str | None:
        """Returns the `X-Request-ID` to add, unless the application has set its own."""
        self._status = status
        has_request_id = False
        for name, value in headers:
            name = name.lower()
            if name == "x-request-id":
                has_request_id = True
            elif name == "content-length" and str(value).isdecimal():
                self._unsent_bytes = int(value)
        if self._method == "HEAD" or status in (204, 304):
            self.request.is_answered = True
        if has_request_id or self.request.context.request_id is None:
            return None
        return self.request.response_header()

    def body_sent(self, size: int, *, last: bool) -> None:
        # A client that has been given every byte may leave before the application says that it is done.
        if self._unsent_bytes is not None:
            self._unsent_bytes -= size
            last = last or self._unsent_bytes <= 0
        if last:
            self.request.is_answered = True

    def connection_closed(self) -> None:
        if not (self.request.is_answered or self.has_failed or self._unsent_bytes == 0):
            self._client_left = True

    def finish(self, error: BaseException | None = None) -> None:
        """Call it in the request's scope. Only the first call counts."""
        if not self._reports:
            return
        self._reports = False
        request = self.request
        error, request.error = error or request.error, None
        target, request.target = request.target, None
        with _finishing:
            outcome = self._outcome(error)
            if outcome is not None and target is not None:
                self._record(outcome, error, target.method)
        request_finished()

    def _outcome(self, error: BaseException | None) -> str | None:
        """`None` for a success, which needs no span."""
        if self._client_left:
            return errors.CANCELLED
        if error is not None:
            return errors.CANCELLED if errors.outcome_of(error) == errors.CANCELLED else errors.FAILED
        if self._status is None or not self.has_failed:
            return None
        return errors.FAILED if self._status >= 500 else errors.COMPLETED

    def _record(self, outcome: str, error: BaseException | None, method: str) -> None:
        known = method in _METHODS
        name = method if known else "HTTP"
        attributes: dict[str, str | int] = {names.HTTP_METHOD: method if known else "_OTHER"}
        if self.route:
            name = f"{name} {self.route}"
            attributes[names.HTTP_ROUTE] = self.route
        if self._status is not None:
            attributes[names.HTTP_STATUS] = self._status
        record_outcome(self.request, name, outcome, error, attributes, self._started_at)


def record_outcome(
    request: Inbound,
    name: str,
    outcome: str,
    error: BaseException | None,
    attributes: Mapping[str, str | int],
    started_at: int,
) -> None:
    """Make the span that says how a request ended. It may be the only span that the request has.

    A server instrumentor's span cannot say it, since that has usually ended by now.
    """
    parent, kind = None, SpanKind.SERVER
    if request.server_span is not None:
        parent, kind = trace.set_span_in_context(request.server_span), SpanKind.INTERNAL
    span = runtime.current.tracer.start_span(
        name, parent, kind, {**attributes, names.REQUEST_OUTCOME: outcome}, start_time=started_at
    )
    if outcome == errors.FAILED and span.is_recording():
        if error is None:
            span.set_attribute(names.ERROR_TYPE, str(attributes[names.HTTP_STATUS]))
            span.set_status(StatusCode.ERROR)
        else:
            errors.record(span, error)
    span.end()


def note_error(error: BaseException | None) -> None:
    """Keep an exception that the framework is about to turn into a 500, for the request's outcome."""
    request = inbound_of(active_state())
    if request is not None:
        (request.connection or request).error = error


def request_finished() -> None:
    """Let the request's spans leave promptly."""
    if (pipeline := runtime.current.pipeline) is not None:
        pipeline.request_finished()
        if runtime.current.settings.trust.frozen_between_requests:
            pipeline.job_finished()


def wait_for_spans() -> None:
    """Wait briefly for the spans to be sent, in a process that may be stopped at any time."""
    if (pipeline := runtime.current.pipeline) is not None:
        pipeline.job_finished()
