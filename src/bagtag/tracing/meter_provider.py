"""The meter provider that bagtag makes when `OTEL_METRICS_EXPORTER` is set and the application has none.

It is never made the global one, since OpenTelemetry would then refuse the application's.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricExporter, MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

from bagtag.guard import Guard, warn_once
from bagtag.settings.metrics import VARIABLE, MetricsSettings
from bagtag.settings.otlp import OtlpSettings

_guard = Guard("starting a metrics exporter")


def make(settings: MetricsSettings, resource: Resource | None) -> MeterProvider | None:
    """`None` if no exporter could be started."""
    exporters: list[MetricExporter | MetricReader] = []
    for otlp in settings.otlp:
        with _guard, _without_header_warnings():
            exporters.append(_grpc(otlp) if otlp.protocol == "grpc" else _http(otlp))
    for name in settings.other_exporters:
        found = entry_points(group="opentelemetry_metrics_exporter", name=name)
        if not found:
            warn_once("%s names %s, which is not installed, so it gets no metrics", VARIABLE, name)
            continue
        with _guard:
            exporters.append(found[name].load()())
    if not exporters:
        return None
    readers = [_reader(exporter, settings.interval) for exporter in exporters]
    return MeterProvider(readers, resource or Resource.create(), shutdown_on_exit=False)


def _reader(exporter: MetricExporter | MetricReader, interval: int) -> MetricReader:
    if isinstance(exporter, MetricReader):
        return exporter  # Prometheus asks for the metrics when it wants them.
    return PeriodicExportingMetricReader(exporter, export_interval_millis=interval)


def _http(settings: OtlpSettings) -> MetricExporter:
    http = import_module("opentelemetry.exporter.otlp.proto.http")
    exporter: MetricExporter = import_module(f"{http.__name__}.metric_exporter").OTLPMetricExporter(
        endpoint=settings.url,
        certificate_file=settings.tls.certificate,
        client_key_file=settings.tls.client_key,
        client_certificate_file=settings.tls.client_certificate,
        headers=dict(settings.headers),
        timeout=settings.timeout,
        compression=http.Compression(settings.compression),
    )
    return exporter


def _grpc(settings: OtlpSettings) -> MetricExporter:
    """gRPC starts threads and changes how the process forks, so it is loaded only for those who use it."""
    grpc = import_module("grpc")
    files = (settings.tls.certificate, settings.tls.client_key, settings.tls.client_certificate)
    credentials = grpc.ssl_channel_credentials(*(path and Path(path).read_bytes() for path in files))
    compressions = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
    module = import_module("opentelemetry.exporter.otlp.proto.grpc.metric_exporter")
    exporter: MetricExporter = module.OTLPMetricExporter(
        endpoint=settings.url,
        insecure=settings.insecure,
        credentials=credentials,
        headers=settings.headers,
        timeout=settings.timeout,
        compression=compressions.get(settings.compression, grpc.Compression.NoCompression),
    )
    return exporter


@contextmanager
def _without_header_warnings() -> Iterator[None]:
    """The SDK reads the headers' variable again, and logs the value of any entry that it finds odd."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("opentelemetry.util.re")
    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
