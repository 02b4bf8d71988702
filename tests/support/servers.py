"""The real Collector, Jaeger and ClickHouse, on loopback, with the files of collector-config/."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory

import httpx
import pytest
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
def _running(program, config, port_names, env, options=()):
    """The first port takes OTLP over HTTP."""
    ports = {name: free_port() for name in port_names}
    first, second, *_ = ports.values()
    command = (require(program), "--config", CONFIGS / config, *options)
    with serving(*command, port=first, **ports, **env) as process:
        eventually(lambda: listening(second))
        yield Server(process, ports, first)


def collector(config, *options, **env):
    ports = ("COLLECTOR_HTTP_PORT", "COLLECTOR_GRPC_PORT", "COLLECTOR_METRICS_PORT")
    return _running("otelcol-contrib", config, ports, env, options)


@contextmanager
def jaeger():
    ports = ("JAEGER_OTLP_PORT", "JAEGER_UI_PORT", "JAEGER_GRPC_PORT")
    with _running("jaeger", "jaeger.yaml", ports, {}) as server:
        try:
            yield server
        finally:
            # It has nothing to save, and takes ten seconds to stop politely.
            server.process.kill()


@dataclass
class ClickHouse:
    url: str
    collector: Server

    def sql(self, statement):
        return httpx.post(self.url, content=statement, timeout=120).raise_for_status().text.strip()

    def post(self, spans):
        """Send SDK spans through the Collector, and wait until they are stored."""
        expected = int(self.sql("SELECT count() FROM otel_traces")) + len(spans)
        assert self.collector.post(spans) == 200
        eventually(lambda: int(self.sql("SELECT count() FROM otel_traces")) == expected)

    def clear(self):
        self.sql("TRUNCATE TABLE otel_traces")


_FOR_THE_FRONT = """
exporters:
  clickhouse:
    compress: none
    async_insert: false
    sending_queue: {batch: {flush_timeout: 10ms}}
"""


@contextmanager
def clickhouse(password=""):
    """The engine, with the table that the real exporter makes, and the Collector that fills it."""
    require("otelcol-contrib")
    if find_spec("chdb") is None:
        pytest.skip("chdb is not installed")
    port, front = free_port(), Path(__file__).with_name("clickhouse_front.py")
    env = {
        "CLICKHOUSE_URL": f"http://127.0.0.1:{port}",
        "CLICKHOUSE_PASSWORD": password,
        "CLICKHOUSE_TTL": "0s",
    }
    with TemporaryDirectory() as folder:
        (overrides := Path(folder, "overrides.yaml")).write_text(_FOR_THE_FRONT)
        with (
            serving(sys.executable, "-P", front, port, Path(folder, "data"), port=port, **env),
            collector("clickhouse.yaml", "--config", overrides, **env) as server,
        ):
            yield ClickHouse(f"http://default:{password}@127.0.0.1:{port}", server)
