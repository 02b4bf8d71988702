"""Reading and writing JSON, and cutting text and JSON data to fit a number of bytes."""

from collections.abc import Callable
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

CUT = "…[cut]…"

_CUT_BYTES = len(CUT.encode())


def parsed(value: object) -> object:
    """The data in JSON text for an object or an array, or else `value` as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return from_json(value)
        except (ValueError, TypeError):
            pass
    return value


def dumps(data: object) -> bytes:
    try:
        return to_json(data, inf_nan_mode="strings", fallback=placeholder)
    except (PydanticSerializationError, UnicodeError):
        return to_json(_mended(data), inf_nan_mode="strings", fallback=placeholder)


def placeholder(value: object) -> str:
    return f"<{type(value).__name__}>"


def _mended(data: Any) -> Any:
    """Half of a surrogate pair is legal in a Python string, and cannot be encoded."""
    if isinstance(data, str):
        return data.encode(errors="replace").decode()
    if isinstance(data, list):
        return [_mended(item) for item in data]
    if isinstance(data, dict):
        return {_mended(key): _mended(item) for key, item in data.items()}
    return data


def cut_text(text: str, limit: int) -> str:
    """`text` within `limit` bytes. What is lost is the middle, since a question is often at the end."""
    start = text[: limit + 1].encode(errors="replace")
    if len(start) <= limit:
        return start.decode()
    half = (limit - _CUT_BYTES) // 2
    if half < 1:
        return start[:limit].decode(errors="ignore")
    end = text[-half:].encode(errors="replace")
    return start[:half].decode(errors="ignore") + CUT + end[-half:].decode(errors="ignore")


def shortened(data: Any, cap: int) -> Any:
    """`data` with each string cut to about `cap` characters, and each list and dict in proportion."""
    if isinstance(data, str):
        if len(data) <= cap + len(CUT):
            return data
        half = cap // 2
        return data[:half] + CUT + data[len(data) - half :]
    if isinstance(data, list):
        return [shortened(item, cap) for item in both_ends(data, cap // 8, CUT)]
    if isinstance(data, dict):
        pairs = both_ends(list(data.items()), cap // 4, (CUT, None))
        return {shortened(key, cap): shortened(item, cap) for key, item in pairs}
    return data


def both_ends(items: list[Any], most: int, gap: object) -> list[Any]:
    """The first and last of `items`, `most` in all, with `gap` in place of the rest."""
    if len(items) <= most:
        return items
    return [*items[: most - most // 2], gap, *items[len(items) - most // 2 :]]


def fit(build: Callable[[int], object], limit: int, least: int = 0) -> str | None:
    """The JSON of `build(cap)` for about the largest cap that fits, or `None` if even `least` does not."""
    best = dumps(build(least))
    if len(best) > limit:
        return None
    fits, too_large = least, limit + 1
    while too_large - fits > 1 + fits // 16:
        cap = (fits + too_large) // 2
        encoded = dumps(build(cap))
        if len(encoded) <= limit:
            fits, best = cap, encoded
        else:
            too_large = cap
    return best.decode()
