"""A request from outside the process: what is believed of its headers, and `identify()`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import quote

from opentelemetry import context as otel
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span

from bagtag import names
from bagtag.compat.otel_context import BAGGAGE_KEY, SPAN_KEY, with_values
from bagtag.context.merge import merge
from bagtag.context.model import (
    EMPTY,
    UNSET,
    RequestContext,
    construct_unvalidated,
    locals_of,
    new_id,
    now,
    origins_of,
    with_fields,
)
from bagtag.context.origins import NO_ORIGINS, Origin
from bagtag.context.provenance import user_is_from_foundry
from bagtag.context.scope import Scope, active_state, open_states
from bagtag.context.state import State
from bagtag.context.values import usable_id
from bagtag.guard import Guard, warn_once
from bagtag.propagation import baggage, early_spans
from bagtag.propagation.foundry import MEMBER_FIELDS, Foundry, with_foundrys
from bagtag.propagation.traceparent import CallerSpan, continuing
from bagtag.tracing.current import SpanNote
from bagtag.tracing.stamping import attributes_of, stamp

REQUEST_ID_HEADER = "x-request-id"

_IDS = ("request_id", "parent_id", "created_at", "call_id")
_PUNCTUATION = "!#$%()*+/:;=?@[]^{|}"
_is_request_id = re.compile(rf"[\w.~{re.escape(_PUNCTUATION)}-]{{1,200}}", re.ASCII).fullmatch

_naming = Guard("giving a request's earlier spans its user")


class Inbound(State):
    """The state of one request from outside. It shares nothing with whatever was current before.

    Its context has three layers. What `identify()` said outranks what the caller was believed to say,
    and under both lies what is true whoever is asking, such as the request id.
    """

    headers: Mapping[str, str] = {}
    foundry: Foundry | None = None
    native: Mapping[str, Any] | None = None
    """The ASGI scope or WSGI environ of an HTTP request, until it has finished."""
    connection: Inbound | None = None
    """For a turn, its WebSocket."""
    error: BaseException | None = None
    """An exception that the framework has turned into a response."""
    is_answered = False
    """Whether the client has all that it asked for, so that its leaving cancels nothing."""
    holds_received = False
    """Whether the application holds a caller's identity in headers that it might forward unawares."""
    refused: Collection[str] = ()
    """The caller's `langfuse_*` members, which name a user too, if they are not believed."""

    _claimed: RequestContext | None = None
    _lasting = EMPTY
    _langfuse: Mapping[str, str] = {}

    def __init__(self) -> None:
        super().__init__(construct_unvalidated(UNSET), inbound=True)
        self.baggage_copies: list[dict[str, Any]] = []
        """Ordinary baggage that other instrumentors have read from the same headers."""
        self._early_spans: list[early_spans.EarlySpan] | None = []
        """`None` once they have been given to a user."""

    def read(self, headers: Mapping[str, str], *, trusted: bool, foundry: Foundry | None) -> Scope:
        """A scope, not yet entered, for the request that `headers` describe.

        A second call, from a middleware further in, replaces what the first believed.
        """
        is_first = self._lasting is EMPTY
        self.headers, self.trusted, self.foundry = headers, trusted, foundry
        members = self._read_baggage(headers["baggage"]) if "baggage" in headers else {}
        base = self._surroundings()
        if base:
            self.baggage |= baggage.baggage_in(base)
        self._believe(members)
        self._settle()

        span: Any = base.get(SPAN_KEY)
        if is_first and getattr(span, "kind", None) is trace.SpanKind.SERVER:
            self.server_span = span
            stamp(span, self)
        if trusted:
            base = continuing(base, headers)
        return Scope(self, with_values(base, {BAGGAGE_KEY: self.baggage}))

    def identify(self, given: RequestContext) -> None:
        """Lay `given` over the headers, and over what earlier calls said."""
        given = _as_identified(given, self.context)
        if given.user_id and self.context.user_id not in (None, given.user_id):
            self.first_users_stamp = self.first_users_stamp or attributes_of(self)
        self.identified = given if self.identified is None else _laid_over(given, self.identified)
        self._settle()
        if self.connection is not None:
            self.connection.identify(with_fields(given, request_id=None, parent_id=None))

    def note_anonymous_span(self, span: Span, note: SpanNote) -> None:
        noted = self._early_spans
        if noted is None or len(noted) >= early_spans.MAX_SPANS:
            return
        if early := early_spans.early_span(span, note, self):
            noted.append(early)

    def claim_early_spans(self) -> None:
        """Call it after `identify`. Only the request's first user gets them."""
        if self.context.user_id is None:
            return
        noted, self._early_spans = self._early_spans, None
        for early in noted or ():
            with _naming:
                early_spans.name_user(early, self)
        if self.connection is not None:
            self.connection.claim_early_spans()

    def adopt_id(self, request_id: str) -> None:
        """Take the id that the host will answer with, unless a calling service's run has the present one."""
        if _is_request_id(request_id) and not self.called_by_service:
            self._lasting = with_fields(self._lasting, request_id=request_id)
            self._settle()

    def adopt_member(self, name: str, value: object) -> None:
        """Take the session or conversation that Foundry's host has put in the baggage, if `name` is one."""
        field = MEMBER_FIELDS.get(name)
        if field is not None and (text := usable_id(value)):
            self._lasting = with_foundrys(self._lasting, field, text)
            if self._claimed is not None and user_is_from_foundry(self._claimed):
                self._claimed = with_foundrys(self._claimed, field, text)
            self._settle()

    def next_turn(self) -> Inbound:
        """A new request on this WebSocket, with all that is known of the connection but its ids."""
        turn = Inbound()
        turn.connection = self
        turn.context, turn.owner = self.context, self.owner  # For its stores.
        turn.headers, turn.trusted, turn.foundry = self.headers, self.trusted, self.foundry
        turn.holds_received, turn._langfuse = self.holds_received, self._langfuse
        turn.baggage = dict(self.baggage)
        turn.identified = self.identified and with_fields(self.identified, request_id=None, parent_id=None)
        turn._claimed = self._claimed
        turn._lasting = with_fields(self._lasting, request_id=new_id(), parent_id=None, created_at=now())
        turn._settle()
        return turn

    def response_header(self) -> str:
        """The request id, with anything that could not stand in a header percent-encoded."""
        request_id = self.context.request_id or ""
        return request_id if _is_request_id(request_id) else quote(request_id, _PUNCTUATION)

    def _read_baggage(self, header: str) -> dict[str, str]:
        members = baggage.parse(header)
        theirs = baggage.foreign(members)
        self.baggage = dict(theirs)
        self.called_by_service = names.REQUEST_ID in members
        self.holds_received = len(members) - len(theirs) > self.called_by_service
        self._langfuse = {name: value for name, value in theirs.items() if name.startswith("langfuse_")}
        return members

    def _surroundings(self) -> Context:
        """The OpenTelemetry context to build on, which may hold a server span that began further out."""
        around, base = active_state(), otel.get_current()
        if around is not None and (around.root or around) is not self:
            return Context()
        if isinstance(base.get(SPAN_KEY), CallerSpan):
            return Context({key: value for key, value in base.items() if key != SPAN_KEY})
        return base

    def _believe(self, members: Mapping[str, str]) -> None:
        request_id = request_id_of(members, self.headers) or self._lasting.request_id or new_id()
        lasting = {**UNSET, "request_id": request_id, "created_at": self._lasting.created_at or now()}
        claimed, origins = None, NO_ORIGINS
        if self.trusted and self.holds_received:
            claimed = baggage.context_in(members, request_id=None)
            lasting["parent_id"] = claimed.parent_id
            claimed = with_fields(claimed, parent_id=None, created_at=None)
        if self.foundry is not None:
            platform = self.foundry.context_in(self.headers, members)
            lasting.update(
                call_id=platform.call_id, session_id=platform.session_id, thread_id=platform.thread_id
            )
            origins = {name: origin for name, origin in origins_of(platform).items() if name != "user_id"}
            if platform.user_id is not None:
                claimed = platform if claimed is None else _laid_over(platform, claimed)
        self._claimed = claimed
        self._lasting = construct_unvalidated(lasting, origins, locals_of(self.context))

    def _settle(self) -> None:
        # The lowest layer has origins only if Foundry has put more than ids in it.
        context = self._lasting
        if self.identified is None and self._claimed is not None and not origins_of(context):
            fields = {**self._claimed.__dict__, **{name: context.__dict__[name] for name in _IDS}}
            context = construct_unvalidated(fields, origins_of(self._claimed), locals_of(context))
        elif self.identified is not None or self._claimed is not None:
            merged = merge(self.identified, self._claimed, context)
            context = construct_unvalidated(merged.__dict__, origins_of(merged), locals_of(context))
        if self._langfuse:
            self._refuse_langfuse_members(context)
        self.update(context)

    def _refuse_langfuse_members(self, context: RequestContext) -> None:
        agrees = context.user_id in (None, self._langfuse.get("langfuse_user_id", context.user_id))
        self.refused = () if self.trusted and agrees else self._langfuse
        for members in (self.baggage, *self.baggage_copies):
            for name in self.refused:
                members.pop(name, None)


