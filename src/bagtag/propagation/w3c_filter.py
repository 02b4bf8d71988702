"""Keeps OpenTelemetry's own propagator from spreading a caller's identity, or undoing bagtag's headers.

Server instrumentors read the `baggage` header into ordinary baggage, and client instrumentors send
that to every host, over whatever the header held. `stock` is the propagator's own method.
"""

from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry import context as otel
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import Getter, Setter, default_getter, default_setter

from bagtag import names, runtime
from bagtag.compat.otel_context import BAGGAGE_KEY
from bagtag.context.scope import active, active_state
from bagtag.context.state import State
from bagtag.guard import Guard
from bagtag.propagation import baggage
from bagtag.propagation.inbound import inbound_of, trusted_members
from bagtag.propagation.outbound import still_valid, text_of
from bagtag.tracing.current import in_model_call

_guard = Guard("filtering baggage")


class _NothingArrived(Context):
    """Holds only the request's own members. Logfire warns of propagated context unless it seems empty."""

    def __ne__(self, other: object) -> bool:
        return bool(other) and super().__ne__(other)


def extract(
    stock: Callable[..., Context],
    carrier: object,
    context: Context | None = None,
    getter: Getter[Any] = default_getter,
) -> Context:
    """`context` with the carrier's baggage, in which the current request replaces the caller's claims."""
    lines = getter.get(carrier, "baggage")
    result = otel.get_current() if context is None else context
    if not lines and not result and trace.get_current_span().is_recording():
        return result  # Instrumentors take an empty context to mean that the current span is the parent.
    with _guard:
        arrived = baggage.parse(",".join(map(text_of, lines or ())))
        scope = active()
        state = None if scope is None or scope.ended else scope.state
        theirs = trusted_members(arrived, state)
        added = _own_members(state, arrived) | _as_stock_reads(stock, theirs)
        if added:
            members = baggage.baggage_in(result) | added
            kind = Context if lines or result else _NothingArrived
            result = kind({**result, BAGGAGE_KEY: members})
            if (request := inbound_of(state)) and "langfuse_user_id" in theirs:
                request.baggage_copies.append(members)
    return result


def _own_members(state: State | None, arrived: Mapping[str, str]) -> dict[str, Any]:
    if state is not None:
        return _ordinary_members(state)
    if runtime.current.shared_baggage is not None:
        return {name: value for name, value in arrived.items() if names.is_context_name(name)}
    request_id = baggage.request_id_in(arrived)
    return {names.REQUEST_ID: request_id} if request_id else {}


def _ordinary_members(state: State) -> dict[str, Any]:
    """The part of the context that goes wherever trace context goes."""
    shared = runtime.current.shared_baggage
    return {names.REQUEST_ID: state.context.request_id} if shared is None else shared(state.context)


def _as_stock_reads(stock: Callable[..., Context], theirs: Mapping[str, baggage.Member]) -> dict[str, Any]:
    """The propagator takes `+` for a space and decodes names, and the application may rely on both."""
    members = {}
    for name, member in theirs.items():
        members[name] = member
        if "+" in member.written or "%" in name:
            for read_name, value in baggage.baggage_in(stock({"baggage": member.written}, Context())).items():
                members.pop(name, None)
                members[read_name] = baggage.Member.of(value, member.written)
    return members


def inject(
    stock: Callable[..., None],
    carrier: object,
    context: Context | None = None,
    setter: Setter[Any] = default_setter,
) -> None:
    """Write the ordinary baggage, and keep what the carrier's header holds already."""
    members = baggage.baggage_in(otel.get_current() if context is None else context)
    header = None
    if names.REQUEST_ID in members:
        with _guard:
            header = baggage.write(_outgoing(members, carrier))
    if header is None:
        stock(carrier, context, setter)
    elif header:
        setter.set(carrier, "baggage", header)


def _outgoing(members: dict[str, Any], carrier: object) -> dict[str, Any]:
    request_id = members[names.REQUEST_ID]
    state = active_state()
    if in_model_call() and runtime.current.shared_baggage is None:
        # The host is not known here. If it is a trusted one, the HTTP client's hook tells it.
        members = baggage.foreign(members)
    elif state is not None and state.context.request_id == request_id:
        # The members are a copy, which may be older than `identify()`.
        if runtime.current.shared_baggage is not None:
            members = baggage.foreign(members)
        members = members | _ordinary_members(state)
    if isinstance(carrier, Mapping) and (existing := carrier.get("baggage")):
        return still_valid(existing, request_id) | members
    return members
