"""What a run's span says: its name, its labels, what was asked and answered, and what went wrong in it."""

import asyncio
import json
from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.documents import Document
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    DeferredToolResults,
    ModelRetry,
    TextOutput,
    ToolApproved,
    ToolDenied,
    ToolOutput,
)

import bagtag
from bagtag.cli.demo.models import Call, langchain_model, pydantic_ai_model
from tests.models import clients
from tests.models.providers import Reply
from tests.support import approvals
from tests.support.frameworks import FRAMEWORKS, QUESTION
from tests.support.spans import errors, everything_in, outcomes, values

MODEL = langchain_model("It has left")
ASK = {"messages": [("user", "Hi")]}
CHAIN = ChatPromptTemplate.from_template("{question}") | MODEL | StrOutputParser()


def find_order(number: int) -> str:
    """Find an order."""
    return "on its way"


class Shelf(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        return [Document("a page", id="d-1", metadata={"source": "terms.pdf"})]


def graph(node=lambda state: None, state=MessagesState):
    return StateGraph(state).add_node("one", node).add_edge(START, "one").compile()


RUNNABLES = {
    "agent": lambda: (create_agent(MODEL, name="support"), ASK),
    "graph": lambda: (graph(), ASK),
    "chain": lambda: (CHAIN, {"question": "Hi"}),
    "model": lambda: (MODEL, "Hi"),
    "text model": lambda: (FakeListLLM(responses=["ok"]), "Hi"),
    "tool": lambda: (tool(find_order), {"number": 7}),
    "retriever": lambda: (Shelf(), "Hi"),
}
WAYS = {
    "invoke": lambda runnable, given, config: runnable.invoke(given, config),
    "ainvoke": lambda runnable, given, config: asyncio.run(runnable.ainvoke(given, config)),
    "stream": lambda runnable, given, config: list(runnable.stream(given, config)),
    "batch": lambda runnable, given, config: runnable.batch([given], config),
    "bound": lambda runnable, given, config: runnable.with_config(config).invoke(given),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", RUNNABLES)
def test_the_config_names_and_labels_a_run(kind, way, bagtag_spans):
    metadata = {"ticket": "t-7", "nested": {"a": 1}, "langfuse_user_id": "u", "langfuse_session_id": "s"}
    config = {
        "run_name": "triage",
        "tags": ["beta"],
        "metadata": metadata | {"langfuse_tags": ["eu"]},
        "configurable": {"model": "private", "token": "private"},
    }
    WAYS[way](*RUNNABLES[kind](), config)
    (context,) = bagtag_spans.contexts
    assert bagtag_spans[0].name.partition(" ")[2] == "triage"
    assert (context.user_id, context.session_id, set(context.tags)) == ("u", "s", {"beta", "eu"})
    assert dict(context.metadata) == {"ticket": "t-7"}


def test_labels_rank_below_the_request_and_never_set_the_tenant(bagtag_spans):
    with bagtag.request(user_id="signed in"):
        CHAIN.invoke({"question": "Hi"}, {"metadata": {"langfuse_user_id": "claimed", "tenant": "acme"}})
    assert values(bagtag_spans, "user.id") == {"signed in"}
    assert values(bagtag_spans, "bagtag.metadata.tenant") == {None}


def test_a_nested_run_gets_none_of_the_frameworks_own_labels(bagtag_spans):
    outer = RunnableLambda(lambda given: given) | graph(create_agent(MODEL, name="inner"))
    outer.with_retry().invoke(ASK, {"tags": ["beta"], "configurable": {"thread_id": "t", "user": "private"}})
    assert [(tuple(each.tags), dict(each.metadata)) for each in bagtag_spans.contexts] == [
        (("beta",), {})
    ] * 3


def test_a_batch_for_several_users_is_nobodys(bagtag_spans):
    configs = [{"tags": ["batch", user], "metadata": {"langfuse_user_id": user}} for user in ("a", "b")]
    CHAIN.batch([{"question": "Hi"}] * 2, configs)
    assert (values(bagtag_spans, "user.id"), values(bagtag_spans, "bagtag.tags")) == ({None}, {("batch",)})


def said(span, name):
    messages = json.loads(span.attributes[f"gen_ai.{name}.messages"])
    return [(message["role"], *(part["content"] for part in message["parts"])) for message in messages]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_run_has_the_new_question_and_the_reply(framework, bagtag_spans):
    bagtag.setup(capture_content=True)
    agent = framework()
    agent.run(history=agent.history(2))
    list(agent.stream())
    for run in bagtag_spans.runs:
        assert said(run, "input") == [("user", QUESTION)]
        assert said(run, "output") == [("assistant", "the answer is done")]


@pytest.mark.parametrize("way", ["invoke", "ainvoke", "stream", "bound"])
def test_a_chain_has_its_question_and_reply_without_the_history(way, bagtag_spans):
    bagtag.setup(capture_content=True)
    WAYS[way](CHAIN, {"question": "Where is 7?", "history": [{"role": "user", "content": "earlier"}]}, {})
    (run,) = bagtag_spans.runs
    assert (said(run, "input"), said(run, "output")) == (
        [("user", "Where is 7?")],
        [("assistant", "It has left")],
    )


@pytest.mark.parametrize(
    ("result", "reply"),
    [
        ({"messages": [("user", "Hi"), ("ai", "Hello")], "card": "private"}, "Hello"),
        ({"answer": AIMessage("Hello", response_metadata={"headers": "private"})}, "Hello"),
        ({"raw": AIMessage("private"), "parsed": {"number": 7}, "parsing_error": None}, '{"number":7}'),
        ([{"name": "Ann", "role": "admin"}], '[{"name":"Ann","role":"admin"}]'),
    ],
    ids=["state", "message", "structured", "records"],
)
def test_a_chains_output_is_the_reply_within_its_result(result, reply, bagtag_spans):
    bagtag.setup(capture_content=True)
    RunnableLambda(lambda _: result).invoke("Hi")
    assert said(bagtag_spans[0], "output") == [("assistant", reply)]


def test_a_graphs_state_is_never_recorded(bagtag_spans):
    class State(MessagesState):
        card: str

    bagtag.setup(capture_content=True)
    graph(lambda state: {"card": "private too"}, State).invoke(ASK | {"card": "private"})
    assert said(bagtag_spans[0], "input") == [("user", "Hi")]
    assert "private" not in everything_in(bagtag_spans)
    assert "gen_ai.output.messages" not in bagtag_spans[0].attributes


THREAD = {"configurable": {"thread_id": "t"}}


def test_a_pause_has_its_question_and_a_resume_its_answer(bagtag_spans):
    bagtag.setup(capture_content=True)
    paused, _ = approvals.in_a_node(InMemorySaver())
    paused.invoke(ASK, THREAD)
    paused.invoke(Command(resume="go ahead"), THREAD)
    first, second = (span.to_json() for span in bagtag_spans.runs)
    assert ("Refund order 7?" in first, "go ahead" in second) == (True, True)


EDITED = {"name": "refund", "args": {"order": 4242}}
DECISIONS = {
    "approved": ({"type": "approve"}, True),
    "edited": ({"type": "edit", "edited_action": EDITED}, ToolApproved(override_args=EDITED["args"])),
    "rejected": ({"type": "reject", "message": "private"}, ToolDenied("private")),
}


@pytest.mark.parametrize("decision", DECISIONS)
def test_an_approvals_decision_is_recorded_with_content_off(decision, bagtag_spans):
    for_langchain, for_pydantic_ai = DECISIONS[decision]
    agent, _ = approvals.by_middleware(InMemorySaver())
    agent.invoke(ASK, THREAD)
    agent.invoke(Command(resume={"decisions": [for_langchain]}), THREAD)
    agent = approvals.pydantic_agent()
    paused = asyncio.run(agent.run("Hi"))
    results = DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: for_pydantic_ai})
    asyncio.run(agent.run(message_history=paused.all_messages(), deferred_tool_results=results))

    for resume in bagtag_spans.runs[1::2]:
        assert resume.attributes["bagtag.approval.tools"] == ("refund",)
        assert resume.attributes["bagtag.approval.decisions"] == (decision,)
    assert "private" not in everything_in(bagtag_spans)


