"""The OpenAI Agents SDK: handoffs, streams that end in a task, and carriers that are saved."""

import asyncio
import json
from dataclasses import dataclass

import pydantic
import pytest

import bagtag
from bagtag import RequestContext
from bagtag.cli.demo.models import Call
from tests.support.frameworks import QUESTION, Carrier, call
from tests.support.spans import errors, outcomes, values

agents = pytest.importorskip("agents")

from tests.support.more_frameworks.openai_agents import OpenAIAgents, ScriptedModel  # noqa: E402

pytestmark = pytest.mark.usefixtures("bagtag_spans")


async def streamed(agent, given=QUESTION, **options):
    result = agents.Runner.run_streamed(agent, given, **options)
    async for _ in result.stream_events():
        pass
    return result


either_way = pytest.mark.parametrize("run", [agents.Runner.run, streamed], ids=["run", "streamed"])


@pytest.mark.parametrize("way", ["arun", "astream"])
def test_a_handoff_changes_the_agent_within_one_run(way, bagtag_spans):
    seen = []
    billing = OpenAIAgents(lambda carrier: seen.append(carrier.request_context), name="billing")
    call(OpenAIAgents(script=(Call("transfer_to_billing"),), handoffs=[billing.native]), way, Carrier())
    assert [context.agent_id for context in seen] == ["billing"]
    assert [(span.name, span.attributes["bagtag.agent_id"]) for span in bagtag_spans[1:]] == [
        ("chat scripted-1", "support"),
        ("execute_tool transfer_to_billing", "support"),
        ("chat scripted-1", "billing"),
        ("execute_tool work", "billing"),
        ("chat scripted-1", "billing"),
    ]
    assert [run.name for run in bagtag_spans.runs] == ["invoke_agent support"]


def test_run_sync_is_in_its_request(bagtag_spans):
    agent = OpenAIAgents(lambda carrier: bagtag.current().user_id).native
    for user in ("u-1", "u-2"):
        with bagtag.request(user_id=user):
            assert agents.Runner.run_sync(agent, QUESTION).final_output == f"the answer is {user}"
    assert outcomes(bagtag_spans) == ["completed"] * 2


async def test_the_session_or_the_group_is_the_thread(bagtag_spans):
    agent, session = OpenAIAgents().native, agents.SQLiteSession("t-1")
    await agents.Runner.run(agent, QUESTION, session=session)
    await agents.Runner.run(agent, QUESTION, run_config=agents.RunConfig(group_id="t-2"))
    session.close()
    assert [context.thread_id for context in bagtag_spans.contexts] == ["t-1", "t-2"]


@either_way
async def test_too_many_turns_fail_the_run(run, bagtag_spans):
    with pytest.raises(agents.MaxTurnsExceeded):
        await run(OpenAIAgents().native, QUESTION, max_turns=1)
    assert outcomes(bagtag_spans) == ["failed"]
    assert bagtag_spans.runs[0].attributes["error.type"].endswith("MaxTurnsExceeded")


@either_way
@pytest.mark.parametrize("side", ["input", "output"])
async def test_a_guardrail_that_trips_fails_the_run(run, side, bagtag_spans):
    @getattr(agents, f"{side}_guardrail")
    async def refuse(context, agent, text):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    with pytest.raises(agents.AgentsException) as raised:
        await run(OpenAIAgents(**{f"{side}_guardrails": [refuse]}).native, QUESTION)
    assert outcomes(bagtag_spans) == ["failed"]
    assert bagtag_spans.runs[0].attributes["error.type"].endswith(raised.type.__name__)


@pytest.mark.parametrize("mode", ["immediate", "after_turn"])
async def test_a_cancelled_stream_is_not_an_error(mode, bagtag_spans):
    result = agents.Runner.run_streamed(OpenAIAgents().native, QUESTION)
    async for _ in result.stream_events():
        result.cancel(mode)
    assert (outcomes(bagtag_spans), errors(bagtag_spans)) == (["cancelled"], [])


async def test_a_stream_that_nobody_reads_still_ends(bagtag_spans):
    result = agents.Runner.run_streamed(OpenAIAgents(script=("hello",)).native, QUESTION)
    assert not bagtag.current()
    await asyncio.wait([result.run_loop_task])
    assert outcomes(bagtag_spans) == ["completed"]


@either_way
async def test_a_state_that_never_leaves_the_process_is_linked_too(run, bagtag_spans):
    agent = OpenAIAgents(lambda carrier: carrier["request_context"].user_id, approval=True).native
    with bagtag.request(request_id="pause", user_id="alice"):
        state = (await run(agent, QUESTION, context={"request_context": RequestContext()})).to_state()
    state.approve(state.get_interruptions()[0])
    with bagtag.request(user_id="bob"):
        assert (await run(agent, state)).final_output == "the answer is bob"
    assert [context.parent_id for context in bagtag_spans.contexts] == [None, "pause"]


