"""The sinks that the settings ask for."""

from importlib import import_module
from importlib.metadata import entry_points
from typing import cast

from bagtag.export.sink import Sink
from bagtag.export.sinks import sqlite
from bagtag.export.sinks.exporter import ExporterSink
from bagtag.export.sinks.langfuse.sink import LangfuseSink
from bagtag.guard import warn_once
from bagtag.settings import SettingError, Settings
from bagtag.settings.langfuse import is_langfuse_url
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
    langfuse = LangfuseSink(settings, otlp_outlets=[sink.outlet for sink in sinks if hasattr(sink, "outlet")])
    has_destination = bool(sinks or export.no_exporter or langfuse.is_configured)
    sinks.append(langfuse)
    if (local := sqlite.sink_for(settings, by_default=not has_destination)) is not None:
        sinks.append(local)
    return sinks


def _otlp_sink(otlp: OtlpSettings, settings: Settings) -> Sink:
    # A program that uses only the local store need not load protobuf.
    if is_langfuse_url(otlp.url):
        return cast(Sink, import_module("bagtag.export.sinks.langfuse.otlp").MappedOtlpSink(otlp, settings))
    return cast(Sink, import_module("bagtag.export.sinks.otlp.sink").OtlpSink(otlp, settings.export.batching))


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
