"""The context as W3C baggage: https://www.w3.org/TR/baggage/"""

import re
from bisect import bisect_right
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Self
from urllib.parse import quote, unquote, unquote_to_bytes

from opentelemetry.context import Context
from pydantic_core import from_json, to_json

from bagtag import names
from bagtag.context import values
from bagtag.context.masking import without_secrets
from bagtag.context.model import UNSET, Provenance, RequestContext, construct_unvalidated, now, provenance_of
from bagtag.context.scope import BAGGAGE_KEY
from bagtag.guard import warn_once

MAX_BYTES = 8192
MAX_MEMBER_BYTES = 4096
MAX_MEMBERS = 64
MAX_FOREIGN_MEMBERS = 180
# gunicorn, aiohttp and nginx refuse a header line, name included, of about 8,192 bytes.
MAX_WRITTEN_BYTES = 8160

_TENANT = names.METADATA_PREFIX + "tenant"
_FIELD_OF = {name: field for field, name in names.ID_FIELDS.items()}
_ESSENTIAL = frozenset((*_FIELD_OF, _TENANT))
_STAYS_HOME = Provenance.INFERRED | Provenance.USER_FROM_FOUNDRY

_TOKEN_PUNCTUATION = "!#$%&'*+^`|"
_is_token = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch
_QUOTED = [quote(bytes([byte]), "") for byte in range(256)]  # Several times quicker than `quote`.
_is_not_json = re.compile(r'(?![\s\d"\[{-]|(?:true|false|null)\s*\Z).*\S', re.DOTALL).fullmatch


class Member(str):
    """The decoded value of someone else's member, which remembers how to pass it on unchanged."""

    written: str

    @classmethod
    def of(cls, value: object, written: str) -> Self:
        member = cls(value)
        member.written = written
        return member


def parse(header: str) -> dict[str, str]:
    """The well-formed members within the limits, decoded. Of two with one name, the last counts."""
    if len(header) > MAX_BYTES:
        header = header[: MAX_BYTES + 1].rpartition(",")[0]
    members: dict[str, str] = {}
    entries = header.replace("\t", " ").split(",", MAX_FOREIGN_MEMBERS)[:MAX_FOREIGN_MEMBERS]
    for entry in entries if _is_well_formed(header) else filter(_is_well_formed, entries):
        written, equals, value = entry.partition("=")
        name, is_ours = _read_name(written)
        if equals and name:
            value = (value.partition(";")[0] if ";" in value else value).strip()
            if "%" in value:
                value = unquote_to_bytes(value).decode(errors="replace")
            members[name] = value if is_ours else Member.of(value, entry.strip())
    return members


def _is_well_formed(text: str) -> bool:
    return len(text) <= MAX_MEMBER_BYTES and text.isascii() and text.isprintable()


@lru_cache(maxsize=256)
def _read_name(written: str) -> tuple[str | None, bool]:
    """The name, or `None` if it is not one, and whether it is part of a request context."""
    name = written.strip(" ")
    if not _is_token(name):
        return None, False
    return (unquote(name), True) if names.is_context_name(name) else (name, False)


def write(members: Mapping[str, object]) -> str:
    """The header. Room goes to ids and the tenant, then other people's members, tags and other metadata."""
    essential, theirs, optional = [], [], []
    for name, value in members.items():
        if name in _ESSENTIAL:
            essential.append(f"{name}={_quote(value)}")
        elif names.is_context_name(name):
            optional.append(f"{_quote(name)}={_quote(value)}")
        elif isinstance(value, Member):
            theirs.append(value.written)
        else:
            theirs.append(f"{quote(name, _TOKEN_PUNCTUATION)}={_quote(value)}")
    entries = essential + theirs + optional
    header = ",".join(entries)
    if len(header) <= MAX_MEMBER_BYTES and len(entries) <= MAX_MEMBERS:
        return header

    kept: list[str] = []
    room = MAX_WRITTEN_BYTES
    for group, limit in ((essential + theirs, MAX_FOREIGN_MEMBERS), (optional, MAX_MEMBERS)):
        for entry in group:
            size = min(room, MAX_MEMBER_BYTES) if len(kept) < limit else 0
            if len(entry) > size:
                name = entry.partition("=")[0]
                warn_once("The baggage header is full, so bagtag does not send all of %.80r", name)
                entry = _first_tags(members[name], size) if name == names.TAGS else ""
            if entry:
                kept.append(entry)
                room -= len(entry) + 1
    return ",".join(kept)


