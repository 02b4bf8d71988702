"""The rules that make one context out of several."""

from collections.abc import Mapping
from typing import Any

from bagtag.context.model import (
    EMPTY,
    UNSET,
    RequestContext,
    RequestLocals,
    construct_unvalidated,
    is_made_up,
    locals_of,
    new_id,
    new_thread_id,
    now,
    origins_of,
    tenant_of,
)
from bagtag.context.origins import PROVISIONAL, MadeBy, Origin
from bagtag.context.provenance import is_from_run, without_labels
from bagtag.context.values import Metadata

_FIRST_WINS = tuple(name for name in UNSET if name not in ("tags", "metadata", "parent_id"))
_ABOUT_THE_RUN = ("agent_id", "framework", "thread_id")


def merge(
    given: RequestContext | None,
    enclosing: RequestContext | None = None,
    paused: RequestContext | None = None,
    *,
    known: Mapping[str, str | None] | None = None,
    paused_id: str | None = None,
) -> RequestContext:
    """The context of a new scope or run. Each field comes from the first source that has it.

    Args:
        given: What was passed to `request()`, or put in a carrier.
        enclosing: The context of the scope around the new one.
        paused: The paused run's context, if this run may inherit it.
        known: What the framework knows. It is passed for runs only.
        paused_id: The paused run's request id, whether or not its context is inherited.
    """
    draft = None
    for source in (given, enclosing, paused):
        if source is None:
            continue
        if draft is None:
            draft = _Draft(source, keeps_stores=source is not paused)
        else:
            draft.inherit(source, shares_stores=source is not paused)
    draft = draft or _Draft(EMPTY, keeps_stores=False)
    if known is not None:
        draft.infer(known)

    fields = draft.fields
    request_id = fields["request_id"] = fields["request_id"] or new_id()
    fields["created_at"] = fields["created_at"] or now()
    if given is not None and given.parent_id and not is_from_run(given):
        fields["parent_id"] = given.parent_id
    elif paused_id not in (None, request_id):
        fields["parent_id"] = paused_id
    elif enclosing is not None and enclosing.request_id not in (None, request_id):
        fields["parent_id"] = fields["parent_id"] or enclosing.request_id
    made_by = MadeBy.APPLICATION if known is None else MadeBy.RUN
    return construct_unvalidated(fields, draft.origins, draft.request_locals, made_by)


class _Draft:
    """A context that is being merged, from its highest source down."""

    __slots__ = ("fields", "origins", "request_locals")

    def __init__(self, first: RequestContext, *, keeps_stores: bool) -> None:
        self.fields: dict[str, Any] = first.__dict__.copy()
        self.origins = dict(origins_of(first))
        self.request_locals: RequestLocals | None = None
        # A context with no request id, such as one in a shared carrier, may serve many requests.
        if keeps_stores and first.request_id is not None:
            self.request_locals = locals_of(first)

    def inherit(self, source: RequestContext, *, shares_stores: bool) -> None:
        """Fill the gaps from a source of lower rank, unless it has a different user or tenant."""
        fields = self.fields
        if _differ(fields["user_id"], source.user_id):
            if origins_of(source).get("user_id") is Origin.LABEL:
                source = without_labels(source)
            elif self.origins.get("user_id") is not Origin.LABEL:
                return
        tenant = fields["metadata"].get("tenant")
        if tenant is not None and _differ(str(tenant), tenant_of(source)):
            return

        self._inherit_ids(source)
        self._inherit_tags(source)
        self._inherit_metadata(source)
        if source.request_id is not None and source.request_id == fields["request_id"]:
            fields["parent_id"] = fields["parent_id"] or source.parent_id
            if shares_stores:
                self.request_locals = locals_of(source)

    def infer(self, known: Mapping[str, str | None]) -> None:
        """Fill in what the framework knows, over what an outer run inferred."""
        fields, origins = self.fields, self.origins
        for name, value in known.items():
            if value is None or value == fields[name]:
                continue
            if fields[name] is None or origins.get(name) in PROVISIONAL:
                fields[name] = value
                if name in _ABOUT_THE_RUN:
                    origins[name] = Origin.INFERRED
                else:
                    origins.pop(name, None)
        if fields["thread_id"] is None:
            fields["thread_id"] = new_thread_id()
            origins["thread_id"] = Origin.GENERATED
        elif "thread_id" in origins and is_made_up(fields["thread_id"]):
            origins["thread_id"] = Origin.GENERATED

    def _inherit_ids(self, source: RequestContext) -> None:
        fields, theirs, their_origins = self.fields, source.__dict__, origins_of(source)
        for name in _FIRST_WINS:
            if theirs[name] is not None and (fields[name] is None or self._gives_way(name, source)):
                fields[name] = theirs[name]
                if their_origins or self.origins:
                    self._set_origin(name, their_origins.get(name))

    def _inherit_tags(self, source: RequestContext) -> None:
        if not source.tags:
            return
        ours = self.fields["tags"]
        self.fields["tags"] = tuple(dict.fromkeys(source.tags + ours))
        their_origins = origins_of(source)
        if their_origins or self.origins:
            for tag in source.tags:
                name = f"tags.{tag}"
                if tag not in ours or self._gives_way(name, source):
                    self._set_origin(name, their_origins.get(name))

    def _inherit_metadata(self, source: RequestContext) -> None:
        if not source.metadata:
            return
        ours = self.fields["metadata"]
        merged = source.metadata | ours
        their_origins = origins_of(source)
        if their_origins or self.origins:
            for key, value in source.metadata.items():
                name = f"metadata.{key}"
                if key not in ours or self._gives_way(name, source):
                    merged[key] = value
                    self._set_origin(name, their_origins.get(name))
        self.fields["metadata"] = Metadata(merged)

    def _gives_way(self, name: str, source: RequestContext) -> bool:
        """What the application set outranks what a run filled in, wherever each of them stands."""
        return self.origins.get(name) in PROVISIONAL and origins_of(source).get(name) not in PROVISIONAL

    def _set_origin(self, name: str, origin: Origin | None) -> None:
        if origin is None:
            self.origins.pop(name, None)
        else:
            self.origins[name] = origin


def _differ(ours: str | None, theirs: str | None) -> bool:
    return ours is not None and theirs is not None and ours != theirs
