"""Checks that a private name of OpenTelemetry or CPython still works as bagtag expects.

A module of `compat` calls `check` when it is imported, once for each thing that it relies on, and
uses its fallback if the answer is false. `bagtag doctor` prints the results.
"""

from collections.abc import Callable
from dataclasses import dataclass

from bagtag.guard import logger


@dataclass(frozen=True)
class Check:
    subject: str
    """The private name, such as `BoundedAttributes._dict`."""
    passed: bool
    fallback: str
    """What bagtag does without it, as a sentence for `doctor`."""


results: list[Check] = []


def check(subject: str, probe: Callable[[], object], *, fallback: str) -> bool:
    """Whether `probe` returns something true without raising. It should try the real thing, and be quick."""
    try:
        passed = bool(probe())
    except Exception:
        logger.debug("The check of %s raised:", subject, exc_info=True)
        passed = False
    results.append(Check(subject, passed, fallback))
    return passed
