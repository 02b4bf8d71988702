import json

import pytest
import requests
from opentelemetry import baggage, propagate
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

import bagtag
from bagtag.asgi import RequestContextMiddleware
from tests.support.echo import members
from tests.support.processes import run_python
from tests.support.services import seen

PLATFORM = {"x-agent-foundry-call-id": "Call/+=" + "c" * 300, "x-agent-user-id": "foundry-user"}


def call(handler, headers=PLATFORM, **by_hand):
    app = Starlette(routes=[Route("/", lambda request: JSONResponse(handler()))])
    return (
        TestClient(RequestContextMiddleware(app, **by_hand) if by_hand else app)
        .get("/", headers=headers)
        .json()
    )


def ids():
    context = bagtag.current()
    return [context.call_id, context.user_id, context.session_id, context.platform_headers()]


@pytest.fixture
def hosted(monkeypatch):
    monkeypatch.setenv("FOUNDRY_HOSTING_ENVIRONMENT", "hosted")
    monkeypatch.setenv("FOUNDRY_AGENT_SESSION_ID", "s-1")


def test_the_platforms_headers_are_read_when_hosted(hosted, spans):
    call_id = PLATFORM["x-agent-foundry-call-id"]
    assert call(ids) == [call_id, "foundry-user", "s-1", {"x-agent-foundry-call-id": call_id}]
    assert call(ids, {}) == [None, None, "s-1", {}]
    assert call(ids, foundry=False) == [None, None, None, {}]


def test_elsewhere_they_are_read_only_on_request():
    assert call(ids, trust=True) == [None, None, None, {}]
    assert call(ids, foundry=True)[1] == "foundry-user"


def test_the_platforms_user_outranks_baggage(hosted):
    assert call(ids, {**PLATFORM, "baggage": "user.id=u-1,session.id=s-2"}, trust=True)[1:3] == [
        "foundry-user",
        "s-1",
    ]


@pytest.mark.parametrize("hosts", ["localhost", "*"])
def test_the_platforms_user_is_never_sent_on(hosted, spans, echo, hosts):
    bagtag.setup(trusted_hosts=hosts)

    def send_everywhere():
        bagtag.identify(user_id=bagtag.current().user_id, tags="beta")
        with bagtag.request(bagtag.current().child()):
            propagate.inject(carrier := {})
            return [carrier, bagtag.inject(), requests.get(echo.by_name).json()]

    sent = json.dumps(call(send_everywhere))
    assert "session.id=s-1" in sent and "foundry-user" not in sent and "Call" not in sent


def test_the_call_id_outlasts_identify(hosted, spans):
    def handler():
        bagtag.identify(user_id="u-1")
        return [*ids()[:3], bagtag.extract(bagtag.inject()).user_id]

    assert call(handler) == [PLATFORM["x-agent-foundry-call-id"], "u-1", "s-1", "u-1"]


def test_anonymous_callers_do_not_share_the_sessions_store(hosted, spans):
    def visit():
        known = bagtag.current().store.contains("key")
        bagtag.current().store.set("key", 1)
        return known

    assert [call(visit, {}), call(visit, {})] == [False, False]


def test_it_agrees_with_the_platforms_sdk():
    pytest.importorskip("azure.ai.agentserver.core")
    run_python(
        """
        import bagtag
        from azure.ai.agentserver import core
        from azure.ai.agentserver.core.platform_headers import FOUNDRY_CALL_ID, USER_ID
        from starlette.responses import JSONResponse
        from starlette.routing import Route
        from starlette.testclient import TestClient

        def compare(request):
            # The SDK's core leaves this step to its protocol packages.
            theirs = core.FoundryAgentRequestContext(
                call_id=request.headers.get(FOUNDRY_CALL_ID),
                user_id=request.headers.get(USER_ID),
                session_id=request.app.config.session_id,
            )
            return JSONResponse([
                [each.call_id, each.user_id, each.session_id, each.platform_headers()]
                for each in (bagtag.current(), theirs)
            ])

        bagtag.setup()
        # Without this the host would configure Azure's telemetry, which calls outside hosts.
        client = TestClient(core.AgentServerHost(routes=[Route("/", compare)], configure_observability=None))
        for headers in ({FOUNDRY_CALL_ID: "a/b+c==", USER_ID: "u-1"}, {USER_ID: "u-1"}, {}):
            response = client.get("/", headers=headers)
            ours, theirs = response.json()
            assert ours == theirs and ours[1:3] == [headers.get(USER_ID), "s-1"], (ours, theirs)
            assert len(response.headers.get_list("x-request-id")) == 1
        """,
        FOUNDRY_HOSTING_ENVIRONMENT="hosted",
        FOUNDRY_AGENT_SESSION_ID="s-1",
    )


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, None),
        ({"x-request-id": "mine"}, "mine"),
        ({"x-request-id": "mine", "traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}, "1" * 32),
    ],
)
def test_the_id_that_the_platforms_host_answers_with_is_the_requests(bagtag_spans, headers, expected):
    core = pytest.importorskip("azure.ai.agentserver.core")
    routes = [Route("/", lambda request: JSONResponse(seen()))]
    client = TestClient(core.AgentServerHost(routes=routes, configure_observability=None))
    response = client.get("/", headers=headers)
    (request_id,) = response.headers.get_list("x-request-id")
    assert request_id == response.json()["request_id"] == (expected or request_id)
    assert {span.attributes["bagtag.request_id"] for span in bagtag_spans} == {request_id}

    # A calling service's request goes on, and the host's answer is then the id of its trace.
    caller = {"baggage": "bagtag.request_id=r-1", "traceparent": f"00-{'3' * 32}-{'2' * 16}-01"}
    response = client.get("/", headers=caller)
    assert (response.json()["request_id"], response.json()["trace_id"]) == (
        "r-1",
        response.headers["x-request-id"],
    )


MEMBERS = "azure.ai.agentserver.session_id=s-2,azure.ai.agentserver.conversation_id=c-1"


@pytest.mark.parametrize("headers", [PLATFORM, {}])
def test_a_request_may_name_its_own_session_and_conversation(hosted, spans, headers):
    def handler():
        context = bagtag.current()
        known = context.store.contains("key")
        context.store.set("key", 1)
        return [context.session_id, context.thread_id, known and not context.user_id]

    for _ in range(2):
        assert call(handler, {**headers, "baggage": MEMBERS}) == ["s-2", "c-1", False]
    assert call(handler, {**headers, "baggage": MEMBERS}, foundry=False) == [None, None, False]


@pytest.mark.parametrize("headers", [PLATFORM, {}])
def test_so_may_the_platforms_host(hosted, bagtag_spans, headers):
    pytest.importorskip("azure.ai.agentserver.core")

    def handler():
        for name, value in members(MEMBERS).items():
            baggage.set_baggage(name, value)  # As the host's protocol packages do.
        return [bagtag.current().session_id, bagtag.current().thread_id]

    assert call(handler, headers) == ["s-2", "c-1"]
