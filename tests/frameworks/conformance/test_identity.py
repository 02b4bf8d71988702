"""Every framework: who is asking reaches every tool and span, and nobody else's does."""

import asyncio
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import baggage, context

import bagtag
from bagtag import RequestContext
from bagtag.cli.demo.models import Call, langchain_model
from tests.support.frameworks import FRAMEWORKS, WAYS, Carrier, DeepAgents, PydanticAI, call
from tests.support.spans import ancestors, own_span, values


def spying(seen):
    def body(carrier):
        seen.append(carrier.request_context)
        assert carrier.request_context is bagtag.current()
        with own_span():
            return "done"

    return body


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("given_by", ["scope", "carrier"])
def test_ids_given_once_are_on_every_span(framework, way, given_by, bagtag_spans):
    seen = []
    agent = framework(spying(seen))
    who = RequestContext(request_id="r", user_id="u", session_id="s", tags="beta", metadata={"tenant": "t"})
    if given_by == "scope":
        with bagtag.request(who):
            call(agent, way, Carrier())
    else:
        framework.needs_a_carrier()
        call(agent, way, carrier := Carrier(request_context=who))
        assert carrier.request_context is who

    stamp = {
        "bagtag.request_id": "r",
        "user.id": "u",
        "session.id": "s",
        "bagtag.tags": ("beta",),
        "bagtag.metadata.tenant": "t",
        "bagtag.agent_id": "support",
        "bagtag.framework": framework.framework,
    }
    assert all(stamp.items() <= span.attributes.items() for span in bagtag_spans)
    assert [(one.request_id, one.user_id) for one in seen] == [("r", "u")]
    lineage = list(ancestors(bagtag_spans, *bagtag_spans.named("mine")))
    assert (lineage[0], lineage[-1]) == ("execute_tool work", framework.root)
    assert len(bagtag_spans.named(framework.model_span)) == 2
    assert values(bagtag_spans.runs, "bagtag.run.mode") == {way.removeprefix("a")}
    assert values(bagtag_spans.runs, "bagtag.run.outcome") == {"completed"}


def test_a_run_with_no_context_gets_one(framework, bagtag_spans):
    seen, carrier = [], Carrier()
    agent = framework(spying(seen))
    agent.run(carrier)
    agent.run(carrier)
    first, second = seen
    assert (first.agent_id, first.framework, first.user_id) == (
        "support",
        framework.framework,
        framework.own_user,
    )
    assert first.thread_id
    assert first.request_id != second.request_id
    assert carrier.request_context is None
    if not framework.own_user:  # With its user, ADK needs a session.
        assert values(bagtag_spans, "gen_ai.conversation.id") == {None}


def test_a_run_with_no_scope_adopts_the_request_id_in_baggage(framework, bagtag_spans):
    token = context.attach(baggage.set_baggage("bagtag.request_id", "upstream"))
    framework().run()
    context.detach(token)
    assert values(bagtag_spans, "bagtag.request_id") == {"upstream"}


@pytest.mark.parametrize("concurrency", ["tasks", "threads"])
def test_concurrent_runs_on_one_carrier_see_only_their_own_user(framework, concurrency, bagtag_spans):
    shared, lock = Carrier(), threading.Lock()

    def body(carrier):
        with lock:
            carrier.count += 1
        return carrier.request_context.user_id

    agent = framework(body)

    async def as_task(n):
        with bagtag.request(request_id=n, user_id=n):
            return await agent.arun(shared), bagtag.trace_id()

    def as_thread(n):
        with bagtag.request(request_id=n, user_id=n):
            return agent.run(shared), bagtag.trace_id()

    async def together():
        return await asyncio.gather(*map(as_task, range(200)))

    with ThreadPoolExecutor(16) as pool:
        results = asyncio.run(together()) if concurrency == "tasks" else list(pool.map(as_thread, range(200)))

    assert [reply for reply, _ in results] == [f"the answer is {n}" for n in range(200)]
    if framework.carrier == "object":
        assert shared.count == 200
    users = {trace_id: str(n) for n, (_, trace_id) in enumerate(results)}
    assert len(users) == 200
    for span in bagtag_spans:
        assert span.attributes["user.id"] == users[f"{span.context.trace_id:032x}"]


async def test_parallel_runs_of_one_request_each_get_their_own_trace_id(framework, bagtag_spans):
    agent = framework(lambda carrier: bagtag.trace_id())

    async def one():
        return await agent.arun(), bagtag.trace_id()

    with bagtag.request():
        assert bagtag.trace_id() is None
        results = await asyncio.gather(one(), one(), one())
        assert bagtag.trace_id() in {trace_id for _, trace_id in results}
    assert all(reply.endswith(trace_id) for reply, trace_id in results)
    assert {int(trace_id, 16) for _, trace_id in results} == {
        run.context.trace_id for run in bagtag_spans.runs
    }


