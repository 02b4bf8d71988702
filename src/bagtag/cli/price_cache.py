"""Keeps the rates that commands have looked up, since loading the price list takes longer than answering."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from bagtag.analysis import prices
from bagtag.analysis.calls import PriceClass
from bagtag.analysis.prices import KnownRates, Rates

_MOST_KEPT = 5000


@contextmanager
def remembering_rates() -> Iterator[None]:
    """Within the block, rates come from the user's cache folder, and new ones are saved there."""
    path = platformdirs.user_cache_path("bagtag", appauthor=False) / "rates.json"
    edition = _edition()
    known = _load(path, edition)
    loaded = len(known)
    token = prices.known_rates.set(known)
    try:
        yield
    finally:
        prices.known_rates.reset(token)
        if len(known) > loaded:
            with suppress(OSError):
                _save(path, edition, known)


def _edition() -> str:
    """It changes when either the price list or the code that reads it is installed anew."""
    spec = find_spec("genai_prices")
    files = [prices.__file__, *([spec.origin] if spec and spec.origin else [])]
    return " ".join(f"{file} {os.stat(file).st_ctime_ns}" for file in files)


def _load(path: Path, edition: str) -> KnownRates:
    try:
        entries = json.loads(path.read_bytes())[edition]
        return {PriceClass(*key): Rates(*map(float, rates)) if rates else None for key, rates in entries}
    except (OSError, ValueError, TypeError, KeyError):
        return {}


def _save(path: Path, edition: str, known: KnownRates) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A reader that finds the file half written takes it for empty.
    path.write_text(json.dumps({edition: list(known.items())[-_MOST_KEPT:]}))
