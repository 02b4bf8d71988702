"""Where metrics are sent."""

from dataclasses import dataclass
from typing import Self

from bagtag.settings.environment import Environment


@dataclass(frozen=True)
class MetricsSettings:
    exporters: tuple[str, ...]

    @classmethod
    def read(cls, environment: Environment) -> Self:
        return cls(exporters=tuple(environment.words("OTEL_METRICS_EXPORTER")))
