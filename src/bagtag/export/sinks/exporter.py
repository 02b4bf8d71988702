"""A sink for any of the SDK's kind of exporter, such as `OTEL_TRACES_EXPORTER=console` names."""

from collections.abc import Callable
from importlib.metadata import EntryPoint

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from bagtag.export.errors import ExportError
from bagtag.export.sink import Hooks, ProviderInfo, Sink
from bagtag.export.sizes import with_size
from bagtag.settings.export import Batching


class ExporterSink(Sink):
    def __init__(self, entry_point: EntryPoint, batching: Batching) -> None:
        super().__init__(entry_point.name, f"the {entry_point.name} exporter", batching)
        self._new_exporter: Callable[[], SpanExporter] = entry_point.load()
        self._exporter: SpanExporter | None = None
        self._inherited: list[SpanExporter | None] = []
        self._queue = self.new_queue(self._send)

    def hooks(self, provider: ProviderInfo) -> Hooks | None:
        if provider.has_exporter:
            return None
        return Hooks(on_end=lambda span: self._queue.add_lazily(span, with_size))

    def check(self) -> None:
        self._send([])

    def release(self) -> None:
        if self._exporter is not None:
            self._exporter.shutdown()

    def after_fork(self) -> None:
        super().after_fork()
        self._inherited.append(self._exporter)  # If it were freed, it might close the parent's connection.
        self._exporter = None

    def _send(self, spans: list[ReadableSpan]) -> None:
        if self._exporter is None:
            self._exporter = self._new_exporter()
        if self._exporter.export(spans) is SpanExportResult.FAILURE:
            raise ExportError(f"{type(self._exporter).__name__} reported a failure")
