"""Keeps OpenTelemetry's own propagator from spreading a caller's identity, or undoing bagtag's headers.

Server instrumentors read the `baggage` header into ordinary baggage, and client instrumentors send
that to every host, over whatever the header held.
"""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import default_getter, default_setter

from bagtag import names, runtime
from bagtag.context.scope import BAGGAGE_KEY, OTEL, active, active_state
from bagtag.guard import Guard
from bagtag.propagation import baggage
from bagtag.propagation.inbound import inbound_of, trusted_members
from bagtag.propagation.outbound import ordinary_members, still_valid, text_of

_guard = Guard("filtering baggage")


class _NothingArrived(Context):
    """Holds only the request's own members. Logfire warns of propagated context unless it seems empty."""

    def __ne__(self, other: object) -> bool:
        return bool(other) and super().__ne__(other)


def extract(stock: Any, carrier: Any, context: Context | None = None, getter: Any = default_getter) -> Any:
    headers = getter.get(carrier, "baggage")
    result = OTEL.get() if context is None else context
    if not headers and not result and trace.get_current_span().is_recording():
        return result  # Instrumentors take an empty context to mean that the current span is the parent.
    with _guard:
        members = baggage.parse(",".join(map(text_of, headers or ())))
        block = active()
        state = None if block is None or block.ended else block.state
        theirs = trusted_members(members, state)
        if state is not None:
            ours = ordinary_members(state)
        elif runtime.current.shared_baggage is not None:
            ours = {name: value for name, value in members.items() if names.is_context_name(name)}
        else:
            ours = {names.REQUEST_ID: found} if (found := baggage.request_id_in(members)) else {}
        if theirs:
            # The application reads these as it always has, and they still go out as they came in.
            header = ",".join(member.written for member in theirs.values())
            for name, value in baggage.baggage_in(stock({"baggage": header}, Context())).items():
                ours[name] = baggage.Member.of(value, theirs[name].written) if name in theirs else value
        if ours:
            merged = baggage.baggage_in(result) | ours
            result = (Context if headers or result else _NothingArrived)({**result, BAGGAGE_KEY: merged})
            if (request := inbound_of(state)) and "langfuse_user_id" in theirs:
                request.copies.append(merged)
    return result


def inject(stock: Any, carrier: Any, context: Context | None = None, setter: Any = default_setter) -> None:
    members = baggage.baggage_in(OTEL.get() if context is None else context)
    header = None
    if names.REQUEST_ID in members:
        with _guard:
            state = active_state()
            if state is not None and state.context.request_id == members[names.REQUEST_ID]:
                # These are a copy, which may be older than `identify()`.
                others = members if runtime.current.shared_baggage is None else baggage.foreign(members)
                members = others | ordinary_members(state)
            if isinstance(carrier, Mapping) and (existing := carrier.get("baggage")):
                members = still_valid(existing, members[names.REQUEST_ID]) | members
            header = baggage.write(members)
    if header is None:
        stock(carrier, context, setter)
    else:
        setter.set(carrier, "baggage", header)
