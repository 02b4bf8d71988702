"""The SDK's OTLP/gRPC exporter, with failures that name their cause."""

from typing import Any

import grpc  # type: ignore[import-untyped]
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

from bagtag.export.destination import Undelivered
from bagtag.export.otlp import Explained, partly_refused, variable

# gRPC's own pause between connections grows to two minutes, during which every call fails. And a
# forked child would otherwise be handed its parent's connection.
_OPTIONS: Any = (
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
)


def exporter(url: str) -> Explained:
    """An exporter that takes its headers, certificates and the rest from the standard variables."""
    explained = Explained()
    explained.exporter = OTLPSpanExporter(url, insecure=url.startswith("http:"), channel_options=_OPTIONS)
    stub = explained.exporter._client
    call = stub.Export

    def export(**options: Any) -> Any:
        try:
            response = call(**options)
        except grpc.RpcError as error:
            raise explained.fail(_refusal(error)) from None
        if rejected := response.partial_success.rejected_spans:
            raise explained.fail(partly_refused(rejected))
        return response

    stub.Export = export
    return explained


def _refusal(error: Any) -> Undelivered:
    code = error.code().name
    where = f"{variable('ENDPOINT')}, and set {variable('PROTOCOL')}=http/protobuf if that is an HTTP port"
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        return Undelivered(f"it refused the credentials ({code}); check {variable('HEADERS')}")
    if code == "RESOURCE_EXHAUSTED" and "larger than max" in (error.details() or ""):
        return Undelivered(f"it refused a span as too large ({code}); raise its limit", divisible=True)
    if code in ("RESOURCE_EXHAUSTED", "ABORTED"):
        return Undelivered(f"it is busy ({code}); spans wait for it", retry_in=0)
    if code == "UNAVAILABLE":
        return Undelivered(f"could not connect; check that it is running, and check {where}", retry_in=0)
    if code == "DEADLINE_EXCEEDED":
        # It may have stored the batch, so sending that again could double it.
        return Undelivered("it did not answer in time; check its load")
    return Undelivered(f"it answered {code}; check {where}")
