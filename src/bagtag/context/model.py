"""`RequestContext`, and what it remembers about where its values came from."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import VERSION, BaseModel, ConfigDict, Field, PrivateAttr, ValidationInfo, field_validator

from bagtag.context import values

if TYPE_CHECKING:
    from opentelemetry.context import Context

    from bagtag.context.store import Store

CALL_ID_HEADER = "x-agent-foundry-call-id"


class Provenance:
    """Bits that say where a field's value came from. They follow the value through merges."""

    AGENT_INFERRED = 1
    FRAMEWORK_INFERRED = 2
    THREAD_INFERRED = 4
    THREAD_GENERATED = 8
    SESSION_FROM_CALLER = 16
    """The session came from a header or from Foundry, so it does not prove who is asking."""
    USER_FROM_FOUNDRY = 32
    """The user id must not be sent on."""
    FROM_RUN = 64
    """A run made this context, so a carrier that holds it may be a copy taken during that run."""

    INFERRED = AGENT_INFERRED | FRAMEWORK_INFERRED | THREAD_INFERRED
    OF_FIELD: ClassVar[dict[str, int]] = {
        "agent_id": AGENT_INFERRED,
        "framework": FRAMEWORK_INFERRED,
        "thread_id": THREAD_INFERRED | THREAD_GENERATED,
        "session_id": SESSION_FROM_CALLER,
        "user_id": USER_FROM_FOUNDRY,
    }


class RequestLocals:
    """What one request keeps in this process. All of its contexts share it; a pickle leaves it empty."""

    __slots__ = ("remote_parent", "stores")

    def __init__(self, remote_parent: Callable[[Context], Context] | None = None) -> None:
        self.stores: dict[object, Store] = {}
        self.remote_parent = remote_parent
        """Adds the sender's span and baggage, for a context that came in headers."""

    def __reduce__(self) -> tuple[Any, ...]:
        return RequestLocals, ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


def new_id() -> str:
    # Not `random`, which an application may seed.
    return os.urandom(16).hex()


def new_thread_id() -> str:
    """It shows that it was made up, wherever a framework stores it and hands it back."""
    return f"auto-{new_id()}"


def is_made_up(thread_id: str) -> bool:
    return len(thread_id) == 37 and thread_id.startswith("auto-")


def now() -> datetime:
    return datetime.now(UTC)


