"""What a call to another host is told. Every client's adapter asks here, once for each redirect."""

from collections.abc import Mapping
from typing import Any

from bagtag import names, runtime
from bagtag.context.model import CALL_ID_HEADER, EMPTY
from bagtag.context.scope import OTEL, State
from bagtag.guard import Guard
from bagtag.propagation import baggage
from bagtag.propagation.inbound import inbound_of, trusted_members
from bagtag.propagation.traceparent import trace_headers

guard = Guard("adding headers to a call")


def headers_for(state: State, host: str | None, own: Mapping[str, Any]) -> dict[str, str]:
    """The headers to lay over the application's `own`, whose keys ignore case, on a call to `host`."""
    added = {}
    trust = runtime.current.settings.trust
    if trust.is_trusted(host):
        if "traceparent" not in own:
            added = trace_headers()
        added["baggage"] = whole_baggage(state, "baggage" in own and own["baggage"])
    elif (request := inbound_of(state)) and request.holds_received and "baggage" in own:
        # A gateway passes its caller's headers on, and with them an identity that was meant for it alone.
        members = baggage.parse(text_of(own["baggage"]))
        kept = {name: members[name] for name in members if name == names.REQUEST_ID} | baggage.foreign(
            members
        )
        if len(kept) < len(members):
            added["baggage"] = baggage.write(kept)
    call_id = state.context.call_id
    if call_id and trust.is_foundry(host) and CALL_ID_HEADER not in own:
        added[CALL_ID_HEADER] = call_id
    return added


def copy_of(request: Any) -> Any:
    """A client's request object with headers of its own. `copy.copy` would lose httpx's body."""
    copy = object.__new__(type(request))
    vars(copy).update(vars(request), headers=request.headers.copy())
    return copy


def whole_baggage(state: State | None, existing: object) -> str:
    """The header with the whole context, and other people's members from `existing` and ordinary baggage."""
    context = EMPTY if state is None else state.context
    theirs = trusted_members(still_valid(existing, context.request_id), state) if existing else {}
    theirs |= baggage.foreign(baggage.baggage_in(OTEL.get()))
    if state is not None and (last := state.baggage_header) and last[0] is context and last[1] == theirs:
        return str(last[2])
    header = baggage.write(baggage.members_of(context) | theirs)
    if state is not None:
        state.baggage_header = context, theirs, header
    return header


def still_valid(header: object, request_id: object) -> dict[str, str]:
    """The members of a header that is being written to, unless it is left over from another request."""
    members = baggage.parse(text_of(header))
    return members if members.get(names.REQUEST_ID, request_id) == request_id else {}


def ordinary_members(state: State) -> dict[str, Any]:
    """The part of the context that goes wherever trace context goes."""
    shared = runtime.current.shared_baggage
    return {names.REQUEST_ID: state.context.request_id} if shared is None else shared(state.context)


def text_of(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
