"""Middleware that makes each WSGI request a bagtag request."""

from collections.abc import Callable, Iterable
from inspect import iscoroutinefunction
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from bagtag.integrations import activation
from bagtag.propagation.trust import Policy
from bagtag.propagation.wsgi import serve

__all__ = ["RequestContextMiddleware"]


class RequestContextMiddleware:
    """Starts each request from nothing, keeps it current through the body, and returns `X-Request-ID`.

    After `setup()`, Flask and Django have it already. Of two on one request, the inner one decides
    what is believed.

    Args:
        app: The WSGI application.
        trust: Whether a caller's baggage may name the user: a bool, or a function of the environ. It
            defaults to `BAGTAG_TRUST_INBOUND`.
        foundry: Whether to read Azure AI Foundry's headers. It defaults to whether the process is
            hosted there.

    Example:
        >>> app.wsgi_app = bagtag.wsgi.RequestContextMiddleware(app.wsgi_app, trust=True)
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
        activation.require("baggage")

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        activation.require("baggage")  # `shutdown()` may have taken the filter off.
        return serve(self.app, self._policy, environ, start_response)
