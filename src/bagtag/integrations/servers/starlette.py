"""Starlette and FastAPI apps get the middleware, outside all of their own."""

from functools import cache
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.propagation.asgi import Message, Receive, Send, serve
from bagtag.propagation.inbound import KEY, Policy

_BELIEVE_NOBODY = Policy(False, False)

_guard = Guard("reading the middleware's settings")


def install(patches: Patches) -> None:
    @cache
    def from_environment() -> Policy:
        with _guard:
            return Policy(None, None)
        return _BELIEVE_NOBODY

    def call(wrapped: Any, app: Any, args: Any, kwargs: Any) -> Any:
        def with_arguments(scope: Message, receive: Receive, send: Send) -> Any:
            if KEY in scope or scope["type"] not in ("http", "websocket"):
                return wrapped(scope, receive, send)
            # One added by hand decides when the request reaches it, since it may rely on those before it.
            by_hand = any(hasattr(each.cls, "decides_bagtag_trust") for each in app.user_middleware)
            return serve(wrapped, _BELIEVE_NOBODY if by_hand else from_environment(), scope, receive, send)

        return with_arguments(*args, **kwargs)

    patches.wrap("starlette.applications:Starlette.__call__", call)
    # FastAPI starts its server span before it calls Starlette.
    fastapi = "fastapi.applications"
    patches.after_import(fastapi, lambda: patches.wrap(f"{fastapi}:FastAPI.__call__", call))
