"""The SDK's OTLP/gRPC exporter, with failures that name their cause."""

import os
import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import grpc  # type: ignore[import-untyped]
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from bagtag.export.destination import ExportError
from bagtag.export.sinks.otlp import RaisingExporter, partly_refused, variable

# gRPC's own pause between connections grows to two minutes, during which every call fails. And a
# forked child would otherwise be handed its parent's connection.
_OPTIONS: Any = (
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
)

# A child that is forked while a thread is inside gRPC crashes, so a fork waits for this.
_inside = threading.Lock()
_calling: "_Exporter | None" = None
_FORK_WAIT_SECONDS = 1


class _Exporter(RaisingExporter):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url
        self._open()

    def _open(self) -> None:
        self.interrupted = False
        with _inside:
            self.exporter = OTLPSpanExporter(
                self._url, insecure=self._url.startswith("http:"), channel_options=_OPTIONS
            )
        stub = self.exporter._client
        stub.Export = partial(self._call, stub.Export)

    def _call(self, export: Any, **options: Any) -> None:
        global _calling
        with _inside:
            _calling = self
            try:
                rejected = export(**options).partial_success.rejected_spans
                failure = partly_refused(rejected) if rejected else None
            except grpc.RpcError as error:
                slow = ExportError("it is slow to answer; spans wait for it", retry_in=5)
                failure = slow if self.interrupted else _refusal(error)
            finally:
                _calling = None
        if failure is not None:
            raise self.fail(failure)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        if self.interrupted:
            self._open()
        return super().export(spans)

    def shutdown(self) -> None:
        with _inside:
            super().shutdown()


def exporter(url: str) -> RaisingExporter:
    """An exporter that takes its headers, certificates and the rest from the standard variables."""
    return _Exporter(url)


def _refusal(error: Any) -> ExportError:
    code = error.code().name
    where = f"{variable('ENDPOINT')} (an HTTP port needs {variable('PROTOCOL')}=http/protobuf)"
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        return ExportError(f"it refused the credentials ({code}); check {variable('HEADERS')}")
    if code == "RESOURCE_EXHAUSTED" and "larger than max" in (error.details() or ""):
        return ExportError(f"it refused a span as too large ({code}); raise its limit", divisible=True)
    if code in ("RESOURCE_EXHAUSTED", "ABORTED"):
        return ExportError(f"it is busy ({code}); spans wait for it", retry_in=0)
    if code == "UNAVAILABLE":
        return ExportError(f"could not connect; check that it is running at {where}", retry_in=0)
    if code == "DEADLINE_EXCEEDED":
        # It may have stored the batch, so sending that again could double it.
        return ExportError("it did not answer in time; check its load")
    return ExportError(f"it answered {code}; check {where}")


def _before_fork() -> None:
    while not _inside.acquire(timeout=_FORK_WAIT_SECONDS):
        if (slow := _calling) is not None:
            slow.interrupted = True
            slow.exporter._channel.close()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_inside.release, after_in_child=_inside.release)
