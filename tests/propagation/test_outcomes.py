"""A request that does not succeed leaves a span that says so, with or without a server instrumentor."""

import asyncio
from contextlib import ExitStack, suppress
from wsgiref.util import setup_testing_defaults

import httpx
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException
from opentelemetry.trace import SpanKind, StatusCode
from starlette.responses import StreamingResponse
from starlette.testclient import TestClient

import bagtag
from bagtag import runtime
from tests.support.live import live
from tests.support.processes import eventually
from tests.support.spans import everything_in

OUTCOME = "bagtag.request.outcome"


def outcomes(spans):
    return [
        (span.attributes[OUTCOME], span.attributes.get("http.response.status_code"))
        for span in spans
        if OUTCOME in span.attributes
    ]


def crash(order="private-order"):
    raise LookupError(f"no such order: {order}")


def shop():
    app = FastAPI(dependencies=[Depends(lambda: bagtag.identify(user_id="u-1"))])

    @app.get("/status/{code}")
    def status(code: int):
        if code != 200:
            raise HTTPException(code)

    @app.get("/stream/{how}")
    def stream(how: str):
        async def chunks():
            yield "first\n"
            if how == "crashing":
                crash()
            if how == "endless":
                await asyncio.Event().wait()

        return StreamingResponse(chunks())

    @app.get("/later")
    def later(tasks: BackgroundTasks):
        tasks.add_task(crash)

    app.get("/crash")(lambda: crash())
    return app


@pytest.fixture(params=["fastapi", "stock"])
def app(request, bagtag_spans):
    app = shop()
    with ExitStack() as stack:
        if request.param == "stock":
            instrumentor = pytest.importorskip("opentelemetry.instrumentation.fastapi").FastAPIInstrumentor
            instrumentor.instrument_app(app)
            stack.callback(instrumentor.uninstrument_app, app)
        yield app


def test_each_way_to_end_on_a_real_server(app, bagtag_spans):
    expected = {
        "/status/200": [],
        "/stream/whole": [],
        "/status/404": [("completed", 404)],
        "/status/503": [("failed", 503)],
        "/crash": [("failed", 500)],
        "/stream/crashing": [("failed", 200)],
        "/stream/endless": [("cancelled", 200)],
        "/later": [("failed", 200)],
    }
    ids = {}
    with live(app) as address:
        for path in expected:
            with suppress(httpx.RemoteProtocolError), httpx.stream("GET", f"http://{address}{path}") as reply:
                ids[path] = reply.headers["x-request-id"]
                next(reply.iter_lines()) if "endless" in path else reply.read()
    for path, request_id in ids.items():
        spans = [span for span in bagtag_spans if span.attributes["bagtag.request_id"] == request_id]
        assert outcomes(spans) == expected[path], path
        assert len({span.context.trace_id for span in spans}) <= 1
        assert sum(span.kind is SpanKind.SERVER for span in spans) <= 1
    assert ids.keys() == expected.keys()
    for span in bagtag_spans:
        if OUTCOME in span.attributes:
            assert span.attributes["user.id"] == "u-1"
            assert (span.status.status_code is StatusCode.ERROR) is (span.attributes[OUTCOME] == "failed")


def test_the_servers_own_500_carries_the_id_and_the_span_quotes_no_values(bagtag_spans):
    async def bare(scope, receive, send):
        crash()

    with live(bagtag.asgi.RequestContextMiddleware(bare)) as address:
        response = httpx.request("PRIVATE", f"http://{address}/private-path")
        eventually(lambda: len(bagtag_spans))
    (span,) = bagtag_spans
    assert (response.status_code, span.name, span.kind) == (500, "HTTP", SpanKind.SERVER)
    assert span.attributes["bagtag.request_id"] == response.headers["x-request-id"]
    assert span.attributes["error.type"] == "LookupError" and "no such order" in span.status.description
    assert "private" not in everything_in(bagtag_spans).lower()


@pytest.mark.parametrize(
    ("method", "headers", "chunks_read", "expected"),
    [
        ("GET", [], 1, [("cancelled", 200)]),
        ("GET", [], 3, []),
        ("GET", [("Content-Length", "6")], 1, [("cancelled", 200)]),
        ("GET", [("Content-Length", "6")], 2, []),
        ("HEAD", [], 1, []),
    ],
)
def test_a_wsgi_body_that_is_closed_early_was_cancelled(bagtag_spans, method, headers, chunks_read, expected):
    def app(environ, start_response):
        start_response("200 OK", headers)
        yield from (b"one", b"two")

    setup_testing_defaults(environ := {"REQUEST_METHOD": method})
    body = bagtag.wsgi.RequestContextMiddleware(app)(environ, lambda *args: None)
    for _ in range(chunks_read):
        next(body, None)
    body.close()
    assert outcomes(bagtag_spans) == expected


def test_a_wsgi_body_that_raises_has_failed(bagtag_spans):
    def app(environ, start_response):
        start_response("200 OK", [])
        yield b"one"
        crash()

    body = bagtag.wsgi.RequestContextMiddleware(app)({"REQUEST_METHOD": "GET"}, lambda *args: None)
    with pytest.raises(LookupError):
        list(body)
    body.close()
    assert outcomes(bagtag_spans) == [("failed", 200)]


@pytest.mark.parametrize("function_name", ["", "orders"])
def test_only_on_lambda_a_request_waits_for_its_spans(bagtag_spans, monkeypatch, function_name):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", function_name)
    bagtag.setup()
    ended_at_each_wait = []
    monkeypatch.setattr(
        runtime.current.pipeline, "job_finished", lambda: ended_at_each_wait.append(outcomes(bagtag_spans))
    )
    TestClient(shop()).get("/status/404")
    assert ended_at_each_wait == ([[("completed", 404)]] if function_name else [])
