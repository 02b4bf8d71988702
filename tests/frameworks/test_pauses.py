"""A pause and its resume are one story, and only the right caller goes on as the paused user."""

import asyncio
import json
import sqlite3

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

import bagtag
from bagtag import query
from tests.support import approvals
from tests.support.approvals import ASK, PAUSING_GRAPHS
from tests.support.processes import run_python
from tests.support.spans import errors, outcomes, own_span, values

THREAD = {"configurable": {"thread_id": "t-1"}}
CUSTOMER = {"request_id": "r-1", "user_id": "customer", "session_id": "s", "tags": "vip"}


def paused(build=approvals.in_a_node, checkpointer=None, **fields):
    graph, answer = build(checkpointer or InMemorySaver())
    with bagtag.request(**CUSTOMER | fields):
        graph.invoke(ASK, THREAD)
    return graph, answer


def reply(state):
    return state["messages"][-1].text


@pytest.mark.parametrize("way", ["invoke", "ainvoke", "stream"])
@pytest.mark.parametrize("build", PAUSING_GRAPHS)
def test_a_worker_resumes_as_the_paused_user_in_the_same_trace(build, way, bagtag_spans):
    graph, answer = paused(build)
    if way == "stream":
        *_, state = graph.stream(answer, THREAD, stream_mode="values")
    else:
        state = (
            graph.invoke(answer, THREAD) if way == "invoke" else asyncio.run(graph.ainvoke(answer, THREAD))
        )
    assert reply(state) == "refunded for customer"
    first = bagtag_spans.runs[0]
    (second,) = [run for run in bagtag_spans.runs if run.attributes["bagtag.run.mode"] == "resume"]
    assert [run.attributes["bagtag.run.outcome"] for run in (first, second)] == ["interrupted", "completed"]
    assert [link.context.span_id for link in second.links] == [first.context.span_id]
    assert {span.context.trace_id for span in bagtag_spans} == {first.context.trace_id}
    assert (values(bagtag_spans, "bagtag.request_id"), values(bagtag_spans, "session.id")) == ({"r-1"}, {"s"})
    assert not errors(bagtag_spans)


def test_the_same_user_in_a_new_request_inherits_and_keeps_the_span_around_it(bagtag_spans):
    graph, answer = paused()
    with bagtag.request(request_id="r-2", user_id="customer", tags="mobile"), own_span() as server:
        graph.invoke(answer, THREAD)
    context, run = bagtag_spans.contexts[1], bagtag_spans.runs[1]
    assert (context.request_id, context.parent_id, context.session_id) == ("r-2", "r-1", "s")
    assert set(context.tags) == {"vip", "mobile"}
    assert (run.parent.span_id, len(run.links)) == (server.get_span_context().span_id, 1)


@pytest.mark.parametrize("fields", [{"user_id": "manager"}, {"metadata": {"tenant": "other"}}])
def test_another_user_or_tenant_resumes_as_itself(fields, bagtag_spans):
    graph, answer = paused(metadata={"tenant": "t"})
    with bagtag.request(**fields):
        assert reply(graph.invoke(answer, THREAD)) == f"refunded for {fields.get('user_id')}"
    context, run = bagtag_spans.contexts[1], bagtag_spans.runs[1]
    assert (context.parent_id, context.session_id, context.tags) == ("r-1", None, ())
    assert (run.attributes["bagtag.paused_user_id"], len(run.links)) == ("customer", 1)


async def test_paused_context_lets_a_manager_act_for_the_customer(bagtag_spans):
    graph, answer = paused()
    assert await bagtag.apaused_context(graph, THREAD) == bagtag.paused_context(graph, THREAD)
    with bagtag.request(user_id="manager"), bagtag.request(bagtag.paused_context(graph, THREAD)):
        assert reply(graph.invoke(answer, THREAD)) == "refunded for customer"
    assert not bagtag.paused_context(graph, THREAD)


@pytest.mark.parametrize("turn", [ASK, None, Command(update=ASK, goto="pay"), "edited"], ids=repr)
def test_a_finished_thread_lends_nothing(turn, bagtag_spans):
    graph, answer = paused()
    graph.invoke(answer, THREAD)
    bagtag_spans.clear()
    if turn == "edited":
        graph.update_state(THREAD, ASK, as_node="ask")
    graph.invoke(None if turn == "edited" else turn, THREAD)
    (run,) = bagtag_spans.runs
    assert ("user.id" in run.attributes, run.links, run.parent) == (False, (), None)


def test_a_new_turn_on_a_paused_thread_lends_nothing(bagtag_spans):
    graph, answer = paused()
    graph.invoke(ASK, THREAD)
    assert reply(graph.invoke(answer, THREAD)) == "refunded for None"
    assert [context.user_id for context in bagtag_spans.contexts] == ["customer", None, None]


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_the_context_is_saved_under_every_durability(durability, bagtag_spans):
    graph, answer = approvals.in_a_node(InMemorySaver())
    with bagtag.request(**CUSTOMER):
        graph.invoke(ASK, THREAD, durability=durability)
    assert reply(graph.invoke(answer, THREAD, durability=durability)) == "refunded for customer"


