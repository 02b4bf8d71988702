"""A request from outside the process: what is believed of its headers, and `identify()`."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from opentelemetry import trace
from opentelemetry.context import Context

from bagtag import names
from bagtag.context.merge import merge
from bagtag.context.model import (
    CALL_ID_HEADER,
    EMPTY,
    UNSET,
    Provenance,
    RequestContext,
    construct_unvalidated,
    locals_of,
    new_id,
    now,
    provenance_of,
)
from bagtag.context.scope import BAGGAGE_KEY, OTEL, SPAN_KEY, Scope, State, active, active_state
from bagtag.context.values import usable_id
from bagtag.guard import logger, warn_once
from bagtag.propagation import baggage
from bagtag.propagation.baggage import baggage_in
from bagtag.propagation.traceparent import CallerSpan, continuing
from bagtag.settings import Settings
from bagtag.tracing.stamping import stamp

KEY = "bagtag.request"
"""Where an ASGI scope or a WSGI environ holds its `Inbound`."""

REQUEST_ID_HEADER = "x-request-id"
USER_HEADER = "x-agent-user-id"
HEADERS = ("baggage", "traceparent", "tracestate", REQUEST_ID_HEADER, USER_HEADER, CALL_ID_HEADER)

_PUNCTUATION = "!#$%()*+/:;=?@[]^{|}"
_is_request_id = re.compile(rf"[\w.~{re.escape(_PUNCTUATION)}-]{{1,200}}", re.ASCII).fullmatch
_is_call_id = re.compile(r"[ -~]{1,4096}").fullmatch


class Policy:
    """Whom a middleware believes. `None` leaves a choice to the environment."""

    def __init__(self, trusted: bool | Callable[[Any], Any] | None, foundry: bool | None) -> None:
        if not (trusted is None or isinstance(trusted, bool) or callable(trusted)):
            raise TypeError(f"trust must be True, False or a function, not {trusted!r}")
        if not (foundry is None or isinstance(foundry, bool)):
            raise TypeError(f"foundry must be True or False, not {foundry!r}")
        settings = Settings().trust
        self.trust = settings.inbound if trusted is None else trusted
        self.foundry = settings.hosted_on_foundry if foundry is None else foundry


def trust_failed(error: Exception) -> bool:
    """A trust function that trips over a caller's headers has not vouched for that caller."""
    warn_once("The trust function raised %s, so the caller is not trusted", type(error).__name__)
    logger.debug("The fault in full:", exc_info=error)
    return False


