"""The form in which a context is kept outside the process, to be read back days later."""

from collections.abc import Mapping
from typing import Any

from bagtag.context.masking import without_secrets
from bagtag.context.model import UNSET, Provenance, RequestContext, provenance_of, restore

VERSION = 1

_MARKS = {
    "agent_inferred": Provenance.AGENT_INFERRED,
    "framework_inferred": Provenance.FRAMEWORK_INFERRED,
    "thread_inferred": Provenance.THREAD_INFERRED,
    "thread_generated": Provenance.THREAD_GENERATED,
    "session_from_caller": Provenance.SESSION_FROM_CALLER,
    "user_from_foundry": Provenance.USER_FROM_FOUNDRY,
}


def dump(context: RequestContext) -> dict[str, Any]:
    """JSON values for the fields that are set, without the call id or any secret."""
    fields = {
        **context.__dict__,
        "created_at": context.created_at and context.created_at.isoformat(),
        "tags": list(context.tags),
        "metadata": without_secrets(context.metadata),
        "call_id": None,
        "marks": [name for name, mark in _MARKS.items() if provenance_of(context) & mark],
    }
    return {"v": VERSION} | {name: value for name, value in fields.items() if value}


def load(saved: Any) -> RequestContext:
    """Raises `ValueError` if `saved` is damaged, or is of a version that this release does not know."""
    if not isinstance(saved, Mapping) or saved.get("v") != VERSION:
        raise ValueError(f"not a saved request context of version {VERSION}")
    provenance = saved.get("marks")
    return restore(
        {name: saved[name] for name in UNSET if name in saved and name != "call_id"},
        sum(mark for name, mark in _MARKS.items() if isinstance(provenance, list) and name in provenance),
    )