@pytest.mark.parametrize("way", WAYS)
def test_back_to_back_runs_are_not_each_others_ancestors(framework, way, bagtag_spans):
    agent = framework()
    with bagtag.request():
        call(agent, way)
        call(agent, way)
    assert [run.parent for run in bagtag_spans.runs] == [None, None]


@pytest.mark.parametrize("inner", FRAMEWORKS)
def test_an_agent_in_a_tool_works_in_the_same_request(framework, inner, bagtag_spans):
    seen = []
    helper = inner(spying(seen), name="helper")

    def delegate(carrier):
        # PydanticAI runs this tool in a thread, and LangGraph in the calling one.
        reply = helper.run(carrier)
        assert carrier.request_context.agent_id == "support"
        return reply

    with bagtag.request(request_id="r", user_id="u", session_id="s"):
        framework(delegate).run(Carrier())
    (context,) = seen
    assert (context.request_id, context.session_id, context.parent_id) == ("r", "s", None)
    assert (context.agent_id, context.framework) == ("helper", inner.framework)
    assert list(ancestors(bagtag_spans, *bagtag_spans.named("mine"))).count("execute_tool work") == 2
    assert values(bagtag_spans, "session.id") == {"s"}


@pytest.mark.parametrize("way", ["run", "arun"])
def test_a_deep_agents_subagent_reads_its_parents_request(way, bagtag_spans):
    seen = []
    helper = {
        "name": "helper",
        "description": "Helps.",
        "runnable": DeepAgents(spying(seen), name="helper").native,
    }
    model = langchain_model(Call("task", description="Help.", subagent_type="helper"), "{result}")
    with bagtag.request(request_id="r", user_id="u"):
        call(DeepAgents(model=model, subagents=[helper]), way, Carrier())
    assert [(one.request_id, one.user_id, one.agent_id) for one in seen] == [("r", "u", "helper")]
    assert "execute_tool task" in ancestors(bagtag_spans, *bagtag_spans.named("mine"))


def test_tags_added_in_a_tool_join_the_inherited_ones(framework, bagtag_spans):
    def body(carrier):
        with bagtag.request(tags="inner"), own_span():
            return "done"

    with bagtag.request(tags="outer"):
        framework(body).run()
    assert values(bagtag_spans.named("mine"), "bagtag.tags") == {("outer", "inner")}
    assert values(bagtag_spans.runs, "bagtag.tags") == {("outer",)}


def test_a_carrier_for_another_user_takes_nothing_from_the_scope(framework, bagtag_spans):
    framework.needs_a_carrier()
    with bagtag.request(request_id="outer", user_id="u-1", session_id="s", tags="a"):
        framework().run(Carrier(request_context=RequestContext(user_id="u-2")))
    (context,) = bagtag_spans.contexts
    assert (context.user_id, context.session_id, context.tags, context.parent_id) == (
        "u-2",
        None,
        (),
        "outer",
    )


@pytest.mark.parametrize("next_user", ["u-2", None])
def test_a_carrier_copied_during_a_run_does_not_bring_that_user_back(framework, next_user, bagtag_spans):
    framework.needs_a_carrier()
    copies = []
    agent = framework(lambda carrier: str(copies.append(dataclasses.replace(carrier))))
    with bagtag.request(user_id="u-1"):
        agent.run(Carrier())
    with bagtag.request(user_id=next_user):
        agent.run(copies[0])
    assert [context.user_id for context in bagtag_spans.contexts] == ["u-1", next_user]


async def test_a_worker_started_in_a_request_does_not_lend_it_to_later_jobs(framework, bagtag_spans):
    framework.needs_a_carrier()
    agent, jobs = framework(), asyncio.Queue()

    async def worker():
        await agent.arun(Carrier(request_context=await jobs.get()))

    with bagtag.request(user_id="first"), own_span():
        task = asyncio.create_task(worker())
    await jobs.put(RequestContext(request_id="job"))
    await task
    (run,) = bagtag_spans.runs
    assert ("user.id" in run.attributes, run.parent) == (False, None)


async def test_pydantic_ais_own_user_and_conversation_are_used(bagtag_spans):
    agent = PydanticAI().native
    await agent.run("hi", user_id="u", conversation_id="c")
    with bagtag.request(user_id="scope"):
        await agent.run("hi", user_id="u")
    assert [(c.user_id, c.thread_id) for c in bagtag_spans.contexts] == [("u", "c"), ("scope", None)]
