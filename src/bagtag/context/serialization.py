"""The form in which a context is kept outside the process, to be read back days later."""

from collections.abc import Mapping
from typing import Any

from bagtag.context.masking import without_secrets
from bagtag.context.model import MARKS, UNSET, RequestContext, origins_of, restore
from bagtag.context.origins import from_marks, to_marks

VERSION = 1


def dump(context: RequestContext) -> dict[str, Any]:
    """JSON values for the fields that are set, without the call id or any secret."""
    fields = {
        **context.__dict__,
        "created_at": context.created_at and context.created_at.isoformat(),
        "tags": list(context.tags),
        "metadata": without_secrets(context.metadata),
        "call_id": None,
        MARKS: to_marks(origins_of(context)),
    }
    return {"v": VERSION} | {name: value for name, value in fields.items() if value}


def load(saved: Any) -> RequestContext:
    """Raises `ValueError` if `saved` is damaged, or is of a version that this release does not know."""
    if not isinstance(saved, Mapping) or saved.get("v") != VERSION:
        raise ValueError(f"not a saved request context of version {VERSION}")
    fields = {name: saved[name] for name in UNSET if name in saved and name != "call_id"}
    return restore(fields, from_marks(saved.get(MARKS)))
