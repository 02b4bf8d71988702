"""Middleware that makes each HTTP request and WebSocket connection a bagtag request."""

from collections.abc import Awaitable, Callable
from typing import Any

from bagtag.integrations.baggage import ensure_installed
from bagtag.propagation.asgi import App, Message, Receive, Send, serve
from bagtag.propagation.inbound import Policy

__all__ = ["RequestContextMiddleware"]


class RequestContextMiddleware:
    """Starts each request from nothing, keeps it current through the body, and returns `X-Request-ID`.

    `trust` says whether a caller's baggage may name the user: a bool, or a function (sync or async) of
    the ASGI scope. It defaults to `BAGTAG_TRUST_INBOUND`. `foundry` reads Azure AI Foundry's headers,
    and defaults to whether the process is hosted there. Of two on one request, the inner one decides.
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
        ensure_installed()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] in ("http", "websocket"):
            await serve(self.app, self._policy, scope, receive, send)
        else:
            await self.app(scope, receive, send)
