import asyncio
import json
from contextlib import ExitStack
from functools import partial

import aiohttp
import httpx
import httpx2
import openai
import pytest
import requests
from opentelemetry import baggage, propagate, trace
from opentelemetry import context as otel

import bagtag
from bagtag.integrations import activation
from bagtag.registry import INTEGRATIONS
from tests.support.echo import members
from tests.support.processes import free_port

WHO = {"user_id": "u 1", "session_id": "s-1", "tags": ["beta"], "metadata": {"tenant": "acme", "n": 1}}
SENT = {
    "bagtag.request_id": "r-1",
    "user.id": "u 1",
    "session.id": "s-1",
    "bagtag.tags": '["beta"]',
    "bagtag.metadata.tenant": "acme",
    "bagtag.metadata.n": "1",
}


async def with_httpx(module, url, headers=None):
    with module.Client(follow_redirects=True, verify=False) as client:
        return client.get(url, headers=headers).json()


async def with_async_httpx(module, url, headers=None):
    async with module.AsyncClient(follow_redirects=True, verify=False) as client:
        return (await client.get(url, headers=headers)).json()


async def with_requests(url, headers=None):
    return requests.get(url, headers=headers).json()


async def with_aiohttp(url, headers=None):
    async with aiohttp.ClientSession() as session, session.get(url, headers=headers) as response:
        return await response.json()


CLIENTS = {
    "httpx": partial(with_httpx, httpx),
    "httpx-async": partial(with_async_httpx, httpx),
    "httpx2": partial(with_httpx, httpx2),
    "httpx2-async": partial(with_async_httpx, httpx2),
    "requests": with_requests,
    "aiohttp": with_aiohttp,
}
STOCK = {
    "httpx": ("HTTPXClientInstrumentor", "HTTPX2ClientInstrumentor"),
    "requests": ("RequestsInstrumentor",),
    "aiohttp_client": ("AioHttpClientInstrumentor",),
}


@pytest.fixture(params=CLIENTS)
def get(request):
    return CLIENTS[request.param]


@pytest.fixture(params=[None, "before", "after"], ids=["alone", "stock-first", "stock-last"])
def stock(request, spans):
    """The stock client instrumentors, switched on before or after bagtag's hooks."""
    with ExitStack() as stack:
        for module, classes in STOCK.items() if request.param else ():
            for name in classes:
                instrumentor = getattr(pytest.importorskip(f"opentelemetry.instrumentation.{module}"), name)()
                instrumentor.instrument(skip_dep_check=True)
                stack.callback(instrumentor.uninstrument)
        for name in (
            ("httpx", "httpx2", "requests", "aiohttp", "baggage") if request.param == "before" else ()
        ):
            activation.disable(INTEGRATIONS[name])
            activation.enable(INTEGRATIONS[name])
        yield bool(request.param)


async def test_only_a_trusted_host_is_told_at_each_redirect(stock, get, echo):
    trusted, other = echo.by_name, echo.by_address
    with bagtag.request(request_id="r-1", **WHO), trace.get_tracer("test").start_as_current_span("call"):
        await get(f"{trusted}/to/{other}/to/{trusted}/end")
        trace_id = bagtag.trace_id()
    first, second, third = (seen["headers"] for seen in echo.seen)
    assert members(first["baggage"]) == members(third["baggage"]) == SENT
    assert trace_id in first["traceparent"] and trace_id in third["traceparent"]
    assert second.get("baggage") == ("bagtag.request_id=r-1" if stock else None)
    assert ("traceparent" in second) is stock


async def test_the_applications_own_headers_are_kept(stock, get, echo):
    own = {"Baggage": "mine=a+b;p=1"}
    with bagtag.request(request_id="r-1", **WHO):
        assert "mine=a+b;p=1" in (await get(echo.by_name, own))["baggage"].split(",")
        assert "mine=a+b;p=1" in (await get(echo.by_address, own))["baggage"].split(",")
        assert members((await get(echo.by_address, bagtag.inject()))["baggage"]) == SENT
    assert own == {"Baggage": "mine=a+b;p=1"}
    assert "baggage" not in await get(echo.by_name)


async def test_the_client_span_is_the_parent(stock, spans, get, echo):
    with bagtag.request(**WHO), trace.get_tracer("test").start_as_current_span("call"):
        headers = await get(echo.by_name)
    for span in spans[-1:]:
        assert span.name == ("GET" if stock else "call")
        assert f"{span.context.span_id:016x}" in headers["traceparent"]
        assert span.attributes["user.id"] == "u 1"


async def test_foundry_alone_gets_the_call_id(spans, get, echo, monkeypatch):
    monkeypatch.setenv("FOUNDRY_PROJECT_ENDPOINT", f"{echo.by_address}/api/projects/p")
    bagtag.setup()
    with bagtag.request(call_id="call-1", **WHO):
        await get(f"{echo.by_address}/to/{echo.by_name}/end")
    foundry, trusted = (seen["headers"] for seen in echo.seen)
    assert foundry["x-agent-foundry-call-id"] == "call-1" and "baggage" not in foundry
    assert "call-1" not in json.dumps(trusted)


