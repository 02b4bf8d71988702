"""Microsoft Agent Framework: its stream object, its sessions and both kinds of workflow."""

import gc
import json

import pytest

import bagtag
from bagtag import RequestContext
from tests.support.frameworks import QUESTION, call
from tests.support.spans import errors, outcomes, values

af = pytest.importorskip("agent_framework")

from tests.support.more_frameworks.agent_framework import AgentFramework, ScriptedModel  # noqa: E402

pytestmark = [pytest.mark.usefixtures("bagtag_spans"), pytest.mark.filterwarnings("ignore:.*experimental")]


def whoami(carrier=None):
    return f"{bagtag.current().user_id} after {bagtag.current().parent_id}"


@pytest.mark.parametrize("reading", ["final response", "awaited", "mapped", "hooked"])
async def test_every_way_to_read_a_stream_stays_in_its_request(reading, bagtag_spans):
    with bagtag.request(user_id="maker"):
        stream = AgentFramework(whoami).native.run(QUESTION, stream=True)
    assert isinstance(stream, af.ResponseStream)
    with bagtag.request(user_id="reader"):
        if reading == "awaited":
            assert await stream is stream
        elif reading == "mapped":
            stream = stream.map(lambda update: update, af.AgentResponse.from_updates)
        elif reading == "hooked":
            stream = stream.with_transform_hook(lambda update: update)
        assert (await stream.get_final_response()).text == "the answer is maker after None"
        assert bagtag.current().user_id == "reader"
    assert (values(bagtag_spans, "user.id"), outcomes(bagtag_spans)) == ({"maker"}, ["completed"])


async def test_a_context_provider_runs_in_the_streams_request():
    seen = []

    class Memory(af.ContextProvider):
        async def before_run(self, **kwargs):
            seen.append(bagtag.current().user_id)

        after_run = before_run

    with bagtag.request(user_id="maker"):
        stream = AgentFramework(context_providers=[Memory("memory")]).native.run(QUESTION, stream=True)
    with bagtag.request(user_id="reader"):
        async for _ in stream:
            pass
    assert seen == ["maker", "maker"]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_stream_that_is_never_read_ends_when_it_is_collected(bagtag_spans):
    AgentFramework().native.run(QUESTION, stream=True)
    assert not bagtag.current()
    gc.collect()
    assert (outcomes(bagtag_spans), errors(bagtag_spans)) == (["cancelled"], [])


async def test_an_agent_with_fewer_layers_is_one_run_too(bagtag_spans):
    await af.RawAgent(ScriptedModel("hello"), name="plain").run(
        QUESTION, session=af.AgentSession(session_id="t")
    )
    assert [(context.agent_id, context.thread_id) for context in bagtag_spans.contexts] == [("plain", "t")]


@pytest.mark.parametrize("way", ["arun", "astream"])
def test_with_its_own_instrumentation_off_bagtag_makes_the_spans(way, bagtag_spans, monkeypatch):
    monkeypatch.setattr(af.observability.OBSERVABILITY_SETTINGS, "enable_instrumentation", False)
    call(AgentFramework(), way)
    assert bagtag_spans.tree().splitlines() == [
        "invoke_agent support",
        "  chat scripted-1",
        "  execute_tool work",
        "  chat scripted-1",
    ]
    assert values(bagtag_spans.named("chat"), "gen_ai.usage.output_tokens") == {5}


async def test_a_middleware_may_end_a_run_with_no_reply(bagtag_spans):
    @af.agent_middleware
    async def refuse(context, call_next):
        pass

    agent = AgentFramework(middleware=[refuse]).native
    assert await agent.run(QUESTION) is None
    assert [update async for update in agent.run(QUESTION, stream=True)] == []
    assert outcomes(bagtag_spans) == ["completed"] * 2


async def test_a_session_holds_the_pause_only_while_it_lasts(bagtag_spans):
    agent, session = AgentFramework(approval=True).native, af.AgentSession()
    carrier = {"request_context": RequestContext(user_id="alice")}
    async with agent.run(
        QUESTION, session=session, stream=True, function_invocation_kwargs=carrier
    ) as stream:
        asked = (await stream.get_final_response()).user_input_requests[0]
    assert "bagtag" in session.state
    assert "alice" not in json.dumps(session.to_dict())
    await agent.run(asked.to_function_approval_response(True), session=session)
    assert "bagtag" not in session.state
    assert outcomes(bagtag_spans) == ["interrupted", "completed"]


