"""Reads data whose shape is not promised. What is missing or of another type reads as nothing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bagtag.tracing.records import Usage


def get(value: object, *path: str) -> Any:
    """Follow `path` through dicts and objects alike. A missing step gives `None`."""
    for name in path:
        if isinstance(value, dict):
            value = value.get(name)
        elif value is None:
            return None
        else:
            value = getattr(value, name, None)
    return value


def fields_of(value: object) -> Mapping[str, Any]:
    """A dict, or an object's attributes, for code that runs on every call and reads several."""
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def items(value: object, *path: str) -> Sequence[Any]:
    """The list at `path`. An iterator is not read, since the application may still need it."""
    found = get(value, *path)
    return found if isinstance(found, (list, tuple)) else ()


def text(value: object, *path: str) -> str:
    found = get(value, *path)
    return found if isinstance(found, str) else ""


def count(value: object, *path: str) -> int | None:
    found = get(value, *path)
    return found if type(found) is int else None


def total(*counts: object) -> int | None:
    """The sum of the counts that are known, or `None` if none is."""
    known = [each for each in counts if type(each) is int]
    return sum(known) if known else None


def total_usage(usages: Iterable[Usage | None]) -> Usage | None:
    known = [usage for usage in usages if usage is not None]
    if len(known) <= 1:
        return known[0] if known else None
    return Usage(*(total(*(getattr(usage, name) for usage in known)) for name in Usage.__slots__))


def error_type(reply: object) -> str | None:
    """A server that has already sent status 200 reports its failure in the body."""
    if not fields_of(reply).get("error"):
        return None
    return text(reply, "error", "code") or text(reply, "error", "type") or "server_error"


def finish_reason(word: object, *, calls_tools: bool) -> str | None:
    """Gemini, Ollama and a forced tool choice all say `stop` for a reply that calls a tool."""
    if not isinstance(word, str):
        return None
    if calls_tools and word in ("stop", "STOP"):
        return "tool_call"
    return word
