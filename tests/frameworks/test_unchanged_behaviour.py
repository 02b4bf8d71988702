"""An application, and its own tests, behave the same with bagtag on as with it off."""

import inspect
from unittest import mock

import pydantic
import pytest
from langchain_core.runnables import RunnableGenerator, RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

import bagtag
from tests.support.processes import run_python

pytestmark = pytest.mark.usefixtures("bagtag_spans")


def asking_graph():
    graph = StateGraph(dict).add_node("ask", lambda state: {"answer": interrupt("sure?")})
    return graph.add_edge(START, "ask").compile(InMemorySaver())


async def test_a_hooked_async_method_can_be_mocked_with_autospec():
    chain = RunnableLambda(str.upper)
    with mock.patch.object(
        RunnableLambda, "ainvoke", autospec=True, side_effect=RunnableLambda.ainvoke
    ) as spy:
        assert await chain.ainvoke("a") == "A"
    spy.assert_awaited_once_with(chain, "a")


async def test_a_pydantic_model_can_have_a_decorated_async_method():
    class Service(pydantic.BaseModel):
        @bagtag.request(user_id="u-123")
        async def who(self):
            return bagtag.current().user_id

    assert await Service().who() == "u-123"


def test_a_chain_that_cannot_stream_refuses_at_the_call():
    async def only_async(chunks):
        yield "a"

    def only_sync(chunks):
        yield "a"

    with pytest.raises(NotImplementedError):
        RunnableGenerator(only_async).stream("a")
    with pytest.raises(NotImplementedError):
        RunnableGenerator(only_sync).astream("a")


async def test_a_stream_that_one_method_passes_to_another_is_one_run(bagtag_spans):
    def who(chunks):
        yield bagtag.current().user_id

    async def awho(chunks):
        yield bagtag.current().user_id

    chain = RunnableGenerator(who, awho)
    with bagtag.request(user_id="u-123"):
        stream, astream = chain.stream("a"), chain.astream("a")
    assert [*stream, *[chunk async for chunk in astream]] == ["u-123", "u-123"]
    assert bagtag_spans.tree() == "invoke_workflow who\n" * 2


def test_a_models_event_stream_gives_no_new_warning():
    # LangChain gives each warning once in a process.
    done = run_python("""
        import warnings
        import bagtag
        from bagtag.cli.demo.models import langchain_model

        bagtag.setup()
        model = langchain_model("hello")
        with warnings.catch_warnings(action="error"):
            print(model.stream_events("hi", version="v3").text)
    """)
    assert done.stdout == "hello\n"


async def test_the_warning_for_a_graphs_old_event_stream_names_the_caller():
    graph = asking_graph()
    if "warnings.warn" not in inspect.getsource(type(graph).astream_events):
        pytest.skip("this LangGraph has not deprecated it")
    with pytest.warns(DeprecationWarning, match="astream_events") as caught:
        await graph.astream_events({}, version="v3")
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("mode", ["checkpoints", "debug"])
def test_a_resumed_stream_does_not_show_the_saved_context(mode):
    graph, config = asking_graph(), {"configurable": {"thread_id": "t-1"}}
    with bagtag.request(user_id="u-paused"):
        graph.invoke({}, config)
    assert bagtag.paused_context(graph, config).user_id == "u-paused"
    with bagtag.request(user_id="u-other"):
        streamed = repr(list(graph.stream(Command(resume="yes"), config, stream_mode=mode)))
    assert "'source': 'loop'" in streamed
    assert "u-paused" not in streamed
