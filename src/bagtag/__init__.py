"""Which request, user and session caused this? One context through your agents, onto every span.

Importing bagtag patches nothing and starts nothing. Each name below loads when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bagtag.context.builder import RequestContextBuilder as RequestContextBuilder
    from bagtag.context.model import RequestContext as RequestContext
    from bagtag.context.request import bind as bind
    from bagtag.context.request import request as request
    from bagtag.context.scope import current as current
    from bagtag.context.scope import detached as detached

_HOMES = {
    "RequestContext": "context.model",
    "RequestContextBuilder": "context.builder",
    "bind": "context.request",
    "current": "context.scope",
    "detached": "context.scope",
    "request": "context.request",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name in ("asgi", "langfuse", "query", "wsgi"):
            return import_module(f"bagtag.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'bagtag' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"bagtag.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(_HOMES)
