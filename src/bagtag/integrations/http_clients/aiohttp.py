"""aiohttp's client, where it writes one request or redirect to its connection."""

from typing import Any

from bagtag.compat.patching import Patches
from bagtag.context.scope import active_state
from bagtag.propagation.outbound import guard, headers_for


def install(patches: Patches) -> None:
    patches.wrap("aiohttp.client_reqrep:ClientRequest.send", _send)


def _send(wrapped: Any, request: Any, args: Any, kwargs: Any) -> Any:
    # CONNECT names the destination, but is read by the proxy.
    if (state := active_state()) is not None and request.method != "CONNECT":
        with guard:
            # The request is made afresh for each redirect, with its own copy of the headers.
            request.headers.update(headers_for(state, request.url.raw_host, request.headers))
    return wrapped(*args, **kwargs)