async def test_a_decision_within_a_run_is_recorded_too(bagtag_spans):
    from pydantic_ai.capabilities import HandleDeferredToolCalls

    def deny(ctx, requests):
        return DeferredToolResults(approvals={call.tool_call_id: False for call in requests.approvals})

    await approvals.pydantic_agent().run("Hi", capabilities=[HandleDeferredToolCalls(deny)])
    assert values(bagtag_spans.runs, "bagtag.approval.decisions") == {("rejected",)}


def run_agents(model_for_langchain, model_for_pydantic_ai):
    create_agent(model_for_langchain, [find_order]).invoke(ASK)
    asyncio.run(Agent(model_for_pydantic_ai, tools=[find_order]).run("Hi"))


@pytest.mark.parametrize(
    "call", [Call("find_order", number="seven"), Call("find_parcel")], ids=lambda c: c.tool
)
def test_a_tool_call_that_is_turned_down_has_a_failed_span(call, bagtag_spans):
    run_agents(langchain_model(call, "Sorry"), pydantic_ai_model(call, "Sorry"))
    assert errors(bagtag_spans) == [f"execute_tool {call.tool}"] * 2
    assert len(bagtag_spans.named("execute_tool")) == 2


def test_a_tool_call_with_broken_json_has_a_failed_span(server, bagtag_spans):
    broken = Reply(text="", arguments="{number", finish="tool_call")
    for run in (
        lambda: create_agent(clients.langchain_model("openai", server.url), [find_order]).invoke(ASK),
        lambda: asyncio.run(
            Agent(clients.pydantic_ai_model("openai", server.url), tools=[find_order]).run("Hi")
        ),
    ):
        server.will_say(broken, Reply())
        run()
    assert errors(bagtag_spans) == ["execute_tool find_order"] * 2


