"""Queues, retries and flushes, against real receivers."""

import ssl

import pytest
import requests
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import bagtag
from bagtag.export import batch, provider
from tests.support import programs
from tests.support.langfuse_ingest import LangfuseIngest
from tests.support.otlp import receiver
from tests.support.processes import eventually, free_port, run

LONG = 60


def status(collector, http, grpc):
    return grpc if collector.protocol == "grpc" else http


def test_after_a_true_flush_the_spans_have_arrived(connect, any_collector):
    emit = connect(**any_collector.env, OTEL_BSP_SCHEDULE_DELAY=3_600_000)
    assert provider.flush(0)
    for sent in range(1, 30):
        emit()
        assert provider.flush(LONG)
        assert len(any_collector.spans) == sent


def test_spans_go_without_a_flush_when_a_batch_is_full(connect, collector):
    emit = connect(**collector.env, OTEL_BSP_SCHEDULE_DELAY=3_600_000, OTEL_BSP_MAX_EXPORT_BATCH_SIZE=10)
    emit(count=10)
    assert len(collector.wait_for(10)) == 10
    assert len(collector.requests) == 1


def test_spans_go_without_a_flush_after_the_delay(connect, collector):
    emit = connect(**collector.env, OTEL_BSP_SCHEDULE_DELAY=20)
    for count in (1, 2):
        emit()
        assert len(collector.wait_for(count)) == count


def test_a_burst_loses_nothing(connect, any_collector):
    emit = connect(**any_collector.env)
    any_collector.answering.clear()
    emit(count=20_000)
    any_collector.answering.set()
    assert provider.flush(LONG)
    assert len({span["span_id"] for span in any_collector.spans}) == len(any_collector.spans) == 20_000


def test_flush_gives_up_on_a_back_end_that_hangs(connect, any_collector):
    emit = connect(**any_collector.env, OTEL_EXPORTER_OTLP_TIMEOUT=3_600_000)
    any_collector.answering.clear()
    emit()
    assert not provider.flush(0.2)
    any_collector.answering.set()
    assert provider.flush(LONG)
    assert any_collector.names == ["work"]


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_spans_wait_out_an_outage_which_is_logged_once(connect, caplog, protocol):
    late = receiver(protocol, free_port())
    emit = connect(**late.env)
    emit(count=3)
    assert not provider.flush(0.2)
    eventually(lambda: caplog.messages)
    assert not provider.flush(0.2)
    with late:
        assert provider.flush(LONG)
    assert len(late.spans) == 3
    (line,) = caplog.messages
    assert "could not connect" in line and "OTEL_EXPORTER_OTLP_ENDPOINT" in line


def test_a_busy_back_end_is_tried_again(connect, any_collector):
    emit = connect(**any_collector.env, OTEL_BSP_SCHEDULE_DELAY=20)
    any_collector.refuse = status(any_collector, 429, "UNAVAILABLE")
    emit()
    eventually(lambda: any_collector.requests)
    any_collector.refuse = None
    assert len(any_collector.wait_for(1)) == 1


def test_flush_is_false_after_a_loss_until_newer_spans_arrive(connect, any_collector, caplog):
    emit = connect(**any_collector.env, OTEL_BSP_SCHEDULE_DELAY=20)
    (destination,) = provider.destinations()
    any_collector.refuse = status(any_collector, 401, "UNAUTHENTICATED")
    emit("lost", count=2)
    eventually(lambda: destination.failed == 2)
    any_collector.refuse = None
    emit("second")
    any_collector.wait_for(1)
    assert not provider.flush(LONG)
    assert not provider.flush(LONG)
    emit("third")
    assert provider.flush(LONG)

    bagtag.shutdown()
    cause, count = caplog.messages
    assert "refused the credentials" in cause and "OTEL_EXPORTER_OTLP_HEADERS" in cause
    assert "2 of 4 spans were lost" in count


def test_spans_that_the_back_end_rejects_are_counted(connect, any_collector):
    emit = connect(**any_collector.env, OTEL_BSP_SCHEDULE_DELAY=3_600_000)
    any_collector.reject = 1
    emit(count=3)
    assert not provider.flush(LONG)
    assert [(each.failed, each.delivered) for each in provider.destinations()] == [(1, 2)]


@pytest.mark.parametrize(
    "reply", [(301, "text/plain", b""), (200, "text/html", b"<p>Sign in"), (500, "text/plain", b"")]
)
def test_an_answer_that_is_not_otlp_is_no_delivery(connect, collector, reply):
    collector.answer = lambda *request: reply
    connect(**collector.env)()
    assert not provider.flush(LONG)


def test_a_full_queue_drops_counts_and_reports(connect, collector, caplog):
    emit = connect(**collector.env, OTEL_BSP_MAX_QUEUE_SIZE=10, OTEL_BSP_SCHEDULE_DELAY=20)
    collector.answering.clear()
    emit()
    eventually(lambda: collector.requests)
    emit(count=100)
    assert provider.destinations()[0].dropped == 90
    collector.answering.set()
    assert not provider.flush(LONG)
    assert len(collector.spans) == 11
    bagtag.shutdown()
    first, last = caplog.messages
    assert "OTEL_BSP_MAX_QUEUE_SIZE" in first and "90 of 101 spans were lost" in last


