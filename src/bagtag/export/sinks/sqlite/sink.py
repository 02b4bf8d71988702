"""The local store as a destination for spans."""

from opentelemetry.sdk.trace import ReadableSpan

from bagtag.export.errors import ExportError
from bagtag.export.sink import Hooks, ProviderInfo, Sink
from bagtag.export.sinks.sqlite.schema import check_writable
from bagtag.export.sinks.sqlite.writer import LocalExporter
from bagtag.export.sizes import with_size
from bagtag.settings import Settings


class LocalSink(Sink):
    def __init__(self, settings: Settings) -> None:
        super().__init__("local", str(settings.local_store.path), settings.export.batching)
        self.count.terse = True
        self._was_chosen = settings.local_store.was_chosen
        self._exporter = LocalExporter(settings.local_store.path)
        self._queue = self.new_queue(self._send)

    def hooks(self, provider: ProviderInfo) -> Hooks | None:
        goes_elsewhere = provider.has_exporter or provider.sinks or provider.has_langfuse_sdk
        if not self._was_chosen and (goes_elsewhere or not provider.made_by_bagtag):
            return None
        return Hooks(on_end=lambda span: self._queue.add_lazily(span, with_size))

    def check(self) -> None:
        check_writable(self._exporter.path)

    def release(self) -> None:
        self._exporter.shutdown()

    def _send(self, spans: list[ReadableSpan]) -> None:
        if left_out := len(spans) - self._exporter.store(spans):
            raise ExportError("some spans hold values that cannot be stored", rejected=left_out)
