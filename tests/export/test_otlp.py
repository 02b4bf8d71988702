"""The rules of the OTLP specification, against real HTTP and gRPC servers."""

import base64
import json
import logging
import random
import tempfile
import time
from email.utils import formatdate
from importlib.metadata import EntryPoint

import pytest
import requests
from google.protobuf.any_pb2 import Any
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

import bagtag
from bagtag.export import provider, retries
from bagtag.export.errors import Advice, ExportError
from bagtag.export.sinks.otlp import sink
from bagtag.export.sinks.otlp.http import HttpClient
from tests.support.otlp import Fault, receiver
from tests.support.processes import eventually

LONG = 60
PROTOBUF = {"content-type": "application/x-protobuf"}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "MAX_PAUSE_SECONDS", 0.005)


@pytest.fixture
def grpc_collector():
    with receiver("grpc") as listening:
        yield listening


def retry_info(milliseconds, *, inside_status=True):
    info = RetryInfo(retry_delay={"nanos": milliseconds * 10**6})
    if not inside_status:
        return {"google.rpc.retryinfo-bin": info.SerializeToString()}
    detail = Any()
    detail.Pack(info)
    return {"grpc-status-details-bin": Status(code=8, details=[detail]).SerializeToString()}


@pytest.mark.parametrize(
    ("status", "attempts"),
    [
        *((status, 9) for status in (429, 502, 503, 504, None)),
        *((status, retries.FEW_ATTEMPTS) for status in (408, 500)),
        *((status, 1) for status in (301, 302, 400, 401, 404, 422, 501)),
    ],
)
def test_which_http_faults_are_retried(connect, collector, status, attempts):
    collector.fail_with(*[Fault(status, {"location": "/moved/v1/traces"})] * 8)
    connect(**collector.env)()
    assert bagtag.flush(LONG) == bool(collector.spans) == (attempts == 9)
    assert len(collector.requests) == attempts


RETRIED = ["CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"]
FINAL = ["RESOURCE_EXHAUSTED", "INVALID_ARGUMENT", "INTERNAL", "UNKNOWN", "UNIMPLEMENTED"]


@pytest.mark.parametrize("code", RETRIED + FINAL)
def test_which_grpc_faults_are_retried(connect, grpc_collector, code):
    grpc_collector.fail_with(Fault(code))
    connect(**grpc_collector.env)()
    assert bagtag.flush(LONG) == bool(grpc_collector.spans) == (code in RETRIED)


@pytest.mark.parametrize("inside_status", [True, False])
def test_a_grpc_server_that_is_full_is_tried_again_when_it_says(connect, grpc_collector, inside_status):
    grpc_collector.fail_with(Fault("RESOURCE_EXHAUSTED", retry_info(300, inside_status=inside_status)))
    connect(**grpc_collector.env)()
    start = time.monotonic()
    assert bagtag.flush(LONG)
    assert time.monotonic() - start >= 0.3


def test_no_flush_cuts_short_the_pause_that_a_server_asked_for(connect, collector):
    collector.fail_with(Fault(429, {"retry-after": 50}))
    emit = connect(**collector.env)
    for _ in range(3):
        emit()
        assert not bagtag.flush(5)
    assert len(collector.requests) == 1


@pytest.mark.parametrize(
    ("value", "least", "most"),
    [
        ("7", 7, 7),
        (" 1.5", 1.5, 1.5),
        ("soon", 0, 0),
        (lambda: formatdate(time.time() + 50, usegmt=True), 9, 51),
    ],
)
def test_retry_after_is_a_number_or_a_date(collector, value, least, most):
    collector.fail_with(Fault(503, {"retry-after": value() if callable(value) else value}))
    with pytest.raises(ExportError) as caught:
        HttpClient().export(f"{collector.url}/v1/traces", {}, b"", Advice("here", "the keys"))
    assert least <= caught.value.wait <= most


def test_a_request_that_times_out_is_tried_a_few_times(connect, collector):
    collector.answering.clear()
    connect(**collector.env, OTEL_EXPORTER_OTLP_TIMEOUT="30ms")()
    assert not bagtag.flush(LONG)
    eventually(lambda: len(collector.requests) == retries.FEW_ATTEMPTS)
    assert provider.destinations()[0].failed == 1


