"""One ASGI request in its scope, for the middleware and for apps that have none."""

from collections.abc import Awaitable, Callable, MutableMapping
from functools import lru_cache
from typing import Any

from opentelemetry.context import Context

from bagtag.compat.otel_context import OTEL
from bagtag.context.scope import Scope, Visit
from bagtag.guard import Guard
from bagtag.propagation.headers import OWN_HEADERS
from bagtag.propagation.server import KEY, Exchange, begun_further_out
from bagtag.propagation.traceparent import trace_header_names
from bagtag.propagation.trust import Policy
from bagtag.propagation.websocket import Turns

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_REQUESTS = ("http", "websocket")
_STARTS = ("http.response.start", "websocket.accept", "websocket.http.response.start")
_BODIES = ("http.response.body", "http.response.zerocopysend", "http.response.pathsend")

_reading = Guard("reading a request's headers")
_watching = Guard("following a response")


def automatic_middleware(policy_of: Callable[[Any], Policy]) -> Callable[..., Awaitable[None]]:
    """A wrapper for an app's `__call__`. It leaves alone a request that has begun further out."""

    def wrapper(wrapped: App, app: object, args: Any, kwargs: Any) -> Awaitable[None]:
        def call(scope: Message, receive: Receive, send: Send) -> Awaitable[None]:
            if scope.get("type") not in _REQUESTS or begun_further_out(scope):
                return wrapped(scope, receive, send)
            return serve(wrapped, policy_of(app), scope, receive, send)

        return call(*args, **kwargs)

    return wrapper


async def serve(app: App, policy: Policy, scope: Message, receive: Receive, send: Send) -> None:
    """Call `app`, in a request if `scope` is an HTTP request or a WebSocket."""
    if scope.get("type") not in _REQUESTS:
        return await app(scope, receive, send)
    trusted = policy.trust if isinstance(policy.trust, bool) else await policy.atrusts(scope)
    exchange = begin(scope, policy, trusted)
    if exchange.is_nested:
        with exchange.scope:
            return await app(scope, receive, send)

    server = (_Http if scope["type"] == "http" else _WebSocket)(exchange, receive, send)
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


def begin(scope: Message, policy: Policy, trusted: bool) -> Exchange:
    headers: dict[str, str] = {}
    with _reading:
        wanted = _by_bytes(trace_header_names())
        for key, value in scope.get("headers", ()):
            if name := wanted.get(bytes(key).lower()):
                text = value.decode("latin-1")
                headers[name] = f"{headers[name]},{text}" if name in headers else text
    outer = begun_further_out(scope)
    return Exchange(headers, trusted=trusted, foundry=policy.foundry, native=scope, outer=outer)


@lru_cache(maxsize=4)
def _by_bytes(trace_headers: frozenset[str]) -> dict[bytes, str]:
    return {name.encode(): name for name in OWN_HEADERS | trace_headers}


class _Server:
    """The server's `receive` and `send`.

    A server that resumes reading inside one of them keeps the context variables for the connection's
    later requests. So they run in a scope of their own, which applies nowhere once the response is sent.
    """

    def __init__(self, exchange: Exchange, receive: Receive, send: Send) -> None:
        self.edge = Scope(exchange.request, Context(), borrowed=True)
        self._exchange = exchange
        self._receive = receive
        self._send = send
        self._otel = OTEL.get()

    async def receive(self) -> Message:
        with Visit(self.edge, self._otel):
            message = await self._receive()
        if message.get("type") in ("http.disconnect", "websocket.disconnect"):
            self._connection_closed()
        return message

    async def send(self, message: Message) -> None:
        kind = message.get("type")
        is_last = False
        if kind in _BODIES:
            # Noted first, since a server says "disconnect" as soon as it has the last chunk.
            is_last = not message.get("more_body")
            self._exchange.body_sent(len(message.get("body") or b""), last=is_last)
        elif kind in _STARTS:
            with _watching:
                message = self._start_response(message)
        try:
            with Visit(self.edge, self._otel):
                await self._send(message)
        except OSError:  # How the specification has a server say that the client has gone.
            self._connection_closed()
            raise
        if is_last:
            self.edge.revoke()

    def finish(self, error: BaseException | None) -> None:
        raise NotImplementedError

    def _connection_closed(self) -> None:
        raise NotImplementedError

    def _start_response(self, message: Message) -> Message:
        """`message` with `X-Request-ID`, unless the application has set its own."""
        headers = list(message.get("headers") or ())
        by_name = {bytes(name).lower(): value for name, value in headers}
        self._exchange.response_started(message.get("status", 101), by_name.get(b"content-length"))
        if b"x-request-id" not in by_name and (request_id := self._exchange.request.response_header()):
            headers.append((b"x-request-id", request_id.encode()))
        return {**message, "headers": headers}


class _Http(_Server):
    def finish(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and self._exchange.status is None:
            with _watching:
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
    def __init__(self, exchange: Exchange, receive: Receive, send: Send) -> None:
        super().__init__(exchange, receive, send)
        self._turns = Turns(exchange.request, exchange.scope)

    async def receive(self) -> Message:
        with _watching:
            self._turns.waiting()
        message = await super().receive()
        if message.get("type") == "websocket.receive":
            with _watching:
                self._turns.start()
        return message

    def finish(self, error: BaseException | None) -> None:
        with _watching:
            self._turns.finish(error)
        self._exchange.finish()

    def _connection_closed(self) -> None:
        self._turns.client_left = True

    def _start_response(self, message: Message) -> Message:
        if message["type"] == "websocket.accept":
            self._turns.accepted()
        return super()._start_response(message)
