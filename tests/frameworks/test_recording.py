"""Every framework: what spans hold, what they never hold, and what tracing must not change."""

import asyncio
import gc
import json
import weakref
from contextlib import suppress

import pydantic
import pytest
from inline_snapshot import snapshot
from opentelemetry import trace

import bagtag
from bagtag import guard
from bagtag.context.state import State
from bagtag.scores import targets
from bagtag.tracing import payloads
from bagtag.tracing.operations import Run, ToolExecution
from tests.support.frameworks import Carrier, LangChain, PydanticAI
from tests.support.spans import errors, everything_in, outcomes, values


def test_the_spans_of_a_run_in_full(bagtag_spans):
    with bagtag.request(request_id="r", user_id="u", thread_id="t"):
        LangChain().run()
    stamp = {"bagtag.request_id", "user.id", "bagtag.agent_id", "bagtag.framework", "gen_ai.conversation.id"}
    assert all(stamp <= span.attributes.keys() for span in bagtag_spans)
    assert [
        (
            span.name,
            span.kind.name,
            {key: value for key, value in span.attributes.items() if key not in stamp},
        )
        for span in bagtag_spans[:3]
    ] == snapshot(
        [
            (
                "invoke_agent support",
                "INTERNAL",
                {
                    "gen_ai.operation.name": "invoke_agent",
                    "gen_ai.agent.name": "support",
                    "bagtag.run.mode": "run",
                    "bagtag.run.outcome": "completed",
                },
            ),
            (
                "chat scripted-1",
                "CLIENT",
                {
                    "gen_ai.operation.name": "chat",
                    "gen_ai.request.model": "scripted-1",
                    "gen_ai.provider.name": "scriptedmodel",
                    "gen_ai.response.model": "scripted-1",
                    "gen_ai.response.finish_reasons": ("tool_call",),
                    "bagtag.node": "model",
                    "bagtag.node.step": 1,
                    "gen_ai.usage.input_tokens": 3,
                    "gen_ai.usage.output_tokens": 8,
                },
            ),
            (
                "execute_tool work",
                "INTERNAL",
                {
                    "gen_ai.operation.name": "execute_tool",
                    "gen_ai.tool.name": "work",
                    "gen_ai.tool.call.id": "call-1-0",
                    "bagtag.node": "tools",
                    "bagtag.node.step": 2,
                },
            ),
        ]
    )


def test_nothing_private_is_recorded_by_default(framework, bagtag_spans):
    with bagtag.request(metadata={"api_key": "private key", "db": {"password": "private word"}}):
        framework(lambda carrier: "private result").run(Carrier(region="private region"))
    assert "private" not in everything_in(bagtag_spans)
    assert values(bagtag_spans, "bagtag.metadata.api_key") == {"[masked]"}


def test_content_is_recorded_on_request_but_never_the_carrier(framework, bagtag_spans):
    bagtag.setup(capture_content=True)
    framework(lambda carrier: "a result").run(Carrier(region="secret region"))
    (tool,), (_, last) = bagtag_spans.named("execute_tool"), bagtag_spans.named("chat")
    assert json.loads(tool.attributes["gen_ai.tool.call.arguments"]) == {"topic": "a private topic"}
    assert tool.attributes["gen_ai.tool.call.result"] == "a result"
    *_, asked, called, answered = json.loads(last.attributes["gen_ai.input.messages"])
    assert asked == {"role": "user", "parts": [{"type": "text", "content": "a private question"}]}
    assert (called["parts"][0]["name"], answered["parts"][0]["response"]) == ("work", "a result")
    (reply,) = json.loads(last.attributes["gen_ai.output.messages"])
    assert reply["parts"] == [{"type": "text", "content": "the answer is a result"}]
    assert "secret region" not in everything_in(bagtag_spans)


def test_a_streamed_reply_is_recorded_whole(framework, bagtag_spans):
    bagtag.setup(capture_content=True)
    list(framework().stream())
    assert "the answer is done" in bagtag_spans.named("chat")[-1].attributes["gen_ai.output.messages"]


def test_long_content_is_cut_and_the_ids_stay(framework, bagtag_spans):
    bagtag.setup(capture_content=True)
    agent = framework(lambda carrier: 'é"' * 20_000)
    with bagtag.request(user_id="u"):
        agent.run(history=agent.history(50))
    assert values(bagtag_spans, "user.id") == {"u"}
    for span in bagtag_spans:
        assert all(len(str(value).encode()) <= payloads.MAX_BYTES for value in span.attributes.values())
    assert "a private question" in bagtag_spans.named("chat")[0].attributes["gen_ai.input.messages"]
    assert json.loads(bagtag_spans.named("chat")[1].attributes["gen_ai.input.messages"])


def test_with_content_off_nothing_is_serialised(framework, bagtag_spans, monkeypatch):
    monkeypatch.setattr(payloads, "Copier", None)
    agent = framework()
    agent.run(Carrier())
    short = len(everything_in(bagtag_spans))
    bagtag_spans.clear()
    agent.run(Carrier(), history=agent.history(50))
    assert len(everything_in(bagtag_spans)) < short + 20


def test_ids_survive_any_number_of_other_attributes(framework, bagtag_spans, caplog):
    many = {f"k{n}": n for n in range(300)}

    def body(carrier):
        trace.get_current_span().set_attributes(many)
        trace.get_tracer("application").start_span("full from the start", attributes=many).end()
        return "done"

    with bagtag.request(request_id="r", user_id="u", metadata={f"m{n}": n for n in range(40)}):
        framework(body).run()
    assert (values(bagtag_spans, "user.id"), values(bagtag_spans, "bagtag.metadata.m31")) == ({"u"}, {31})
    assert values(bagtag_spans, "bagtag.metadata.m32") == {None}
    rest = json.loads(bagtag_spans.runs[0].attributes["bagtag.more_metadata"])
    assert rest == {f"m{n}": n for n in range(32, 40)}


