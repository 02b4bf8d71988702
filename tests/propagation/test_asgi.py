import asyncio
import json
import logging
from contextlib import ExitStack
from contextvars import copy_context
from importlib.util import find_spec

import httpx
import pytest
import requests
from fastapi import BackgroundTasks, Depends, FastAPI, Request, WebSocket
from opentelemetry import baggage, propagate, trace
from opentelemetry.trace import SpanKind
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient

import bagtag
from bagtag._setup import without_export
from bagtag.asgi import RequestContextMiddleware
from bagtag.instrumentors import LangChainInstrumentor
from tests.support.echo import members
from tests.support.services import seen

TRACE_ID = "1" * 32
CALLER = {
    "baggage": "bagtag.request_id=r-1,user.id=u-1,session.id=s-1,bagtag.tags=first,"
    "bagtag.metadata.tenant=acme,theirs=a+b;p=1,langfuse_user_id=u-1",
    "traceparent": f"00-{TRACE_ID}-{'2' * 16}-01",
}


async def who(request: Request):
    return JSONResponse(seen())


async def relay(request: Request):
    """Calls another host, with the headers that it was sent if it is asked to."""
    headers = dict(request.headers) if "forward" in request.query_params else {}
    async with httpx.AsyncClient(verify=False) as client:
        with bagtag.request(tags=() if "plain" in request.query_params else "second"):
            return JSONResponse((await client.get(request.query_params["url"], headers=headers)).json())


async def fail(request: Request):
    raise LookupError("the application's own")


ROUTES = [Route("/", who), Route("/relay", relay), Route("/fail", fail)]


@pytest.fixture(params=["starlette", "starlette-otel", "fastapi", "stock", "stock-outside", "mounted"])
def build(request):
    """Makes an app with each kind of server span, or none. Keywords add the middleware by hand."""
    kind = request.param

    def build(**by_hand):
        app = (Starlette if "starlette" in kind else FastAPI)(routes=ROUTES)
        if kind == "starlette-otel":
            app.add_middleware(
                pytest.importorskip("starlette.middleware.opentelemetry").OpenTelemetryMiddleware
            )
        if by_hand:
            app.add_middleware(RequestContextMiddleware, **by_hand)
        if kind == "mounted":
            inner, app = app, FastAPI()
            app.mount("/", inner)
        if "stock" in kind:
            pytest.importorskip("opentelemetry.instrumentation.asgi")
        if kind == "stock":
            from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
            from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor

            FastAPIInstrumentor.instrument_app(app)
            HTTPXClientInstrumentor().instrument(skip_dep_check=True)
            stack.callback(FastAPIInstrumentor.uninstrument_app, app)
            stack.callback(HTTPXClientInstrumentor().uninstrument)
        if kind == "stock-outside":
            from opentelemetry.instrumentation import asgi

            app = asgi.OpenTelemetryMiddleware(app)
        return TestClient(app, raise_server_exceptions=False)

    instrumented = "stock" in kind or kind == "starlette-otel"
    build.server_span = instrumented or (kind != "starlette" and find_spec("fastapi.telemetry") is not None)
    build.span_starts_first = build.server_span and kind in ("stock-outside", "mounted")
    with ExitStack() as stack:
        yield build


def test_an_unknown_caller_sets_only_the_request_id(spans, build):
    response = build().get("/", headers={**CALLER, "x-agent-user-id": "u-1", "x-agent-foundry-call-id": "c"})
    got = response.json()
    assert response.headers.get_list("x-request-id") == ["r-1"]
    assert [got[name] for name in ("user_id", "session_id", "call_id")] == [None] * 3
    assert not got["tags"] and not got["metadata"]
    assert set(got["baggage"]) == {"bagtag.request_id", "theirs"}
    assert (got["trace_id"] == TRACE_ID) is build.server_span
    for span in spans:
        assert span.attributes["bagtag.request_id"] == "r-1"
        assert not [name for name in span.attributes if "theirs" in name or name.startswith("user.")]


