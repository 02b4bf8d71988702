"""production.yaml on the real Collector: who gets in, what sampling keeps, and what survives a restart."""

import hashlib
import ssl
from collections import Counter
from contextlib import contextmanager
from itertools import count

import httpx
import pytest

from tests.query.stories import Recording, ids
from tests.support.otlp import HttpReceiver
from tests.support.processes import eventually, free_port, run, run_python
from tests.support.programs import require
from tests.support.servers import CONFIGS, collector

TOKEN = "0123-test-token"
PERCENT = 10


def is_chosen(request_id):
    return int(hashlib.sha256(request_id.encode()).hexdigest()[:8], 16) / 2**32 * 100 < PERCENT


_unlucky = (name for number in count() if not is_chosen(name := f"unlucky-{number}"))


def unlucky():
    """The ids of a new request that is not among the sampled share."""
    return ids(next(_unlucky), "u-123")


def add_run(recording, request, steps=2, parent=None, **options):
    """The run's spans in the order in which they end."""
    root = recording.span("invoke_agent support", 0, 1, parent, request=request, **options)
    return [*(recording.span("chat gpt-5", 0, 1, root) for _ in range(steps)), root]


def expected(spans):
    return {
        (f"{s.context.trace_id:032x}", f"{s.context.span_id:016x}", s.parent and f"{s.parent.span_id:016x}")
        for s in spans
    }


def arrived(backend):
    return Counter((s["trace_id"], s["span_id"], s["parent_span_id"]) for s in backend.spans)


def wait_for(backend, spans):
    wanted = expected(spans)
    eventually(lambda: wanted <= arrived(backend).keys(), 120)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    options = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=collector -addext"
    run(require("openssl"), *options.split(), "subjectAltName=IP:127.0.0.1", cwd=folder)
    return folder


@pytest.fixture
def settings(certificate, tmp_path):
    return {
        "COLLECTOR_HOST": "127.0.0.1",
        "COLLECTOR_TOKEN": TOKEN,
        "COLLECTOR_CERT_FILE": certificate / "cert",
        "COLLECTOR_KEY_FILE": certificate / "key",
        "COLLECTOR_QUEUE_DIR": tmp_path / "queue",
        "BACKEND_AUTHORIZATION": "Bearer backend-key",
    }


@pytest.fixture
def production(settings):
    trust = ssl.create_default_context(cafile=settings["COLLECTOR_CERT_FILE"])

    @contextmanager
    def start(backend, **env):
        with collector("production.yaml", **settings | {"BACKEND_URL": backend.url} | env) as server:

            def send(spans):
                assert server.post(spans, verify=trust, headers={"authorization": f"Bearer {TOKEN}"}) == 200

            server.scheme, server.send, server.trust = "https", send, trust
            yield server

    return start


@pytest.fixture
def backend():
    with HttpReceiver() as receiver:
        yield receiver


def wait_until_dropped(server, requests):
    def dropped():
        text = httpx.get(f"http://127.0.0.1:{server.ports['COLLECTOR_METRICS_PORT']}/metrics").text
        lines = [line for line in text.splitlines() if "tail_sampling_global_count_traces_sampled" in line]
        return sum(float(line.split()[-1]) for line in lines if 'sampled="false"' in line)

    eventually(lambda: dropped() >= requests)


def test_spans_get_langfuses_names_only_if_that_is_the_back_end(production, backend):
    spans = add_run(Recording(), ids("req-1", tags=["beta"]))
    for path, tags in [("", None), ("/api/public/otel", ["beta"])]:
        backend.spans.clear()
        with production(backend, BACKEND_URL=backend.url + path) as server:
            server.send(spans)
            wait_for(backend, spans)
        assert [span["attributes"].get("langfuse.trace.tags") for span in backend.spans] == [tags] * 3


def test_only_a_sender_with_tls_and_the_token_gets_in(production, backend):
    spans = add_run(Recording(), unlucky())
    with production(backend) as server:
        assert server.post(spans, verify=server.trust) == 401
        assert server.post(spans, verify=server.trust, headers={"authorization": "Bearer other"}) == 401
        server.scheme = "http"
        try:
            assert server.post(spans, headers={"authorization": f"Bearer {TOKEN}"}) == 400
        except httpx.TransportError:
            assert not backend.spans
        server.scheme = "https"
        server.send(spans)
        wait_for(backend, spans)
    assert arrived(backend) == Counter(expected(spans))
    assert {request["headers"]["authorization"] for request in backend.requests} == {"Bearer backend-key"}


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_an_application_gets_in_with_the_standard_variables(production, backend, settings, protocol):
    code = """
        import bagtag
        from opentelemetry import trace
        bagtag.setup()
        with bagtag.request(request_id="req-1"):
            trace.get_tracer("app").start_span("work").end()
        print(bagtag.flush(60))
    """
    with production(backend) as server:
        port = server.ports["COLLECTOR_GRPC_PORT" if protocol == "grpc" else "COLLECTOR_HTTP_PORT"]
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"https://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "REQUESTS_CA_BUNDLE": "",
            "CURL_CA_BUNDLE": "",
            "OTEL_EXPORTER_OTLP_CERTIFICATE": settings["COLLECTOR_CERT_FILE"],
        }
        refused = run_python(code, **env)
        accepted = run_python(code, **env, OTEL_EXPORTER_OTLP_HEADERS=f"authorization=Bearer%20{TOKEN}")
        backend.wait_for(1)
    assert (refused.stdout, accepted.stdout) == ("False\n", "True\n")
    assert [span["attributes"] for span in backend.spans] == [{"bagtag.request_id": "req-1"}]


