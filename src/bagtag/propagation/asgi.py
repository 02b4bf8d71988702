"""One ASGI request in its scope, for the middleware and for apps that have none."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from opentelemetry import context as otel
from opentelemetry.context import Context

from bagtag.context.scope import Scope, Visit
from bagtag.guard import Guard
from bagtag.propagation.headers import header_names
from bagtag.propagation.inbound import Target
from bagtag.propagation.server import KEY, Exchange, begun_further_out
from bagtag.propagation.trust import Policy
from bagtag.propagation.websocket import Turns

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_STARTS = ("http.response.start", "websocket.accept", "websocket.http.response.start")

_reading = Guard("reading a request's headers")
_watching = Guard("following a response")


def automatic_middleware(policy_of: Callable[[Any], Policy]) -> Callable[..., Awaitable[None]]:
    """A wrapper for an app's `__call__`. It leaves alone a request that has begun further out."""

    def wrapper(wrapped: App, app: object, args: Any, kwargs: Any) -> Awaitable[None]:
        def call(scope: Message, receive: Receive, send: Send) -> Awaitable[None]:
            if not _is_request(scope) or begun_further_out(scope, _target_of(scope)):
                return wrapped(scope, receive, send)
            return serve(wrapped, policy_of(app), scope, receive, send)

        return call(*args, **kwargs)

    return wrapper


async def serve(app: App, policy: Policy, scope: Message, receive: Receive, send: Send) -> None:
    """Call `app`, in a request if `scope` is an HTTP request or a WebSocket."""
    if not _is_request(scope):
        return await app(scope, receive, send)
    exchange = await begin(scope, policy)
    if exchange.is_nested:
        with exchange.scope:
            return await app(scope, receive, send)

    server = (_Http if scope["type"] == "http" else _WebSocket)(exchange, scope, receive, send)
    scope[KEY] = exchange.request
    try:
        with exchange.scope:
            try:
                await app(scope, server.receive, server.send)
            except BaseException as error:
                server.finish(error)
                raise
            server.finish(None)
    finally:
        if not server.edge.revoked:
            server.edge.revoke()
        scope.pop(KEY, None)


async def begin(scope: Message, policy: Policy) -> Exchange:
    trusted = await policy.atrusts(scope)
    headers: dict[str, str] = {}
    with _reading:
        wanted = header_names()
        for key, value in scope.get("headers", ()):
            name = key.decode("latin-1").lower()
            if name in wanted:
                text = value.decode("latin-1")
                headers[name] = f"{headers[name]},{text}" if name in headers else text
    target = _target_of(scope)
    outer = begun_further_out(scope, target)
    return Exchange(headers, trusted=trusted, foundry=policy.foundry, target=target, outer=outer)


def _is_request(scope: Message) -> bool:
    return scope.get("type") in ("http", "websocket")


def _target_of(scope: Message) -> Target:
    root, path = scope.get("root_path") or "", scope.get("path") or ""
    return Target("asgi", scope.get("method", ""), path if path.startswith(root) else root + path)


class _Server:
    """The server's `receive` and `send`.

    A server that resumes reading inside one of them keeps the context variables for the connection's
    later requests. So they run in a scope of their own, which applies nowhere once the response is sent.
    """

    def __init__(self, exchange: Exchange, scope: Message, receive: Receive, send: Send) -> None:
        self.edge = Scope(exchange.request, Context(), borrowed=True)
        self._exchange = exchange
        self._scope = scope
        self._receive = receive
        self._send = send
        self._otel = otel.get_current()

    async def receive(self) -> Message:
        with Visit(self.edge, self._otel):
            return await self._receive()

    async def send(self, message: Message) -> None:
        if message.get("type") in _STARTS:
            with _watching:
                message = self._with_request_id(message)
        try:
            with Visit(self.edge, self._otel):
                await self._send(message)
        except OSError:  # How the specification has a server say that the client has gone.
            self._connection_closed()
            raise

    def finish(self, error: BaseException | None) -> None:
        raise NotImplementedError

    def _connection_closed(self) -> None:
        raise NotImplementedError

    def _with_request_id(self, message: Message) -> Message:
        headers = list(message.get("headers") or ())
        message = {**message, "headers": headers}
        as_text = ((name.decode("latin-1"), value.decode("latin-1")) for name, value in headers)
        if request_id := self._exchange.response_started(message.get("status", 101), as_text):
            headers.append((b"x-request-id", request_id.encode()))
        return message


class _Http(_Server):
    async def receive(self) -> Message:
        message = await super().receive()
        if message.get("type") == "http.disconnect":
            self._connection_closed()
        return message

    async def send(self, message: Message) -> None:
        kind = message.get("type")
        is_last = kind == "http.response.pathsend"
        if kind in ("http.response.body", "http.response.zerocopysend"):
            is_last = not message.get("more_body")
        # Noted first, since a server says "disconnect" as soon as it has the last chunk.
        self._exchange.body_sent(len(message.get("body") or b""), last=is_last)
        await super().send(message)
        if is_last:
            self.edge.revoke()

    def finish(self, error: BaseException | None) -> None:
        with _watching:
            route = self._scope.get("route")
            route = getattr(route, "path", route)
            self._exchange.route = route if isinstance(route, str) else None
            if isinstance(error, Exception) and not self._exchange.has_responded:
                self._add_id_to_servers_response()
        self._exchange.finish(error)

    def _connection_closed(self) -> None:
        self._exchange.connection_closed()

    def _add_id_to_servers_response(self) -> None:
        """uvicorn is about to answer 500. To answer for it would pre-empt any error handler further out."""
        cycle: Any = getattr(self._send, "__self__", None)
        if isinstance(getattr(cycle, "default_headers", None), list):
            request_id = self._exchange.request.response_header().encode()
            cycle.default_headers = [*cycle.default_headers, (b"x-request-id", request_id)]


class _WebSocket(_Server):
    def __init__(self, exchange: Exchange, scope: Message, receive: Receive, send: Send) -> None:
        super().__init__(exchange, scope, receive, send)
        self._turns = Turns(exchange.request, exchange.scope)

    async def receive(self) -> Message:
        with _watching:
            self._turns.waiting()
        message = await super().receive()
        with _watching:
            if message.get("type") == "websocket.receive":
                self._turns.start()
            elif message.get("type") == "websocket.disconnect":
                self._connection_closed()
        return message

    async def send(self, message: Message) -> None:
        if message.get("type") == "websocket.accept":
            self._turns.accepted()
        await super().send(message)

    def finish(self, error: BaseException | None) -> None:
        with _watching:
            self._turns.finish(error)
        self._exchange.request.target = None  # The connection has no outcome of its own.
        self._exchange.finish()

    def _connection_closed(self) -> None:
        self._turns.client_left = True