@pytest.mark.parametrize("how", ["variable", "by hand"])
def test_a_trusted_caller_is_believed_and_its_trace_goes_on(spans, sampled, build, how, monkeypatch):
    if how == "variable":
        monkeypatch.setenv("BAGTAG_TRUST_INBOUND", " True ")
    got = (build() if how == "variable" else build(trust=True)).get("/", headers=CALLER).json()
    assert (got["user_id"], got["session_id"], got["tags"]) == ("u-1", "s-1", ["first"])
    assert (got["metadata"], got["trace_id"]) == ({"tenant": "acme"}, TRACE_ID)
    assert set(got["baggage"]) == {"bagtag.request_id", "theirs", "langfuse_user_id"}
    assert {span.attributes["user.id"] for span in spans} == ({"u-1"} if sampled else set())
    assert any(span.kind is SpanKind.SERVER for span in spans) is (sampled and build.server_span)


def test_one_added_by_hand_overrides_the_variable(spans, build, monkeypatch):
    monkeypatch.setenv("BAGTAG_TRUST_INBOUND", "true")
    got = build(trust=False).get("/", headers=CALLER).json()
    assert got["user_id"] is None and "langfuse_user_id" not in got["baggage"]
    assert not [span for span in spans if "user.id" in span.attributes]


def test_a_second_service_tells_only_trusted_hosts(spans, build, echo):
    client = build(trust=True)
    for options in ({}, {"forward": 1}):
        told = client.get("/relay", params={"url": echo.by_address, **options}, headers=CALLER).json()
        assert set(members(told.get("baggage"))) <= {"bagtag.request_id", "theirs", "langfuse_user_id"}
        told = client.get("/relay", params={"url": echo.by_name, **options}, headers=CALLER).json()
        assert members(told["baggage"])["user.id"] == "u-1"
        assert members(told["baggage"])["bagtag.tags"] == '["first","second"]'
        assert "theirs=a+b;p=1" in told["baggage"].split(",")


@pytest.mark.parametrize("hosts", ["localhost", "*"])
def test_a_claim_that_was_not_believed_is_not_passed_on(spans, build, echo, hosts):
    bagtag.setup(trusted_hosts=hosts)
    client = build()
    for options in ({}, {"forward": 1}):
        told = client.get("/relay", params={"url": echo.by_name, **options}, headers=CALLER).json()
        assert set(members(told["baggage"])) == {"bagtag.request_id", "bagtag.tags", "theirs"}


def test_error_responses_have_a_generated_id(spans, build):
    client = build(trust=True)
    responses = [client.get("/fail"), client.get("/missing"), client.get("/")]
    assert [response.status_code for response in responses] == [500, 404, 200]
    ids = [response.headers["x-request-id"] for response in responses]
    assert len(set(ids)) == 3 and responses[2].json()["baggage"] == {"bagtag.request_id": ids[2]}
    assert {span.attributes["bagtag.request_id"] for span in spans} <= set(ids)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ([(b"x-request-id", b" abc-1 ")], "abc-1"),
        ([(b"x-request-id", b"one"), (b"x-request-id", b"two")], "one"),
        ([(b"x-request-id", b"one"), (b"baggage", b"a=1"), (b"baggage", b"bagtag.request_id=two")], "two"),
        ([(b"baggage", b"bagtag.request_id=a%20%C3%A9%3C")], "a%20%C3%A9%3C"),
        ([(b"baggage", b"bagtag.request_id=a%0D%0ASet-Cookie:x"), (b"x-request-id", b"ok")], "ok"),
        ([(b"x-request-id", b"x" * 201)], None),
        ([(b"x-request-id", b"<script>")], None),
        ([(b"x-request-id", b"\xff\x1b[2J")], None),
        ([(b"baggage", b"\xff\x1b=,;=%,user.id")], None),
        ([(b"baggage", b"\x1b" * 100_000)], None),
        ([(b"baggage", b"bagtag.metadata.a=" + b"[" * 4000)], None),
        ([(b"baggage", b"bagtag.metadata.a=" + b"[" * 200 + b"]" * 200)], None),
        ([(b"baggage", b"bagtag.metadata.a=" + b"[" * 201 + b"]" * 201)], None),
        ([(b"traceparent", b"\x1b-zz"), (b"traceparent", b"")], None),
    ],
)
def test_bad_headers_never_fail_a_request(bagtag_spans, caplog, headers, expected):
    app = FastAPI(routes=ROUTES)
    response = TestClient(RequestContextMiddleware(app, trust=True, foundry=True)).get("/", headers=headers)
    assert response.status_code == 200
    assert response.headers["x-request-id"] == (expected or f"{int(response.json()['request_id'], 16):032x}")
    assert not caplog.records