@pytest.mark.parametrize("missing", ["COLLECTOR_TOKEN", "BACKEND_URL"])
def test_a_missing_setting_is_refused(settings, missing):
    env = settings | {"BACKEND_URL": f"http://127.0.0.1:{free_port()}"}
    del env[missing]
    command = require("otelcol-contrib"), "validate", "--config", CONFIGS / "production.yaml"
    done = run(*command, check=False, **env)
    assert done.returncode != 0
    assert {"COLLECTOR_TOKEN": "token", "BACKEND_URL": "endpoint"}[missing] in done.stderr


def test_sampling_drops_only_ordinary_requests_that_are_over(production, backend):
    r = Recording()
    ordinary = [span for _ in range(5) for span in add_run(r, unlucky())]
    ordinary += add_run(r, unlucky(), outcome="cancelled")
    lucky = ids(next(name for number in count() if is_chosen(name := f"req-{number}")))
    two_runs, paused = unlucky(), unlucky()
    pause = add_run(r, paused, outcome="interrupted")
    long_run = add_run(r, unlucky(), error=ValueError("late"))
    server_span = r.span("POST /chat", 0, 1, request=unlucky(), error=OSError("after the run"))
    kept = [
        *add_run(r, lucky),
        *add_run(r, lucky),
        r.span("GET /health", 0, 1),
        *add_run(r, two_runs),
        *add_run(r, two_runs, error=ValueError("in another trace")),
        *add_run(r, None, parent=server_span),
        server_span,
        *pause,
        long_run[0],
    ]
    later = [
        *long_run[1:],
        *add_run(r, paused, parent=pause[-1], mode="resume", link=pause[-1]),
        *add_run(r, unlucky() | {"bagtag.parent_id": paused["bagtag.request_id"]}, mode="resume"),
        *add_run(r, ordinary[0].request, error=ValueError("a task that the request scheduled"))[-1:],
    ]
    with production(backend, KEEP_PERCENT=PERCENT, DECISION_WAIT="4s") as server:
        server.send(ordinary + kept)
        wait_until_dropped(server, 6)
        wait_for(backend, kept)
        server.send(later)
        wait_for(backend, later)
    assert arrived(backend) == Counter(expected(kept + later))
    sent = {f"{span.context.span_id:016x}": dict(span.attributes) for span in r.spans}
    assert all(span["attributes"] == sent[span["span_id"]] for span in backend.spans)


def test_a_failure_does_not_wait_for_the_decision(production, backend):
    spans = add_run(Recording(), unlucky(), error=ValueError("now"))
    with production(backend, KEEP_PERCENT=PERCENT, DECISION_WAIT="1h") as server:
        server.send(spans[:-1])
        server.send(spans[-1:])
        wait_for(backend, spans)


def test_collectors_side_by_side_keep_a_request_whole_however_it_is_spread(production, backend, tmp_path):
    r = Recording()
    requests = []
    for options in ({"error": ValueError()}, {"outcome": "interrupted"}, {"mode": "resume"}):
        for _ in range(2**3):
            server_span = r.span("POST /chat", 0, 1, request=unlucky())
            requests.append([*add_run(r, None, 1, server_span, **options), server_span])
    shares = [add_run(r, unlucky()), add_run(r, unlucky())]
    for number, spans in enumerate(requests):
        for place, span in enumerate(spans):
            shares[number >> place & 1].append(span)
    kept = [span for spans in requests for span in spans]
    env = {"KEEP_PERCENT": PERCENT, "DECISION_WAIT": "4s"}
    with production(backend, **env) as a, production(backend, **env, COLLECTOR_QUEUE_DIR=tmp_path / "b") as b:
        a.send(shares[0])
        b.send(shares[1])
        wait_until_dropped(a, 1)
        wait_until_dropped(b, 1)
        wait_for(backend, kept)
    assert arrived(backend) == Counter(expected(kept))


def ten_thousand_spans():
    """All the spans, with 200 requests running at a time, and those that sampling is to keep."""
    r, requests, kept = Recording(), [], []
    endings = {3: {"error": ValueError("no")}, 5: {"outcome": "interrupted"}, 7: {"mode": "resume"}}
    for number in range(1000):
        options = endings.get(number % 20, {})
        requests.append(add_run(r, ids(f"req-{number}", "u-123"), 9, **options))
        if options or is_chosen(f"req-{number}"):
            kept += requests[-1]
    groups = (requests[start : start + 200] for start in range(0, 1000, 200))
    return [span for group in groups for step in zip(*group, strict=True) for span in step], kept


@pytest.mark.parametrize(("percent", "stop"), [(PERCENT, "terminate"), (100, "kill")])
def test_nothing_kept_is_lost_when_the_back_end_stops_and_the_collector_restarts(production, percent, stop):
    spans, kept = ten_thousand_spans()
    batches = [spans[start : start + 500] for start in range(0, len(spans), 500)]
    backend = HttpReceiver(free_port())
    with production(backend, KEEP_PERCENT=percent) as server:
        with backend:
            for batch in batches[:5]:
                server.send(batch)
            backend.wait_for(1)
        for batch in batches[5:10]:
            server.send(batch)
        getattr(server.process, stop)()
        server.process.wait(120)
    with production(backend, KEEP_PERCENT=percent) as server:
        for batch in batches[10:]:
            server.send(batch)
        with backend:
            wait_for(backend, spans if percent == 100 else kept)
    assert len(spans) == 10_000
    assert arrived(backend).keys() <= expected(spans)


def test_spans_wait_while_the_back_end_refuses_them(production, backend):
    spans = add_run(Recording(), unlucky())
    backend.refuse = 503
    with production(backend) as server:
        server.send(spans)
        eventually(lambda: len(backend.requests) >= 2)
        backend.refuse = None
        wait_for(backend, spans)
