"""Where metrics are sent, if the application has no meter provider of its own."""

from dataclasses import dataclass, replace
from typing import Self

from bagtag.settings.environment import Environment, SettingError
from bagtag.settings.otlp import OtlpSettings
from bagtag.settings.provider import whole_number

VARIABLE = "OTEL_METRICS_EXPORTER"

_OTLP_PROTOCOLS = {"otlp": None, "otlp_proto_grpc": "grpc", "otlp_proto_http": "http"}
_OLDER_NAMES = {"logging": "console"}
_DEFAULT_INTERVAL = 60_000


@dataclass(frozen=True)
class MetricsSettings:
    otlp: tuple[OtlpSettings, ...] = ()
    other_exporters: tuple[str, ...] = ()
    """The names that stand for entry points, such as `console` and `prometheus`."""
    interval: int = _DEFAULT_INTERVAL
    """The milliseconds between exports."""

    @classmethod
    def read(cls, environment: Environment) -> Self:
        names = dict.fromkeys(_OLDER_NAMES.get(name, name) for name in environment.words(VARIABLE))
        if not names or "none" in names:
            return cls()
        return cls(
            otlp=tuple(
                _otlp(environment, _OTLP_PROTOCOLS[name]) for name in names if name in _OTLP_PROTOCOLS
            ),
            other_exporters=tuple(name for name in names if name not in _OTLP_PROTOCOLS),
            interval=whole_number(environment, "OTEL_METRIC_EXPORT_INTERVAL", 0) or _DEFAULT_INTERVAL,
        )

    def describe(self) -> str:
        """The destinations, in a form that is safe to print. It is empty if there are none."""
        return ", ".join([*(each.address for each in self.otlp), *self.other_exporters])


def _otlp(environment: Environment, protocol: str | None) -> OtlpSettings:
    """The variables for metrics have the same forms as those for traces, so one reader serves both."""
    variables = {
        name.replace("_METRICS_", "_TRACES_"): value
        for name, value in environment.starting_with("OTEL_EXPORTER_OTLP_").items()
        if "_TRACES_" not in name
    }
    renamed = Environment(variables)
    try:
        settings = OtlpSettings.read(renamed, protocol)
    except SettingError as error:
        raise SettingError(str(error).replace("_TRACES_", "_METRICS_")) from None
    if settings.protocol == "grpc" or renamed.text("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        return settings
    url, address = (each.replace("/v1/traces", "/v1/metrics") for each in (settings.url, settings.address))
    return replace(settings, url=url, address=address)