class Review(af.Executor):
    @af.handler
    async def ask(self, order: str, ctx: af.WorkflowContext) -> None:
        await ctx.request_info(order, str)

    @af.response_handler
    async def pay(self, order: str, answer: str, ctx: af.WorkflowContext[None, str]) -> None:
        await ctx.yield_output(whoami())


def graph(storage):
    return af.WorkflowBuilder(
        name="refunds", start_executor=Review("review"), checkpoint_storage=storage
    ).build()


def function(storage):
    @af.workflow(name="refunds")
    async def refunds(order: str, ctx: af.RunContext) -> str:
        await ctx.request_info(order, str)
        return whoami()

    return refunds.build(checkpoint_storage=storage)


@pytest.mark.parametrize("build", [graph, function])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("source", ["checkpoint", "memory"])
@pytest.mark.parametrize("resumer", ["bob", None])
async def test_a_workflow_resumes_as_the_paused_user_unless_another_is_named(
    build, stream, source, resumer, bagtag_spans, tmp_path
):
    storage = af.FileCheckpointStorage(tmp_path)
    workflow = build(storage)
    with bagtag.request(request_id="pause", user_id="alice"):
        started = workflow.run("order 7", stream=stream)
        (asked,) = (await (started.get_final_response() if stream else started)).get_request_info_events()
    options = {"responses": {asked.request_id: "yes"}}
    if source == "checkpoint":
        workflow = build(storage)
        options["checkpoint_id"] = (await storage.get_latest(workflow_name="refunds")).checkpoint_id
    with bagtag.request(user_id=resumer):
        assert (await workflow.run(**options)).get_outputs() == [f"{resumer or 'alice'} after pause"]
    assert outcomes(bagtag_spans) == ["interrupted", "completed"]
    assert [run.name for run in bagtag_spans.runs] == ["invoke_workflow refunds"] * 2
    assert errors(bagtag_spans.runs) == []


async def test_a_workflows_stream_stays_in_its_request_and_names_each_agent(bagtag_spans):
    first, second = (AgentFramework(name=name).native for name in ("first", "second"))
    workflow = af.WorkflowBuilder(start_executor=first).add_edge(first, second).build()
    bagtag_spans.clear()
    with bagtag.request(user_id="maker"):
        stream = workflow.run(QUESTION, stream=True)
    with bagtag.request(user_id="reader"):
        async for _ in stream:
            assert bagtag.current().user_id == "reader"
    assert values(bagtag_spans, "user.id") == {"maker"}
    assert [context.agent_id for context in bagtag_spans.contexts] == ["workflow", "first", "second"]
    assert len({span.context.trace_id for span in bagtag_spans}) == 1


async def test_a_workflows_carrier_reaches_tools_after_a_checkpoint_as_the_resumers(tmp_path):
    storage = af.FileCheckpointStorage(tmp_path)

    def build():
        agent = AgentFramework(lambda carrier: carrier.request_context.user_id, approval=True).native
        return af.WorkflowBuilder(name="refunds", start_executor=agent, checkpoint_storage=storage).build()

    carrier = {"region": "eu", "request_context": RequestContext(user_id="alice")}
    (asked,) = (await build().run(QUESTION, function_invocation_kwargs=carrier)).get_request_info_events()
    latest = await storage.get_latest(workflow_name="refunds")
    answer = {asked.request_id: asked.data.to_function_approval_response(True)}
    with bagtag.request(user_id="bob"):
        result = await build().run(checkpoint_id=latest.checkpoint_id, responses=answer)
    assert result.get_outputs()[-1].text == "the answer is bob"


async def test_a_workflow_that_is_an_agent_keeps_its_stream_in_its_request(bagtag_spans):
    agent = af.WorkflowBuilder(start_executor=AgentFramework(whoami).native).build().as_agent("desk")
    with bagtag.request(user_id="maker"):
        stream = agent.run(QUESTION, stream=True)
    with bagtag.request(user_id="reader"):
        assert (await stream.get_final_response()).text.endswith("maker after None")
    assert outcomes(bagtag_spans) == ["completed"] * 3


async def test_a_workflow_that_raises_has_failed(bagtag_spans):
    @af.executor
    async def broken(order: str, ctx: af.WorkflowContext) -> None:
        raise LookupError

    with pytest.raises(LookupError):
        await af.WorkflowBuilder(start_executor=broken).build().run("order 7")
    assert outcomes(bagtag_spans) == ["failed"]
