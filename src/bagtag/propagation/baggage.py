"""Reads and writes the W3C `baggage` header: https://www.w3.org/TR/baggage/

OpenTelemetry's own codec drops properties and long members, and writes a space as `+`. A service
must pass other people's members on as they came, so bagtag has this one.
"""

import re
from bisect import bisect_right
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Self
from urllib.parse import quote, unquote, unquote_to_bytes

from opentelemetry.context import Context
from pydantic_core import from_json, to_json

from bagtag import names
from bagtag.compat.otel_context import BAGGAGE_KEY
from bagtag.context import values
from bagtag.context.masking import without_secrets
from bagtag.context.model import UNSET, RequestContext, construct_unvalidated, now
from bagtag.context.origins import Origin
from bagtag.context.provenance import outgoing
from bagtag.guard import warn_once

# Every platform must pass on a header within these two limits.
MAX_BYTES = 8192
MAX_MEMBERS = 64
# The grammar's limit. Only other people's members may take a header this far.
MAX_FOREIGN_MEMBERS = 180
# OpenTelemetry's propagators drop a longer member, so bagtag writes none of its own.
MAX_OWN_MEMBER_BYTES = 4096
# gunicorn, aiohttp and nginx refuse a header line, name included, of about 8,192 bytes.
MAX_WRITTEN_BYTES = 8160

_FIELD_OF = {name: field for field, name in names.ID_FIELDS.items()}
_ESSENTIAL = frozenset((*_FIELD_OF, names.METADATA_PREFIX + "tenant"))

_TOKEN_PUNCTUATION = "!#$%&'*+^`|"
_is_token = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII).fullmatch
_is_well_formed = re.compile(r"[\t -~]*").fullmatch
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
    """The well-formed members within the limits, decoded.

    Of two with one name the last gives the value, and both are passed on.
    """
    if len(header) > MAX_BYTES:
        header = header[: MAX_BYTES + 1].rpartition(",")[0]
    members: dict[str, str] = {}
    for entry in filter(_is_well_formed, header.split(",", MAX_FOREIGN_MEMBERS)[:MAX_FOREIGN_MEMBERS]):
        written_name, equals, rest = entry.partition("=")
        name, is_ours = _read_name(written_name)
        if name is None or not equals:
            continue
        value = rest.partition(";")[0].strip()
        if "%" in value:
            value = unquote_to_bytes(value).decode(errors="replace")
        if is_ours:
            members[name] = value
            continue
        written = entry.strip().replace("\t", " ")
        if isinstance(earlier := members.get(name), Member):
            written = f"{earlier.written},{written}"
        members[name] = Member.of(value, written)
    return members


@lru_cache(maxsize=256)
def _read_name(written: str) -> tuple[str | None, bool]:
    """The name, or `None` if it is not one, and whether it is part of a request context."""
    name = written.strip()
    if not _is_token(name):
        return None, False
    if names.is_context_name(name):
        return unquote(name), True
    return name, False


def write(members: Mapping[str, object]) -> str:
    """The header. Room goes to ids and the tenant, then other people's members, tags and other metadata."""
    essential, theirs, optional = [], [], []
    for name, value in members.items():
        if name in _ESSENTIAL:
            essential.append(f"{name}={_quote(value)}")
        elif names.is_context_name(name):
            optional.append(f"{_quote(name)}={_quote(value)}")
        elif isinstance(value, Member):
            theirs += value.written.split(",")
        else:
            theirs.append(f"{quote(name, _TOKEN_PUNCTUATION)}={_quote(value)}")

    entries = essential + theirs + optional
    header = ",".join(entries)
    if len(header) <= MAX_OWN_MEMBER_BYTES and len(entries) <= MAX_MEMBERS:
        return header

    # A request id alone is not worth cutting a header that the specification says must go on whole.
    only_the_id = len(essential) == (names.REQUEST_ID in members) and not optional
    if only_the_id and len(header) > MAX_WRITTEN_BYTES and len(theirs) <= MAX_FOREIGN_MEMBERS:
        theirs_alone = ",".join(theirs)
        if len(theirs_alone) <= MAX_BYTES:
            return theirs_alone

    limited = _LimitedHeader()
    for entry in essential:
        limited.add(entry, MAX_MEMBERS, MAX_OWN_MEMBER_BYTES)
    for entry in theirs:
        limited.add(entry, MAX_FOREIGN_MEMBERS, MAX_BYTES)
    for entry in optional:
        added = limited.add(entry, MAX_MEMBERS, MAX_OWN_MEMBER_BYTES)
        if not added and entry.startswith(f"{names.TAGS}="):
            limited.add_first_tags(_tags_of(str(members[names.TAGS])))
    return ",".join(limited.entries)


