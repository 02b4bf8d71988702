"""The sink for the `OTEL_EXPORTER_OTLP_*` variables, when they point at Langfuse."""

from time import monotonic

from bagtag.export.sink import Hooks, ProviderInfo
from bagtag.export.sinks.langfuse.mapper import Mapper
from bagtag.export.sinks.langfuse.outlets import OtlpOutlet
from bagtag.export.sinks.otlp.sink import OtlpSink
from bagtag.settings import Settings
from bagtag.settings.langfuse import project_of_exporter
from bagtag.settings.otlp import OtlpSettings

_FLUSH_SECONDS = 10


class MappedOtlpSink(OtlpSink):
    def __init__(self, otlp: OtlpSettings, settings: Settings) -> None:
        super().__init__(otlp, settings.export.batching, Mapper(settings.langfuse).for_exporter)
        project = project_of_exporter(otlp.url, dict(otlp.headers))
        self.outlet = OtlpOutlet(project, self._add, self._flush_now)

    def hooks(self, provider: ProviderInfo) -> Hooks | None:
        if super().hooks(provider) is None:
            return None
        return Hooks(on_end=self.outlet.on_end)

    def _flush_now(self) -> None:
        self.flush(monotonic(), reports=False).wait(monotonic() + _FLUSH_SECONDS)
