"""Where the local store is."""

from dataclasses import dataclass
from typing import Self

from bagtag.settings.environment import Environment


@dataclass(frozen=True)
class LocalStoreSettings:
    chosen_path: str | None

    @classmethod
    def read(cls, environment: Environment) -> Self:
        return cls(chosen_path=environment.text("BAGTAG_DB"))
