"""Where spans are sent and how they are batched, by OpenTelemetry's variables."""

from typing import NamedTuple, Self

from bagtag.guard import warn_once
from bagtag.settings.environment import Environment
from bagtag.settings.otlp import OtlpSettings, parse_url, printable, variable
from bagtag.settings.provider import ProviderSettings, whole_number

__all__ = ["Batching", "ExportSettings", "parse_url", "printable"]

_OTLP_PROTOCOLS = {"otlp": None, "otlp_proto_grpc": "grpc", "otlp_proto_http": "http"}
_OLDER_NAMES = {"logging": "console"}


class Batching(NamedTuple):
    max_queue: int = 50_000
    max_batch: int = 512
    delay: float = 1.0
    """The seconds that a span may wait for its batch to fill."""

    @classmethod
    def read(cls, environment: Environment) -> Self:
        default = cls()
        max_queue = whole_number(environment, "OTEL_BSP_MAX_QUEUE_SIZE", default.max_queue, least=1)
        max_batch = whole_number(environment, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE", default.max_batch, least=1)
        milliseconds = whole_number(environment, "OTEL_BSP_SCHEDULE_DELAY", 1000)
        return cls(max_queue, min(max_batch, max_queue), milliseconds / 1000)


class ExportSettings(NamedTuple):
    sdk_disabled: bool = False
    batching: Batching = Batching()
    otlp: tuple[OtlpSettings, ...] = ()
    other_exporters: tuple[str, ...] = ()
    """The names in `OTEL_TRACES_EXPORTER` that stand for entry points, such as `console`."""
    no_exporter: bool = False
    """Whether `OTEL_TRACES_EXPORTER` is `none`."""
    otlp_if_none_installed: OtlpSettings | None = None
    """What an endpoint's variable asks for, where `OTEL_TRACES_EXPORTER` names only other exporters."""
    environment: Environment = Environment({})

    @property
    def provider(self) -> ProviderSettings:
        """Read only when bagtag makes a provider, since the application's own has other settings."""
        return ProviderSettings.read(self.environment)

    @classmethod
    def read(cls, environment: Environment) -> Self:
        return cls._destinations(environment)._replace(environment=environment)

    @classmethod
    def _destinations(cls, environment: Environment) -> Self:
        if _is_sdk_disabled(environment):
            return cls(sdk_disabled=True)
        batching = Batching.read(environment)
        names = [_OLDER_NAMES.get(name, name) for name in environment.words("OTEL_TRACES_EXPORTER")]
        if "none" in names:
            return cls(batching=batching, no_exporter=True)

        others = tuple(dict.fromkeys(name for name in names if name not in _OTLP_PROTOCOLS))
        otlp = [OtlpSettings.read(environment, _OTLP_PROTOCOLS[name]) for name in names if name not in others]
        if otlp or not environment.text(variable(environment, "ENDPOINT")):
            return cls(batching=batching, otlp=tuple(dict.fromkeys(otlp)), other_exporters=others)
        default = OtlpSettings.read(environment)
        if others:
            return cls(batching=batching, other_exporters=others, otlp_if_none_installed=default)
        return cls(batching=batching, otlp=(default,))


def _is_sdk_disabled(environment: Environment) -> bool:
    value = (environment.text("OTEL_SDK_DISABLED") or "false").lower()
    if value not in ("true", "false", "0", "no", "off"):
        warn_once(
            "OTEL_SDK_DISABLED is %r, which OpenTelemetry reads as false; set it to true or false", value
        )
    return value == "true"
