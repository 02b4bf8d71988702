"""Google ADK: its own user and session, transfers, parallel agents and workflows."""

from contextlib import aclosing

import pytest

import bagtag
from bagtag.cli.demo.models import Call
from tests.support.frameworks import QUESTION, call
from tests.support.spans import errors, outcomes, own_span, values

pytest.importorskip("google.adk")

from google.adk.agents import ParallelAgent
from google.adk.events import RequestInput
from google.adk.models.llm_response import LlmResponse
from google.adk.workflow import Workflow
from google.genai import types

from tests.support.more_frameworks.google_adk import GoogleADK, ScriptedModel, runner, said

pytestmark = [pytest.mark.usefixtures("bagtag_spans"), pytest.mark.filterwarnings("ignore")]


def events_of(runner, message=QUESTION):
    return runner.run_async(user_id="alice", session_id="s-1", new_message=said(message))


async def drain(runner, message=QUESTION):
    return [event async for event in events_of(runner, message)]


def noting(seen):
    def body(carrier):
        seen.append(bagtag.current().agent_id)
        with own_span():
            return "done"

    return body


async def test_its_user_and_session_are_used_unless_the_request_has_its_own(bagtag_spans):
    await drain(runner(GoogleADK().native))
    with bagtag.request(user_id="bob"):
        await drain(runner(GoogleADK().native))
    assert [(c.user_id, c.thread_id) for c in bagtag_spans.contexts] == [("alice", "s-1"), ("bob", "s-1")]


async def test_the_events_of_a_run_that_does_not_pause_are_unchanged():
    assert [event.custom_metadata for event in await drain(runner(GoogleADK().native))] == [None] * 3


def test_a_transfer_changes_the_agent_within_one_run(bagtag_spans):
    seen = []
    billing = GoogleADK(noting(seen), name="billing").native
    script = (Call("transfer_to_agent", agent_name="billing"),)
    assert call(GoogleADK(script=script, sub_agents=[billing]), "arun") == "the answer is done"
    assert (seen, outcomes(bagtag_spans)) == (["billing"], ["completed"])
    models = bagtag_spans.named("generate_content")
    assert [span.attributes["bagtag.agent_id"] for span in models] == ["support", "billing", "billing"]
    assert values(bagtag_spans.runs, "bagtag.agent_id") == {"support"}


async def test_agents_that_work_at_once_each_have_their_own_name(bagtag_spans):
    seen = []
    team = [GoogleADK(noting(seen), name=name).native for name in ("left", "right")]
    await drain(runner(ParallelAgent(name="team", sub_agents=team)))
    assert sorted(seen) == ["left", "right"]
    for span in bagtag_spans.named("generate_content"):
        assert span.attributes["bagtag.agent_id"] == span.attributes["gen_ai.agent.name"]
    assert (values(bagtag_spans, "user.id"), outcomes(bagtag_spans)) == ({"alice"}, ["completed"])


def test_parallel_calls_are_as_many_tool_spans(bagtag_spans):
    GoogleADK(script=([Call("work", topic="a"), Call("work", topic="b")], "done")).run()
    tools = [span for span in bagtag_spans if span.attributes.get("gen_ai.operation.name") == "execute_tool"]
    assert [span.name for span in tools] == ["execute_tool work"] * 2
    assert len(bagtag_spans.named("execute_tool")) == 2


async def test_a_reader_that_stops_at_the_final_response_has_a_completed_run(bagtag_spans):
    async with aclosing(events_of(runner(GoogleADK().native))) as events:
        async for event in events:
            if event.is_final_response():
                break
    assert (outcomes(bagtag_spans), errors(bagtag_spans)) == (["completed"], [])


def test_a_reply_that_is_only_an_error_code_fails_the_run(bagtag_spans):
    class Refusing(ScriptedModel):
        async def generate_content_async(self, llm_request, stream=False):
            yield LlmResponse(error_code="SAFETY", finish_reason="SAFETY")

    call(GoogleADK(model=Refusing()), "astream")
    assert (outcomes(bagtag_spans), values(bagtag_spans.runs, "error.type")) == (["failed"], {"SAFETY"})


async def test_a_workflow_pauses_and_its_resume_is_linked(bagtag_spans, tmp_path):
    def ask(node_input):
        return RequestInput(message="Refund order 7?")

    def pay(node_input):
        return f"{bagtag.current().user_id} after {bagtag.current().parent_id}"

    def build():
        return runner(Workflow(name="refunds", edges=[("START", ask, pay)]), tmp_path)

    with bagtag.request(request_id="pause"):
        (asked,) = (await drain(build()))[-1].get_function_calls()
    answer = types.FunctionResponse(id=asked.id, name=asked.name, response={"result": "yes"})
    with bagtag.request(user_id="bob"):
        events = await drain(build(), types.Part(function_response=answer))
    assert events[-1].output == "bob after pause"
    assert (outcomes(bagtag_spans), errors(bagtag_spans)) == (["interrupted", "completed"], [])
    assert [run.name for run in bagtag_spans.runs] == ["invoke_workflow refunds"] * 2