@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect_is_followed_only_within_its_origin(connect, collector, status):
    emit = connect(**collector.env, OTEL_EXPORTER_OTLP_HEADERS="x-key=abc")
    collector.fail_with(Fault(status, {"location": "/moved/v1/traces"}))
    emit()
    assert bagtag.flush(LONG)
    assert (collector.requests[1]["path"], collector.requests[1]["headers"]["x-key"]) == (
        "/moved/v1/traces",
        "abc",
    )

    with receiver() as other:
        collector.fail_with(Fault(status, {"location": f"{other.url}/v1/traces"}))
        emit()
        assert not bagtag.flush(LONG)
    assert other.requests == []


def test_a_loop_of_redirects_ends(connect, collector):
    collector.fault = lambda spans: Fault(307, {"location": "/v1/traces"})
    connect(**collector.env)()
    assert not bagtag.flush(LONG)
    assert provider.destinations()[0].failed == 1


def test_a_batch_that_is_always_put_off_holds_up_no_other_and_is_given_up(connect, any_collector):
    busy = Fault("UNAVAILABLE" if any_collector.protocol == "grpc" else 503)
    any_collector.fault = lambda spans: busy if spans[0]["name"] == "poison" else None
    emit = connect(**any_collector.env, OTEL_BSP_SCHEDULE_DELAY=0, OTEL_BSP_MAX_EXPORT_BATCH_SIZE=1)
    emit("poison")
    (destination,) = provider.destinations()
    sent = 0
    while not destination.failed:
        emit("good")
        sent += 1
        any_collector.wait_for(sent)
    assert (destination.failed, set(any_collector.names)) == (1, {"good"})


KEY = base64.b64encode(b"pk-1234:sk-5678").decode()
SAID = f"no project for Basic {KEY} (sk-5678)\x1b[2J\nask your admin"


@pytest.mark.parametrize(
    "fault",
    [
        Fault(400, PROTOBUF, Status(message=SAID).SerializeToString()),
        Fault(403, {"content-type": "application/json"}, json.dumps({"message": SAID}).encode()),
        Fault(404, {}, SAID.encode()),
        Fault(
            200,
            PROTOBUF,
            ExportTraceServiceResponse(
                partial_success={"rejected_spans": 1, "error_message": SAID}
            ).SerializeToString(),
        ),
        Fault("INVALID_ARGUMENT", body=SAID.encode()),
    ],
    ids=lambda fault: str(fault.status),
)
def test_the_servers_explanation_is_shown_as_one_line_without_the_keys(connect, caplog, fault):
    with receiver("grpc" if isinstance(fault.status, str) else "http/protobuf") as collector:
        collector.fail_with(fault)
        connect(**collector.env, OTEL_EXPORTER_OTLP_HEADERS=f"Authorization=Basic%20{KEY}")()
        assert not bagtag.flush(LONG)
    assert len(collector.requests) == 1
    assert caplog.messages[0].endswith('It said: "no project for Basic *** (***) [2J ask your admin"')


