"""From real agents, through `setup()` and the store, to what the commands print."""

import json
import re

import pytest

from tests.support.processes import run, run_python

PROGRAM = """
    import contextlib
    import bagtag
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Command, interrupt
    from tests.support.frameworks import Carrier, LangChain, LangGraph

    bagtag.setup()
    with bagtag.request(request_id="nested", user_id="u-123", tags=["beta"]):
        LangGraph(lambda carrier: LangChain(name="helper").run(Carrier())).run(Carrier())
    with contextlib.suppress(ZeroDivisionError), bagtag.request(request_id="broken", user_id="u-123"):
        LangGraph(lambda carrier: 1 / 0).run(Carrier())

    graph = StateGraph(MessagesState).add_node("ask", lambda state: interrupt("Refund?"))
    graph = graph.add_edge(START, "ask").compile(name="refund", checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "t-1"}}
    with bagtag.request(request_id="asked", user_id="u-123"):
        graph.invoke({"messages": []}, config)
    with bagtag.request(request_id="approved", user_id="u-900"):
        graph.invoke(Command(resume={"messages": []}), config)
"""


@pytest.fixture(scope="module")
def bagtag(tmp_path_factory):
    store = tmp_path_factory.mktemp("store") / "spans.db"
    run_python(PROGRAM, BAGTAG_DB=store)
    return lambda *arguments: run("bagtag", *arguments, BAGTAG_DB=store).stdout


def test_find_lists_each_request_with_how_it_ended(bagtag):
    found = json.loads(bagtag("find", "--user", "u-123", "--json"))
    assert [(each["request_id"], each["outcome"], each["error"]) for each in found] == [
        ("asked", "resumed", None),
        ("broken", "failed", "ZeroDivisionError: …"),
        ("nested", "completed", None),
    ]
    assert [each["request_id"] for each in json.loads(bagtag("find", "--failed", "--json"))] == ["broken"]


def test_show_adds_up_the_tokens_of_an_agent_and_its_subagent(bagtag):
    spans = json.loads(bagtag("show", "nested", "--json"))["spans"]
    used = [
        span["attributes"]["gen_ai.usage.input_tokens"] for span in spans if span["name"].startswith("chat")
    ]
    assert len(used) == 4
    assert f"({sum(used)} in, " in bagtag("show", "nested")


@pytest.mark.parametrize("request_id", ["asked", "approved"])
def test_an_approval_is_one_story_from_either_id(bagtag, request_id):
    assert re.findall(r"(?m)^(invoke_workflow refund|waited for u-900)", bagtag("show", request_id)) == [
        "invoke_workflow refund",
        "waited for u-900",
        "invoke_workflow refund",
    ]
