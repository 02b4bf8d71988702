"""Which callers are believed. The hosts that may be told are in `settings.trust`."""

from collections.abc import Callable
from functools import cached_property
from inspect import isawaitable
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from bagtag import runtime
from bagtag.context.scope import active_state
from bagtag.guard import Guard, logger, warn_once
from bagtag.propagation.foundry import Foundry
from bagtag.propagation.traceparent import CallerSpan
from bagtag.settings import Settings


class Policy:
    """Whom a middleware believes. `None` leaves a choice to the environment, as it is now."""

    def __init__(self, trust: bool | Callable[[Any], object] | None, foundry: bool | None) -> None:
        if not (trust is None or isinstance(trust, bool) or callable(trust)):
            raise TypeError(f"trust must be True, False or a function, not {trust!r}")
        if not (foundry is None or isinstance(foundry, bool)):
            raise TypeError(f"foundry must be True or False, not {foundry!r}")
        if trust is None:
            trust = Settings().trust.inbound
        self.trust = trust
        self.foundry: Foundry | None = None
        if foundry is not False:
            settings = Settings().trust
            if foundry or settings.hosted_on_foundry:
                self.foundry = Foundry(settings.foundry_session_id)

    def trusts(self, environ: object) -> bool:
        if isinstance(self.trust, bool):
            return self.trust
        try:
            return bool(self.trust(environ))
        except Exception as error:
            return _not_trusted(error)

    async def atrusts(self, scope: object) -> bool:
        if isinstance(self.trust, bool):
            return self.trust
        try:
            answer = self.trust(scope)
            if isawaitable(answer):
                answer = await answer
            return bool(answer)
        except Exception as error:
            return _not_trusted(error)


BELIEVE_NOBODY = Policy(trust=False, foundry=False)


def _not_trusted(error: Exception) -> bool:
    """A trust function that trips over a caller's headers has not vouched for that caller."""
    warn_once("The trust function raised %s, so the caller is not trusted", type(error).__name__)
    logger.debug("The fault in full:", exc_info=error)
    return False


class AutomaticPolicy:
    """The policy of an app that was given no middleware.

    It is read at the first request, since many apps load their `.env` file after `setup()`.
    """

    @cached_property
    def policy(self) -> Policy:
        with Guard("reading the middleware's settings"):
            return Policy(trust=None, foundry=None)
        return BELIEVE_NOBODY


def trusts_remote_parent(parent_context: Context | None) -> bool:
    """Whether the caller who named the span in `parent_context` may also say that it is not sampled."""
    if isinstance(trace.get_current_span(parent_context), CallerSpan):
        return True  # bagtag continues only the traces of senders that it believes.
    state = active_state()
    if state is None:
        # A server instrumentor outside the middleware, which has not seen the request yet.
        return runtime.current.settings.trust.inbound
    return not state.inbound or (state.root or state).trusted