class RequestContext(BaseModel):
    """Metadata about one execution: which request it is, and for whom. The model never sees it."""

    # Before 2.14, pydantic cannot dump an instance of an unbuilt model, as LangChain does with a carrier.
    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=VERSION >= "2.14"
    )

    EMPTY: ClassVar[RequestContext]
    """The context outside any request: falsy, with every field unset."""

    request_id: str | None = None
    agent_id: str | None = None
    thread_id: str | None = None
    framework: str | None = None
    created_at: datetime | None = Field(default_factory=now)
    user_id: str | None = None
    session_id: str | None = None
    tags: tuple[str, ...] = ()
    metadata: dict[str, Any] = Field(default_factory=lambda: values.NO_METADATA)
    parent_id: str | None = None
    call_id: str | None = Field(default=None, repr=False)

    _provenance: int = PrivateAttr(0)
    _locals: RequestLocals = PrivateAttr(default_factory=RequestLocals)

    if TYPE_CHECKING:
        # What the validators accept is wider than what the fields hold.
        def __init__(
            self,
            *,
            request_id: object = None,
            agent_id: object = None,
            thread_id: object = None,
            framework: object = None,
            created_at: datetime | str | None = ...,
            user_id: object = None,
            session_id: object = None,
            tags: object = (),
            metadata: Mapping[str, Any] | None = None,
            parent_id: object = None,
            call_id: object = None,
        ) -> None: ...

    @field_validator(*values.ID_FIELDS, mode="before")
    @staticmethod
    def _clean_id(value: object) -> str | None:
        return values.clean_id(value)

    @field_validator("tags", mode="before")
    @staticmethod
    def _clean_tags(value: object, info: ValidationInfo) -> tuple[str, ...]:
        return values.clean_tags(value, limited=info.context is not _MERGED)

    @field_validator("metadata", mode="plain", json_schema_input_type=dict[str, Any])
    @staticmethod
    def _clean_metadata(value: object, info: ValidationInfo) -> dict[str, Any]:
        return values.clean_metadata(value, limited=info.context is not _MERGED)

    @field_validator("created_at")
    @staticmethod
    def _in_utc(value: datetime | None) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))

    def child(self) -> RequestContext:
        """A context for the same user and session, with a new request id and this one as its parent."""
        fields = {**self.__dict__, "request_id": new_id(), "parent_id": self.request_id, "created_at": now()}
        return construct_unvalidated(fields, provenance_of(self) & ~Provenance.FROM_RUN, RequestLocals())

    @property
    def store(self) -> Store:
        """Scratch space shared within this user's session, or else private to this request."""
        from bagtag.context.store import store_of

        return store_of(self)

    def platform_headers(self) -> dict[str, str]:
        """The headers that Azure AI Foundry wants back: the call id, and never the user id."""
        return {CALL_ID_HEADER: self.call_id} if self.call_id else {}

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy in which `update` is validated, and counts as set by the caller."""
        if not update:
            return super().model_copy(deep=deep)
        checked = RequestContext(**update).__dict__
        changed = {name: checked[name] for name in update if checked[name] != self.__dict__[name]}
        copy = super().model_copy(update=changed, deep=deep)
        copy._provenance &= ~(Provenance.FROM_RUN | sum(Provenance.OF_FIELD.get(name, 0) for name in changed))
        if changed.keys() & {"request_id", "user_id"}:
            copy._locals = RequestLocals(self._locals.remote_parent)
        return copy

    def __bool__(self) -> bool:
        return any(self.__dict__.values())

    def __eq__(self, other: object) -> bool:
        return self.__dict__ == other.__dict__ if isinstance(other, RequestContext) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.request_id, self.user_id, self.session_id, self.created_at))


_MERGED = object()
_set = object.__setattr__

UNSET: dict[str, Any] = dict.fromkeys(RequestContext.model_fields) | {
    "tags": (),
    "metadata": values.NO_METADATA,
}
"""Every field, with no value."""
_ALL_FIELDS = set(UNSET)


def construct_unvalidated(
    fields: dict[str, Any], provenance: int = 0, request_locals: RequestLocals | None = None
) -> RequestContext:
    """A context from all of its fields, which are already clean. Several times cheaper than validation."""
    context = object.__new__(RequestContext)
    _set(context, "__dict__", fields)
    _set(context, "__pydantic_fields_set__", _ALL_FIELDS)
    _set(context, "__pydantic_extra__", None)
    _set(
        context,
        "__pydantic_private__",
        {"_provenance": provenance, "_locals": request_locals or RequestLocals()},
    )
    return context


def from_keywords(given: dict[str, Any]) -> RequestContext:
    """`RequestContext(**given)`, at a third of the cost. pydantic is left to say what is wrong."""
    fields = {**UNSET, "created_at": now()}
    try:
        for name, value in given.items():
            fields[name] = values.CLEANERS[name](value)
    except (KeyError, ValueError):
        return RequestContext(**given)
    return construct_unvalidated(fields)


def restore(fields: Mapping[str, Any], provenance: int = 0) -> RequestContext:
    """Validate a context that bagtag wrote itself. Merging may have taken it past the size limits."""
    return construct_unvalidated(RequestContext.model_validate(fields, context=_MERGED).__dict__, provenance)


def provenance_of(context: RequestContext) -> int:
    return context.__pydantic_private__["_provenance"]  # type: ignore[index,no-any-return]


def locals_of(context: RequestContext) -> RequestLocals:
    return context.__pydantic_private__["_locals"]  # type: ignore[index,no-any-return]


def tenant_of(context: RequestContext) -> str | None:
    tenant = context.metadata.get("tenant")
    return None if tenant is None else str(tenant)


EMPTY = RequestContext.EMPTY = construct_unvalidated(dict(UNSET))