async def test_a_carrier_kept_from_a_pause_does_not_name_the_user_of_a_resume_in_no_request():
    agent = OpenAIAgents(lambda carrier: str(bagtag.current().user_id), approval=True).native
    with bagtag.request(user_id="alice"):
        result = await agents.Runner.run(agent, QUESTION, context={"request_context": RequestContext()})
    (state := result.to_state()).approve(result.interruptions[0])
    assert (await agents.Runner.run(agent, state)).final_output == "the answer is None"


@dataclass(frozen=True, slots=True)
class Frozen:
    region: str
    request_context: RequestContext


class Model(pydantic.BaseModel):
    region: str
    request_context: RequestContext


@pytest.mark.parametrize("kind", [Carrier, Frozen, Model, dict])
async def test_a_saved_carrier_keeps_its_own_fields_and_names_nobody(kind):
    def body(carrier):
        fields = carrier if kind is dict else {name: getattr(carrier, name) for name in Model.model_fields}
        return f"{fields['region']} {fields['request_context'].user_id}"

    agent = OpenAIAgents(body, approval=True).native
    carrier = kind(region="us", request_context=(alice := RequestContext(user_id="alice")))
    saved = (await agents.Runner.run(agent, QUESTION, context=carrier)).to_state().to_string()
    assert "alice" not in saved
    assert (carrier["request_context"] if kind is dict else carrier.request_context) is alice

    state = await agents.RunState.from_string(
        agent, saved, context_deserializer=None if kind is dict else lambda fields: kind(**fields)
    )
    state.approve(state.get_interruptions()[0])
    with bagtag.request(user_id="bob"):
        assert (await agents.Runner.run(agent, state)).final_output == "the answer is us bob"


async def test_a_saved_state_gains_one_key_and_only_at_a_pause():
    async def saved(approval):
        result = await agents.Runner.run(OpenAIAgents(approval=approval).native, QUESTION, context=Carrier())
        return result.to_state().to_json()

    paused, finished = await saved(approval=True), await saved(approval=False)
    assert [key for key in (*paused, *finished) if "bagtag" in key] == ["bagtag"]
    assert json.loads(paused["bagtag"]).keys() == {"v", "request_id", "span"}
    assert paused["context"]["context"] == {"region": "eu", "count": 0, "request_context": None}


async def test_a_pause_in_an_agent_that_is_a_tool_pauses_both_runs(bagtag_spans):
    def build():
        tool, arguments = OpenAIAgents(lambda carrier: bagtag.current().parent_id, approval=True).as_tool()
        return OpenAIAgents(name="desk", tools=[tool], script=(Call("ask", **arguments), "{result}"))

    with bagtag.request(request_id="pause"):
        saved = await build().pause(None)
    with bagtag.request():
        assert await build().resume(None, saved) == "the answer is pause"
    assert outcomes(bagtag_spans) == ["interrupted"] * 2 + ["completed"] * 2


async def test_a_models_stream_need_not_be_a_generator(bagtag_spans):
    class Events:
        def __init__(self, events):
            self.events = events

        def __aiter__(self):
            return self

        async def __anext__(self):
            return await anext(self.events)

    class Wrapping(ScriptedModel):
        def stream_response(self, *args, **kwargs):
            return Events(super().stream_response(*args, **kwargs))

    assert (await streamed(OpenAIAgents(model=Wrapping("hello")).native)).final_output == "hello"
    assert values(bagtag_spans.named("chat"), "gen_ai.usage.output_tokens") == {5}


@pytest.mark.parametrize(
    ("module", "left_to_bagtag"),
    [
        ("openinference.instrumentation.openai_agents", []),
        ("opentelemetry.instrumentation.genai.openai_agents", ["chat scripted-1"] * 2),
        ("application.audit", ["chat scripted-1", "execute_tool work", "chat scripted-1"]),
    ],
)
def test_steps_that_another_instrumentor_traces_are_left_to_it(module, left_to_bagtag, bagtag_spans):
    hooks = dict.fromkeys(agents.TracingProcessor.__abstractmethods__, lambda *args: None)
    listener = type("Listener", (agents.TracingProcessor,), hooks | {"__module__": module})()
    agents.set_trace_processors([listener])
    agents.set_tracing_disabled(False)
    try:
        OpenAIAgents().run()
    finally:
        agents.set_tracing_disabled(True)
        agents.set_trace_processors([])
    assert [span.name for span in bagtag_spans] == ["invoke_agent support", *left_to_bagtag]


async def test_a_shell_tool_has_a_span(bagtag_spans):
    from agents import testing

    asked = {"type": "shell_call", "id": "s-1", "call_id": "c-1", "status": "completed"}
    model = testing.ScriptedModel(
        [[asked | {"action": {"commands": ["ls"]}}], [testing.assistant_message("done")]]
    )
    bagtag.setup(capture_content=True)
    shell = agents.ShellTool(executor=lambda request: "notes.txt")
    await agents.Runner.run(OpenAIAgents(model=model, tools=[shell]).native, QUESTION)
    (span,) = bagtag_spans.named("execute_tool shell")
    assert json.loads(span.attributes["gen_ai.tool.call.arguments"])["commands"] == ["ls"]
    assert "notes.txt" in span.attributes["gen_ai.tool.call.result"]
    assert values([span], "gen_ai.tool.call.id") == {"c-1"}
