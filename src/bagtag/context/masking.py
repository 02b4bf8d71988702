"""Keeps secrets in metadata from leaving the process."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

MASK = "[masked]"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(
    r"(?:^|_)(?:(?:db|user|client|access|refresh|auth|api|id)?(?:passwords?|passwd|pwd|passphrase|secrets?|token)"
    r"|(?:api|access|secret|private|signing|encryption)_?keys?"
    r"|authorization|credentials?|cookies?|jwt|bearer)$"
)


@lru_cache(maxsize=1024)
def is_secret(key: str) -> bool:
    """Whether the key's last word names a secret: `apiKey` and `db.password` do, `max_tokens` does not."""
    return _SECRET.search("_".join(_WORDS.findall(key)).lower()) is not None


def masked(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata with each secret, at any depth, replaced by `MASK`."""
    return {key: MASK if is_secret(key) else _within(value, True) for key, value in metadata.items()}


def without_secrets(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata with each secret, at any depth, left out."""
    return {key: _within(value, False) for key, value in metadata.items() if not is_secret(key)}


def _within(value: Any, mask: bool) -> Any:
    if isinstance(value, dict):
        return masked(value) if mask else without_secrets(value)
    if isinstance(value, list):
        return [_within(item, mask) for item in value]
    return value