def test_a_trust_function_decides_for_each_request(caplog):
    async def has_key(scope):
        return dict(scope["headers"])[b"x-key"] == b"right"

    client = TestClient(RequestContextMiddleware(Starlette(routes=ROUTES), trust=has_key))
    keys = [{"x-key": "right"}, {"x-key": "wrong"}, {}]
    assert [client.get("/", headers=CALLER | key).json()["user_id"] for key in keys] == ["u-1", None, None]
    assert caplog.messages == ["The trust function raised KeyError, so the caller is not trusted"]


def test_trust_is_never_a_string():
    with pytest.raises(TypeError, match="True, False or a function"):
        RequestContextMiddleware(who, trust="false")


def test_the_applications_headers_are_its_own(spans):
    app = FastAPI()

    @app.get("/")
    def own(request: Request):
        return JSONResponse(request.headers["baggage"], headers={"X-Request-ID": "mine"})

    response = TestClient(app).get("/", headers=CALLER)
    assert (response.json(), response.headers.get_list("x-request-id")) == (CALLER["baggage"], ["mine"])


async def test_a_call_from_inside_a_request_starts_from_nothing(spans):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(Starlette(routes=ROUTES)), base_url="http://app")
    with bagtag.request(user_id="u-1") as outer:
        with trace.get_tracer("test").start_as_current_span("outer", kind=SpanKind.SERVER):
            got = (await client.get("/")).json()
            assert got["trace_id"] != bagtag.trace_id()
        assert bagtag.current() is outer
    assert got["user_id"] is None and got["request_id"] != outer.request_id
    assert all(span.attributes["user.id"] == "u-1" for span in spans.named("outer"))


def sign_in():
    bagtag.identify(user_id="u-2", metadata={"plan": "pro"})


async def sign_in_async():
    sign_in()


def sign_in_for_a_while():
    sign_in()
    yield


@pytest.mark.parametrize("dependency", [sign_in, sign_in_async, sign_in_for_a_while])
def test_identify_outranks_headers_through_the_body_and_background_tasks(spans, dependency, echo):
    app, later = FastAPI(dependencies=[Depends(dependency)]), []
    app.add_middleware(RequestContextMiddleware, trust=True)

    @app.middleware("http")
    async def own(request, call_next):
        return await call_next(request)

    def chunks():
        for _ in range(2):
            yield json.dumps(seen()) + "\n"

    async def async_chunks():
        for chunk in chunks():
            await asyncio.sleep(0)
            yield chunk

    async def async_task():
        later.append(seen())

    @app.get("/sync")
    def sync_route(tasks: BackgroundTasks):
        tasks.add_task(lambda: later.append(seen()))
        tasks.add_task(async_task)
        requests.get(echo.by_name)
        return StreamingResponse(chunks())

    @app.get("/async")
    async def async_route(tasks: BackgroundTasks):
        sync_route(tasks)
        return StreamingResponse(async_chunks())

    for path in ("/sync", "/async"):
        later.extend(map(json.loads, TestClient(app).get(path, headers=CALLER).text.splitlines()))
    assert len(later) == 8
    for got in later:
        assert (got["request_id"], got["user_id"], got["trace_id"]) == ("r-1", "u-2", TRACE_ID)
        assert (got["session_id"], got["tags"], got["metadata"]) == (None, [], {"plan": "pro"})
        assert "langfuse_user_id" not in got["baggage"]
    assert "u-1" not in json.dumps(echo.seen) and "u-2" in json.dumps(echo.seen)
    for span in spans.named("work") + spans.named("GET"):
        assert span.attributes["user.id"] == "u-2" and "session.id" not in span.attributes


