"""`RequestContext`, and what it remembers about where its values came from."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar, Self

from opentelemetry.context import Context
from pydantic import (
    VERSION,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from bagtag.context import values
from bagtag.context.origins import (
    NO_ORIGINS,
    MadeBy,
    Origin,
    Origins,
    from_first_release,
    from_marks,
    to_claim_marks,
)
from bagtag.context.store import Owner, RequestStores, Store

CALL_ID_HEADER = "x-agent-foundry-call-id"
CARRIER_FIELD = "request_context"
MARKS = "marks"
"""The key under which JSON says which of a context's values are only claims."""


_building = threading.RLock()
if hasattr(os, "register_at_fork"):
    # pydantic builds a model under a lock, which a fork at that moment would leave held in the child.
    os.register_at_fork(before=_building.acquire, after_in_parent=_building.release)
    os.register_at_fork(after_in_child=_building.release)


class RequestLocals(RequestStores):
    """What one request keeps in this process. All of its contexts share it; a pickle leaves it empty."""

    remote_parent: Callable[[Context], Context] | None = None
    """Adds the sender's span and baggage, for a context that came in headers."""

    def __reduce__(self) -> tuple[Any, ...]:
        return RequestLocals, ()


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
    """Metadata about one execution: which request it is, and for whom. The model never sees it.

    Ids may be strings, integers, UUIDs or enums. An invalid field raises a `ValueError` that names it.

    Example:
        >>> context = bagtag.RequestContext(user_id=123, tags="beta", metadata={"tenant": "t-1"})
    """

    # Building the model loads pydantic's plugins, which can take longer than all of `setup()`. Before
    # 2.14, pydantic cannot dump an instance of an unbuilt model, as LangChain does with a carrier.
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

    _origins: Origins = PrivateAttr(default_factory=dict)
    _made_by: MadeBy = PrivateAttr(MadeBy.APPLICATION)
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

    # With `mode="plain"`, pydantic would also call a Python function of its own at every dump.
    @field_validator("metadata", mode="wrap")
    @staticmethod
    def _clean_metadata(
        value: object, _: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> dict[str, Any]:
        return values.clean_metadata(value, limited=info.context is not _MERGED)

    @field_validator("created_at")
    @staticmethod
    def _in_utc(value: datetime | None) -> datetime | None:
        if value is None:
            return None
        if value.tzinfo is None:
            return value.replace(tzinfo=UTC)
        try:
            return value.astimezone(UTC)
        except OverflowError:
            raise ValueError("is out of range") from None

    @model_validator(mode="wrap")
    @classmethod
    def _read_marks(cls, data: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return validate(data)
        fields = {name: value for name, value in data.items() if name != MARKS}
        if info.field_name == CARRIER_FIELD or info.context is _CLAIM:
            context = validate(_valid_fields(fields))
            _private(context)["_made_by"] = MadeBy.JSON
        else:
            context = validate(fields)
        if MARKS in data:
            _private(context)["_origins"] = from_marks(data[MARKS])
        return context

    # With a return type, pydantic would publish that type in place of the model's schema.
    @model_serializer(mode="wrap")
    def _write_marks(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo):  # type: ignore[no-untyped-def]
        """A whole dump says which values are only claims, so that reading it back does not prove them."""
        fields = dump(self)
        if info.include is None and info.exclude is None and (marks := to_claim_marks(origins_of(self))):
            fields[MARKS] = marks
        return fields

    @classmethod
    def model_rebuild(cls, **options: Any) -> bool | None:
        with _building:
            return super().model_rebuild(**options)

    def child(self) -> RequestContext:
        """A context for the same user and session, with a new request id and this one as its parent."""
        fields = {**self.__dict__, "request_id": new_id(), "parent_id": self.request_id, "created_at": now()}
        return construct_unvalidated(fields, origins_of(self), made_by=_maker_of_copy(self))

    @property
    def store(self) -> Store:
        """Scratch space shared within this user's session, or else private to this request and user."""
        if not self:
            raise LookupError("There is no store outside a request; use it in a run or in bagtag.request()")
        return locals_of(self).get(self, owner_of(self), proven_session(self))

    def platform_headers(self) -> dict[str, str]:
        """The headers that Azure AI Foundry wants back: the call id, and never the user id."""
        return {CALL_ID_HEADER: self.call_id} if self.call_id else {}

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy in which `update` is validated, and counts as set by the caller."""
        if not update:
            return super().model_copy(deep=deep)
        checked = RequestContext(**update).__dict__
        copy = super().model_copy(update={name: checked[name] for name in update}, deep=deep)
        private = _private(copy)
        private["_made_by"] = _maker_of_copy(self)
        private["_origins"] = {
            name: origin
            for name, origin in origins_of(self).items()
            if _still_holds(name, self, copy, update)
        }
        if copy.request_id is None or (copy.request_id, copy.user_id) != (self.request_id, self.user_id):
            private["_locals"] = RequestLocals()
            locals_of(copy).remote_parent = locals_of(self).remote_parent
        return copy

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        private = _private(self)
        if "_provenance" in private:
            private["_origins"] = from_first_release(private.pop("_provenance"))
            private["_made_by"] = MadeBy.APPLICATION

    def __bool__(self) -> bool:
        return any(self.__dict__.values())

    def __eq__(self, other: object) -> bool:
        return self.__dict__ == other.__dict__ if isinstance(other, RequestContext) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.request_id, self.user_id, self.session_id, self.created_at))


_MERGED = object()
_CLAIM = object()
_set = object.__setattr__

UNSET: dict[str, Any] = dict.fromkeys(RequestContext.model_fields) | {
    "tags": (),
    "metadata": values.NO_METADATA,
}
"""Every field, with no value."""
_ALL_FIELDS = set(UNSET)


def construct_unvalidated(
    fields: dict[str, Any],
    origins: Origins = NO_ORIGINS,
    request_locals: RequestLocals | None = None,
    made_by: MadeBy = MadeBy.APPLICATION,
) -> RequestContext:
    """A context from all of its fields, which are already clean. Several times cheaper than validation."""
    private = {"_origins": origins, "_made_by": made_by, "_locals": request_locals or RequestLocals()}
    context = object.__new__(RequestContext)
    _set(context, "__dict__", fields)
    _set(context, "__pydantic_fields_set__", _ALL_FIELDS)
    _set(context, "__pydantic_extra__", None)
    _set(context, "__pydantic_private__", private)
    return context


def context_of(given: Mapping[str, Any]) -> RequestContext:
    """`RequestContext(**given)`, for `request()`: it need not wait for pydantic to build the model."""
    if not given.keys() <= values.CLEANERS.keys():
        return RequestContext(**given)
    fields = {**UNSET, "created_at": now()}
    for name, value in given.items():
        try:
            fields[name] = values.CLEANERS[name](value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return construct_unvalidated(fields)


def with_fields(context: RequestContext, **changes: Any) -> RequestContext:
    """`context` with values that are already clean. It keeps its origins and its request's stores."""
    fields = {**context.__dict__, **changes}
    # A context with no request id, such as `EMPTY`, may be the starting point of many requests.
    request_locals = None if context.request_id is None else locals_of(context)
    return construct_unvalidated(fields, origins_of(context), request_locals, maker_of(context))


def restore(fields: Mapping[str, Any], origins: Origins = NO_ORIGINS) -> RequestContext:
    """Validate a context that bagtag wrote itself. Merging may have taken it past the size limits."""
    return construct_unvalidated(RequestContext.model_validate(fields, context=_MERGED).__dict__, origins)


def parse_claim(fields: dict[Any, Any]) -> RequestContext:
    """The context that JSON in a carrier describes. A caller may have written it, so it never raises."""
    return RequestContext.model_validate(fields, context=_CLAIM)


def _valid_fields(fields: dict[Any, Any]) -> dict[str, Any]:
    known = {name: value for name, value in fields.items() if name in UNSET}
    try:
        return RequestContext(**known).__dict__
    except ValidationError as error:
        invalid = {problem["loc"][0] for problem in error.errors()}
    return RequestContext(**{name: known[name] for name in known.keys() - invalid}).__dict__


def origins_of(context: RequestContext) -> Origins:
    return context.__pydantic_private__["_origins"]  # type: ignore[index,no-any-return]


def maker_of(context: RequestContext) -> MadeBy:
    return context.__pydantic_private__["_made_by"]  # type: ignore[index,no-any-return]


def locals_of(context: RequestContext) -> RequestLocals:
    return context.__pydantic_private__["_locals"]  # type: ignore[index,no-any-return]


def tenant_of(context: RequestContext) -> str | None:
    tenant = context.metadata.get("tenant")
    return None if tenant is None else str(tenant)


def proven_user(context: RequestContext) -> str | None:
    """The user, unless that is only a label."""
    origins = origins_of(context)
    if origins and origins.get("user_id") is Origin.LABEL:
        return None
    return context.user_id


def proven_session(context: RequestContext) -> str | None:
    """The session, unless it is only a label, or an anonymous caller named it, as anyone could."""
    origin = origins_of(context).get("session_id")
    if origin is Origin.LABEL or (origin is Origin.CALLER and proven_user(context) is None):
        return None
    return context.session_id


def owner_of(context: RequestContext) -> Owner:
    """The tenant and the proven user."""
    tenant = context.metadata.get("tenant")
    is_label = origins_of(context).get("user_id") is Origin.LABEL
    return None if tenant is None else str(tenant), None if is_label else context.user_id


def _private(context: RequestContext) -> dict[str, Any]:
    return context.__pydantic_private__  # type: ignore[return-value]


def _maker_of_copy(context: RequestContext) -> MadeBy:
    """A changed copy is the application's own, though one of a message still stands by itself."""
    if maker_of(context) is MadeBy.MESSAGE:
        return MadeBy.MESSAGE
    return MadeBy.APPLICATION


def _still_holds(name: str, old: RequestContext, new: RequestContext, update: Mapping[str, Any]) -> bool:
    """Whether a value keeps its origin in a copy. Passing a claim on unchanged does not prove it."""
    field, _, key = name.partition(".")
    if field not in update:
        return True
    if field == "tags":
        return key in new.tags
    if field == "metadata":
        return key in new.metadata and new.metadata[key] == old.metadata.get(key)
    inferred = origins_of(old)[name] in (Origin.INFERRED, Origin.GENERATED)
    return not inferred and getattr(new, field) == getattr(old, field)


EMPTY = RequestContext.EMPTY = construct_unvalidated(dict(UNSET))
