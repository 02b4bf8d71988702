"""An error's message with content off: the words that its programmer wrote, and none that were filled in.

Any value in a message may be a prompt, an argument or a key. The programmer's own words are string
constants of the function that executed `raise`, so they can be told apart for any library.
"""

import os
import re
from collections.abc import Iterator
from dis import opmap
from functools import lru_cache
from types import CodeType

from pydantic import ValidationError

WITHHELD = "…"

_MAX_SEARCHED = 8192
_RAISE = opmap["RAISE_VARARGS"]
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(?:\(\w+\))?[-#0+]*\d*(?:\.\d+)?[sdrafgixe]")
_WORD = re.compile(r"\w")


def without_values(error: BaseException) -> str:
    code = _code_that_raised(error)
    known = list(_constant_text(code)) if code is not None else []
    if isinstance(error, OSError) and isinstance(error.errno, int):
        known += [f"[Errno {error.errno}] ", *_system_text(error, raised_in_python=code is not None)]
    if isinstance(error, ValidationError):
        # Its text is written in Rust, so there are no constants, but the kinds of problem are fixed words.
        kinds = dict.fromkeys(problem["type"] for problem in error.errors(include_url=False))
        return f"{WITHHELD} is invalid: {', '.join(kinds)}"
    if isinstance(error, KeyError) and len(error.args) == 1 and isinstance(error.args[0], str):
        message = _keep_only(known, error.args[0])  # `str` would put it in quotes.
    else:
        message = _keep_only(known, str(error))
    status = _http_status(error)
    return message if status is None else f"status {status}: {message}"


def _code_that_raised(error: BaseException) -> CodeType | None:
    """`None` if code in C raised it: the constants of its caller are then its arguments, if anything."""
    last = error.__traceback__
    if last is None:
        return None
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    if 0 <= last.tb_lasti < len(code.co_code) and code.co_code[last.tb_lasti] == _RAISE:
        return code
    return None


@lru_cache(maxsize=256)
def _constant_text(code: CodeType) -> frozenset[str]:
    """A function's strings, and the fixed parts of those that are templates for `%` or `format`."""
    found = set()
    for constant in code.co_consts:
        if isinstance(constant, str):
            found.add(constant)
            for part in _PLACEHOLDER.split(constant):
                found.add(part.replace("%%", "%"))
    # Spaces and punctuation alone would match inside values, and show their shape.
    return frozenset(text for text in found if _WORD.search(text))


def _system_text(error: OSError, *, raised_in_python: bool) -> Iterator[str]:
    """Python code may put anything in `strerror`, so there it is kept only if it is the system's own."""
    if isinstance(error.strerror, str):
        from_the_system = error.__traceback__ is not None and not raised_in_python
        if from_the_system or (
            0 <= (error.errno or 0) < 2**16 and error.strerror == os.strerror(error.errno or 0)
        ):
            yield f"{error.strerror}: "
            yield error.strerror


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    candidates = [getattr(error, name, None) for name in ("status_code", "status", "code")]
    candidates.append(getattr(response, "status_code", None))
    if isinstance(response, dict):
        candidates.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    for status in candidates:
        if isinstance(status, int) and 100 <= status < 600:
            return int(status)
    return None


def _keep_only(known: list[str], message: str) -> str:
    """`message`, with `…` for each run of it that is not one of the `known` strings."""
    searched = message[:_MAX_SEARCHED]
    runs = sorted(run for text in known for run in _occurrences(text, searched))
    pieces = []
    position = 0
    for start, end in runs:
        if start > position:
            pieces.append(WITHHELD)
        if end > position:
            pieces.append(message[max(start, position) : end])
            position = end
    if position < len(message):
        pieces.append(WITHHELD)
    return "".join(pieces)


def _occurrences(text: str, message: str) -> Iterator[tuple[int, int]]:
    """A constant of one word, such as a dict's key, does not count in the middle of a longer word."""
    is_one_word = text.isalnum() or text.isidentifier()
    start = message.find(text)
    while start >= 0:
        end = start + len(text)
        neighbours = message[max(start - 1, 0) : start] + message[end : end + 1]
        if not (is_one_word and _WORD.search(neighbours)):
            yield start, end
        start = message.find(text, end)
