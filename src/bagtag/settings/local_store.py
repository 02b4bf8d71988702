"""Where the local store is."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import platformdirs

from bagtag.settings.environment import Environment


@dataclass(frozen=True)
class LocalStoreSettings:
    path: Path
    """The file that `BAGTAG_DB` names, or else one in the user's data folder."""
    was_chosen: bool
    """Whether `BAGTAG_DB` is set. Spans are then stored even if they also go somewhere else."""

    @classmethod
    def read(cls, environment: Environment) -> Self:
        if chosen := environment.text("BAGTAG_DB"):
            return cls(full_path(chosen), was_chosen=True)
        return cls(platformdirs.user_data_path("bagtag", appauthor=False) / "spans.db", was_chosen=False)


def full_path(path: str | Path) -> Path:
    """A path that still names the same file after the program has changed its folder."""
    return Path(os.path.expanduser(path)).absolute()
