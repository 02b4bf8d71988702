"""The lines of `bundles.labels`, by which a search picks the bundles that are worth reading."""

from collections.abc import Sequence
from hashlib import blake2b
from zlib import crc32

from bagtag import names
from bagtag.analysis.spans import as_text, json_object
from bagtag.export.sinks.sqlite.schema import storable

MAY_HAVE_FAILED = "\nfailed\n"
MORE_METADATA = "\nmore metadata\n"
"""Only in format 1, which had no line for each value in `bagtag.more_metadata`."""
NOTABLE = "\nnotable\n"

_LONGEST = 100
_LABELLED = frozenset(
    (
        *(names.USER_ID, names.SESSION_ID, names.AGENT_ID, names.THREAD_ID, names.TAGS, names.MORE_METADATA),
        *(names.PAUSED_USER_ID, names.FEEDBACK_USER_ID),
    )
)


def label(name: str, value: object) -> str:
    text = str(value)
    if len(text) <= 5 and text.lower() in ("true", "false"):
        text = text.lower()
    text = f"{name}={text}"
    if len(text) > _LONGEST:
        text = f"#{crc32(storable(text).encode())}"
    elif "\n" in text:
        # Otherwise a value could pass for several labels.
        text = f"#{blake2b(storable(text).encode(), digest_size=8).hexdigest()}"
    return f"\n{text}\n"


def was_in_format_1(name: str, value: str) -> bool:
    """Whether a bundle that format 1 wrote would have the same label."""
    known = name in (names.USER_ID, names.SESSION_ID, names.TAGS) or name.startswith(names.METADATA_PREFIX)
    return known and "\n" not in name + value


def is_labelled(name: str) -> bool:
    return name in _LABELLED or name.startswith(names.METADATA_PREFIX)


def add_attributes(labels: set[str], label_names: Sequence[str], values: Sequence[object]) -> None:
    for name, value in zip(label_names, values, strict=False):
        if name == names.TAGS and isinstance(value, list | tuple):
            for tag in value:
                labels.add(label(name, tag))
        elif name == names.MORE_METADATA:
            for key, item in json_object(value).items():
                labels.add(label(names.METADATA_PREFIX + key, as_text(item)))
        else:
            labels.add(label(name, value if type(value) is str else as_text(value)))


def joined(labels: set[str]) -> str:
    return storable("".join(labels))
