"""A fluent way to write a `RequestContext`."""

from collections.abc import Iterable, Mapping
from typing import Any, Self
from uuid import UUID

from bagtag.context.model import RequestContext
from bagtag.context.values import clean_tags

Id = str | int | UUID | None


class RequestContextBuilder:
    """Collects fields for `build()`. A `with_` method replaces a value, and an `add_` method adds to one.

    Example:
        >>> context = bagtag.RequestContextBuilder().with_user_id("u-123").add_tag("beta").build()
    """

    def __init__(self) -> None:
        self._fields: dict[str, Any] = {"tags": (), "metadata": {}}

    def with_request_id(self, request_id: Id) -> Self:
        return self._with(request_id=request_id)

    def with_agent_id(self, agent_id: Id) -> Self:
        return self._with(agent_id=agent_id)

    def with_thread_id(self, thread_id: Id) -> Self:
        return self._with(thread_id=thread_id)

    def with_framework(self, framework: str | None) -> Self:
        return self._with(framework=framework)

    def with_user_id(self, user_id: Id) -> Self:
        return self._with(user_id=user_id)

    def with_session_id(self, session_id: Id) -> Self:
        return self._with(session_id=session_id)

    def with_parent_id(self, parent_id: Id) -> Self:
        return self._with(parent_id=parent_id)

    def with_tags(self, *tags: str | Iterable[str] | None) -> Self:
        """Takes tags one by one, or in a collection."""
        try:
            return self._with(tags=tuple(tag for given in tags for tag in clean_tags(given)))
        except ValueError as error:
            raise ValueError(f"tags: {error}") from None

    def add_tag(self, tag: str) -> Self:
        return self._with(tags=(*self._fields["tags"], tag))

    def with_metadata(self, metadata: Mapping[str, Any] | None = None, /, **values: Any) -> Self:
        return self._with(metadata={**(metadata or {}), **values})

    def add_metadata(self, key: str, value: Any) -> Self:
        self._fields["metadata"][key] = value
        return self

    def build(self) -> RequestContext:
        """Raises a `ValueError` that names the field if a value is invalid."""
        return RequestContext(**self._fields)

    def _with(self, **fields: Any) -> Self:
        self._fields.update(fields)
        return self