def _as_identified(given: RequestContext, request: RequestContext) -> RequestContext:
    """`given` without a time of its own. Naming Foundry's user again does not allow it to be sent on."""
    origins = dict(origins_of(given))
    if given.user_id == request.user_id and user_is_from_foundry(request):
        origins["user_id"] = Origin.FOUNDRY
    return construct_unvalidated({**given.__dict__, "created_at": None}, origins)


def _laid_over(top: RequestContext, below: RequestContext) -> RequestContext:
    """One layer of a context out of two. Unlike `merge`, it makes up no id or time."""
    return with_fields(
        merge(top, below),
        request_id=top.request_id or below.request_id,
        parent_id=top.parent_id or below.parent_id,
        created_at=None,
    )


def inbound_of(state: State | None) -> Inbound | None:
    root = state and (state.root or state)
    return root if isinstance(root, Inbound) else None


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


def identify(**fields: Any) -> RequestContext:
    """Say who is asking, for the rest of the server's request and on its spans that are still open.

    It outranks the caller's headers. On a WebSocket it holds for this turn and for those that follow.

    Args:
        **fields: The fields of `RequestContext`.

    Returns:
        The new context. Outside a server's request it warns, and returns the current one unchanged.

    Raises:
        ValueError: A field is invalid. The message names it.

    Example:
        >>> def sign_in(user=Depends(check_token)):
        ...     bagtag.identify(user_id=user.id, metadata={"tenant": user.tenant})
    """
    given = RequestContext(**fields)
    state = active_state()
    request = inbound_of(state)
    if state is None or request is None:
        # Any other scope may be shared by many callers.
        warn_once(
            "bagtag.identify() does nothing outside the middleware: call bagtag.setup() for FastAPI, "
            "Starlette, Flask or Django, add RequestContextMiddleware to another app, or use bagtag.request()"
        )
        return EMPTY if state is None else state.context

    earlier_user = request.context.user_id
    request.identify(given)
    given = _as_identified(given, request.context)
    for nested in open_states():
        # A block for some other user acts for that user on purpose.
        if nested.root is request and (nested is state or nested.context.user_id == earlier_user):
            own = nested.context
            top = with_fields(given, request_id=own.request_id, parent_id=own.parent_id)
            merged = merge(with_fields(top, created_at=own.created_at), own, request.context)
            nested.update(construct_unvalidated(merged.__dict__, origins_of(merged), locals_of(own)))
    request.claim_early_spans()
    return state.context
