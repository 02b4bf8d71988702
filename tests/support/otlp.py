"""OTLP receivers on loopback, over HTTP and gRPC, that keep spans as plain dicts.

with receiver("grpc") as collector:
    run_python(code, **collector.env)
    assert collector.spans[0]["attributes"]["user.id"] == "u-123"
"""

import gzip
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from tests.support.processes import eventually


def _value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return _attributes(value.kvlist_value.values)
    return kind and getattr(value, kind)


def _attributes(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


def decode(request):
    """The spans of an `ExportTraceServiceRequest`. Ids are hex, and times are nanoseconds."""
    return [
        {
            "name": span.name,
            "trace_id": span.trace_id.hex(),
            "span_id": span.span_id.hex(),
            "parent_span_id": span.parent_span_id.hex() or None,
            "kind": ("unspecified", "internal", "server", "client", "producer", "consumer")[span.kind],
            "start": span.start_time_unix_nano,
            "end": span.end_time_unix_nano,
            "status": ("unset", "ok", "error")[span.status.code],
            "status_message": span.status.message,
            "attributes": _attributes(span.attributes),
            "events": [{"name": e.name, "attributes": _attributes(e.attributes)} for e in span.events],
            "links": [{"trace_id": to.trace_id.hex(), "span_id": to.span_id.hex()} for to in span.links],
            "scope": scoped.scope.name,
            "resource": _attributes(resourced.resource.attributes),
        }
        for resourced in request.resource_spans
        for scoped in resourced.scope_spans
        for span in scoped.spans
    ]


@dataclass
class Fault:
    """A reply in place of the usual one."""

    status: int | str | None
    """An HTTP status, the name of a gRPC code, or `None` to drop the HTTP connection."""
    headers: dict = field(default_factory=dict)
    """HTTP's headers, or gRPC's trailers."""
    body: bytes = b""
    stored: bool = False
    """Whether the spans are kept all the same."""


class Receiver:
    """`spans` holds what was accepted, and `requests` the path, headers and size of every attempt.

    Set `refuse` to an HTTP status or a gRPC code's name, `reject` to a number of spans to reject from
    each batch, and `limit` to the largest body to accept. Clear `answering` to make it hang.
    `fault` is a function of a request's spans, which gives a `Fault` or `None`.
    """

    protocol = None

    def __init__(self, port=0):
        self.port = port
        self.spans = []
        self.requests = []
        self.refuse = None
        self.reject = 0
        self.limit = None
        self.fault = None
        self.answering = threading.Event()
        self.answering.set()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def env(self):
        """The variables that send a process's spans here."""
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol}

    @property
    def names(self):
        return sorted(span["name"] for span in self.spans)

    def wait_for(self, count):
        eventually(lambda: len(self.spans) >= count)
        return self.spans

    def fail_with(self, *faults):
        """Answer the next requests with these faults."""
        remaining = iter(faults)
        self.fault = lambda spans: next(remaining, None)

    def fault_for(self, request):
        fault = self.fault(decode(request))
        if fault and fault.stored:
            self.accept(request)
        return fault

    def accept(self, request):
        self.spans.extend(decode(request)[self.reject :])
        partial = {"rejected_spans": self.reject} if self.reject else None
        return ExportTraceServiceResponse(partial_success=partial)


class HttpReceiver(Receiver):
    protocol = "http/protobuf"
    path = "/v1/traces"
    tls = None
    """An `ssl.SSLContext`, to be set before it starts."""

    def answer(self, path, headers, body):
        """The status, content type and body of the reply."""
        if self.refuse or not path.partition("?")[0].endswith(self.path):
            return self.refuse or 404, "text/plain", b""
        if self.limit and len(body) > self.limit:
            return 413, "text/plain", b""
        response = self.accept(ExportTraceServiceRequest.FromString(body))
        return 200, "application/x-protobuf", response.SerializeToString()

    def __enter__(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                headers = {name.lower(): value for name, value in self.headers.items()}
                body = self.rfile.read(int(headers.get("content-length", 0)))
                if headers.get("content-encoding") == "gzip":
                    body = gzip.decompress(body)
                elif headers.get("content-encoding") == "deflate":
                    body = zlib.decompress(body)
                receiver.requests.append({"path": self.path, "headers": headers, "size": len(body)})
                receiver.answering.wait()
                if receiver.fault and (
                    fault := receiver.fault_for(ExportTraceServiceRequest.FromString(body))
                ):
                    self.reply_with(fault)
                    return
                status, kind, reply = receiver.answer(self.path, headers, body)
                self.send_response(status)
                self.send_header("content-type", kind)
                self.send_header("content-length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            def reply_with(self, fault):
                if fault.status is not None:
                    self.send_response(fault.status)
                    for name, value in {**fault.headers, "content-length": len(fault.body)}.items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(fault.body)

            def log_message(self, *args):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, request, address):
                """A client that has given up is not the receiver's fault."""

        self._server = Server(("127.0.0.1", self.port), Handler)
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()


class GrpcReceiver(Receiver):
    protocol = "grpc"
    socket_file = None
    """A Unix socket to listen on as well, to be set before it starts."""

    def Export(self, request, context):
        import grpc

        size = request.ByteSize()
        self.requests.append({"path": None, "headers": dict(context.invocation_metadata()), "size": size})
        self.answering.wait()
        if self.fault and (fault := self.fault_for(request)):
            context.set_trailing_metadata(tuple(fault.headers.items()))
            context.abort(grpc.StatusCode[fault.status], fault.body.decode())
        if self.refuse:
            context.abort(grpc.StatusCode[self.refuse], "refused")
        if self.limit and size > self.limit:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "received message larger than max")
        return self.accept(request)

    def __enter__(self):
        import grpc
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

        self._pool = ThreadPoolExecutor(8)
        self._server = grpc.server(self._pool)
        service.add_TraceServiceServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        if self.socket_file:
            self._server.add_insecure_port(f"unix://{self.socket_file}")
        self._server.start()
        return self

    def __exit__(self, *error):
        self.answering.set()
        self._server.stop(None).wait()
        self._pool.shutdown()


def receiver(protocol="http/protobuf", port=0):
    """A receiver for `"grpc"` or `"http/protobuf"`, which listens during a `with` block."""
    return (GrpcReceiver if protocol == "grpc" else HttpReceiver)(port)