async def test_the_call_that_uses_up_the_retries_has_a_span_too(bagtag_spans):
    with suppress(Exception):
        await Agent(pydantic_ai_model(Call("find_parcel")), name="a", tools=[find_order]).run("Hi")
    assert errors(bagtag_spans) == ["invoke_agent a", *["execute_tool find_parcel"] * 2]


class Order(BaseModel):
    number: int


def test_a_structured_output_that_is_sent_back_has_a_failed_span(bagtag_spans):
    script = Call("Order", number="seven"), Call("Order", number=7)
    create_agent(langchain_model(*script), response_format=ToolStrategy(Order)).invoke(ASK)
    asyncio.run(Agent(pydantic_ai_model(*script), output_type=ToolOutput(Order, name="Order")).run("Hi"))
    assert (errors(bagtag_spans), outcomes(bagtag_spans)) == (["execute_tool Order"] * 2, ["completed"] * 2)


async def test_an_output_validator_that_asks_again_has_a_failed_span(bagtag_spans):
    agent = Agent(pydantic_ai_model(*(Call("final_result", number=n) for n in (0, 7))), output_type=Order)

    @agent.output_validator
    def must_exist(order: Order) -> Order:
        if not order.number:
            raise ModelRetry("No such order")
        return order

    await agent.run("Hi")
    assert (
        [span.name for span in bagtag_spans.named("execute_tool")]
        == errors(bagtag_spans)
        == ["execute_tool must_exist"]
    )


def test_errors_that_a_chain_returns_fail_its_run(bagtag_spans):
    (RunnableLambda(lambda number: 1 / number) | str).batch([1, 0], return_exceptions=True)
    assert (outcomes(bagtag_spans), values(bagtag_spans, "error.type")) == (["failed"], {"ZeroDivisionError"})


