"""Middleware that makes each HTTP request, and each turn on a WebSocket, a bagtag request."""

from collections.abc import Awaitable, Callable
from typing import Any

from bagtag.integrations import activation
from bagtag.propagation.asgi import App, Message, Receive, Send, serve
from bagtag.propagation.trust import Policy

__all__ = ["RequestContextMiddleware"]


class RequestContextMiddleware:
    """Starts each request from nothing, keeps it current through the body, and returns `X-Request-ID`.

    After `setup()`, FastAPI, Starlette and Django have it already. Of two on one request, the inner
    one decides what is believed.

    Args:
        app: The ASGI application.
        trust: Whether a caller's baggage may name the user: a bool, or a function (sync or async) of
            the ASGI scope. It defaults to `BAGTAG_TRUST_INBOUND`.
        foundry: Whether to read Azure AI Foundry's headers. It defaults to whether the process is
            hosted there.

    Example:
        >>> app.add_middleware(bagtag.asgi.RequestContextMiddleware, trust=True)
    """

    decides_bagtag_trust = True

    def __init__(
        self,
        app: App,
        *,
        trust: bool | Callable[[Any], object | Awaitable[object]] | None = None,
        foundry: bool | None = None,
    ) -> None:
        self.app = app
        self._policy = Policy(trust, foundry)
        activation.require("baggage")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        activation.require("baggage")  # `shutdown()` may have taken the filter off.
        await serve(self.app, self._policy, scope, receive, send)