def failing(error):
    def body(carrier):
        raise error

    return body


@pytest.mark.parametrize("way", ["run", "stream"])
def test_a_failure_marks_its_spans_and_reaches_the_caller(framework, way, bagtag_spans):
    made = []

    def body(carrier):
        made.append(RuntimeError("the database is down"))
        raise made[0]

    with pytest.raises(RuntimeError) as raised:
        list(getattr(framework(body), way)())
    assert raised.value is made[0]
    assert outcomes(bagtag_spans) == ["failed"]
    for span in (*bagtag_spans.runs, *bagtag_spans.named("execute_tool")):
        (event,) = span.events
        assert span.status.description == "RuntimeError: the database is down"
        assert span.attributes["error.type"] == event.attributes["exception.type"] == "RuntimeError"
        assert "in body" in event.attributes["exception.stacktrace"]
    assert not errors(bagtag_spans.named("chat"))


class Order(pydantic.BaseModel):
    number: int


def invalid(carrier):
    Order(number="private input")


def wrapped(carrier):
    try:
        invalid(carrier)
    except ValueError as error:
        raise RuntimeError(f"could not read the order: {error}") from error


def unparsable(carrier):
    from langchain_core.output_parsers import JsonOutputParser

    JsonOutputParser().parse("private reply")


def bad_message(carrier):
    from langchain_core.messages import convert_to_messages

    convert_to_messages([{"text": "private prompt"}])


@pytest.mark.parametrize("body", [invalid, wrapped, unparsable, bad_message])
def test_an_error_is_recorded_without_the_content_that_it_quotes(framework, body, bagtag_spans):
    with suppress(Exception):
        framework(body).run()
    assert "execute_tool work" in errors(bagtag_spans)
    assert "private" not in everything_in(bagtag_spans)


def test_results_chunks_and_exceptions_are_the_same_with_bagtag_off(framework):
    def observe():
        agent = framework()

        async def chunks():
            return [(type(chunk), agent.text_of(chunk)) async for chunk in agent.astream(Carrier())]

        with pytest.raises(KeyError) as raised:
            framework(failing(KeyError("k"))).run()
        return (
            agent.run(Carrier()),
            [(type(chunk), agent.text_of(chunk)) for chunk in agent.stream(Carrier())],
            asyncio.run(chunks()),
            (raised.value.args, type(raised.value.__context__)),
        )

    on = observe()
    bagtag.shutdown()
    assert observe() == on


def test_a_fault_in_bagtag_costs_one_log_line_and_not_the_run(framework, monkeypatch, caplog):
    monkeypatch.setattr(guard, "strict", False)
    monkeypatch.setattr(ToolExecution, "__init__", None)
    agent = framework()
    assert agent.run() == agent.run() == "the answer is done"
    assert [record.getMessage() for record in caplog.records if record.name == "bagtag"] == [
        "bagtag failed while starting to trace a call (TypeError); the application is not affected"
    ]


def test_an_unnamed_pydantic_ai_agent_is_still_named_after_its_variable(bagtag_spans):
    async def main():
        stepper, streamer, runner = (PydanticAI(name=None).native for _ in range(3))
        async with stepper.iter("hi"), streamer.run_stream("hi"):
            await runner.run("hi")
        return stepper.name, streamer.name, runner.name

    assert asyncio.run(main()) == ("stepper", "streamer", "runner")
    assert values(bagtag_spans.runs, "gen_ai.agent.name") == {"stepper", "streamer", "runner"}


async def test_nothing_is_held_after_runs_end_however_they_end(framework, bagtag_spans):
    def count_held():
        return sum(type(held) in (Run, State) for held in gc.get_objects())

    gc.collect()
    from_earlier_tests = count_held()
    good, bad, carriers = framework(), framework(failing(RuntimeError())), []
    for _ in range(10):
        carriers.append(weakref.ref(carrier := Carrier()))
        await good.arun(carrier)
        with suppress(RuntimeError):
            await bad.arun(carrier)
        with suppress(TimeoutError):
            await asyncio.wait_for(good.arun(carrier), 0.001)
        await anext(stream := good.astream(carrier))
        await stream.aclose()
    del carrier, stream, good, bad
    for _ in range(3):
        await asyncio.sleep(0.01)
        gc.collect()
    # An idle worker thread may still have its last job's context.
    assert count_held() - from_earlier_tests <= 8
    assert sum(carrier() is not None for carrier in carriers) <= 2


def test_nothing_is_held_after_ten_thousand_runs(bagtag_spans, monkeypatch):
    from langchain_core.runnables import RunnableGenerator

    # Feedback remembers the latest requests, and the warm-up must reach that limit.
    monkeypatch.setattr(targets, "MAX_REQUESTS", 10)

    def steps(inputs):
        yield 1 / next(inputs)
        yield "more"

    def held():
        bagtag_spans.clear()
        gc.collect()
        return len(gc.get_objects())

    def four_endings(times):
        for _ in range(times):
            with bagtag.request(user_id="u"):
                list(chain.stream(1))
                with suppress(ZeroDivisionError):
                    list(chain.stream(0))
                next(cancelled := chain.stream(1))
                with suppress(asyncio.CancelledError):
                    cancelled.throw(asyncio.CancelledError())
                next(chain.stream(1))

    chain = RunnableGenerator(steps)
    four_endings(10)
    before = held()
    four_endings(2500)
    assert len(bagtag_spans.runs) == 10_000
    assert held() < before + 100
