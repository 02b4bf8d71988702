"""The rules that make one context out of several."""

from collections.abc import Mapping
from typing import Any

from bagtag.context.model import (
    EMPTY,
    UNSET,
    Provenance,
    RequestContext,
    construct_unvalidated,
    is_made_up,
    locals_of,
    new_id,
    new_thread_id,
    now,
    provenance_of,
    tenant_of,
)
from bagtag.context.values import Metadata

_FIRST_WINS = tuple(
    (name, Provenance.OF_FIELD.get(name, 0))
    for name in UNSET
    if name not in ("tags", "metadata", "parent_id")
)


def merge(
    given: RequestContext | None,
    enclosing: RequestContext | None = None,
    paused: RequestContext | None = None,
    *,
    known: Mapping[str, str | None] | None = None,
    paused_id: str | None = None,
) -> RequestContext:
    """The context of a new scope or run. Each field comes from the first source that has it.

    `paused` is the paused run's context if this run may inherit it, and `paused_id` its request id
    either way. `known` is what the framework knows, and is passed for runs only.
    """
    first, *others = [source for source in (given, enclosing, paused) if source is not None] or [EMPTY]
    fields, provenance = first.__dict__.copy(), provenance_of(first) & ~Provenance.FROM_RUN
    request_locals = locals_of(first) if fields["request_id"] and first is not paused else None
    tenant = tenant_of(first) if others else None
    for source in others:
        their_tenant = tenant_of(source)
        if _differ(fields["user_id"], source.user_id) or _differ(tenant, their_tenant):
            continue
        provenance, tenant = _borrow(fields, provenance, source), their_tenant if tenant is None else tenant
        if source.request_id is not None and source.request_id == fields["request_id"]:
            fields["parent_id"] = fields["parent_id"] or source.parent_id
            if source is not paused:
                request_locals = locals_of(source)

    if known is not None:
        provenance = _infer(fields, provenance, known) | Provenance.FROM_RUN
    request_id = fields["request_id"] = fields["request_id"] or new_id()
    fields["created_at"] = fields["created_at"] or now()
    if given is not None and given.parent_id and not provenance_of(given) & Provenance.FROM_RUN:
        fields["parent_id"] = given.parent_id
    elif paused_id not in (None, request_id):
        fields["parent_id"] = paused_id
    elif enclosing is not None and enclosing.request_id not in (None, request_id):
        fields["parent_id"] = fields["parent_id"] or enclosing.request_id
    return construct_unvalidated(fields, provenance, request_locals)


def _borrow(fields: dict[str, Any], provenance: int, source: RequestContext) -> int:
    """Fill in what `fields` lacks from a source of lower rank. Returns the new marks."""
    theirs, their_provenance = source.__dict__, provenance_of(source)
    for name, mark in _FIRST_WINS:
        # What the user set outranks what a run inferred, wherever each of them stands.
        if theirs[name] is not None and (
            fields[name] is None or provenance & ~their_provenance & mark & Provenance.INFERRED
        ):
            fields[name] = theirs[name]
            provenance = provenance & ~mark | their_provenance & mark
    if tags := theirs["tags"]:
        fields["tags"] = tuple(dict.fromkeys(tags + fields["tags"])) if fields["tags"] else tags
    if metadata := theirs["metadata"]:
        fields["metadata"] = Metadata(metadata | fields["metadata"]) if fields["metadata"] else metadata
    return provenance


def _differ(ours: str | None, theirs: str | None) -> bool:
    return ours is not None and theirs is not None and ours != theirs


def _infer(fields: dict[str, str | None], provenance: int, known: Mapping[str, str | None]) -> int:
    """Fill in what the framework knows, over what an outer run inferred. Returns the new marks."""
    for name, value in known.items():
        mark = Provenance.OF_FIELD.get(name, 0)
        if (
            value is not None
            and value != fields[name]
            and (fields[name] is None or provenance & mark & Provenance.INFERRED)
        ):
            fields[name] = value
            provenance = provenance & ~mark | mark & Provenance.INFERRED
    thread_id = fields["thread_id"]
    if thread_id is None:
        thread_id = fields["thread_id"] = new_thread_id()
        provenance |= Provenance.THREAD_INFERRED
    return provenance | Provenance.THREAD_GENERATED if is_made_up(thread_id) else provenance
