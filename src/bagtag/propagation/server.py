"""The life of one request at a server, from its headers to its outcome.

The ASGI and WSGI middleware and the MCP server all follow it: make an `Exchange`, run the application
in its scope, tell it what became of the response, and call `finish`.
"""

from collections.abc import Mapping
from time import time_ns
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode

from bagtag import names, runtime
from bagtag.context.scope import Scope, active_state, detached
from bagtag.guard import Guard
from bagtag.propagation.foundry import Foundry
from bagtag.propagation.inbound import Inbound, inbound_of
from bagtag.tracing import errors

KEY = "bagtag.request"
"""Where an ASGI scope or a WSGI environ holds its `Inbound`."""

# A caller can send any word as the method, and a span's name must not hold it.
_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT"))

_reading = Guard("reading a request's headers")
_finishing = Guard("recording a request's outcome")


def begun_further_out(native: Mapping[str, Any]) -> Inbound | None:
    """The request that another middleware has already begun for this ASGI scope or WSGI environ."""
    if KEY in native:
        return cast(Inbound, native[KEY])
    # An adapter between ASGI and WSGI builds a new mapping, as when Flask is mounted in FastAPI.
    request = inbound_of(active_state())
    if request is None or request.native is None or _is_wsgi(request.native) == _is_wsgi(native):
        return None
    outer = request.native
    is_same = _method_of(outer) == _method_of(native) and _path_of(outer) == _path_of(native)
    return request if is_same else None


def _is_wsgi(native: Mapping[str, Any]) -> bool:
    return "REQUEST_METHOD" in native


def _method_of(native: Mapping[str, Any]) -> str:
    return native.get("method") or native.get("REQUEST_METHOD") or ""


def _path_of(native: Mapping[str, Any]) -> str:
    if _is_wsgi(native):
        path = f"{native.get('SCRIPT_NAME', '')}{native.get('PATH_INFO', '')}"
        return path.encode("latin-1", "replace").decode(errors="replace")
    root, path = native.get("root_path") or "", native.get("path") or ""
    return path if path.startswith(root) else root + path


class Exchange:
    """A request and its response.

    With `outer`, it only decides anew what is believed: the exchange that began the request reports it.
    """

    status: int | None = None
    _unsent_bytes: int | None = None
    _client_left = False

    def __init__(
        self,
        headers: Mapping[str, str],
        *,
        trusted: bool,
        foundry: Foundry | None,
        native: Mapping[str, Any] | None = None,
        outer: Inbound | None = None,
    ) -> None:
        self.request = outer or Inbound()
        self.is_nested = self.is_finished = outer is not None
        if outer is None:
            self.request.native = native
        self._started_at = time_ns()
        scope = None
        with _reading:
            scope = self.request.read(headers, trusted=trusted, foundry=foundry)
        self.scope: Scope = scope or detached()

    @property
    def has_failed(self) -> bool:
        return self.status is not None and self.status >= 400

    def response_started(self, status: int, content_length: str | bytes | None) -> None:
        self.status = status
        if content_length is not None and content_length.isascii() and content_length.isdigit():
            self._unsent_bytes = int(content_length)

    def body_sent(self, size: int, *, last: bool) -> None:
        # A client that has been given every byte may leave before the application says that it is done.
        if self._unsent_bytes is not None:
            self._unsent_bytes -= size
            last = last or self._unsent_bytes <= 0
        if last:
            self.request.is_answered = True

    def connection_closed(self) -> None:
        native = self.request.native
        if native is None or self.request.is_answered or self.has_failed:
            return
        is_head = self.status is not None and _method_of(native) == "HEAD"
        if not (is_head or self.status in (204, 304) or self._unsent_bytes == 0):
            self._client_left = True

    def finish(self, error: BaseException | None = None) -> None:
        """Call it in the request's scope. Only the first call counts."""
        if self.is_finished:
            return
        self.is_finished = True
        request = self.request
        error, request.error = error or request.error, None
        native, request.native = request.native, None
        if native is not None and (error is not None or self._client_left or self.has_failed):
            with _finishing:
                self._record(native, error)
        current = runtime.current
        if current.pipeline is not None and current.settings.trust.frozen_between_requests:
            wait_for_spans()

    def _outcome(self, error: BaseException | None) -> str:
        if self._client_left:
            return errors.CANCELLED
        if error is not None:
            return errors.CANCELLED if errors.outcome_of(error) == errors.CANCELLED else errors.FAILED
        return errors.FAILED if self.status is not None and self.status >= 500 else errors.COMPLETED

    def _record(self, native: Mapping[str, Any], error: BaseException | None) -> None:
        method = _method_of(native)
        known = method in _METHODS
        name = method if known else "HTTP"
        attributes: dict[str, str | int] = {names.HTTP_METHOD: method if known else "_OTHER"}
        route = native.get("route")
        route = getattr(route, "path", route)
        if isinstance(route, str):
            name = f"{name} {route}"
            attributes[names.HTTP_ROUTE] = route
        if self.status is not None:
            attributes[names.HTTP_STATUS] = self.status
        record_outcome(self.request, name, self._outcome(error), error, attributes, self._started_at)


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


def wait_for_spans() -> None:
    """Wait briefly for the spans to be sent, in a process that may be stopped at any time."""
    if (pipeline := runtime.current.pipeline) is not None:
        pipeline.job_finished()
