"""The sinks that the settings ask for."""

from importlib import import_module
from importlib.metadata import entry_points

from bagtag.export import legacy
from bagtag.export.sink import Hooks, ProviderInfo, Sink
from bagtag.export.sinks.exporter import ExporterSink
from bagtag.guard import warn_once
from bagtag.settings import SettingError, Settings
from bagtag.settings.otlp import OtlpSettings

_STANDARD_EXPORTERS = ("zipkin", "jaeger", "otlp/stdout")
"""Names that the specification has or had. Other programs may share a variable that holds one."""


def variables_of(settings: Settings) -> object:
    """All that `sinks_for` depends on. While it stays equal, the sinks that exist are kept."""
    prefixes = ("OTEL_EXPORTER_", "OTEL_TRACES_EXPORTER", "OTEL_BSP_", "LANGFUSE_", "BAGTAG_DB")
    return settings.environment.starting_with(*prefixes), settings.options.langfuse_project


def sinks_for(settings: Settings) -> list[Sink]:
    """Raises `SettingError`. Nothing is started."""
    export = settings.export
    others = _other_exporters(settings)
    otlp = export.otlp
    if export.otlp_if_none_installed is not None and not others:
        otlp = (export.otlp_if_none_installed,)
    sinks = [*(_otlp_sink(each, settings) for each in otlp), *others]
    if (langfuse_sink := legacy.langfuse_sink(settings)) is not None:
        sinks.append(langfuse_sink)
    if (local := legacy.sqlite_sink(settings, by_default=not (sinks or export.no_exporter))) is not None:
        sinks.append(local)
    return sinks


def hooks_for_others(provider: ProviderInfo, settings: Settings) -> Hooks | None:
    """What is done to spans for the sake of the application's own processors."""
    return legacy.hooks_beside_sdk(provider, settings)


def _otlp_sink(otlp: OtlpSettings, settings: Settings) -> Sink:
    # A program that uses only the local store need not load protobuf.
    module = import_module("bagtag.export.sinks.otlp.sink")
    sink: Sink = module.OtlpSink(otlp, settings.export.batching)
    return sink


def _other_exporters(settings: Settings) -> list[Sink]:
    sinks: list[Sink] = []
    for name in settings.export.other_exporters:
        installed = entry_points(group="opentelemetry_traces_exporter")
        if name in installed.names:
            sinks.append(ExporterSink(installed[name], settings.export.batching))
        elif name in _STANDARD_EXPORTERS:
            warn_once("OTEL_TRACES_EXPORTER names %r, which is not installed, so bagtag ignores it", name)
        else:
            options = ", ".join(sorted({"none", *installed.names}))
            raise SettingError(f"OTEL_TRACES_EXPORTER names {name!r}; install it or use one of: {options}")
    return sinks