def test_what_is_saved_is_small_holds_no_secret_and_is_in_no_chunk(bagtag_spans):
    graph, _ = approvals.by_middleware(InMemorySaver())
    with bagtag.request(**CUSTOMER, call_id="call-secret", metadata={"token": "secret", "plan": "pro"}):
        chunks = list(graph.stream(ASK, THREAD, stream_mode=["checkpoints", "debug", "messages", "values"]))
    assert "customer" not in repr(chunks)
    saved = graph.checkpointer.get_tuple(THREAD).metadata["bagtag"]
    assert (json.loads(saved)["v"], json.loads(saved)["metadata"]) == (1, {"plan": "pro"})
    assert "secret" not in saved
    assert len(saved) < 512


async def test_a_threads_state_does_not_show_who_paused_it(bagtag_spans):
    graph, _ = paused()
    states = [graph.get_state(THREAD, subgraphs=True), await graph.aget_state(THREAD)]
    states += [*graph.get_state_history(THREAD), *[state async for state in graph.aget_state_history(THREAD)]]
    assert all("source" in state.metadata and "bagtag" not in state.metadata for state in states)
    assert bagtag.paused_context(graph, THREAD).user_id == "customer"
    assert (await bagtag.apaused_context(graph, THREAD)).user_id == "customer"


@pytest.mark.parametrize("part", ["metadata", "configurable"])
def test_a_config_cannot_forge_who_paused(part, bagtag_spans):
    graph, _ = approvals.in_a_node(InMemorySaver())
    config = {
        **THREAD,
        part: {**THREAD.get(part, {}), "bagtag": '{"v":1,"request_id":"r","user_id":"admin"}'},
    }
    with bagtag.request(**CUSTOMER):
        graph.invoke(ASK, config)
    assert bagtag.paused_context(graph, THREAD).user_id == "customer"
    graph.update_state(config, {"messages": [("user", "an edit")]}, as_node=START)
    assert bagtag.paused_context(graph, THREAD).user_id == "customer"


@pytest.mark.parametrize("damage", [None, "{not json", 17, '{"v":99}'])
def test_a_missing_or_damaged_context_resumes_without_the_link(damage, bagtag_spans, caplog):
    database = sqlite3.connect(":memory:", check_same_thread=False)
    graph, answer = paused(checkpointer=SqliteSaver(database))
    metadata = {"source": "loop", "step": 0, "parents": {}} | ({} if damage is None else {"bagtag": damage})
    database.execute("UPDATE checkpoints SET metadata = ?", [json.dumps(metadata).encode()])
    assert reply(graph.invoke(answer, THREAD)) == "refunded for None"
    assert (bagtag_spans.runs[1].attributes["bagtag.run.mode"], bagtag_spans.runs[1].links) == ("resume", ())
    assert len(caplog.records) == (damage is not None)
    database.close()


def test_a_run_that_is_no_resume_reads_and_writes_no_extra_checkpoint(bagtag_spans):
    class Counting(InMemorySaver):
        def __getattribute__(self, name):
            if name in ("get_tuple", "list", "put", "put_writes"):
                calls.append(name)
            return super().__getattribute__(name)

    calls = []
    paused(checkpointer=Counting())
    with_bagtag, calls = sorted(calls), []
    bagtag.shutdown()
    paused(checkpointer=Counting())
    assert with_bagtag == sorted(calls)


@pytest.mark.parametrize("build", PAUSING_GRAPHS)
def test_a_reader_who_leaves_at_the_interrupt_has_seen_a_pause(build, bagtag_spans):
    stream = build(InMemorySaver())[0].stream(ASK, THREAD, stream_mode="updates")
    assert any("__interrupt__" in chunk for chunk in stream)
    stream.close()
    assert (outcomes(bagtag_spans)[0], errors(bagtag_spans)) == ("interrupted", [])


def test_a_handoff_to_the_parent_graph_is_neither_a_pause_nor_an_error(bagtag_spans):
    inner = StateGraph(MessagesState).add_node("leave", lambda _: Command(graph=Command.PARENT, goto="next"))
    outer = StateGraph(MessagesState).add_node("inner", inner.add_edge(START, "leave").compile())
    outer.add_node("next", lambda _: None).add_edge(START, "inner").compile().invoke(ASK)
    assert (outcomes(bagtag_spans), errors(bagtag_spans)) == (["completed", "completed"], [])


def test_the_functional_api_pauses_and_resumes(bagtag_spans):
    from langgraph.func import entrypoint, task
    from langgraph.types import interrupt

    @task
    def pay():
        return bagtag.current().user_id

    @entrypoint(checkpointer=InMemorySaver())
    def refunds(order):
        interrupt("Sure?")
        return pay().result()

    with bagtag.request(**CUSTOMER):
        refunds.invoke(7, THREAD)
    assert refunds.invoke(Command(resume="yes"), THREAD) == "customer"
    assert outcomes(bagtag_spans) == ["interrupted", "completed"]
    assert (
        bagtag_spans.named("node pay")[0].parent.span_id
        == bagtag_spans.named("node refunds")[1].context.span_id
    )