class Inbound(State):
    """The state of one request from outside. It shares nothing with whatever was current before."""

    __slots__ = (
        *("_identified", "_langfuse", "_lasting", "_offered"),
        *("copies", "foundry", "headers", "holds_received", "refused", "trusted"),
    )

    def __init__(self) -> None:
        super().__init__(EMPTY, inbound=True)
        self._identified: RequestContext | None = None
        self.refused: Collection[str] = ()
        """The caller's `langfuse_*` members, which name a user too, if they are not believed."""
        self.copies: list[dict[str, Any]] = []
        """Ordinary baggage that other instrumentors have read from the same headers."""

    def extract_request(self, headers: Mapping[str, str], trusted: bool, foundry: bool) -> Scope:
        """A scope, not yet entered, for the request that `headers` describe.

        A second call, from a middleware further in, replaces what the first believed.
        """
        self.headers, self.trusted, self.foundry = headers, trusted, foundry
        members = baggage.parse(headers["baggage"]) if "baggage" in headers else {}
        theirs = baggage.foreign(members)
        self._langfuse = theirs and {k: value for k, value in theirs.items() if k.startswith("langfuse_")}
        self.holds_received = len(members) - len(theirs) > (names.REQUEST_ID in members)
        """Whether the application holds a caller's identity in headers that it might forward unawares."""
        base, first = self._surroundings(), self.context is EMPTY
        self.baggage = theirs | baggage_in(base)
        self._believe(members)
        self._settle(self._merged())

        span = base.get(SPAN_KEY)
        if first and getattr(span, "kind", None) is trace.SpanKind.SERVER:
            stamp(span, self)
        if trusted:
            base = continuing(base, headers)
        return Scope(self, Context({**base, BAGGAGE_KEY: self.baggage}))

    def _surroundings(self) -> Context:
        """The OpenTelemetry context to build on, which may hold a server span that began further out."""
        around, base = active_state(), OTEL.get()
        if around is not None and (around.root or around) is not self:
            return Context()
        if isinstance(base.get(SPAN_KEY), CallerSpan):
            return Context({key: value for key, value in base.items() if key != SPAN_KEY})
        return base

    def _believe(self, members: Mapping[str, str]) -> None:
        request_id = request_id_of(members, self.headers) or self.context.request_id or new_id()
        fields = {"request_id": request_id, "created_at": self.context.created_at or now()}
        offered = None
        if self.trusted and self.holds_received:
            offered = baggage.context_in(members, request_id)
            fields["parent_id"] = offered.parent_id
        if self.foundry:
            call_id = self.headers.get(CALL_ID_HEADER, "").strip()
            fields["call_id"] = call_id if _is_call_id(call_id) else None
            fields["session_id"] = usable_id(Settings().trust.foundry_session_id)
            if user_id := usable_id(self.headers.get(USER_HEADER)):
                platform = {**UNSET, **fields, "user_id": user_id}
                offered = merge(
                    construct_unvalidated(
                        platform, Provenance.USER_FROM_FOUNDRY | Provenance.SESSION_FROM_CALLER
                    ),
                    offered,
                )
        self._offered = offered
        self._lasting = fields
        """What is true of the request whoever turns out to be asking."""

    def _merged(self) -> RequestContext:
        alone = self._identified is None and not self.foundry
        if alone and self._offered is not None:
            return self._offered
        fields = UNSET | self._lasting
        lasting = construct_unvalidated(fields, Provenance.SESSION_FROM_CALLER if fields["session_id"] else 0)
        return lasting if alone else merge(self._identified, self._offered, lasting)

    def identify(self, given: RequestContext) -> None:
        """Lay `given` over the headers, and over what earlier calls said."""
        request_id = given.request_id or self.context.request_id
        provenance = (
            provenance_of(self.context) & Provenance.USER_FROM_FOUNDRY
            if given.user_id == self.context.user_id
            else 0
        )
        fields = {**given.__dict__, "request_id": request_id, "created_at": self.context.created_at}
        self._identified = merge(construct_unvalidated(fields, provenance), self._identified)
        merged = self._merged()
        self._settle(construct_unvalidated(merged.__dict__, provenance_of(merged), locals_of(self.context)))

    def _settle(self, context: RequestContext) -> None:
        if self._langfuse:
            claimed = self._langfuse.get("langfuse_user_id", context.user_id)
            self.refused = () if self.trusted and context.user_id in (None, claimed) else self._langfuse
            for held in (self.baggage, *self.copies):
                for name in self.refused:
                    held.pop(name, None)
        self.update(context)

    def response_header(self) -> str:
        """The request id, with anything that could not stand in a header percent-encoded."""
        request_id = str(self.context.request_id)
        return request_id if _is_request_id(request_id) else quote(request_id, _PUNCTUATION)


def trusted_members(members: Mapping[str, Any], state: State | None) -> dict[str, Any]:
    """Other people's members, less those that the current request has refused."""
    request = inbound_of(state)
    refused = () if request is None else request.refused
    return {name: value for name, value in baggage.foreign(members).items() if name not in refused}


def request_id_of(members: Mapping[str, str], headers: Mapping[str, str]) -> str | None:
    """The first valid request id in the baggage or `X-Request-ID`."""
    if members and (request_id := baggage.request_id_in(members)):
        return request_id
    first = headers.get(REQUEST_ID_HEADER, "").partition(",")[0].strip()
    return first if _is_request_id(first) else None


def inbound_of(state: State | None) -> Inbound | None:
    root = state and (state.root or state)
    return root if isinstance(root, Inbound) else None


def identify(**fields: Any) -> RequestContext:
    """Say who is asking, for the rest of the middleware's request and on its spans that are still open.

    It takes the fields of `RequestContext`, outranks the caller's headers, and returns the new context.
    """
    given = RequestContext(**fields)
    state = active_state()
    request = inbound_of(state)
    if state is None or request is None:
        # Any other scope may be shared by many callers.
        warn_once(
            "bagtag.identify() does nothing outside the middleware: call bagtag.setup() for FastAPI or "
            "Starlette, add RequestContextMiddleware to another app, or use bagtag.request()"
        )
        return EMPTY if state is None else state.context
    before = request.context.user_id
    request.identify(given)
    provenance = provenance_of(request.context) & Provenance.USER_FROM_FOUNDRY if given.user_id else 0
    for nested in _nested_in(request):
        own = nested.context
        if nested is state or own.user_id == before:  # Any other acts for someone else on purpose.
            ids = {"request_id": own.request_id, "parent_id": own.parent_id, "created_at": own.created_at}
            nested.update(
                merge(construct_unvalidated(given.__dict__ | ids, provenance), own, request.context)
            )
    return state.context


def _nested_in(request: Inbound) -> Iterator[State]:
    """The requests and runs that are open here, within `request`."""
    scope = active()
    while scope is not None:
        if scope.state is not None and scope.state.root is request:
            yield scope.state
        scope = scope.outer