def test_a_loss_goes_to_stderr_if_the_logger_is_disabled(connect, collector, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bagtag"), "disabled", True)
    collector.refuse = 401
    connect(**collector.env)()
    bagtag.shutdown()
    cause, total = capsys.readouterr().err.splitlines()
    assert "refused the credentials" in cause and "1 of 1 spans were lost" in total


def test_a_server_that_refuses_a_request_without_spans_passes_the_probe(connect, collector):
    collector.fault = lambda spans: None if spans else Fault(400, body=b"no spans found")
    connect(**collector.env)
    probe = provider.destinations()[0].probe(LONG)
    assert probe.ok and "no spans found" in probe.detail


@pytest.mark.parametrize("compression", ["none", "", "GZIP", '"deflate"', "zstd"])
def test_every_compression_delivers(connect, any_collector, compression):
    connect(**any_collector.env, OTEL_EXPORTER_OTLP_COMPRESSION=compression)()
    assert bagtag.flush(LONG) and any_collector.names == ["work"]


def test_headers_that_are_not_ascii_deliver(connect, any_collector):
    connect(**any_collector.env, OTEL_EXPORTER_OTLP_HEADERS="X-Team=%E6%97%A5, x-empty=")()
    assert bagtag.flush(LONG)
    assert any_collector.requests[0]["headers"]["x-team"] in ("%E6%97%A5", "日".encode().decode("latin-1"))


@pytest.mark.parametrize(
    "target", ["dns:///127.0.0.1:{port}", "unix://{file}", "unix:{file}", "127.0.0.1:{port}"]
)
def test_grpcs_own_kinds_of_target_deliver(connect, target):
    collector = receiver("grpc")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are too long for a socket's name.
        collector.socket_file = f"{folder}/otlp"
        with collector:
            connect(
                OTEL_EXPORTER_OTLP_ENDPOINT=target.format(port=collector.port, file=collector.socket_file)
            )()
            assert bagtag.flush(LONG) and collector.names == ["work"]


def test_a_user_and_password_in_the_endpoint_are_sent_as_credentials(connect, collector):
    connect(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url.replace("//", "//pk-1234:sk%2D5678@"))()
    assert bagtag.flush(LONG)
    assert collector.requests[0]["headers"]["authorization"] == f"Basic {KEY}"


@pytest.mark.parametrize(
    ("no_proxy", "proxied"), [("", True), ("127.0.0.1", False), ("a, 127.0.0.0/8", False)]
)
def test_the_proxy_variables_apply(connect, collector, no_proxy, proxied):
    with receiver() as proxy:
        connect(**collector.env, http_proxy=proxy.url, no_proxy=no_proxy, NO_PROXY=no_proxy)()
        assert bagtag.flush(LONG)
    assert (len(proxy.spans), len(collector.spans)) == (proxied, not proxied)


def test_a_credential_providers_session_signs_each_request(connect, collector, monkeypatch):
    session = requests.Session()
    session.auth = ("pk-1234", "sk-5678")
    monkeypatch.setattr(EntryPoint, "load", lambda self: lambda: session)
    monkeypatch.setattr(sink, "entry_points", lambda group, name: [EntryPoint(name, "cloud:session", group)])
    collector.fail_with(Fault(None), Fault(503))
    connect(**collector.env, OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER="cloud")()
    assert bagtag.flush(LONG)
    assert [request["headers"]["authorization"] for request in collector.requests] == [f"Basic {KEY}"] * 3


FAULTS = {
    "http/protobuf": {
        "passing": [Fault(None), Fault(None, stored=True), Fault(429), Fault(503, {"retry-after": 0.01})],
        "doubtful": [Fault(500), Fault(408), Fault(413), Fault(307, {"location": "/v1/traces"})],
        "final": [Fault(400), Fault(401), Fault(200, {"content-type": "text/html"}, b"<p>Sign in")],
    },
    "grpc": {
        "passing": [Fault("UNAVAILABLE"), Fault("DEADLINE_EXCEEDED", stored=True)],
        "doubtful": [
            Fault("RESOURCE_EXHAUSTED", retry_info(5)),
            Fault("RESOURCE_EXHAUSTED", body=b"larger than max"),
        ],
        "final": [Fault("RESOURCE_EXHAUSTED"), Fault("INTERNAL")],
    },
}


@pytest.mark.parametrize("seed", range(3))
def test_through_random_faults_every_span_is_delivered_or_reported_lost(connect, any_collector, caplog, seed):
    server, application = random.Random(seed), random.Random(seed)
    kinds = FAULTS[any_collector.protocol]
    faults = kinds["passing"] + kinds["doubtful"] + kinds["final"]
    last_fault = {}

    def fault(spans):
        chosen = server.choice(faults) if server.random() < 0.4 else None
        last_fault.update((span["name"], chosen) for span in spans)
        return chosen

    any_collector.fault = fault
    emit = connect(
        **any_collector.env,
        OTEL_BSP_SCHEDULE_DELAY=2,
        OTEL_BSP_MAX_EXPORT_BATCH_SIZE=8,
        OTEL_BSP_MAX_QUEUE_SIZE=150,
    )
    flushes = []
    for number in range(500):
        emit(str(number), text="x" * application.choice([0, 10, 20_000]))
        if application.random() < 0.02:
            flushes.append(bagtag.flush(LONG))
    assert not all([*flushes, bagtag.flush(LONG)])

    (destination,) = provider.destinations()
    accepted = {name for name, fault in last_fault.items() if fault is None}
    assert destination.pending == 0
    assert destination.delivered == len(accepted) and accepted <= set(any_collector.names)
    assert destination.failed == len(last_fault) - len(accepted)
    assert destination.dropped == 500 - len(last_fault)
    assert not any(fault in kinds["passing"] for fault in last_fault.values())
    bagtag.shutdown()
    assert f"{500 - len(accepted)} of 500 spans were lost" in caplog.messages[-1]
