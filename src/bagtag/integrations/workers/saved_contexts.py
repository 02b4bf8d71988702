"""Code under `attach()` of an OpenTelemetry context that was saved in a request belongs to that request."""

from collections.abc import Callable
from contextvars import Token
from functools import wraps

from opentelemetry.context import Context

from bagtag.compat.otel_context import OTEL
from bagtag.compat.patching import Patches
from bagtag.context.scope import SCOPE, Scope, saved_in, switch

_RUNTIME = "opentelemetry.context.contextvars_context:ContextVarsRuntimeContext"

Attach = Callable[[object, Context], Token[Context]]
Detach = Callable[[object, Token[Context]], None]


class _Attached(Scope):
    """Lasts from an `attach()` until the `detach()` of its token."""

    token: Token[Context]


def install(patches: Patches) -> None:
    # Reading the current context would not do: a late `detach()` brings back one that nobody asked for.
    patches.replace(f"{_RUNTIME}.attach", _entering_the_request)
    patches.replace(f"{_RUNTIME}.detach", _leaving_the_request)


def _entering_the_request(original: Attach) -> Attach:
    @wraps(original)
    def attach(self: object, context: Context) -> Token[Context]:
        author = saved_in(context) if isinstance(context, dict) else None
        token = original(self, context)
        if author is not None:
            scope = _Attached(author.state, Context(), borrowed=True)
            scope.token = token
            scope.outer = SCOPE.get()
            if author.ended:
                scope.end()
            switch(scope, context)
        return token

    return attach


def _leaving_the_request(original: Detach) -> Detach:
    @wraps(original)
    def detach(self: object, token: Token[Context]) -> None:
        scope = SCOPE.get()
        while type(scope) is _Attached and scope.token is not token:
            scope = scope.outer
        if type(scope) is _Attached:
            switch(scope.outer, OTEL.get())
            scope.close()
        original(self, token)

    return detach
