"""A request that waits in the application's own queue, to go on in a worker.

The queue is believed, and has no header limits, so the context travels whole as JSON.
"""

import json
from collections.abc import Mapping

from opentelemetry import context as otel
from opentelemetry.context import Context

from bagtag.context import serialization
from bagtag.context.provenance import outgoing
from bagtag.context.scope import Scope
from bagtag.context.state import State
from bagtag.guard import warn_once
from bagtag.propagation import baggage
from bagtag.propagation.headers import remote_parent
from bagtag.propagation.traceparent import trace_headers


def dump(state: State) -> str:
    sent = serialization.dump(outgoing(state.context))
    sent["inbound"] = state.inbound
    sent["called_by_service"] = state.run is not None or (state.root or state).called_by_service
    return json.dumps(sent)


def headers() -> dict[str, str]:
    """The current span, and other people's baggage."""
    written = trace_headers()
    if theirs := baggage.foreign(baggage.baggage_in(otel.get_current())):
        written["baggage"] = baggage.write(theirs)
    return written


def load(dumped: object) -> State | None:
    """The state that `dump` wrote, or `None` if it cannot be read."""
    try:
        sent = json.loads(dumped)  # type: ignore[arg-type]
        context = serialization.load(sent)
    except (TypeError, ValueError, RecursionError):
        context = None
    if context is None or context.request_id is None:
        warn_once("A job's request context is damaged or from a newer release, so it is ignored")
        return None
    state = State(context, inbound=sent.get("inbound") is True)
    state.called_by_service = sent.get("called_by_service") is True
    return state


def scope_of(state: State, received: Mapping[str, str], base: Context) -> Scope:
    """A scope, not yet entered, for `state`. It adds the `received` span and baggage to `base`."""
    members = baggage.parse(received.get("baggage", ""))
    return Scope(state, state.into(remote_parent(received, members, base)))
