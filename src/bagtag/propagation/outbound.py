"""What a call to another host is told. Every client's adapter asks here, once for each redirect."""

from collections.abc import Mapping
from typing import Any, TypeVar

from opentelemetry import context as otel

from bagtag import names, runtime
from bagtag.context.model import CALL_ID_HEADER, EMPTY
from bagtag.context.state import State
from bagtag.guard import Guard
from bagtag.propagation import baggage
from bagtag.propagation.inbound import REQUEST_ID_HEADER, inbound_of, trusted_members
from bagtag.propagation.traceparent import trace_headers

T = TypeVar("T")

guard = Guard("adding headers to a call")


def headers_for(state: State, host: str | None, own: Mapping[str, Any]) -> dict[str, str]:
    """The headers to lay over the application's `own`, whose keys ignore case, on a call to `host`."""
    trust = runtime.current.settings.trust
    added = _for_trusted_host(state, own) if trust.is_trusted(host) else _for_other_host(state, own)
    call_id = state.context.call_id
    if call_id and trust.is_foundry(host) and CALL_ID_HEADER not in own:
        added[CALL_ID_HEADER] = call_id
    return added


def may_need_headers(state: State) -> bool:
    """False if `headers_for` has nothing for any host, as by default, so that calls need not be followed."""
    if runtime.current.settings.trust.hosts or state.context.call_id:
        return True
    request = inbound_of(state)
    return request is not None and request.holds_received


def _for_trusted_host(state: State, own: Mapping[str, Any]) -> dict[str, str]:
    added = {}
    if runtime.current.settings.trust.propagators and "traceparent" not in own:
        added = {name: value for name, value in trace_headers().items() if name not in own}
    added["baggage"] = whole_baggage(state, own.get("baggage"))
    request = inbound_of(state)
    # Other people's members may have left no room for the id.
    if request is not None and names.REQUEST_ID not in added["baggage"] and REQUEST_ID_HEADER not in own:
        added[REQUEST_ID_HEADER] = request.response_header()
    return added


def _for_other_host(state: State, own: Mapping[str, Any]) -> dict[str, str]:
    """A gateway passes its caller's headers on, and with them an identity that was meant for it alone."""
    request = inbound_of(state)
    if request is None or not request.holds_received or "baggage" not in own:
        return {}
    members = baggage.parse(text_of(own["baggage"]))
    kept = baggage.foreign(members)
    if names.REQUEST_ID in members:
        kept[names.REQUEST_ID] = members[names.REQUEST_ID]
    return {"baggage": baggage.write(kept)} if len(kept) < len(members) else {}


def copy_of(request: T) -> T:
    """A client's request object with headers of its own. `copy.copy` would lose httpx's body."""
    copy = object.__new__(type(request))
    vars(copy).update(vars(request), headers=vars(request)["headers"].copy())
    return copy


def whole_baggage(state: State | None, existing: object) -> str:
    """The header with the whole context, and other people's members from `existing` and ordinary baggage."""
    context = EMPTY if state is None else state.context
    theirs = trusted_members(still_valid(existing, context.request_id), state) if existing else {}
    if "baggage" in runtime.current.settings.trust.propagators:
        theirs |= baggage.foreign(baggage.baggage_in(otel.get_current()))
    if state is not None and state.baggage_header is not None:
        last_context, last_theirs, last_header = state.baggage_header
        if last_context is context and last_theirs == theirs:
            return str(last_header)
    header = baggage.write(baggage.members_of(context) | theirs)
    if state is not None:
        state.baggage_header = context, theirs, header
    return header


def still_valid(header: object, request_id: object) -> dict[str, str]:
    """The members of a header that is being written to, unless it is left over from another request."""
    members = baggage.parse(text_of(header))
    return members if members.get(names.REQUEST_ID, request_id) == request_id else {}


def text_of(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
