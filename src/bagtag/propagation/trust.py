"""Which callers are believed. The hosts that may be told are in `settings.trust`."""

from opentelemetry import trace
from opentelemetry.context import Context

from bagtag import runtime
from bagtag.context.scope import active_state
from bagtag.propagation.traceparent import CallerSpan


def trusts_remote_parent(parent_context: Context | None) -> bool:
    """Whether the caller who named the span in `parent_context` may also say that it is not sampled."""
    if isinstance(trace.get_current_span(parent_context), CallerSpan):
        return True  # bagtag continues only the traces of senders that it believes.
    state = active_state()
    if state is None:
        # A server instrumentor outside the middleware, which has not seen the request yet.
        return runtime.current.settings.trust.inbound
    return not state.inbound or getattr(state.root or state, "trusted", False)
