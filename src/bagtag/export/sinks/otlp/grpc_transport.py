"""OTLP over gRPC, as the standard variables describe it."""

import os
import string
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc  # type: ignore[import-untyped]
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

from bagtag.export.errors import Advice, ExportError, Retry
from bagtag.export.sinks.otlp import replies
from bagtag.export.sinks.otlp.encoding import request_without_spans
from bagtag.settings.otlp import OtlpSettings

_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_RETRIED = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
_COMPRESSIONS = {
    "none": grpc.Compression.NoCompression,
    "gzip": grpc.Compression.Gzip,
    "deflate": grpc.Compression.Deflate,
}
_OPTIONS = (
    ("grpc.primary_user_agent", "bagtag OTel-OTLP-Exporter-Python"),
    # gRPC's own pause between connections grows to two minutes, during which every call fails.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A forked child would otherwise be handed its parent's connection.
    ("grpc.use_local_subchannel_pool", 1),
)
_FORK_WAIT_SECONDS = 1


class _ForkGate:
    """A child that is forked while a thread is inside gRPC crashes, so a fork waits for `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.caller: GrpcTransport | None = None

    def close(self) -> None:
        while not self.lock.acquire(timeout=_FORK_WAIT_SECONDS):
            if (slow := self.caller) is not None:
                slow.interrupt()


_gate = _ForkGate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_gate.close, after_in_parent=_gate.lock.release, after_in_child=_gate.lock.release
    )


class GrpcTransport:
    def __init__(self, settings: OtlpSettings, new_credentials: Callable[[], Any] | None) -> None:
        self._settings = settings
        self._new_credentials = new_credentials or self._credentials_from_files
        # gRPC's headers must be printable ASCII, or else bytes under a name that ends in `-bin`.
        self._metadata = tuple(
            (name, value.encode() if name.endswith("-bin") else quote(value, safe=string.punctuation + " "))
            for name, value in settings.headers
        )
        self._secrets = [value for _, value in settings.headers]
        self._advice = Advice(
            f"{settings.endpoint_variable} (an HTTP port needs {settings.protocol_variable}=http/protobuf)",
            credentials=f"{settings.headers_variable}, and that {settings.endpoint_variable} is their server",
        )
        self._channel: Any = None
        self._inherited: list[object] = []

    def send(self, body: bytes) -> None:
        replies.check_response(self._call(body), self._advice, self._secrets)

    def check(self) -> None:
        self.send(request_without_spans())

    def interrupt(self) -> None:
        """End the call that is under way. The next one opens a new channel."""
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def close(self) -> None:
        self.interrupt()

    def after_fork(self) -> None:
        self._inherited.append(self._channel)  # If it were freed, it would close the parent's connection.
        self._channel = None

    def _call(self, body: bytes) -> bytes:
        with _gate.lock:
            _gate.caller = self
            try:
                channel = self._channel = self._channel or self._open()
                export = channel.unary_unary(_METHOD)
                return export(body, timeout=self._settings.timeout, metadata=self._metadata)  # type: ignore[no-any-return]
            except grpc.RpcError as error:
                if self._channel is None:
                    # It waits, so that a program that forks many workers is held up by this only once.
                    problem = "it did not answer in time"
                    failure = ExportError(problem, retry=Retry.UNTIL_DELIVERED, wait=5)
                else:
                    failure = self._refusal(error)
            finally:
                _gate.caller = None
        raise failure  # gRPC's own error has been freed by now, which also had to be within the gate.

    def _open(self) -> Any:
        target, compression = self._settings.url, _COMPRESSIONS[self._settings.compression]
        if self._settings.insecure:
            return grpc.insecure_channel(target, _OPTIONS, compression)
        return grpc.secure_channel(target, self._new_credentials(), _OPTIONS, compression)

    def _credentials_from_files(self) -> Any:
        tls = self._settings.tls
        paths = (tls.certificate, tls.client_key, tls.client_certificate)
        return grpc.ssl_channel_credentials(*(path and Path(path).read_bytes() for path in paths))

    def _refusal(self, error: Any) -> ExportError:
        code, details, wait = error.code().name, error.details() or "", _retry_delay(error)
        explanation = replies.safe_to_print(details, self._secrets)
        if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
            problem = f"it refused the credentials ({code}); check {self._advice.credentials}"
            return ExportError(problem, explanation=explanation)
        if code == "RESOURCE_EXHAUSTED" and "larger than max" in details:
            problem = f"it refused a span as too large ({code}); raise its limit"
            return ExportError(problem, divisible=True, explanation=explanation)
        if code == "RESOURCE_EXHAUSTED" and wait is None:
            return ExportError(f"it has no room ({code}); check its limits", explanation=explanation)

        if code == "UNAVAILABLE" and wait is None:
            problem = f"could not connect; check that it is running at {self._advice.address}"
        elif code == "DEADLINE_EXCEEDED":
            problem = "it did not answer in time; check its load"
        elif code in _RETRIED or code == "RESOURCE_EXHAUSTED":
            problem = f"it is busy ({code}); spans wait for it"
        else:
            return ExportError(f"it answered {code}; check {self._advice.address}", explanation=explanation)
        return ExportError(problem, retry=Retry.UNTIL_DELIVERED, wait=wait or 0, explanation=explanation)


def _retry_delay(error: Any) -> float | None:
    """The seconds in the server's `RetryInfo`: inside a `Status`, as Go's servers send it, or on its own."""
    trailers = dict(error.trailing_metadata() or ())
    with suppress(DecodeError):
        info = trailers.get("google.rpc.retryinfo-bin")
        for detail in Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
            if detail.Is(RetryInfo.DESCRIPTOR):
                info = detail.value
        if info is not None:
            delay = RetryInfo.FromString(info).retry_delay
            return float(delay.seconds + delay.nanos / 1e9)
    return None


def open_transport(settings: OtlpSettings, new_credentials: Callable[[], Any] | None) -> GrpcTransport:
    return GrpcTransport(settings, new_credentials)
