"""The real LangGraph server, with its in-memory runtime, on loopback."""

import json
from contextlib import ExitStack

import httpx
import pytest
from langgraph.pregel.remote import RemoteGraph
from opentelemetry import trace

import bagtag
from tests.support.otlp import receiver
from tests.support.processes import eventually, free_port, serving

pytest.importorskip("langgraph_api")
get_sync_client = pytest.importorskip("langgraph_sdk").get_sync_client

AUTH = """
from langgraph_sdk import Auth
import bagtag

auth = Auth()

@auth.authenticate
async def authenticate(authorization: str | None):
    bagtag.identify(metadata={"plan": "pro"})
    return {"identity": (authorization or "Bearer nobody").split()[1]}
"""
GRAPH = """
from typing import TypedDict
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel
import bagtag

bagtag.setup()

class State(TypedDict, total=False):
    pause: bool
    seen: dict

class Context(BaseModel):
    request_context: bagtag.RequestContext | None = None

def who(state, config):
    if state.get("pause"):
        interrupt("Go on?")
    seen = bagtag.current().model_dump(mode="json")
    return {"seen": {**seen, "trace_id": bagtag.trace_id(), "keys": list(config["configurable"])}}

graph = StateGraph(State, context_schema=Context).add_node(who).add_edge(START, "who").compile()
"""
FORGED = {"context": json.dumps({"v": 1, "request_id": "r", "user_id": "ann"}), "trusted": True}
NAMES_ANN = {"langgraph_auth_user_id": "ann", "user_id": "ann", "__bagtag_request__": FORGED}
CLAIMS = [
    {"metadata": {"langfuse_user_id": "ann", "langfuse_session_id": "ann", "user_id": "ann"}},
    {"config": {"metadata": {"langfuse_user_id": "ann"}, "configurable": NAMES_ANN}},
    {"context": {"request_context": {"user_id": "ann"}, **NAMES_ANN}},
    {"checkpoint": NAMES_ANN},
    {"headers": {"baggage": "user.id=ann", "x-user-id": "ann", "x-agent-user-id": "ann"}},
]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """The address of each server. They start side by side, since each takes seconds."""
    kinds = {
        "signed-in": ({"auth": {"path": "./auth.py:auth"}}, False),
        "open": ({}, False),
        "trusting": ({}, True),
    }
    urls = {}
    with ExitStack() as stack:
        urls["collector"] = collector = stack.enter_context(receiver())
        for kind, (config, trust) in kinds.items():
            folder, port = tmp_path_factory.mktemp(kind), free_port()
            (folder / "auth.py").write_text(AUTH)
            (folder / "graph.py").write_text(GRAPH)
            config = {"dependencies": ["."], "graphs": {"g": "./graph.py:graph"}, **config}
            (folder / "langgraph.json").write_text(json.dumps(config))
            url = urls[kind] = f"http://127.0.0.1:{port}"
            command = (
                f"langgraph dev --no-browser --no-reload --host 127.0.0.1 --port {port} --studio-url {url}"
            )
            offline = {
                "LANGGRAPH_CLI_NO_ANALYTICS": 1,
                "LANGGRAPH_NO_VERSION_CHECK": "true",
                "LANGSMITH_ENDPOINT": url,
            }
            output = stack.enter_context((folder / "output").open("w"))
            stack.enter_context(
                serving(
                    *command.split(),
                    cwd=folder,
                    output=output,
                    BAGTAG_TRUST_INBOUND=trust,
                    CRON_SCHEDULER_SLEEP_TIME=1,
                    **offline,
                    **collector.env,
                )
            )
        for kind in kinds:
            eventually(lambda kind=kind: answers(urls[kind]), 200)
        yield urls


def answers(url):
    try:
        return httpx.get(f"{url}/ok").is_success
    except httpx.TransportError:
        return False


def client_of(url, user="bob", **headers):
    return get_sync_client(url=url, api_key=None, headers={"Authorization": f"Bearer {user}", **headers})


