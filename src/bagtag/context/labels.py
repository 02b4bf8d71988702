"""Values from a framework's configuration, which label a run and prove nothing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import to_json

from bagtag.context import values
from bagtag.context.model import RequestContext, construct_unvalidated, locals_of, maker_of, origins_of
from bagtag.context.origins import Origin


class Labels(NamedTuple):
    """As the caller wrote them. What a context could not hold is dropped, since a run must not fail."""

    user_id: object = None
    session_id: object = None
    tags: object = ()
    metadata: Mapping[Any, Any] | None = None


def labelled(context: RequestContext, labels: Labels) -> RequestContext:
    """`context` with `labels` wherever it has no value, or only an outer run's label."""
    fields = context.__dict__.copy()
    origins = dict(origins_of(context))

    user_id = values.usable_id(labels.user_id)
    session_id = values.usable_id(labels.session_id)
    for name, value in (("user_id", user_id), ("session_id", session_id)):
        if value is not None and (fields[name] is None or origins.get(name) is Origin.LABEL):
            fields[name] = value
            origins[name] = Origin.LABEL

    tags = [tag for tag in _usable_tags(labels.tags) if tag not in context.tags]
    if tags and len(context.tags) + len(tags) <= values.MAX_TAGS:
        fields["tags"] = (*context.tags, *tags)
        origins.update((f"tags.{tag}", Origin.LABEL) for tag in tags)

    metadata = _usable_metadata(labels.metadata or {}, context)
    if metadata:
        fields["metadata"] = values.Metadata(context.metadata | metadata)
        origins.update((f"metadata.{key}", Origin.LABEL) for key in metadata)
    return construct_unvalidated(fields, origins, locals_of(context), maker_of(context))


def _usable_tags(tags: object) -> list[str]:
    given = tags if isinstance(tags, list | tuple | set | frozenset) else [tags]
    return [tag for tag in dict.fromkeys(map(values.usable_id, given)) if tag is not None]


def _usable_metadata(metadata: Mapping[Any, Any], context: RequestContext) -> dict[str, Any]:
    """The scalars that `context` has room for and has no value of its own for. Never the tenant."""
    usable: dict[str, Any] = {}
    if not metadata:
        return usable
    origins = origins_of(context)
    room = values.MAX_METADATA_BYTES - len(to_json(context.metadata))
    for key, value in metadata.items():
        if not isinstance(key, str) or key == "tenant" or not isinstance(value, str | int | float):
            continue
        if key in context.metadata and origins.get(f"metadata.{key}") is not Origin.LABEL:
            continue
        try:
            entry = values.clean_metadata({key: value})
        except ValueError:
            continue
        size = len(to_json(entry))
        if size <= room:
            usable.update(entry)
            room -= size
    return usable
