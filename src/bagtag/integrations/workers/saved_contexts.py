"""Code under `attach()` of an OpenTelemetry context that was saved in a request belongs to that request."""

from collections.abc import Callable
from contextvars import Token
from functools import wraps

from opentelemetry.context import Context

from bagtag.compat.otel_context import never_switching
from bagtag.compat.patching import Patches
from bagtag.context.scope import SCOPE, Scope, restore, saved_in, switch

_RUNTIME = "opentelemetry.context.contextvars_context:ContextVarsRuntimeContext"

Attach = Callable[[object, Context], Token[Context]]
Detach = Callable[[object, Token[Context]], None]


_attached_tokens: set[int] = set()
"""The ids of the tokens that have a scope, so that any other `detach()` need not look for one."""


class _Attached(Scope):
    """Lasts from an `attach()` until the `detach()` of its token."""

    def __init__(self, author: Scope, context: Context, token: Token[Context]) -> None:
        super().__init__(author.state, Context(), borrowed=True)
        self.token = token
        self._tokens_in_use = _attached_tokens  # At exit, the module's name may be gone before this is.
        _attached_tokens.add(id(token))
        self._author = author
        self.outer = SCOPE.get()
        self._switched = switch(self, context)

    @property
    def ended(self) -> bool:
        """Instrumentors attach a context for a thread's whole life, so this ends as a task's scope does."""
        return super().ended or self._author.ended

    def __del__(self) -> None:
        self._tokens_in_use.discard(id(self.token))

    def detach(self) -> None:
        if SCOPE.get() is self and restore(self._switched):
            self.close()
        else:
            self.revoke()


def install(patches: Patches) -> None:
    # Reading the current context would not do: a late `detach()` brings back one that nobody asked for.
    patches.replace(f"{_RUNTIME}.attach", _entering_the_request)
    patches.replace(f"{_RUNTIME}.detach", _leaving_the_request)
    # The context of a generator's block would read as its reader's by the time that it was used.
    patches.replace(f"{_RUNTIME}.get_current", never_switching)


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
        scope = SCOPE.get() if id(token) in _attached_tokens else None
        while scope is not None:
            if type(scope) is _Attached and scope.token is token:
                scope.detach()
                break
            scope = scope.outer
        original(self, token)

    return detach
