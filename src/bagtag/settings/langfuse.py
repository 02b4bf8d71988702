"""Langfuse's variables."""

from dataclasses import dataclass
from typing import Self

from bagtag.settings.environment import Environment
from bagtag.settings.options import Options


@dataclass(frozen=True)
class LangfuseSettings:
    enabled: bool

    @classmethod
    def read(cls, environment: Environment, options: Options) -> Self:
        return cls(enabled=environment.flag("LANGFUSE_TRACING_ENABLED", True))
