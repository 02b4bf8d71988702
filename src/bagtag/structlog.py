"""A structlog processor. It needs no import of structlog, and no `setup()`."""

from collections.abc import MutableMapping
from typing import Any

from bagtag.propagation.logs import log_fields

__all__ = ["add_request_context"]


def add_request_context(
    logger: object, method_name: str, event: MutableMapping[str, Any]
) -> MutableMapping[str, Any]:
    """Add `request_id`, `user_id`, `session_id` and `trace_id`, where known and not already there."""
    for name, value in log_fields().items():
        event.setdefault(name, value)
    return event
