"""Middleware that makes each WSGI request a bagtag request."""

from collections.abc import Callable, Iterable, Iterator
from inspect import iscoroutinefunction
from typing import Any, Self, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from bagtag.context.scope import OTEL, SCOPE, Scope, detached
from bagtag.guard import Guard
from bagtag.integrations.baggage import ensure_installed
from bagtag.propagation.inbound import HEADERS, KEY, Inbound, Policy, trust_failed

__all__ = ["RequestContextMiddleware"]

T = TypeVar("T")

_NAMES = {"HTTP_" + name.upper().replace("-", "_"): name for name in HEADERS}

_guard = Guard("reading a request's headers")


class RequestContextMiddleware:
    """Starts each request from nothing, keeps it current through the body, and returns `X-Request-ID`.

    `trust` says whether a caller's baggage may name the user: a bool, or a function of the environ.
    It defaults to `BAGTAG_TRUST_INBOUND`. `foundry` reads Azure AI Foundry's headers, and defaults to
    whether the process is hosted there. Of two on one request, the inner one decides.
    """

    def __init__(
        self,
        app: WSGIApplication,
        *,
        trust: bool | Callable[[WSGIEnvironment], object] | None = None,
        foundry: bool | None = None,
    ) -> None:
        if iscoroutinefunction(trust):
            raise TypeError("trust must not be an async function in a WSGI application")
        self.app = app
        self._policy = Policy(trust, foundry)
        ensure_installed()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        trusted = self._policy.trust
        if callable(trusted):
            try:
                trusted = bool(trusted(environ))
            except Exception as error:
                trusted = trust_failed(error)

        outer = environ.get(KEY)
        request = outer or Inbound()
        scope = None
        with _guard:
            headers = {name: environ[key] for key, name in _NAMES.items() if key in environ}
            scope = request.extract_request(headers, trusted, self._policy.foundry)
        if scope is None:
            with detached():
                return self.app(environ, start_response)

        def start(status: str, headers: list[tuple[str, str]], *args: Any, **kwargs: Any) -> Any:
            if not any(name.lower() == "x-request-id" for name, _ in headers):
                headers = [*headers, ("X-Request-ID", request.response_header())]
            return start_response(status, headers, *args, **kwargs)

        environ[KEY] = request
        try:
            return _Response(scope).of(self.app, environ, start)
        finally:
            if outer is None:
                environ.pop(KEY, None)


class _Response:
    """A body whose request is current while it is being made, and not while the server sends it.

    It stays in the server's `contextvars.Context`, since frameworks set variables in the view and
    reset them in the body.
    """

    __slots__ = ("_body", "_chunks", "_inside", "_scope")

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._inside = SCOPE.get(), OTEL.get()
        self._chunks: Iterator[bytes] | None = None
        self._step(scope.__enter__)

    def of(self, app: WSGIApplication, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        try:
            self._body = body = self._step(app, environ, start)
        except BaseException:
            self._scope.close()
            raise
        # The server treats these specially, and no code of the application's runs while they are read.
        if type(body) in (list, tuple, environ.get("wsgi.file_wrapper")):
            self._scope.close()
            return body
        return self

    def _step(self, call: Callable[..., T], *args: Any) -> T:
        outside = SCOPE.set(self._inside[0]), OTEL.set(self._inside[1])
        try:
            return call(*args)
        finally:
            self._inside = SCOPE.get(), OTEL.get()
            SCOPE.reset(outside[0])
            OTEL.reset(outside[1])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        if self._chunks is None:
            self._chunks = self._step(iter, self._body)
        return self._step(self._chunks.__next__)

    def close(self) -> None:
        try:
            if hasattr(self._body, "close"):
                self._step(self._body.close)
        finally:
            if not self._scope.ended:
                self._scope.close()