async def test_overlapping_requests_share_a_client_and_a_request_object(stock, echo):
    async with httpx.AsyncClient(verify=False) as client, aiohttp.ClientSession() as session:
        shared = client.build_request("GET", echo.by_name)
        prepared = requests.Request("GET", echo.by_name).prepare()

        async def call(user):
            with bagtag.request(user_id=user, tags=user):
                response = await client.send(shared)
                assert response.request is shared
                async with session.get(echo.by_name) as other:
                    replies = [response.json(), await other.json()]
                replies.append(requests.Session().send(prepared).json())
            return {members(reply["baggage"]).get("user.id") for reply in replies}

        users = [*(f"u-{n}" for n in range(8)), None]
        assert await asyncio.gather(*map(call, users)) == [{user} for user in users]
    assert "baggage" not in shared.headers and "user.id" not in prepared.headers.get("baggage", "")


def test_an_error_holds_the_applications_request(spans):
    url = f"http://localhost:{free_port()}"
    with bagtag.request(**WHO):
        for get, kind in ((httpx.get, httpx.ConnectError), (requests.get, requests.ConnectionError)):
            with pytest.raises(kind) as raised:
                get(url)
            assert "baggage" not in raised.value.request.headers


def test_any_httpx_transport_is_covered(spans):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=dict(request.headers)))
    with bagtag.request(request_id="r-1", **WHO):
        response = httpx.Client(transport=transport).post("http://LocalHost:1", content=iter([b"body"]))
    assert members(response.json()["baggage"]) == SENT
    assert response.request.content == b"body"


def test_a_model_vendor_learns_nothing_about_the_user(stock, echo):
    client = openai.OpenAI(base_url=echo.by_address, api_key="unused")
    private = {"user_id": "private-1", "session_id": "private-2", "tags": "private-3"}
    with bagtag.request(**private, metadata={"tenant": "private-4"}), client:
        reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
    assert reply.choices[0].message.content == "Hello"
    assert "private" not in json.dumps(echo.seen)
    assert "baggage" not in echo.seen[0]["headers"]


def test_a_model_on_a_trusted_host_is_told_who_is_asking(stock, echo):
    with (
        bagtag.request(request_id="r-1", **WHO),
        openai.OpenAI(base_url=echo.by_name, api_key="unused") as client,
    ):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
    assert members(echo.seen[0]["headers"]["baggage"]) == SENT


def test_ordinary_baggage_holds_the_request_id_alone(spans):
    token = otel.attach(propagate.extract({"baggage": "user.id=u-1,bagtag.request_id=r-1,theirs=a%2bb;p"}))
    try:
        assert set(baggage.get_all()) == {"bagtag.request_id", "theirs"}
        with bagtag.request(**WHO) as context:
            assert context.request_id == "r-1"
            propagate.inject(carrier := {})
    finally:
        otel.detach(token)
    assert carrier == {"baggage": "bagtag.request_id=r-1,theirs=a%2bb;p"}


async def test_trusting_every_host_puts_it_all_in_ordinary_baggage(stock, get, echo):
    bagtag.setup(trusted_hosts="*")
    with bagtag.request(request_id="r-1", call_id="call-1", **WHO):
        assert baggage.get_all() == SENT
        propagate.inject(carrier := {})
        assert members(carrier["baggage"]) == members((await get(echo.by_address))["baggage"]) == SENT


def test_shutdown_takes_the_hooks_off(spans, echo):
    bagtag.shutdown()
    with bagtag.request(**WHO):
        assert "baggage" not in requests.get(echo.by_name).json()


def test_extracting_nothing_under_a_span_still_gives_an_empty_context(bagtag_spans):
    with bagtag.request(**WHO), trace.get_tracer("test").start_as_current_span("parent"):
        assert not propagate.extract({})


def test_each_call_has_the_baggage_of_its_moment(spans):
    with bagtag.request(request_id="r-1"):
        first = bagtag.inject()
        token = otel.attach(baggage.set_baggage("theirs", "1"))
        assert bagtag.inject() == {"baggage": "bagtag.request_id=r-1,theirs=1"}
        otel.detach(token)
        assert bagtag.inject() == first == {"baggage": "bagtag.request_id=r-1"}


@pytest.mark.parametrize(
    ("propagators", "trace_goes", "theirs_goes"),
    [
        ("", True, True),
        (" TraceContext ", True, False),
        ("none", False, False),
        ("unknown,baggage", True, True),
    ],
)
def test_otel_propagators_says_what_goes_beside_the_request(
    spans, echo, monkeypatch, propagators, trace_goes, theirs_goes
):
    monkeypatch.setenv("OTEL_PROPAGATORS", propagators)
    bagtag.setup()
    token = otel.attach(baggage.set_baggage("theirs", "1"))
    with bagtag.request(**WHO), trace.get_tracer("test").start_as_current_span("call"):
        told = requests.get(echo.by_name).json()
    otel.detach(token)
    assert ("traceparent" in told, "theirs" in members(told["baggage"])) == (trace_goes, theirs_goes)
    assert members(told["baggage"])["user.id"] == "u 1"


@pytest.mark.parametrize(("name", "header"), [("b3", "b3"), ("b3multi", "x-b3-traceid")])
def test_another_trace_format_is_written_and_read(bagtag_spans, echo, monkeypatch, name, header):
    pytest.importorskip("opentelemetry.propagators.b3")
    monkeypatch.setenv("OTEL_PROPAGATORS", name)
    bagtag.setup(trusted_hosts="localhost")
    with bagtag.request(), trace.get_tracer("test").start_as_current_span("call"):
        told, trace_id = requests.get(echo.by_name).json(), bagtag.trace_id()
    assert trace_id in told[header] and trace_id in told.pop("traceparent")
    with bagtag.request(bagtag.extract(told)):
        assert bagtag.trace_id() == trace_id
