import io
import json
from wsgiref.util import FileWrapper, setup_testing_defaults
from wsgiref.validate import validator

import flask
import pytest
from opentelemetry import trace
from opentelemetry.trace import SpanKind

import bagtag
from bagtag.wsgi import RequestContextMiddleware
from tests.support.services import seen

TRACE_ID = "1" * 32
CALLER = {
    "baggage": "bagtag.request_id=r-1,user.id=u-1,langfuse_user_id=u-1",
    "traceparent": f"00-{TRACE_ID}-{'2' * 16}-01",
}


def environ(**extra):
    setup_testing_defaults(extra)
    return {"QUERY_STRING": "", **extra}


@pytest.mark.parametrize("stock", [None, "inside", "outside"])
@pytest.mark.parametrize("trust", [False, True])
def test_flask_streams_in_its_request(spans, sampled, stock, trust):
    app = flask.Flask(__name__)

    @app.get("/")
    def stream():
        def body():
            with trace.get_tracer("test").start_as_current_span("body"):
                for _ in range(2):
                    yield json.dumps({**seen(), "path": flask.request.path}) + "\n"

        return flask.stream_with_context(body())

    instrumentor = stock and pytest.importorskip("opentelemetry.instrumentation.flask").FlaskInstrumentor
    if stock == "inside":
        instrumentor.instrument_app(app)
    app.wsgi_app = RequestContextMiddleware(app.wsgi_app, trust=lambda environ: trust)
    if stock == "outside":
        from opentelemetry.instrumentation.wsgi import OpenTelemetryMiddleware

        app.wsgi_app = OpenTelemetryMiddleware(app.wsgi_app)

    with app.test_client().get("/", headers=CALLER) as response:
        assert response.headers.getlist("x-request-id") == ["r-1"]
        first, second = map(json.loads, response.text.splitlines())
    assert first == second and first["user_id"] == ("u-1" if trust else None)
    assert ("langfuse_user_id" in first["baggage"]) is trust and "user.id" not in first["baggage"]
    assert first["trace_id"] == TRACE_ID or not trust
    assert not bagtag.current() and trace.get_current_span() is trace.INVALID_SPAN
    assert all(span.attributes.get("user.id") == first["user_id"] for span in spans)
    assert all(span.parent == spans.named("body")[0].context for span in spans.named("work"))
    assert any(span.kind is SpanKind.SERVER for span in spans) is bool(stock and sampled)


def test_the_server_sees_no_request_between_chunks_and_close_is_passed_on():
    closed = []

    def app(environ, start_response):
        bagtag.identify(user_id="u-1")
        start_response("200 OK", [("Content-Type", "text/plain")])
        try:
            while True:
                yield bagtag.current().user_id.encode()
        finally:
            closed.append(bagtag.current().user_id)

    body = validator(RequestContextMiddleware(app))(environ(), lambda *args: None)
    for _ in range(2):
        assert next(body) == b"u-1" and not bagtag.current()
    body.close()
    assert closed == ["u-1"]


@pytest.mark.parametrize("body", [[b"one"], FileWrapper(io.BytesIO())])
def test_bodies_that_servers_treat_specially_are_left_alone(body):
    own, started = [("X-Request-Id", "mine")], []

    def app(environ, start_response):
        start_response("200 OK", own)
        return body

    given = environ(**{"wsgi.file_wrapper": FileWrapper})
    assert RequestContextMiddleware(app)(given, lambda status, headers: started.append(headers)) is body
    assert started == [[("X-Request-Id", "mine")]] and "bagtag.request" not in given


def test_an_exception_passes_through_and_ends_the_request():
    def app(environ, start_response):
        raise LookupError(bagtag.current().user_id)

    middleware = RequestContextMiddleware(app, foundry=True)
    with pytest.raises(LookupError, match="u-1"):
        middleware(environ(HTTP_X_AGENT_USER_ID="u-1", HTTP_BAGGAGE="\xff,=%"), None)
    assert not bagtag.current()


def test_an_async_trust_function_is_refused():
    async def never_awaited(environ):
        return False

    with pytest.raises(TypeError, match="must not be an async function"):
        RequestContextMiddleware(None, trust=never_awaited)
