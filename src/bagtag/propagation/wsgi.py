"""One WSGI request in its scope, for the middleware and for apps that have none."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, Self
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from bagtag.context.scope import Visit
from bagtag.guard import Guard
from bagtag.propagation.headers import OWN_HEADERS
from bagtag.propagation.server import KEY, Exchange, begun_further_out
from bagtag.propagation.traceparent import trace_header_names
from bagtag.propagation.trust import AutomaticPolicy, Policy
from bagtag.propagation.websocket import Turns

TURNS_KEY = "bagtag.turns"
"""Where the environ of a WebSocket holds its `Turns`."""

_reading = Guard("reading a request's headers")
_watching = Guard("following a response")


def automatic_middleware(automatic: AutomaticPolicy) -> Callable[..., Iterable[bytes]]:
    """A wrapper for an app's `__call__`. It leaves alone a request that has begun further out."""

    def wrapper(wrapped: WSGIApplication, app: object, args: Any, kwargs: Any) -> Iterable[bytes]:
        def call(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            if begun_further_out(environ):
                return wrapped(environ, start_response)
            return serve(wrapped, automatic.policy, environ, start_response)

        return call(*args, **kwargs)

    return wrapper


def serve(
    app: WSGIApplication, policy: Policy, environ: WSGIEnvironment, start_response: StartResponse
) -> Iterable[bytes]:
    """Call `app` in a request, which lasts until the server closes the body."""
    exchange = begin(environ, policy)

    def start(status: str, headers: list[tuple[str, str]], *args: Any, **kwargs: Any) -> Any:
        with _watching:
            by_name = {name.lower(): value for name, value in headers}
            exchange.response_started(int(status[:3]), by_name.get("content-length"))
            if "x-request-id" not in by_name and (request_id := exchange.request.response_header()):
                headers = [*headers, ("X-Request-ID", request_id)]
        return start_response(status, headers, *args, **kwargs)

    had_key = KEY in environ
    environ[KEY] = exchange.request
    try:
        if environ.get("HTTP_UPGRADE", "").lower() == "websocket" and not exchange.is_nested:
            environ[TURNS_KEY] = Turns(exchange.request, exchange.scope)
        return _Response(exchange, environ).of(app, start)
    finally:
        if not had_key:
            environ.pop(KEY, None)


def begin(environ: WSGIEnvironment, policy: Policy) -> Exchange:
    trusted = policy.trusts(environ)
    headers = {}
    with _reading:
        headers = {name: environ[key] for key, name in _environ_keys(trace_header_names()) if key in environ}
    outer = begun_further_out(environ)
    return Exchange(headers, trusted=trusted, foundry=policy.foundry, native=environ, outer=outer)


@lru_cache(maxsize=4)
def _environ_keys(trace_headers: frozenset[str]) -> list[tuple[str, str]]:
    return [("HTTP_" + name.upper().replace("-", "_"), name) for name in OWN_HEADERS | trace_headers]


class _Response:
    """A body whose request is current while it is being made, and not while the server sends it.

    It stays in the server's `contextvars.Context`, since frameworks set variables in the view and
    reset them in the body.
    """

    def __init__(self, exchange: Exchange, environ: WSGIEnvironment) -> None:
        self._exchange = exchange
        self._environ = environ
        self._in_request = Visit(exchange.scope)
        self._chunks: Iterator[bytes] | None = None
        self._closed = False
        self._turns: Turns | None = None if exchange.is_nested else environ.get(TURNS_KEY)

    def of(self, app: WSGIApplication, start_response: StartResponse) -> Iterable[bytes]:
        try:
            with self._in_request:
                self._body = app(self._environ, start_response)
        except BaseException as error:
            self._end(error)
            raise
        # The server treats these specially, and no code of the application's runs while they are read.
        if type(self._body) in (list, tuple, self._environ.get("wsgi.file_wrapper")):
            self._end(None)
            return self._body
        if self._exchange.has_failed:
            self._finish(None)  # Test clients may neither read the body nor close it.
        return self

    def __getattr__(self, name: str) -> Any:
        """Django's body is its response object, which middleware further out may look at."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._body, name)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        try:
            with self._in_request:
                if self._chunks is None:
                    self._chunks = iter(self._body)
                chunk = next(self._chunks)
        except StopIteration:
            self._exchange.body_sent(0, last=True)
            self._finish(None)
            raise
        except BaseException as error:
            self._finish(error)
            raise
        self._exchange.body_sent(len(chunk), last=False)
        return chunk

    def close(self) -> None:
        try:
            if hasattr(self._body, "close"):
                with self._in_request:
                    self._body.close()
        finally:
            # A server stops reading before the end when it can no longer write.
            self._exchange.connection_closed()
            self._end(None)

    def _finish(self, error: BaseException | None) -> None:
        if self._exchange.is_finished:
            return
        if self._turns is not None and self._turns.is_open:
            # WebSocket libraries end the response in odd ways, such as by raising `StopIteration`.
            self._turns.finish(self._exchange.request.error)
        with self._in_request:
            self._exchange.finish(error)

    def _end(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True
        self._finish(error)
        self._exchange.scope.close()
