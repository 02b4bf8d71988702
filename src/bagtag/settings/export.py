"""Where spans are sent, by OpenTelemetry's variables."""

from dataclasses import dataclass
from typing import Self

from bagtag.settings.environment import Environment


@dataclass(frozen=True)
class ExportSettings:
    sdk_disabled: bool

    @classmethod
    def read(cls, environment: Environment) -> Self:
        return cls(sdk_disabled=(environment.text("OTEL_SDK_DISABLED") or "").lower() == "true")