def test_identify_adds_to_the_same_user_and_reaches_out_of_a_nested_request(spans):
    app = FastAPI()

    @app.get("/")
    def route():
        with bagtag.request(tags="inner"):
            bagtag.identify(user_id="u-1", tags="second")
            with bagtag.request(request_id="r-2"):
                assert bagtag.identify(thread_id=7).request_id == "r-2"
            inner = bagtag.current()
        return [inner.tags, inner.thread_id, seen()]

    client = TestClient(RequestContextMiddleware(app, trust=True))
    tags, thread_id, got = client.get("/", headers=CALLER).json()
    assert (set(tags), thread_id) == ({"first", "second", "inner"}, "7")
    assert (got["session_id"], got["tags"], got["thread_id"]) == ("s-1", ["first", "second"], "7")


def test_identify_outside_the_middleware_says_so_and_changes_nothing(caplog):
    with bagtag.request():
        assert bagtag.identify(user_id="u-1").user_id is None
    assert "does nothing outside the middleware" in caplog.text


def test_a_websocket_has_the_callers_id_and_the_signed_in_user(spans):
    app = FastAPI()

    @app.websocket("/", dependencies=[Depends(sign_in)])
    async def talk(socket: WebSocket):
        await socket.accept()
        async for _ in socket.iter_text():
            await socket.send_json(seen())

    with TestClient(app) as client, client.websocket_connect("/", headers=CALLER) as socket:
        assert (b"x-request-id", b"r-1") in socket.extra_headers
        for _ in range(2):
            socket.send_text("who?")
            assert socket.receive_json()["user_id"] == "u-2"


async def test_a_context_that_the_server_keeps_holds_no_request(bagtag_spans, caplog):
    kept = []

    async def receive():
        kept.append(copy_context())
        return {"type": "http.request"}

    async def send(message):
        kept.append(copy_context())

    async def app(scope, receive, send):
        sign_in()
        await receive()
        await JSONResponse({})(scope, receive, send)
        assert [context.run(bagtag.current) for context in kept] == [bagtag.RequestContext.EMPTY] * 3
        logging.warning("in a background task")

    scope = {"type": "http", "headers": []}
    await RequestContextMiddleware(app)(scope, receive, send)
    assert caplog.records[0].user_id == "u-2" and scope == {"type": "http", "headers": []}


@pytest.mark.parametrize("theirs", ["k=" + "v" * 6000, "k=1,j=2,k=3", "k=%09v%20;p;p=1", "k=" + "v" * 8190])
def test_other_peoples_baggage_goes_through_a_service_whole(bagtag_spans, build, echo, theirs):
    bagtag.setup(trusted_hosts="localhost")
    client, caller = build(), {"baggage": theirs, "x-request-id": "r-1"}
    told = client.get("/relay", params={"url": echo.by_name, "plain": 1}, headers=caller).json()
    assert sorted(set(told["baggage"].split(",")) - {"bagtag.request_id=r-1"}) == sorted(theirs.split(","))
    assert "bagtag.request_id=r-1" in told["baggage"] or told["x-request-id"] == "r-1"
    assert client.get("/", headers=caller).json()["baggage"]["k"] == members(theirs)["k"]


@pytest.mark.parametrize("how", ["instrumentor", "shutdown", "fixture"])
def test_a_middleware_keeps_its_baggage_filter(how):
    def read(request):
        return JSONResponse(dict(baggage.get_all(propagate.extract(request.headers))))

    client = TestClient(RequestContextMiddleware(Starlette(routes=[Route("/", read)])))
    if how == "instrumentor":
        LangChainInstrumentor().instrument()
    elif how == "fixture":
        with without_export():
            pass
    else:
        bagtag.shutdown()
    assert set(client.get("/", headers=CALLER).json()) == {"bagtag.request_id", "theirs"}


@pytest.mark.parametrize("trust", [False, True])
def test_only_a_trusted_caller_can_switch_recording_off(bagtag_spans, build, trust):
    build(trust=trust).get("/", headers={"traceparent": f"00-{TRACE_ID}-{'2' * 16}-00"})
    # A server span that starts outside the app, or outside the app that has the middleware, cannot know yet.
    if not (trust and build.span_starts_first):
        assert bool(bagtag_spans.named("work")) is not trust