def test_a_command_gives_its_message_and_none_of_its_state(bagtag_spans):
    from langchain.tools import ToolRuntime
    from langchain_core.messages import ToolMessage

    def save(runtime: ToolRuntime) -> Command:
        """Save."""
        told = ToolMessage("disk full", tool_call_id=runtime.tool_call_id, status="error")
        return Command(update={"messages": [told], "draft": "private"})

    bagtag.setup(capture_content=True)
    create_agent(langchain_model(Call("save"), "ok"), [save]).invoke(ASK)
    (span,) = bagtag_spans.named("execute_tool")
    assert (span.attributes["gen_ai.tool.call.result"], errors(bagtag_spans)) == ("disk full", [span.name])
    assert "private" not in everything_in(bagtag_spans)


def run_query(sql: str) -> str:
    if sql == "drop":
        raise ModelRetry("Only read")
    return bagtag.current().user_id


@pytest.mark.parametrize(
    ("output_type", "script"),
    [
        (ToolOutput(run_query, name="run_query"), [Call("run_query", sql=sql) for sql in ("drop", "select")]),
        (run_query, [Call("final_result", sql=sql) for sql in ("drop", "select")]),
    ],
    ids=["named", "plain"],
)
async def test_an_output_function_has_a_span_and_the_context(output_type, script, bagtag_spans):
    with bagtag.request(user_id="u"):
        assert (await Agent(pydantic_ai_model(*script), output_type=output_type).run("Hi")).output == "u"
    assert [span.name for span in bagtag_spans.named("execute_tool")] == ["execute_tool run_query"] * 2
    assert errors(bagtag_spans) == ["execute_tool run_query"]


async def test_a_function_of_the_replys_text_has_a_span(bagtag_spans):
    await Agent(pydantic_ai_model("select"), name="a", output_type=[TextOutput(run_query), int]).run("Hi")
    assert bagtag_spans.tree() == "invoke_agent a\n  chat scripted-1\n  execute_tool run_query\n"


@pytest.mark.parametrize("way", WAYS)
def test_the_classic_agent_executor_is_one_run(way, bagtag_spans):
    classic = pytest.importorskip("langchain_classic.agents")
    bagtag.setup(capture_content=True)
    prompt = ChatPromptTemplate([("user", "{input}"), ("placeholder", "{agent_scratchpad}")])
    model, tools = (
        langchain_model(Call("find_parcel"), Call("find_order", number=7), "{result}"),
        [tool(find_order)],
    )
    executor = classic.AgentExecutor(
        agent=classic.create_tool_calling_agent(model, tools, prompt), tools=tools
    )

    WAYS[way](executor, {"input": "Where is 7?"}, {})

    (run,) = bagtag_spans.runs
    assert (run.name, len(values(bagtag_spans, "bagtag.request_id"))) == ("invoke_agent AgentExecutor", 1)
    assert (said(run, "input"), said(run, "output")) == (
        [("user", "Where is 7?")],
        [("assistant", "on its way")],
    )
    assert errors(bagtag_spans) == ["execute_tool find_parcel"]


def test_retrieved_documents_keep_their_metadata(bagtag_spans):
    bagtag.setup(capture_content=True)
    Shelf().invoke("terms")
    (found,) = json.loads(bagtag_spans[0].attributes["gen_ai.retrieval.documents"])
    assert found == {"id": "d-1", "content": "a page", "metadata": {"source": "terms.pdf"}}


@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_an_agents_calls_say_which_node_and_step_they_are(way, bagtag_spans):
    WAYS[way](create_agent(langchain_model(Call("find_order", number=7), "ok"), [find_order]), ASK, {})
    graph(lambda state: MODEL.invoke("Hi") and None).invoke(ASK)
    places = [
        (span.attributes.get("bagtag.node"), span.attributes.get("bagtag.node.step")) for span in bagtag_spans
    ]
    assert [place for place in places if place[0]] == [("model", 1), ("tools", 2), ("model", 3), ("one", 1)]
