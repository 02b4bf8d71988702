"""`Settings`, the only reader of the environment."""

from dataclasses import dataclass, field
from functools import cached_property

from bagtag.settings.clickhouse import ClickHouseSettings
from bagtag.settings.content import ContentSettings
from bagtag.settings.environment import Environment, SettingError
from bagtag.settings.export import ExportSettings
from bagtag.settings.langfuse import LangfuseSettings
from bagtag.settings.local_store import LocalStoreSettings
from bagtag.settings.metrics import MetricsSettings
from bagtag.settings.options import Options
from bagtag.settings.trust import TrustSettings

__all__ = ["Environment", "Options", "SettingError", "Settings"]


@dataclass(frozen=True)
class Settings:
    """The arguments of `setup()`, and the environment as it was when this object was made.

    Each section is parsed when it is first used, and raises `SettingError` if it cannot be. So a
    mistake in the OTLP variables does not stop `bagtag show`, which never looks at them.
    """

    options: Options = field(default_factory=Options)
    environment: Environment = field(default_factory=Environment)

    @cached_property
    def content(self) -> ContentSettings:
        return ContentSettings.read(self.environment, self.options)

    @cached_property
    def trust(self) -> TrustSettings:
        return TrustSettings.read(self.environment, self.options)

    @cached_property
    def export(self) -> ExportSettings:
        return ExportSettings.read(self.environment)

    @cached_property
    def langfuse(self) -> LangfuseSettings:
        return LangfuseSettings.read(self.environment, self.options)

    @cached_property
    def local_store(self) -> LocalStoreSettings:
        return LocalStoreSettings.read(self.environment)

    @cached_property
    def clickhouse(self) -> ClickHouseSettings:
        return ClickHouseSettings.read(self.environment)

    @cached_property
    def metrics(self) -> MetricsSettings:
        return MetricsSettings.read(self.environment)

    @cached_property
    def _disabled_entry_points(self) -> frozenset[str]:
        listed = self.environment.words("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS")
        return frozenset(name.replace("-", "_") for name in listed)

    def is_switched_off(self, integration: str) -> bool:
        """Whether `OTEL_PYTHON_DISABLED_INSTRUMENTATIONS` covers the registry's row of this name."""
        return not self._disabled_entry_points.isdisjoint(("*", f"bagtag_{integration}"))

    def check_privacy(self) -> None:
        """Raise `SettingError` now if a section that is read during requests cannot be used."""
        _ = self.content, self.trust
