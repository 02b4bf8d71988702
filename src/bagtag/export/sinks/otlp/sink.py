"""The sink for the `OTEL_EXPORTER_OTLP_*` variables."""

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, Protocol

from opentelemetry.sdk.trace import ReadableSpan

from bagtag.export.batch import MAX_BATCH_BYTES
from bagtag.export.sink import Hooks, ProviderInfo, Sink
from bagtag.export.sinks.otlp.encoding import EncodedSpan, Encoder, request_of
from bagtag.settings import SettingError
from bagtag.settings.export import Batching
from bagtag.settings.otlp import OtlpSettings

_MAX_HTTP_SPAN_BYTES = 16_000_000  # The Collector takes 20 MiB over HTTP.


class Transport(Protocol):
    """Carries requests to the receiver. `send` and `check` raise `ExportError`."""

    def send(self, body: bytes) -> None: ...

    def check(self) -> str | None: ...

    def close(self) -> None: ...

    def after_fork(self) -> None: ...


class OtlpSink(Sink):
    """Sends every span, after `prepare`, unless the provider already exports for itself."""

    def __init__(
        self,
        settings: OtlpSettings,
        batching: Batching,
        prepare: Callable[[ReadableSpan], ReadableSpan] | None = None,
    ) -> None:
        super().__init__("otlp", settings.address, batching)
        self._settings = settings
        self._prepare = prepare
        self._credentials = _provided_credentials(settings.credential_provider)
        takes_large_spans = settings.protocol == "http" and prepare is None
        self._encoder = Encoder(_MAX_HTTP_SPAN_BYTES if takes_large_spans else MAX_BATCH_BYTES)
        self._queue = self.new_queue(self._send)
        self._transport: Transport | None = None

    def hooks(self, provider: ProviderInfo) -> Hooks | None:
        if provider.exports_elsewhere:
            return None
        self._loaded_transport()
        return Hooks(on_end=self._add)

    def check(self) -> str | None:
        return self._loaded_transport().check()

    def release(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def after_fork(self) -> None:
        super().after_fork()
        if self._transport is not None:
            self._transport.after_fork()

    def _loaded_transport(self) -> Transport:
        if self._transport is None:
            # Only the protocol that is used is imported: gRPC starts threads, and takes long to load.
            module = import_module(f"bagtag.export.sinks.otlp.{self._settings.protocol}_transport")
            self._transport = module.open_transport(self._settings, self._credentials)
        return self._transport

    def _add(self, span: ReadableSpan) -> None:
        self._queue.add_lazily(span, self._encode)

    def _encode(self, span: ReadableSpan) -> tuple[EncodedSpan, int]:
        if self._prepare is not None:
            span = self._prepare(span)
        encoded = self._encoder.encode(span)
        return encoded, len(encoded.data)

    def _send(self, spans: list[EncodedSpan]) -> None:
        self._loaded_transport().send(request_of(spans))


def _provided_credentials(name: str | None) -> Callable[[], Any] | None:
    """The function that makes a `requests.Session` or gRPC's credentials, as the SDK's variables name it."""
    if name is None:
        return None
    for installed in entry_points(group="opentelemetry_otlp_credential_provider", name=name):
        return installed.load()  # type: ignore[no-any-return]
    raise SettingError(f"an OTEL_PYTHON_EXPORTER_OTLP_*_CREDENTIAL_PROVIDER names {name!r}; install it")
