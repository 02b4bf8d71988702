"""requests, at the adapter, which sees each redirect."""

from typing import Any
from urllib.parse import urlsplit

from bagtag.compat.patching import Patches
from bagtag.context.scope import active_state
from bagtag.propagation.outbound import copy_of, guard, headers_for


def install(patches: Patches) -> None:
    patches.wrap(
        "requests.adapters:HTTPAdapter.send", lambda send, _, args, kwargs: _send(send, *args, **kwargs)
    )


def _send(send: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    sent = request
    if (state := active_state()) is not None:
        with guard:
            if added := headers_for(state, _host(request.url), request.headers):
                # The original is copied for a redirect, and may be shared by users.
                sent = copy_of(request)
                sent.headers.update(added)
    if sent is request:
        return send(request, *args, **kwargs)
    try:
        response = send(sent, *args, **kwargs)
    except Exception as error:
        if getattr(error, "request", None) is sent:
            error.request = request  # type: ignore[attr-defined]
        raise
    response.request = request
    return response


def _host(url: str) -> str | None:
    """The host as requests reads it to choose a connection."""
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