class _LimitedHeader:
    """Takes entries for as long as they fit."""

    def __init__(self) -> None:
        self.entries: list[str] = []
        self._room = MAX_WRITTEN_BYTES

    def add(self, entry: str, max_members: int, max_bytes: int) -> bool:
        if len(self.entries) >= max_members or len(entry) > min(self._room, max_bytes):
            name = entry.partition("=")[0]
            warn_once("The baggage header is full, so bagtag does not send all of %.80r", name)
            return False
        self.entries.append(entry)
        self._room -= len(entry) + 1
        return True

    def add_first_tags(self, tags: tuple[str, ...]) -> None:
        def entry(count: int) -> str:
            return f"{names.TAGS}={_quote(to_json(tags[:count]).decode())}"

        room = min(self._room, MAX_OWN_MEMBER_BYTES)
        if count := bisect_right(range(1, len(tags) + 1), room, key=lambda count: len(entry(count))):
            self.add(entry(count), MAX_MEMBERS, MAX_OWN_MEMBER_BYTES)


def _quote(value: object) -> str:
    text = str(value)
    if len(text) > MAX_BYTES:
        return text  # It will be left out, however it is spelled.
    return quote(text, safe="", errors="replace")


def members_of(context: RequestContext) -> dict[str, str]:
    """The context by attribute name, less what must not leave this process."""
    fields = outgoing(context).__dict__
    members = {name: fields[field] for field, name in names.ID_FIELDS.items() if fields[field] is not None}
    if fields["tags"]:
        members[names.TAGS] = to_json(fields["tags"]).decode()
    for key, value in without_secrets(fields["metadata"]).items():
        # Text goes as it is, for other readers, unless it could be taken for another JSON value.
        if type(value) is str and _is_not_json(value):
            members[names.METADATA_PREFIX + key] = value
        else:
            members[names.METADATA_PREFIX + key] = to_json(value).decode()
    return members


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
        fields["metadata"] = values.Metadata(metadata)
    return construct_unvalidated(fields, {"session_id": Origin.CALLER} if fields["session_id"] else {})


def request_id_in(members: Mapping[str, object]) -> str | None:
    request_id = values.usable_id(members.get(names.REQUEST_ID))
    if request_id and request_id.isprintable():
        return request_id
    return None


def foreign(members: Mapping[str, Any]) -> dict[str, Any]:
    """The members that are not part of a request context."""
    return {name: value for name, value in members.items() if not names.is_context_name(name)}


def _value_of(text: str) -> Any:
    if _is_not_json(text):
        return text
    try:
        value = from_json(text, allow_inf_nan=False)
        # JSON can hold what metadata cannot: 1e999 is read as infinity, and nesting has a limit.
        return values.clean_metadata({"value": value}, limited=False)["value"]
    except ValueError:
        return text


@lru_cache(maxsize=256)
def _tags_of(text: str) -> tuple[str, ...]:
    tags = _value_of(text)
    if not isinstance(tags, list):
        tags = text.split(",")
    usable = filter(None, map(values.usable_id, tags))
    return tuple(dict.fromkeys(usable))[: values.MAX_TAGS]


def baggage_in(context: Context) -> dict[str, Any]:
    """The ordinary baggage of an OpenTelemetry context. Do not change the dict."""
    return context.get(BAGGAGE_KEY) or {}  # type: ignore[return-value]
