"""The real Collector and Jaeger, on loopback, with the files of collector-config/ as they are."""

from contextlib import contextmanager
from dataclasses import dataclass
from subprocess import Popen

import httpx
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from tests.support.processes import ROOT, eventually, free_port, listening, serving
from tests.support.programs import require

CONFIGS = ROOT / "collector-config"


@dataclass
class Server:
    process: Popen
    ports: dict
    """Each port, under the variable that sets it."""
    otlp_port: int
    scheme: str = "http"

    @property
    def otlp_url(self):
        return f"{self.scheme}://127.0.0.1:{self.otlp_port}"

    @property
    def ui_url(self):
        return f"http://127.0.0.1:{self.ports['JAEGER_UI_PORT']}"

    def post(self, spans, **options):
        return post(self.otlp_url + "/v1/traces", spans, **options)


def post(url, spans, *, headers=None, **options):
    """Send SDK spans as OTLP, once, and return the status."""
    body = encode_spans(spans).SerializeToString()
    headers = {"content-type": "application/x-protobuf", **(headers or {})}
    return httpx.post(url, content=body, headers=headers, timeout=120, **options).status_code


@contextmanager
def _running(program, config, port_names, env):
    """The first port takes OTLP over HTTP."""
    ports = {name: free_port() for name in port_names}
    first, second, *_ = ports.values()
    with serving(require(program), "--config", CONFIGS / config, port=first, **ports, **env) as process:
        eventually(lambda: listening(second))
        yield Server(process, ports, first)


def collector(config, **env):
    ports = ("COLLECTOR_HTTP_PORT", "COLLECTOR_GRPC_PORT", "COLLECTOR_METRICS_PORT")
    return _running("otelcol-contrib", config, ports, env)


@contextmanager
def jaeger():
    ports = ("JAEGER_OTLP_PORT", "JAEGER_UI_PORT", "JAEGER_GRPC_PORT")
    with _running("jaeger", "jaeger.yaml", ports, {}) as server:
        try:
            yield server
        finally:
            # It has nothing to save, and takes ten seconds to stop politely.
            server.process.kill()
