"""One ASGI request in its scope, for the middleware and for apps that have none."""

from collections.abc import Awaitable, Callable, MutableMapping
from inspect import isawaitable
from typing import Any

from opentelemetry.context import Context

from bagtag.context.scope import OTEL, SCOPE, Scope, detached
from bagtag.guard import Guard
from bagtag.propagation.inbound import HEADERS, KEY, Inbound, Policy, trust_failed

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_NAMES = {name.encode(): name for name in HEADERS}
_STARTS = ("http.response.start", "websocket.accept", "websocket.http.response.start")

_guard = Guard("reading a request's headers")


async def serve(app: App, policy: Policy, scope: Message, receive: Receive, send: Send) -> None:
    """Call `app` for an HTTP or WebSocket request."""
    trusted = policy.trust
    if callable(trusted):
        try:
            answer = trusted(scope)
            trusted = bool(await answer if isawaitable(answer) else answer)
        except Exception as error:
            trusted = trust_failed(error)

    outer = scope.get(KEY)
    request = outer or Inbound()
    block = None
    with _guard:
        block = request.extract_request(_read(scope), trusted, policy.foundry)
    if outer is not None or block is None:
        with block or detached():
            return await app(scope, receive, send)

    server = _Server(request, receive, send)
    scope[KEY] = request
    try:
        with block:
            await app(scope, server.receive, server.send)
    finally:
        server.edge.revoked = True
        scope.pop(KEY, None)


def _read(scope: Message) -> dict[str, str]:
    headers: dict[str, str] = {}
    for key, value in scope.get("headers", ()):
        if name := _NAMES.get(bytes(key).lower()):
            text = value.decode("latin-1")
            headers[name] = f"{headers[name]},{text}" if name in headers else text
    return headers


class _Server:
    """The server's `receive` and `send`.

    A server that resumes reading inside one of them keeps the context variables for the connection's
    later requests. So they run in a scope of their own, which applies nowhere once the response is sent.
    """

    __slots__ = ("_otel", "_receive", "_request", "_send", "edge")

    def __init__(self, request: Inbound, receive: Receive, send: Send) -> None:
        self._request, self._receive, self._send = request, receive, send
        self._otel = OTEL.get()
        self.edge = Scope(request, Context())

    async def receive(self) -> Message:
        return await self._outside(self._receive)  # type: ignore[no-any-return]

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind in _STARTS:
            headers = list(message.get("headers") or ())
            if not any(name.lower() == b"x-request-id" for name, _ in headers):
                headers.append((b"x-request-id", self._request.response_header().encode()))
            message = {**message, "headers": headers}
        await self._outside(self._send, message)
        if kind == "http.response.body" and not message.get("more_body"):
            self.edge.revoked = True

    async def _outside(self, call: Callable[..., Awaitable[Any]], *args: Message) -> Any:
        scope, otel = SCOPE.get(), OTEL.get()
        SCOPE.set(self.edge)
        OTEL.set(self._otel)
        try:
            return await call(*args)
        finally:
            # Not when the garbage collector closes this coroutine, from some other request.
            if SCOPE.get() is self.edge:
                SCOPE.set(scope)
                OTEL.set(otel)
