"""Code under `attach()` of an OpenTelemetry context that was saved in a request belongs to that request."""

from collections.abc import Callable
from contextvars import Token
from functools import wraps

from opentelemetry.context import Context

from bagtag.compat.otel_context import SwitchingContext
from bagtag.compat.patching import Patches
from bagtag.context.scope import SCOPE, Scope, restore, saved_in, switch

_RUNTIME = "opentelemetry.context.contextvars_context:ContextVarsRuntimeContext"

Attach = Callable[[object, Context], Token[Context]]
Detach = Callable[[object, Token[Context]], None]


class _Attached(Scope):
    """Lasts from an `attach()` until the `detach()` of its token."""

    def __init__(self, author: Scope, context: Context, token: Token[Context]) -> None:
        super().__init__(author.state, Context(), borrowed=True)
        self.token = token
        self._author = author
        self.outer = SCOPE.get()
        self._switched = switch(self, context)

    @property
    def ended(self) -> bool:
        """Instrumentors attach a context for a thread's whole life, so this ends as a task's scope does."""
        return super().ended or self._author.ended

    def detach(self) -> None:
        if SCOPE.get() is self and restore(self._switched):
            self.close()
        else:
            self.revoke()


def install(patches: Patches) -> None:
    # Reading the current context would not do: a late `detach()` brings back one that nobody asked for.
    patches.replace(f"{_RUNTIME}.attach", _entering_the_request)
    patches.replace(f"{_RUNTIME}.detach", _leaving_the_request)
    patches.replace(f"{_RUNTIME}.get_current", _fit_to_be_saved)


def _fit_to_be_saved(original: Callable[[object], Context]) -> Callable[[object], Context]:
    """The context of a generator's block would read as its reader's by the time that it was used."""

    @wraps(original)
    def get_current(self: object) -> Context:
        context = original(self)
        return context.choose() if type(context) is SwitchingContext else context

    return get_current


def _entering_the_request(original: Attach) -> Attach:
    @wraps(original)
    def attach(self: object, context: Context) -> Token[Context]:
        author = saved_in(context) if isinstance(context, dict) else None
        token = original(self, context)
        if author is not None:
            _Attached(author, context, token)
        return token

    return attach


def _leaving_the_request(original: Detach) -> Detach:
    @wraps(original)
    def detach(self: object, token: Token[Context]) -> None:
        scope = SCOPE.get()
        while scope is not None:
            if type(scope) is _Attached and scope.token is token:
                scope.detach()
                break
            scope = scope.outer
        original(self, token)

    return detach
