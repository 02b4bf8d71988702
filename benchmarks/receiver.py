"""A loopback OTLP receiver. It runs in the main process, so no contender is charged for it."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Received(NamedTuple):
    """The requests that arrived, as they were encoded."""

    payloads: list[bytes]

    @property
    def bytes(self):
        return sum(map(len, self.payloads))

    @property
    def batch_sizes(self):
        return [len(_spans_in(payload)) for payload in self.payloads]

    @property
    def spans(self):
        """Each span's name and attributes."""
        return [
            (span.name, {pair.key: _plain(pair.value) for pair in span.attributes})
            for payload in self.payloads
            for span in _spans_in(payload)
        ]


def _spans_in(payload):
    request = ExportTraceServiceRequest.FromString(payload)
    return [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]


def _plain(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_plain(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return {pair.key: _plain(pair.value) for pair in value.kvlist_value.values}
    return kind and getattr(value, kind)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.headers.get("content-encoding") == "gzip":
            body = gzip.decompress(body)
        if self.path.endswith("/v1/traces"):
            self.server.payloads.append(body)
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


class Receiver(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.payloads = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def take(self):
        """What has arrived since the last call."""
        payloads, self.payloads = self.payloads, []
        return Received(payloads)
