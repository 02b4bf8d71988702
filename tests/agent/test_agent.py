"""`bagtag.Agent` on every framework."""

import asyncio
import gc
import inspect

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph

import bagtag
from bagtag import Agent, RequestContext, ResumeError
from bagtag.agent import agent as agent_module
from bagtag.agent import pauses
from bagtag.cli.demo.models import Call, langchain_model, pydantic_ai_model
from tests.support import approvals
from tests.support.frameworks import FRAMEWORKS, Carrier
from tests.support.processes import run_python
from tests.support.spans import outcomes, values

pytestmark = pytest.mark.usefixtures("bagtag_spans")

TWO_CALLS = ([Call("refund", order=7), Call("refund", order=8)], "{result}")
APPROVERS = {
    "pydantic_ai": lambda script: approvals.pydantic_agent(script=script),
    "langchain": lambda script: approvals.by_middleware(None, script)[0],
    "per call": lambda script: approvals.by_middleware(None, script, interrupt_mode="per_call")[0],
    "deep, with a checkpointer": lambda script: approvals.in_a_deep_agent(InMemorySaver(), script)[0],
}
if "interrupt_mode" not in inspect.signature(HumanInTheLoopMiddleware).parameters:
    del APPROVERS["per call"]


@pytest.fixture(params=APPROVERS)
def approver(request):
    return lambda script=approvals.SCRIPT: Agent(APPROVERS[request.param](script))


def carrying(**fields):
    return Carrier(request_context=RequestContext(**fields))


def ask(agent, way, **options):
    async def read():
        stream = agent.stream("Hello", **options)
        return [text async for text in stream], stream.result

    if way == "run":
        return asyncio.run(agent.run("Hello", **options))
    if way == "run_sync":
        return agent.run_sync("Hello", **options)
    texts, result = (
        asyncio.run(read())
        if way == "stream"
        else (list(s := agent.stream_sync("Hello", **options)), s.result)
    )
    assert "".join(texts) == (result.output or "")
    return result