def _quote(value: object) -> str:
    text = str(value)
    if len(text) > MAX_MEMBER_BYTES:
        return text  # It will be left out, however it is spelled.
    return (text if text.isascii() else text.encode(errors="replace").decode("latin-1")).translate(_QUOTED)


def _first_tags(written: object, size: int) -> str:
    """The member with as many of the tags as fit in `size`, if any do."""
    tags = _tags_of(str(written))

    def entry(count: int) -> str:
        return f"{names.TAGS}={_quote(to_json(tags[:count]).decode())}"

    count = bisect_right(range(1, len(tags) + 1), size, key=lambda count: len(entry(count)))
    return entry(count) if count else ""


def members_of(context: RequestContext) -> dict[str, str]:
    """The context by attribute name, less what must not leave this process."""
    fields = outgoing_fields(context)
    members = {name: fields[field] for field, name in names.ID_FIELDS.items() if fields[field] is not None}
    if context.tags:
        members[names.TAGS] = to_json(context.tags).decode()
    for key, value in without_secrets(context.metadata).items():
        # Text goes as it is, for other readers, unless it could be taken for another JSON value.
        plain = type(value) is str and _is_not_json(value)
        members[names.METADATA_PREFIX + key] = value if plain else to_json(value).decode()
    return members


def outgoing_fields(context: RequestContext) -> dict[str, Any]:
    """The fields without Foundry's user, or what a run inferred about itself. Do not change the dict."""
    hidden = provenance_of(context) & _STAYS_HOME
    if not hidden:
        return context.__dict__
    return context.__dict__ | {name: None for name, mark in Provenance.OF_FIELD.items() if mark & hidden}


def context_in(members: Mapping[str, str], request_id: str | None) -> RequestContext:
    """The rest of the context, from `members`. A value that a context could not hold counts as missing."""
    fields = {**UNSET, "created_at": now(), "request_id": request_id}
    metadata = {}
    for name, value in members.items():
        if name in _FIELD_OF:
            if name != names.REQUEST_ID:
                fields[_FIELD_OF[name]] = values.usable_id(value)
        elif name.startswith(names.METADATA_PREFIX):
            metadata[name.removeprefix(names.METADATA_PREFIX)] = _value_of(value)
        elif name == names.TAGS:
            fields["tags"] = _tags_of(value)
    if metadata:
        fields["metadata"] = values.clean_metadata(metadata, limited=False)  # 1e999 is read as infinity.
    return construct_unvalidated(fields, Provenance.SESSION_FROM_CALLER if fields["session_id"] else 0)


def request_id_in(members: Mapping[str, object]) -> str | None:
    request_id = values.usable_id(members.get(names.REQUEST_ID))
    return request_id if request_id and request_id.isprintable() else None


def baggage_in(context: Context) -> dict[str, Any]:
    """The ordinary baggage of an OpenTelemetry context. Do not change the dict."""
    return context.get(BAGGAGE_KEY) or {}  # type: ignore[return-value]


def foreign(members: Mapping[str, Any]) -> dict[str, Any]:
    """The members that are not part of a request context."""
    return {name: value for name, value in members.items() if not names.is_context_name(name)}


def _value_of(text: str) -> Any:
    try:
        return text if _is_not_json(text) else from_json(text, allow_inf_nan=False)
    except ValueError:
        return text


@lru_cache(maxsize=256)
def _tags_of(text: str) -> tuple[str, ...]:
    tags = _value_of(text)
    usable = map(values.usable_id, tags if isinstance(tags, list) else text.split(","))
    return tuple(dict.fromkeys(filter(None, usable)))[: values.MAX_TAGS]
