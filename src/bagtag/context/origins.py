"""The words for where a context, and each value in it, came from. `provenance` says what follows."""

from collections.abc import Mapping
from enum import Enum


class Origin(Enum):
    """Where a value came from, if the application did not set it. It follows the value through merges."""

    INFERRED = "inferred"
    """A run took it from its framework. It is about that run alone."""
    GENERATED = "generated"
    """A run made it up, because nobody had given one."""
    LABEL = "label"
    """It came in a framework's configuration, which clients often write. It proves nothing."""
    CALLER = "caller"
    """The session came from a header or from Foundry, so it does not prove who is asking."""
    FOUNDRY = "foundry"
    """The user came from Azure AI Foundry, which forbids sending it on."""


Origins = Mapping[str, Origin]
"""By field name, `tags.<tag>` or `metadata.<key>`. Contexts share these, so never change one."""

NO_ORIGINS: Origins = {}

PROVISIONAL = (Origin.INFERRED, Origin.GENERATED, Origin.LABEL)
"""Such a value gives way to one that the application set, and to what a nested run knows."""

_CLAIMS = (Origin.LABEL, Origin.CALLER, Origin.FOUNDRY)

_RUN_MARKS = {
    "agent_inferred": ("agent_id", Origin.INFERRED),
    "framework_inferred": ("framework", Origin.INFERRED),
    "thread_inferred": ("thread_id", Origin.INFERRED),
    "thread_generated": ("thread_id", Origin.GENERATED),
}
_CLAIM_MARKS = {
    "session_from_caller": ("session_id", Origin.CALLER),
    "user_from_foundry": ("user_id", Origin.FOUNDRY),
}
_MARKS = _RUN_MARKS | _CLAIM_MARKS
_LABEL_MARK = "label:"


class MadeBy(Enum):
    """What made a context as a whole."""

    APPLICATION = "application"
    RUN = "run"
    """A carrier that holds such a context may be a copy, taken during somebody else's run."""
    MESSAGE = "message"
    """It was read from a message's headers, and takes nothing from its surroundings."""
    JSON = "json"
    """It was parsed from JSON in a carrier, so a caller may have written it."""


def to_marks(origins: Origins) -> list[str]:
    """The origins as words for JSON. These words are part of the saved format."""
    marks = [mark for mark, (name, origin) in _MARKS.items() if origins.get(name) is origin]
    if "thread_generated" in marks:
        marks.insert(marks.index("thread_generated"), "thread_inferred")
    return marks + [_LABEL_MARK + name for name, origin in origins.items() if origin is Origin.LABEL]


def to_claim_marks(origins: Origins) -> list[str]:
    """The marks without which a value would be taken for more than it is."""
    # LangChain dumps the carrier at every tool call, and most contexts have no claims.
    for origin in origins.values():
        if origin in _CLAIMS:
            return [mark for mark in to_marks(origins) if mark not in _RUN_MARKS]
    return []


def from_marks(marks: object) -> Origins:
    """The opposite of `to_marks`. A mark only ever lowers a value's rank, so anyone may supply them."""
    if not isinstance(marks, list | tuple):
        return NO_ORIGINS
    origins = {name: origin for mark, (name, origin) in _MARKS.items() if mark in marks}
    if "thread_inferred" not in marks:
        origins.pop("thread_id", None)
    for mark in marks:
        if isinstance(mark, str) and mark.startswith(_LABEL_MARK):
            origins[mark.removeprefix(_LABEL_MARK)] = Origin.LABEL
    return origins


def from_first_release(bits: int) -> Origins:
    """The origins in a context that the first release pickled, which has one bit for each mark."""
    return from_marks([mark for position, mark in enumerate(_MARKS) if bits >> position & 1])