WAYS = ["run", "run_sync", "stream", "stream_sync"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_one_result_from_every_framework(framework, way, bagtag_spans):
    agent = Agent(framework(lambda carrier: carrier.request_context.user_id).native)
    result = ask(agent, way, deps=carrying(request_id="r", user_id="u"))
    (run,) = bagtag_spans.runs
    assert (result.output, result.is_interrupted(), result.interrupts) == ("the answer is u", False, ())
    assert (result.request_context.request_id, result.request_context.framework) == ("r", framework.framework)
    assert int(result.trace_id, 16) == run.context.trace_id
    assert run.attributes["bagtag.run.mode"] == way.removesuffix("_sync")
    assert result.request_context.thread_id
    assert values(bagtag_spans, "gen_ai.conversation.id") == {None}


def length(result):
    return len(result.raw["messages"] if isinstance(result.raw, dict) else result.raw.all_messages())


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_thread_id_continues_a_conversation_for_its_own_user_only(framework):
    agent = Agent(framework().native)
    calls = (
        [{"thread_id": "t", "user_id": "u"}] * 2
        + [{"thread_id": "t", "user_id": "v"}]
        + [{"user_id": "u"}] * 2
    )
    assert [length(await agent.run("Hello", context=carrying(**fields))) for fields in calls] == [
        4,
        8,
        4,
        4,
        4,
    ]


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_stream_belongs_to_its_request_and_can_be_left(framework, bagtag_spans):
    with bagtag.request(user_id="u"):
        stream = Agent(framework(script=["word " * 200]).native).stream("Hello")
    async with stream:
        assert await anext(stream) == "word"
        assert not bagtag.current()
    with pytest.raises(RuntimeError, match="read to its end"):
        _ = stream.result
    assert (values(bagtag_spans, "user.id"), outcomes(bagtag_spans)) == ({"u"}, ["cancelled"])


@pytest.mark.parametrize("way", WAYS)
def test_every_approval_is_answered_at_once_and_the_user_goes_on(approver, way, bagtag_spans):
    agent = approver(TWO_CALLS)
    with bagtag.request(request_id="r", user_id="u"):
        first = ask(agent, way)
    assert sorted((asked.tool, asked.arguments["order"]) for asked in first.interrupts) == [
        ("refund", 7),
        ("refund", 8),
    ]
    second = first.resume_sync(" Approve ")
    assert (second.output, second.trace_id) == ("refunded for u", first.trace_id)
    assert second.request_context.request_id == "r"
    assert len(bagtag_spans.runs[1].links) == 1


async def test_a_rejected_tool_does_not_run(approver):
    result = await (await approver().run("Refund.")).resume("reject")
    assert not result.is_interrupted()
    assert "refunded" not in result.output


@pytest.mark.parametrize(
    "key", [{"thread_id": "t"}, {"user_id": "u", "session_id": "s"}, {"request_id": "r"}], ids=repr
)
async def test_a_pause_is_found_by_each_key(approver, key):
    agent = approver()
    await agent.run("Refund.", context=carrying(user_id="someone else", session_id="s"))
    await agent.run("Refund.", context=carrying(request_id="r", thread_id="t", user_id="u", session_id="s"))
    assert (await agent.resume("approve", context=carrying(**key))).output == "refunded for u"


async def test_with_no_key_the_carrier_finds_it(approver):
    agent, mine, theirs = approver(), Carrier(), Carrier()
    first, _ = await agent.run("Refund.", context=mine), await agent.run("Refund.", context=theirs)
    with pytest.raises(ResumeError, match="Nothing is paused for this deps or context object"):
        await agent.resume("approve", context=Carrier())
    assert (await agent.resume("approve", context=mine)).trace_id == first.trace_id


@pytest.mark.parametrize(
    ("fields", "value", "cause"),
    [
        (
            {"thread_id": "other", "user_id": "u", "session_id": "s"},
            "approve",
            "Nothing is paused for thread",
        ),
        ({"user_id": "u", "session_id": "x", "request_id": "r"}, "approve", "Nothing is paused for user"),
        ({"user_id": "u", "session_id": "s"}, "approve", "2 runs are paused"),
        ({"thread_id": "t", "user_id": "v"}, "approve", "another user"),
        ({"request_id": "r", "metadata": {"tenant": "other"}}, "approve", "another user"),
        ({"thread_id": "t"}, "sure", "waits for approval"),
    ],
)
async def test_a_refusal_names_its_cause_and_leaves_the_pause(approver, fields, value, cause):
    agent, who = approver(), {"user_id": "u", "session_id": "s", "metadata": {"tenant": "t"}}
    first = await agent.run("Refund.", context=carrying(request_id="r", thread_id="t", **who))
    await agent.run("Refund.", context=carrying(**who))
    with pytest.raises(ResumeError, match=cause):
        await agent.resume(value, context=carrying(**fields))
    assert (await first.resume("approve")).output == "refunded for u"


async def test_an_anonymous_http_caller_cannot_resume_a_users_pause(approver):
    import httpx

    from bagtag.asgi import RequestContextMiddleware

    agent = approver()
    await agent.run("Refund.", context=carrying(thread_id="t", user_id="u"))

    async def app(scope, receive, send):
        await agent.resume("approve", context=carrying(thread_id="t"))

    async with httpx.AsyncClient(transport=httpx.ASGITransport(RequestContextMiddleware(app))) as client:
        with pytest.raises(ResumeError, match="another user"):
            await client.get("http://app/")


async def test_a_pause_is_used_once(approver, bagtag_spans):
    agent, context = approver(), carrying(thread_id="t")
    first = await agent.run("Refund.", context=context)
    attempts = [first.resume("approve"), first.resume("approve"), agent.resume("approve", context=context)]
    results = await asyncio.gather(*attempts, return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == [
        "AgentResult",
        "ResumeError",
        "ResumeError",
    ]
    for again in (first.resume("approve"), agent.resume("approve", context=context)):
        with pytest.raises(ResumeError, match="already resumed"):
            await again
    assert outcomes(bagtag_spans) == ["interrupted", "completed"]


async def test_a_finished_run_has_nothing_to_resume():
    with pytest.raises(ResumeError, match="finished without a pause"):
        await (await Agent(FRAMEWORKS[0]().native).run("Hello")).resume("approve")


@pytest.mark.parametrize("value", ["approve", None, False, {"amount": 3}, {}], ids=repr)
async def test_a_bare_interrupt_gets_any_value_unchanged(value):
    from langgraph.types import interrupt

    got = []
    graph = StateGraph(MessagesState).add_node("ask", lambda _: got.append(interrupt({"q": 1})))
    first = await Agent(graph.set_entry_point("ask").compile()).run("Hello")
    assert [asked.value for asked in first.interrupts] == [{"q": 1}]
    assert not (await first.resume(value)).is_interrupted()
    assert got == [value]


async def test_a_static_interrupt_goes_on_but_cannot_be_rejected():
    first = await Agent(approvals.static(None)[0]).run("Refund.")
    with pytest.raises(ResumeError, match="cannot be rejected"):
        await first.resume("reject")
    assert (await first.resume("approve")).output == "refunded for None"


async def test_a_decision_that_the_middleware_forbids_leaves_the_pause():
    first = await Agent(approvals.by_middleware(None, rule={"allowed_decisions": ["approve"]})[0]).run(
        "Refund."
    )
    with pytest.raises(ResumeError, match="allows only: approve"):
        await first.resume("reject")
    assert (await first.resume("approve")).output == "refunded for None"


async def test_a_deferred_tool_gets_the_value_as_its_result():
    first = await Agent(approvals.pydantic_agent("deferred")).run("Refund.")
    assert (await first.resume("sent by post")).output == "sent by post"


def test_another_agent_object_resumes_from_the_checkpointer():
    saver = InMemorySaver()
    Agent(approvals.by_middleware(saver)[0]).run_sync("Refund.", context=carrying(thread_id="t", user_id="u"))
    restarted = Agent(approvals.by_middleware(saver)[0])
    with pytest.raises(ResumeError, match="another user"):
        restarted.resume_sync("approve", context=carrying(thread_id="t", user_id="v"))
    assert restarted.resume_sync("approve", context=carrying(thread_id="t")).output == "refunded for u"


async def test_pauses_that_are_never_resumed_take_no_more_memory(monkeypatch, bagtag_spans):
    monkeypatch.setattr(pauses, "MAX_PAUSES", 20)
    monkeypatch.setattr(agent_module, "MAX_THREADS", 20)
    monkeypatch.setattr("bagtag.scores.targets.MAX_REQUESTS", 20)
    agent = Agent(approvals.in_a_node(None)[0])
    oldest = await agent.run("Refund.")

    def held_after(count):
        for _ in range(count):
            agent.run_sync("Refund.")
        bagtag_spans.clear()
        gc.collect()
        return len(gc.get_objects())

    await agent.run("Refund.", context=(named := carrying(thread_id="t")))
    before = held_after(40)
    assert held_after(200) < before + 100
    assert (await oldest.resume("yes")).output == "refunded for None"
    assert length(await agent.run("Refund.", context=named)) == 2


@pytest.mark.parametrize("framework", ["pydantic_ai", "pydantic_ai built", "langchain built"])
async def test_tools_are_added_the_same_way(framework):
    import pydantic_ai

    script = (Call("whoami"), "{result}")
    agent = {
        "pydantic_ai": lambda: Agent(pydantic_ai.Agent(pydantic_ai_model(*script))),
        "pydantic_ai built": lambda: Agent(
            lambda m, tools: pydantic_ai.Agent(m, tools=tools), model=pydantic_ai_model(*script)
        ),
        "langchain built": lambda: Agent(create_agent, model=langchain_model(*script)),
    }[framework]()

    @agent.tool
    def whoami() -> str:
        return bagtag.current().user_id

    with bagtag.request(user_id="u"):
        assert (await agent.run("Hello")).output == "u" == whoami()


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda: Agent(StateGraph(MessagesState)), "compile"),
        (lambda: Agent("gpt"), "it got str"),
        (lambda: Agent(approvals.static(None)[0]).tool(approvals.refund), r"build\(llm, tools\)"),
        (
            lambda: Agent(approvals.static(None)[0]).run_sync("Hi", deps=Carrier(), context=Carrier()),
            "same argument",
        ),
    ],
)
def test_a_misuse_says_what_to_do(misuse, advice):
    with pytest.raises(TypeError, match=advice):
        misuse()


def test_it_carries_the_context_without_setup_and_records_nothing(tmp_path):
    run_python(
        """
        import bagtag
        from tests.support.frameworks import Carrier, LangChain
        agent = bagtag.Agent(LangChain(lambda carrier: carrier.request_context.framework).native)
        result = agent.run_sync("Hello", context=Carrier())
        assert (result.output, result.trace_id) == ("the answer is langchain", None)
        """,
        XDG_DATA_HOME=tmp_path,
    )
    assert not list(tmp_path.iterdir())