def test_the_queue_holds_fewer_spans_when_they_are_large(connect, collector, monkeypatch):
    monkeypatch.setattr(batch, "MAX_QUEUE_BYTES", 1_000_000)
    emit = connect(**collector.env, OTEL_BSP_MAX_EXPORT_BATCH_SIZE=1)
    collector.answering.clear()
    emit(text="x" * 10_000)
    eventually(lambda: collector.requests)
    emit(count=500, text="x" * 10_000)
    assert 90 < provider.destinations()[0].pending <= 101
    collector.answering.set()


def test_one_bad_span_does_not_take_its_batch_with_it(connect, any_collector):
    emit = connect(**any_collector.env, OTEL_BSP_SCHEDULE_DELAY=3_600_000)
    any_collector.limit = 10_000
    for name, text in [
        ("a", "x" * 6000),
        ("huge", "x" * 20_000),
        ("b", "x" * 6000),
        ("\ud800", ""),
        ("c", ""),
    ]:
        emit(name, text=text)
    assert not provider.flush(LONG)
    assert any_collector.names == ["\\ud800", "a", "b", "c"]
    assert provider.destinations()[0].failed == 1


def test_large_spans_stay_under_the_limit_of_a_grpc_server(connect):
    with receiver("grpc") as collector:
        connect(**collector.env)(count=40, text="日" * 100_000)
        assert provider.flush(LONG)
    assert len(collector.spans) == 40


def test_one_destinations_outage_does_not_touch_another(connect, collector, ingest):
    emit = connect(**collector.env, **ingest.env, OTEL_EXPORTER_OTLP_TIMEOUT=3_600_000)
    collector.answering.clear()
    emit(count=2000)
    assert not provider.flush(0.1)
    assert len(ingest.wait_for(2000)) == 2000
    collector.answering.set()


@pytest.fixture
def theirs(collector):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    exporter = OTLPSpanExporter(f"{collector.url}/v1/traces", timeout=3600)
    processor = BatchSpanProcessor(exporter, max_queue_size=4, max_export_batch_size=4)
    yield processor
    collector.answering.set()
    processor.shutdown()


def test_flush_tells_the_truth_about_the_applications_exporter(connect, collector, theirs):
    emit = connect(theirs)
    emit()
    assert provider.flush(LONG) and len(collector.spans) == 1

    collector.refuse = 401
    emit()
    assert not provider.flush(LONG)

    collector.refuse = None
    collector.answering.clear()
    emit()
    assert not provider.flush(0.2)
    collector.answering.set()
    assert provider.flush(LONG) and len(collector.spans) == 2

    bagtag.shutdown()
    assert "export" not in vars(theirs.span_exporter)


def test_flush_knows_when_the_applications_queue_overflowed(connect, collector, theirs):
    emit = connect(theirs)
    collector.answering.clear()
    emit(count=20)
    collector.answering.set()
    assert not provider.flush(LONG)
    assert len(collector.spans) < 20


def test_the_providers_own_flush_sends_our_spans(connect, collector):
    emit = connect(**collector.env, OTEL_BSP_SCHEDULE_DELAY=3_600_000)
    emit()
    assert emit.provider.force_flush()
    assert collector.names == ["work"]


def test_the_standard_headers_and_compression_are_used(connect, any_collector):
    variables = {"OTEL_EXPORTER_OTLP_HEADERS": "x-key=abc", "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
    connect(**any_collector.env, **variables)()
    assert provider.flush(LONG)
    assert any_collector.requests[0]["headers"]["x-key"] == "abc"


def test_a_probe_names_the_cause_and_stores_nothing(connect, any_collector, tmp_path, caplog):
    connect(**any_collector.env, BAGTAG_DB=tmp_path / "new" / "spans.db")
    remote, local = provider.destinations()
    assert remote.probe(LONG).ok and local.probe(LONG).ok

    any_collector.refuse = status(any_collector, 403, "PERMISSION_DENIED")
    refused = remote.probe(LONG)
    assert not refused.ok and "OTEL_EXPORTER_OTLP_HEADERS" in refused.detail

    any_collector.answering.clear()
    assert remote.probe(0.1) == (False, "no answer in 0.1 s; check the address and any firewall")
    assert (any_collector.spans, list(tmp_path.iterdir()), caplog.messages) == ([], [], [])


def test_a_probe_suggests_the_other_protocol(connect, any_collector):
    other = status(any_collector, "grpc", "http/protobuf")
    connect(**any_collector.env | {"OTEL_EXPORTER_OTLP_PROTOCOL": other})
    probe = provider.destinations()[0].probe(LONG)
    assert not probe.ok and f"OTEL_EXPORTER_OTLP_PROTOCOL={any_collector.protocol}" in probe.detail


def test_the_otlp_certificate_outranks_the_systems_and_is_not_trusted_for_langfuse(connect, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run(programs.require("openssl"), *options.split(), "-keyout", key, "-out", certificate)
    collector, ingest = receiver(), LangfuseIngest()
    collector.tls = ingest.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    collector.tls.load_cert_chain(certificate, key)
    with collector, ingest:
        connect(
            **{
                name: value.replace("http:", "https:") for name, value in (collector.env | ingest.env).items()
            },
            OTEL_EXPORTER_OTLP_CERTIFICATE=certificate,
            REQUESTS_CA_BUNDLE=requests.certs.where(),
        )
        trusted, untrusted = (each.probe(LONG) for each in provider.destinations())
    assert trusted.ok and untrusted.detail.startswith("TLS failed")
