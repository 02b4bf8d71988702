"""httpx, at the point where one request, or one redirect, goes to the transport."""

from typing import Any

from bagtag.context.scope import active_state
from bagtag.integrations.patches import Patches
from bagtag.propagation.outbound import guard, headers_for


def install(patches: Patches, module: str = "httpx") -> None:
    patches.wrap(f"{module}:Client._send_single_request", _send)
    patches.wrap(f"{module}:AsyncClient._send_single_request", _send_async)


def _send(wrapped: Any, client: object, args: Any, kwargs: Any) -> Any:
    sent = _with_headers(*args, **kwargs)
    if sent is None:
        return wrapped(*args, **kwargs)
    with _Returning(sent, *args, **kwargs) as request:
        response = wrapped(sent)
    response.request = request
    return response


async def _send_async(wrapped: Any, client: object, args: Any, kwargs: Any) -> Any:
    sent = _with_headers(*args, **kwargs)
    if sent is None:
        return await wrapped(*args, **kwargs)
    with _Returning(sent, *args, **kwargs) as request:
        response = await wrapped(sent)
    response.request = request
    return response


def _with_headers(request: Any) -> Any:
    """A copy to send, if there is anything to add. The original may be redirected, or shared by users."""
    if (state := active_state()) is not None:
        with guard:
            if added := headers_for(state, request.url.raw_host.decode(), request.headers):
                sent = object.__new__(type(request))
                vars(sent).update(vars(request), headers=request.headers.copy())
                for name, value in added.items():
                    sent.headers[name] = value
                return sent
    return None


class _Returning:
    """Leaves the application with its own request, in the state that sending it would have."""

    __slots__ = ("_request", "_sent")

    def __init__(self, sent: Any, request: Any) -> None:
        self._sent, self._request = sent, request

    def __enter__(self) -> Any:
        return self._request

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        vars(self._request).update(vars(self._sent), headers=self._request.headers)
        if getattr(error, "_request", None) is self._sent:
            error.request = self._request  # type: ignore[union-attr]