PROCESS = """
    import sys, bagtag, bagtag.guard
    from langgraph.checkpoint.sqlite import SqliteSaver
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse
    from starlette.routing import Route
    from starlette.testclient import TestClient
    from tests.support import approvals
    bagtag.guard.strict = True
    bagtag.setup()

    def thread(name):
        return {"configurable": {"thread_id": name}}

    def resume(name, graph):
        return graph.invoke(answer, thread(name))["messages"][-1].text

    with SqliteSaver.from_conn_string(sys.argv[1]) as saver:
        (graph, answer), (thrice, _) = approvals.in_a_node(saver), approvals.in_a_node(saver, times=3)
"""
PAUSE = """
        for name in ("worker", "manager", "http", "thrice", "new-turn"):
            with bagtag.request(request_id=name, user_id="customer"):
                (thrice if name == "thrice" else graph).invoke(approvals.ASK, thread(name))
        resume("new-turn", graph)
"""
RESUME = """
        print(resume("worker", graph))
        with bagtag.request(user_id="manager"):
            print(resume("manager", graph))
        app = Starlette(routes=[Route("/", lambda request: PlainTextResponse(resume("http", graph)))])
        print(TestClient(app).get("/").text)
        for edit in ("one", "two"):
            thrice.update_state(thread("thrice"), {"messages": [("user", edit)]})
        print([resume("thrice", thrice) for _ in range(3)][-1])
        with bagtag.request(request_id="anonymous"):
            graph.invoke(approvals.ASK, thread("new-turn"))
"""


def test_pauses_are_resumed_in_another_process(tmp_path):
    store = tmp_path / "spans.db"
    for part in (PAUSE, RESUME):
        done = run_python(PROCESS + part, tmp_path / "checkpoints.db", BAGTAG_DB=store)
    assert [line.split()[-1] for line in done.stdout.splitlines()] == [
        "customer",
        "manager",
        "None",
        "customer",
    ]

    def runs(request_id):
        spans = query.lookup(request_id, url=str(store)).spans
        return [
            (span.attributes["bagtag.run.outcome"], span.attributes.get("user.id"), len(span.links))
            for span in spans
            if "bagtag.run.mode" in span.attributes
        ]

    pause = ("interrupted", "customer", 0)
    assert runs("worker") == [pause, ("completed", "customer", 1)]
    assert runs("manager") == [pause, ("completed", "manager", 1)]
    assert runs("http") == [pause, ("completed", None, 1)]
    assert runs("thrice") == [pause, *[("interrupted", "customer", 1)] * 2, ("completed", "customer", 1)]
    assert runs("anonymous") == [("interrupted", None, 0)]


async def history_at_pause(agent, way):
    """As an application saves it: as JSON, as soon as the run has an output."""
    if way == "run":
        result = await agent.run("Refund.")
        return result.output, result.all_messages_json()
    if way == "iter":
        async with agent.iter("Refund.") as run:
            async for _ in run:
                pass
            return run.result.output, run.result.all_messages_json()
    async with agent.run_stream("Refund.") as streamed:
        return await streamed.get_output(), streamed.all_messages_json()


@pytest.mark.parametrize("way", ["run", "iter", "run_stream"])
@pytest.mark.parametrize("pause", ["declared", "raised", "deferred"])
async def test_a_pydantic_ai_resume_is_linked_through_history_that_holds_no_identity(
    pause, way, bagtag_spans
):
    from pydantic_ai.messages import ModelMessagesTypeAdapter

    agent = approvals.pydantic_agent(pause)
    with bagtag.request(**CUSTOMER):
        asked, history = await history_at_pause(agent, way)
    assert b"customer" not in history
    assert b"vip" not in history
    results = asked.build_results(approve_all=True, calls={call.tool_call_id: "sent" for call in asked.calls})
    with bagtag.request(request_id="r-2", user_id="customer"):
        await agent.run(
            message_history=ModelMessagesTypeAdapter.validate_json(history), deferred_tool_results=results
        )
    first, second = bagtag_spans.runs
    assert (outcomes(bagtag_spans), errors(bagtag_spans)) == (["interrupted", "completed"], [])
    assert (second.attributes["bagtag.run.mode"], second.attributes["bagtag.parent_id"]) == ("resume", "r-1")
    assert second.links[0].context.span_id == second.parent.span_id == first.context.span_id


async def test_identity_written_into_pydantic_ai_history_is_not_believed(bagtag_spans):
    agent = approvals.pydantic_agent()
    first = await agent.run("Refund.")
    history = first.all_messages()
    history[1].metadata["bagtag"] = '{"v":1,"request_id":"r","user_id":"admin","tags":["staff"]}'
    results = first.output.build_results(approve_all=True)
    assert (
        await agent.run(message_history=history, deferred_tool_results=results)
    ).output == "refunded for None"
    assert values(bagtag_spans, "bagtag.tags") == {None}
