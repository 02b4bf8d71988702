"""The lines of `bundles.labels`, by which a search picks the bundles that are worth reading."""

import re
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


def label(name: str, value: str) -> str:
    if len(value) in (4, 5) and value.lower() in ("true", "false"):
        value = value.lower()
    text = f"{name}={value}"
    if len(text) > _LONGEST:
        text = f"#{crc32(storable(text).encode())}"
    elif "\n" in text:
        # Otherwise a value could pass for several labels.
        text = f"#{blake2b(storable(text).encode(), digest_size=8).hexdigest()}"
    return f"\n{text}\n"


def of_trace(trace_id: str) -> str:
    return f"\ntrace={trace_id}\n"


def trace_ids_in(labels: str) -> list[str]:
    return re.findall("\ntrace=(.*)\n", labels)


def was_in_format_1(name: str, value: str) -> bool:
    """Whether a bundle that format 1 wrote would have the same label."""
    known = name in (names.USER_ID, names.SESSION_ID, names.TAGS) or name.startswith(names.METADATA_PREFIX)
    return known and "\n" not in name + value


def is_labelled(name: str) -> bool:
    return name in _LABELLED or name.startswith(names.METADATA_PREFIX)


def add_attributes(labels: set[str], label_names: Sequence[str], values: Sequence[object]) -> None:
    for name, value in zip(label_names, values, strict=False):
        if type(value) is str and name != names.MORE_METADATA:
            labels.add(label(name, value))
        elif name == names.TAGS and isinstance(value, list | tuple):
            for tag in value:
                labels.add(label(name, str(tag)))
        elif name == names.MORE_METADATA:
            for key, item in json_object(value).items():
                labels.add(label(names.METADATA_PREFIX + key, as_text(item)))
        else:
            labels.add(label(name, as_text(value)))


def joined(labels: set[str]) -> str:
    return storable("".join(labels))
