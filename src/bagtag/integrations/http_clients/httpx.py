"""httpx, at the point where one request, or one redirect, goes to a transport of any kind."""

from typing import Any

from bagtag.compat.patching import Patches
from bagtag.context.scope import active_state
from bagtag.context.state import State
from bagtag.propagation.outbound import copy_of, guard, headers_for, may_need_headers


def install(patches: Patches, module: str = "httpx") -> None:
    for client in ("Client", "AsyncClient"):
        patches.wrap(f"{module}:{client}._transport_for_url", _choose_transport)


def _choose_transport(wrapped: Any, client: object, args: Any, kwargs: Any) -> Any:
    transport, state = wrapped(*args, **kwargs), active_state()
    with guard:
        if state is not None and may_need_headers(state):
            return _InjectingTransport(transport, state)
    return transport


class _InjectingTransport:
    """Gives the transport a copy with the headers. The original may be redirected, or shared by users."""

    __slots__ = ("_state", "_transport")

    def __init__(self, transport: Any, state: State) -> None:
        self._transport, self._state = transport, state

    def handle_request(self, request: Any) -> Any:
        sent = self._with_headers(request)
        try:
            return self._transport.handle_request(sent)
        finally:
            _keep_body(request, sent)

    async def handle_async_request(self, request: Any) -> Any:
        sent = self._with_headers(request)
        try:
            return await self._transport.handle_async_request(sent)
        finally:
            _keep_body(request, sent)

    def _with_headers(self, request: Any) -> Any:
        with guard:
            if added := headers_for(self._state, request.url.raw_host.decode(), request.headers):
                sent = copy_of(request)
                for name, value in added.items():
                    sent.headers[name] = value
                return sent
        return request

    # Other libraries look at the transport that a client would use.
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._transport)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _keep_body(request: Any, sent: Any) -> None:
    """A transport that reads a streamed body leaves it on the request."""
    if sent.stream is not request.stream:
        vars(request).update(vars(sent), headers=request.headers)
