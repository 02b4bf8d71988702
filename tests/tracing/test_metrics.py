"""The GenAI metrics, on the application's meter provider or on bagtag's own."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as proto
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as service
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider, sampling

import bagtag
from bagtag.settings import Environment, SettingError, Settings
from bagtag.tracing import metrics
from bagtag.tracing.operations import ModelCall
from bagtag.tracing.records import ModelRequest, ModelResponse, Usage
from tests.support.processes import run_python
from tests.tracing.helpers import chat, run, tool


@pytest.fixture
def points(bagtag_spans, monkeypatch):
    """Gives the points of a provider that the application sets after `setup()`. No trace is sampled."""
    tracers = TracerProvider(sampling.ALWAYS_OFF)
    bagtag.setup(tracer_provider=tracers)
    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: provider)
    monkeypatch.setattr(trace, "get_tracer", tracers.get_tracer)

    def read():
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name.removeprefix("gen_ai."): metric.data.data_points for metric in scope.metrics}

    return read


def test_unsampled_runs_are_measured_and_no_id_is_a_label(points):
    with bagtag.request(request_id="ID", user_id="ID", session_id="ID"), run("run ID", agent_id="support"):
        with chat() as call:
            call.first_chunk()
        with suppress(KeyError), tool():
            raise KeyError
    found = points()
    assert {name: len(each) for name, each in found.items()} == {
        "client.operation.duration": 1,
        "client.operation.time_to_first_chunk": 1,
        "client.token.usage": 2,
        "execute_tool.duration": 1,
        "invoke_agent.duration": 1,
    }
    tokens = found["client.token.usage"]
    assert {point.attributes["gen_ai.token.type"]: point.sum for point in tokens} == {
        "input": 10,
        "output": 5,
    }
    assert tokens[0].explicit_bounds[-1] == 67_108_864
    assert found["execute_tool.duration"][0].attributes["error.type"] == "KeyError"
    assert "ID" not in repr([point.attributes for each in found.values() for point in each])


def test_an_adopted_span_is_measured_though_no_processor_sees_it(points):
    with run() as started, trace.get_tracer("agent_framework").start_as_current_span("chat") as theirs:
        started.own_metrics = {"gen_ai.client.operation.duration"}
        ModelCall(ModelRequest("m"), span=theirs).read_result = lambda _: ModelResponse(usage=Usage(3, 4))
    assert set(points()) == {"client.token.usage", "invoke_agent.duration"}


def test_with_no_provider_there_are_no_instruments(bagtag_spans):
    with run() as started:
        assert started.instruments is None


def test_the_variables_for_metrics_outrank_the_general_ones_and_ignore_those_for_traces():
    def read(**variables):
        prefixed = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
        return Settings(environment=Environment({"OTEL_METRICS_EXPORTER": " OTLP ", **prefixed})).metrics

    assert read(ENDPOINT="http://a:1", TRACES_ENDPOINT="http://b:1").describe() == "http://a:1/v1/metrics"
    assert read(ENDPOINT="http://a:1", METRICS_ENDPOINT="http://c:1/m?key=1").describe() == "http://c:1/m"
    with pytest.raises(SettingError, match="OTEL_EXPORTER_OTLP_METRICS_TIMEOUT"):
        read(METRICS_TIMEOUT="soon")


PROGRAM = """
import bagtag
from tests.tracing.helpers import chat, run
bagtag.setup()
with run(), chat():
    pass
"""


def run_program(port, protocol, ending=""):
    return run_python(
        PROGRAM + ending,
        OTEL_METRICS_EXPORTER="otlp",
        OTEL_TRACES_EXPORTER="none",
        OTEL_SERVICE_NAME="desk",
        OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{port}",
        OTEL_EXPORTER_OTLP_HEADERS="authorization: sk-secret",
    )


def test_the_variable_alone_sends_metrics_over_http_at_exit():
    arrived = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            arrived.append((self.path, self.headers["authorization"], body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        done = run_program(server.server_port, "http/protobuf")
        server.shutdown()
    ((path, key, body),) = arrived
    assert (path, key, done.stderr) == ("/v1/metrics", "sk-secret", "")
    assert b"gen_ai.client.token.usage" in body
    assert b"desk" in body


def test_flush_sends_metrics_over_grpc():
    arrived = []

    class Service(service.MetricsServiceServicer):
        def Export(self, request, context):
            arrived.append(request)
            return proto.ExportMetricsServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_MetricsServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    run_program(port, "grpc", "bagtag.flush(30); import posix; posix._exit(0)")
    server.stop(None)
    assert "gen_ai.invoke_agent.duration" in str(arrived)