def test_a_run_has_the_id_that_the_caller_got_and_the_signed_in_user(servers):
    url = servers["signed-in"]
    response = httpx.post(
        f"{url}/runs/wait",
        json={"assistant_id": "g", "input": {}},
        headers={"Authorization": "Bearer ann"},
        timeout=60,
    )
    seen = response.json()["seen"]
    assert (seen["request_id"], seen["user_id"]) == (response.headers["x-request-id"], "ann")
    assert seen["metadata"]["plan"] == "pro"
    assert not [key for key in seen["keys"] if "bagtag_request" in key]

    def exported():
        return [span for span in servers["collector"].spans if span["trace_id"] == seen["trace_id"]]

    assert {span["attributes"]["user.id"] for span in eventually(exported)} == {"ann"}


def test_so_do_background_runs_and_streams_of_several_users(servers):
    waiting = []
    for user in ("ann", "bob"):
        client = client_of(servers["signed-in"], user, **{"X-Request-ID": f"r-{user}"})
        thread = client.threads.create()["thread_id"]
        waiting.append((client, thread, client.runs.create(thread, "g", input={})["run_id"]))
    seen = [client.runs.join(thread, run)["seen"] for client, thread, run in waiting]
    *_, last = client_of(servers["signed-in"], "cat", **{"X-Request-ID": "r-cat"}).runs.stream(
        thread, "g", input={}
    )
    seen.append(last.data["seen"])
    assert [(each["request_id"], each["user_id"]) for each in seen] == [
        (f"r-{u}", u) for u in ("ann", "bob", "cat")
    ]


@pytest.mark.parametrize(("kind", "user"), [("signed-in", "bob"), ("open", None)])
@pytest.mark.parametrize("claim", CLAIMS, ids=lambda claim: next(iter(claim)))
def test_nothing_that_a_caller_sends_names_the_user(servers, kind, user, claim):
    client = client_of(servers[kind])
    seen = client.runs.wait(client.threads.create()["thread_id"], "g", input={}, **claim)["seen"]
    assert (seen["user_id"], seen["session_id"]) == (user, None)


def test_an_assistant_cannot_name_the_user_either(servers):
    client = client_of(servers["open"])
    claims = {"config": {"configurable": NAMES_ANN}, "metadata": {"langfuse_user_id": "ann"}}
    assistant = client.assistants.create("g", **claims)["assistant_id"]
    assert client.runs.wait(None, assistant, input={})["seen"]["user_id"] is None


def test_an_anonymous_resume_is_not_the_paused_user(servers):
    ann = client_of(servers["trusting"], baggage="bagtag.request_id=r-1,user.id=ann")
    thread = ann.threads.create()["thread_id"]
    ann.runs.wait(thread, "g", input={"pause": True})
    seen = client_of(servers["trusting"]).runs.wait(thread, "g", command={"resume": "yes"})["seen"]
    assert (seen["user_id"], seen["parent_id"]) == (None, "r-1")


@pytest.mark.parametrize(("kind", "user"), [("trusting", "ann"), ("open", None), ("signed-in", "bob")])
def test_a_remote_graph_and_its_run_are_one_request(servers, bagtag_spans, kind, user):
    bagtag.setup(trusted_hosts="127.0.0.1")
    with (
        bagtag.request(user_id="ann", metadata={"tenant": "acme"}) as sent,
        trace.get_tracer("test").start_as_current_span("call"),
    ):
        seen = RemoteGraph("g", sync_client=client_of(servers[kind])).invoke({})["seen"]
        same_trace = seen["trace_id"] == bagtag.trace_id()
    assert (seen["request_id"], seen["user_id"]) == (sent.request_id, user)
    assert same_trace is (seen["metadata"].get("tenant") == "acme") is (kind == "trusting")


@pytest.mark.parametrize(("kind", "user"), [("signed-in", "bob"), ("open", None)])
def test_a_cron_job_runs_as_the_user_who_made_it(servers, kind, user):
    client = client_of(servers[kind], **{"X-Request-ID": "r-1"})
    thread = client.threads.create()["thread_id"]
    claims = {"configurable": {**NAMES_ANN, "langgraph_auth_user": {"identity": "ann"}}}
    cron = client.crons.create_for_thread(thread, "g", schedule="* * * * * *", input={}, config=claims)
    seen = eventually(lambda: client.threads.get_state(thread)["values"].get("seen"))
    client.crons.delete(cron["cron_id"])
    assert seen["user_id"] == user and seen["request_id"] not in (None, "r", "r-1")
