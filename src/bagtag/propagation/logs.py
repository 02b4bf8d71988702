"""The fields that a log line gets."""

from bagtag.context.runs import trace_id
from bagtag.context.scope import active_state

FIELDS = ("request_id", "user_id", "session_id", "trace_id")


def log_fields() -> dict[str, str]:
    """Those of `FIELDS` that are known, with control characters escaped. Empty outside a request."""
    state = active_state()
    if state is None:
        return {}
    known = state.context.__dict__
    fields = {
        name: value if value.isprintable() else repr(value)[1:-1]
        for name in FIELDS
        if (value := known.get(name)) is not None
    }
    if found := trace_id():
        fields["trace_id"] = found
    return fields
