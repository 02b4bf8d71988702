"""Strands: its own attributes, its state, graphs and swarms."""

import asyncio
from contextlib import aclosing

import pytest

import bagtag
from bagtag import RequestContext
from bagtag.cli.demo.models import Call
from tests.support.frameworks import QUESTION
from tests.support.spans import errors, outcomes, values

pytest.importorskip("strands")

from strands.multiagent import GraphBuilder, Swarm
from strands.session import FileSessionManager

from tests.support.more_frameworks.strands import ScriptedModel, Strands, answer, snapshots

pytestmark = pytest.mark.usefixtures("bagtag_spans")


def whoami(carrier):
    return f"{bagtag.current().user_id} after {bagtag.current().parent_id}"


def test_trace_attributes_do_not_replace_the_requests_user(bagtag_spans):
    agent = Strands().native(trace_attributes={"user.id": "whoever built it", "team": "support"})
    with bagtag.request(user_id="alice"):
        agent(QUESTION)
    assert values(bagtag_spans, "user.id") == {"alice"}
    assert values(bagtag_spans.named("chat"), "team") == {"support"}


def test_one_agent_serves_one_user_after_another(bagtag_spans):
    agent = Strands(whoami).native()
    for user in ("alice", "bob"):
        with bagtag.request(user_id=user):
            assert str(agent(QUESTION)).strip() == f"the answer is {user} after None"
    assert sum(span.attributes.get("gen_ai.usage.output_tokens", 0) for span in bagtag_spans) == 20


def test_the_applications_state_is_never_written(bagtag_spans, tmp_path):
    agent = Strands(approval=True).native(session_manager=snapshots("t-1", str(tmp_path)))
    mine = {"request_context": (alice := RequestContext(user_id="alice"))}
    (asked,) = agent(QUESTION, invocation_state=mine).interrupts
    assert (agent.state.get(), mine["request_context"]) == ({}, alice)
    agent(answer(asked.id))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and "alice" in path.read_text()]
    assert [(c.user_id, c.thread_id) for c in bagtag_spans.contexts] == [("alice", "t-1")] * 2


async def test_a_reader_that_stops_at_the_result_has_a_completed_run(bagtag_spans):
    async with aclosing(Strands().astream()) as events:
        async for event in events:
            if "result" in event:
                break
    assert outcomes(bagtag_spans) == ["completed"]


def test_an_agent_that_is_cancelled_says_so(bagtag_spans):
    agent = Strands(lambda carrier: str(agent.cancel())).native()
    assert agent(QUESTION).stop_reason == "cancelled"
    assert (outcomes(bagtag_spans), errors(bagtag_spans.runs)) == (["cancelled"], [])


def test_the_wait_for_a_models_first_chunk_is_recorded(bagtag_spans):
    class Slow(ScriptedModel):
        async def stream(self, *args, **kwargs):
            await asyncio.sleep(0.01)
            async for event in super().stream(*args, **kwargs):
                yield event

    Strands(model=Slow("hello")).run()
    (span,) = bagtag_spans.named("chat")
    assert 0 < span.attributes["gen_ai.response.time_to_first_chunk"] * 1e9 < span.end_time - span.start_time


def graph(last, sessions=None):
    builder = GraphBuilder()
    builder.add_node(Strands(name="first", script=("hello",)).native(), "first")
    builder.add_node(last.native(), "last")
    builder.add_edge("first", "last")
    builder.set_max_node_executions(5)
    if sessions is not None:
        builder.set_session_manager(sessions)
    return builder.build()


def swarm(last, sessions=None):
    first = Strands(name="first", script=(Call("handoff_to_agent", agent_name="last", message="Go."), "bye"))
    return Swarm([first.native(), last.native()], session_manager=sessions)


@pytest.mark.parametrize("build", [graph, swarm])
async def test_a_teams_stream_stays_in_its_request_and_its_carrier_names_each_agent(build, bagtag_spans):
    seen = []
    team = build(Strands(lambda carrier: str(seen.append(carrier.request_context)), name="last"))
    with bagtag.request(user_id="maker"):
        stream = team.stream_async(QUESTION, {"region": "eu", "request_context": RequestContext()})
    with bagtag.request(user_id="reader"):
        async for _ in stream:
            assert bagtag.current().user_id == "reader"
    assert [(context.user_id, context.agent_id) for context in seen] == [("maker", "last")]
    assert (values(bagtag_spans, "user.id"), outcomes(bagtag_spans)) == ({"maker"}, ["completed"] * 3)
    assert bagtag_spans.runs[0].name == f"invoke_workflow default_{build.__name__}"


@pytest.mark.parametrize("build", [graph, swarm])
@pytest.mark.parametrize("resumer", ["bob", None])
@pytest.mark.parametrize("sessions", [snapshots, FileSessionManager])
@pytest.mark.filterwarnings("ignore:FileSessionManager is deprecated")
def test_a_team_resumes_as_the_paused_user_unless_another_is_named(
    build, resumer, sessions, bagtag_spans, tmp_path
):
    def team():
        return build(Strands(whoami, name="last", approval=True), sessions("t-1", str(tmp_path)))

    with bagtag.request(request_id="pause", user_id="alice"):
        (asked,) = team()(QUESTION).interrupts
    assert outcomes(bagtag_spans) == ["interrupted", "completed", "interrupted"]
    bagtag_spans.clear()
    with bagtag.request(user_id=resumer):
        result = team()(answer(asked.id))
    assert str(result.results["last"].result).strip() == f"the answer is {resumer or 'alice'} after pause"
    assert outcomes(bagtag_spans) == ["completed"] * 2
    assert len({span.context.trace_id for span in bagtag_spans}) == 1
