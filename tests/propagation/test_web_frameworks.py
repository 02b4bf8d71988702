"""A Flask or Django view is a request with no middleware added, also behind an adapter."""

import asyncio
import json
from contextlib import ExitStack

import flask
import httpx
import pytest
from asgiref.wsgi import WsgiToAsgi
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.test import AsyncClient, Client
from fastapi import FastAPI
from starlette.testclient import TestClient

import bagtag
from tests.support import django_site  # noqa: F401
from tests.support.live import live
from tests.support.processes import run_python
from tests.support.services import seen

CALLER = {"baggage": "bagtag.request_id=r-1,user.id=claimed"}


def flask_app():
    app = flask.Flask(__name__)

    @app.before_request
    def sign_in():
        if "x-user" in flask.request.headers:
            bagtag.identify(user_id=flask.request.headers["x-user"])

    @app.get("/stream")
    def stream():
        return (json.dumps(seen()) + "\n" for _ in range(2))

    @app.get("/crash")
    def crash():
        raise LookupError("no such order")

    app.get("/")(seen)
    return app


@pytest.fixture(params=["flask", "flask-stock", "flask-by-asgiref", "django-wsgi", "django-asgi"])
def build(request, bagtag_spans):
    """Gives a client of the site. Keywords add the middleware by hand."""

    def build(**by_hand):
        if request.param == "django-asgi":
            app = ASGIHandler()
            app = bagtag.asgi.RequestContextMiddleware(app, **by_hand) if by_hand else app
            return stack.enter_context(httpx.Client(base_url=f"http://{stack.enter_context(live(app))}"))
        if request.param == "django-wsgi":
            app = WSGIHandler()
            app = bagtag.wsgi.RequestContextMiddleware(app, **by_hand) if by_hand else app
        else:
            app = flask_app()
            if by_hand:
                app.wsgi_app = bagtag.wsgi.RequestContextMiddleware(app.wsgi_app, **by_hand)
        if request.param == "flask-stock":
            pytest.importorskip("opentelemetry.instrumentation.flask").FlaskInstrumentor.instrument_app(app)
        if request.param == "flask-by-asgiref":
            return TestClient(WsgiToAsgi(app))
        return httpx.Client(transport=httpx.WSGITransport(app), base_url="http://site")

    with ExitStack() as stack:
        build.stop = stack.close
        yield build


def test_a_view_and_its_stream_are_one_request_and_the_next_is_another(build):
    client = build()
    for path in ("/", "/stream"):
        signed_in = client.get(path, headers={**CALLER, "x-user": "u-1"})
        anonymous = client.get(path, headers={"baggage": "user.id=claimed"})
        assert signed_in.headers.get_list("x-request-id") == ["r-1"]
        for response, user in ((signed_in, "u-1"), (anonymous, None)):
            lines = [json.loads(line) for line in response.text.splitlines()]
            assert {(got["request_id"], got["user_id"]) for got in lines} == {
                (response.headers["x-request-id"], user)
            }
    assert not bagtag.current()


@pytest.mark.parametrize("trust", [True, False])
def test_one_added_by_hand_overrides_the_variable(build, trust, monkeypatch):
    monkeypatch.setenv("BAGTAG_TRUST_INBOUND", str(not trust))
    response = build(trust=trust).get("/", headers=CALLER)
    assert response.json()["user_id"] == ("claimed" if trust else None)
    assert response.headers.get_list("x-request-id") == ["r-1"]


@pytest.mark.parametrize("by_hand", [{}, {"trust": False}])
def test_a_crash_that_the_framework_handles_is_a_failure(build, bagtag_spans, by_hand):
    response = build(**by_hand).get("/crash", headers={"x-user": "u-1"})
    build.stop()
    (span,) = [span for span in bagtag_spans if "bagtag.request.outcome" in span.attributes]
    assert (
        span.attributes.items()
        >= {
            "bagtag.request.outcome": "failed",
            "bagtag.request_id": response.headers["x-request-id"],
            "user.id": "u-1",
            "http.response.status_code": 500,
            "error.type": "LookupError",
        }.items()
    )


def test_flasks_test_client_makes_requests(bagtag_spans):
    client = flask_app().test_client()
    with bagtag.request(user_id="the test"):
        response = client.get("/")
    assert (response.json["request_id"], response.json["user_id"]) == (response.headers["x-request-id"], None)
    assert client.get("/crash").status_code == 500
    assert [span.attributes["bagtag.request.outcome"] for span in bagtag_spans.named("GET")] == ["failed"]


@pytest.mark.parametrize("is_async", [False, True])
def test_djangos_test_clients_make_requests(bagtag_spans, is_async):
    async def get_async(path, headers):
        response = await AsyncClient().get(path, headers=headers)
        return response, [chunk async for chunk in response.streaming_content]

    if is_async:
        response, chunks = asyncio.run(get_async("/stream", {"x-user": "u-1"}))
    else:
        response = Client().get("/stream", headers={"x-user": "u-1"})
        chunks = list(response.streaming_content)
    got = [(each["request_id"], each["user_id"]) for each in map(json.loads, chunks)]
    assert got == [(response["x-request-id"], "u-1")] * 2


@pytest.mark.filterwarnings("ignore:starlette.middleware.wsgi is deprecated")
@pytest.mark.parametrize("adapter", ["asgiref.wsgi:WsgiToAsgi", "a2wsgi:WSGIMiddleware"])
@pytest.mark.parametrize("site", [flask_app, WSGIHandler])
def test_a_mounted_site_is_in_the_request_of_the_app_around_it(bagtag_spans, adapter, site):
    module, _, name = adapter.partition(":")
    app = FastAPI()
    app.mount("/old", getattr(pytest.importorskip(module), name)(site()))

    @app.middleware("http")
    async def sign_in(request, call_next):
        bagtag.identify(user_id="u-1")
        return await call_next(request)

    for path in ("/old/", "/old/stream"):
        response = TestClient(app).get(path)
        got = json.loads(response.text.splitlines()[0])
        assert ([got["request_id"]], got["user_id"]) == (response.headers.get_list("x-request-id"), "u-1")


def test_a_site_that_a_view_calls_starts_from_nothing(bagtag_spans):
    app = FastAPI()

    @app.get("/report")
    def report():
        bagtag.identify(user_id="u-1")
        return flask_app().test_client().get("/").json

    response = TestClient(app).get("/report")
    assert response.json()["user_id"] is None
    assert response.json()["request_id"] != response.headers["x-request-id"]


def test_each_lambda_invocation_is_a_request(bagtag_spans):
    mangum = pytest.importorskip("mangum")
    app = FastAPI()

    @app.get("/")
    async def who(user: str | None = None):
        bagtag.identify(user_id=user)
        return seen()

    def invoke(query):
        http = {"method": "GET", "path": "/", "sourceIp": "127.0.0.1"}
        event = {"version": "2.0", "rawQueryString": query, "headers": {}, "requestContext": {"http": http}}
        response = handler(event, None)
        got = json.loads(response["body"])
        assert got["request_id"] == response["headers"]["x-request-id"]
        return got["user_id"]

    with asyncio.Runner():
        handler = mangum.Mangum(app, lifespan="off")
        assert [invoke("user=u-1"), invoke("")] == ["u-1", None]


def test_both_are_hooked_when_they_are_imported_after_setup():
    done = run_python(
        """
        import bagtag
        bagtag.setup()
        import flask, django.test, tests.support.django_site

        assert flask.Flask("site").test_client().get("/").headers["x-request-id"]
        assert django.test.Client().get("/")["x-request-id"]
        """
    )
    assert "bagtag" not in done.stderr
