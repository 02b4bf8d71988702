"""Every framework: a stream belongs to the request that made it, and ends cleanly however it is left."""

import asyncio
import gc
from contextlib import aclosing, suppress
from importlib.util import find_spec

import pytest
from fastapi import Depends, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from opentelemetry import trace

import bagtag
from tests.support.frameworks import QUESTION, SCRIPT, Carrier, LangGraph, PydanticAI, call
from tests.support.more_frameworks.base import AsyncFramework
from tests.support.spans import outcomes, own_span, values


def test_a_stream_read_in_another_request_keeps_its_own(framework, bagtag_spans):
    with bagtag.request(user_id="maker"):
        stream = framework().stream(Carrier())
    with bagtag.request(user_id="reader"), own_span() as reading:
        for _ in stream:
            assert bagtag.current().user_id == "reader"
            assert trace.get_current_span() is reading
    assert values([span for span in bagtag_spans if span.name != "mine"], "user.id") == {"maker"}
    assert bagtag_spans.runs[0].parent is None


async def test_an_async_stream_read_in_another_request_keeps_its_own(framework, bagtag_spans):
    with bagtag.request(user_id="maker"):
        stream = framework().astream(Carrier())
    with bagtag.request(user_id="reader"), own_span() as reading:
        async for _ in stream:
            assert bagtag.current().user_id == "reader"
            assert trace.get_current_span() is reading
    assert values([span for span in bagtag_spans if span.name != "mine"], "user.id") == {"maker"}
    assert outcomes(bagtag_spans) == ["completed"]


async def test_event_streams_keep_their_request(framework, bagtag_spans):
    with bagtag.request(user_id="maker"):
        events = framework().aevents()
    async for _ in events:
        assert not bagtag.current()
    assert values(bagtag_spans, "user.id") == {"maker"}
    assert [run.attributes["bagtag.run.mode"] for run in bagtag_spans.runs] == ["stream"]


async def test_pydantic_ais_iter_is_in_the_request_that_made_it(bagtag_spans):
    agent = PydanticAI().native
    with bagtag.request(user_id="maker"):
        stepping = agent.iter(QUESTION)
    async with stepping as run:
        async for _ in run:
            assert bagtag.current().user_id == "maker"
    assert not bagtag.current()
    assert values(bagtag_spans, "user.id") == {"maker"}


async def test_an_output_validator_reads_the_context_while_the_reader_does_not(bagtag_spans):
    agent, seen = PydanticAI().native, set()

    @agent.output_validator
    async def check(ctx, output):
        seen.add(ctx.deps.request_context.agent_id)
        return output

    for read in ("stream_output", "get_output"):
        async with agent.run_stream(QUESTION, deps=Carrier()) as result:
            assert not bagtag.current()
            await result.get_output() if read == "get_output" else [_ async for _ in result.stream_output()]
    assert seen == {"support"}
    assert outcomes(bagtag_spans) == ["completed", "completed"]


def errors(spans):
    """Strands also keeps messages in events."""
    return [
        span.name
        for span in spans
        if not span.status.is_ok or any(not event.name.startswith("gen_ai.") for event in span.events)
    ]


LONG = (SCRIPT[0], "word " * 200)


@pytest.fixture
def open_spans(bagtag_spans):
    from opentelemetry.sdk.trace import SpanProcessor

    from bagtag.export import provider

    class Counting(SpanProcessor):
        count = 0

        def on_start(self, span, parent_context=None):
            self.count += 1

        def on_end(self, span):
            self.count -= 1

    provider.add_processor(counting := Counting())
    return counting


@pytest.mark.parametrize(
    "leaving", ["closed", "closed elsewhere", "dropped", "cancelled", "left to the loop"]
)
def test_an_async_stream_left_early_ends_its_spans_without_error(
    framework, leaving, bagtag_spans, open_spans
):
    agent, kept = framework(script=LONG), []
    # PydanticAI lets only the task that opened `run_stream` close it.
    make = (
        agent.aevents if framework is PydanticAI and leaving not in ("closed", "cancelled") else agent.astream
    )

    async def read(stream, started):
        async with aclosing(stream):
            async for _ in stream:
                started.set()
                await asyncio.Event().wait()

    async def main():
        stream = make()
        if leaving == "cancelled":
            task = asyncio.create_task(read(stream, started := asyncio.Event()))
            await started.wait()
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
            return
        await anext(stream)
        if leaving == "closed":
            await stream.aclose()
        elif leaving == "closed elsewhere":
            await asyncio.create_task(stream.aclose())
        elif leaving == "dropped":
            del stream
            while not bagtag_spans.runs:
                gc.collect()
                await asyncio.sleep(0.01)
        else:
            kept.append(stream)
        assert not bagtag.current()
        assert not trace.get_current_span().get_span_context().is_valid

    asyncio.run(main())
    assert outcomes(bagtag_spans) == ["cancelled"]
    assert (errors(bagtag_spans), open_spans.count) == ([], 0)


@pytest.mark.parametrize("leaving", ["closed", "dropped"])
def test_a_sync_stream_left_early_ends_its_spans_without_error(framework, leaving, bagtag_spans, open_spans):
    stream = framework(script=LONG).stream()
    next(stream)
    if leaving == "closed":
        stream.close()
    del stream
    gc.collect()
    assert outcomes(bagtag_spans) == ["cancelled"]
    assert (errors(bagtag_spans), open_spans.count) == ([], 0)


async def test_a_scope_abandoned_in_a_generator_does_not_reach_the_next_run(framework, bagtag_spans):
    agent = framework(script=LONG)

    async def respond():
        with bagtag.request(user_id="u"):
            async with aclosing(agent.aevents() if framework is PydanticAI else agent.astream()) as stream:
                async for chunk in stream:
                    yield chunk

    response = respond()
    await anext(response)
    await asyncio.create_task(response.aclose())
    await agent.arun()
    first, second = bagtag_spans.runs
    assert (second.attributes.get("user.id"), second.parent) == (framework.own_user, None)
    assert second.attributes["bagtag.request_id"] != first.attributes["bagtag.request_id"]


async def test_a_pydantic_ai_iteration_abandoned_in_a_generator_does_not_reach_the_next_run(bagtag_spans):
    agent = PydanticAI()

    async def nodes():
        async with agent.native.iter(QUESTION, user_id="u") as run:
            async for node in run:
                yield node

    response = nodes()
    await anext(response)
    await response.aclose()
    await agent.arun()
    assert [(run.attributes.get("user.id"), run.parent) for run in bagtag_spans.runs] == [
        ("u", None),
        (None, None),
    ]
    assert outcomes(bagtag_spans) == ["cancelled", "completed"]


async def test_run_stream_closed_from_another_task_is_cancelled_though_pydantic_ai_objects(bagtag_spans):
    stream = PydanticAI(script=LONG).astream()
    await asyncio.create_task(anext(stream))
    with pytest.raises(RuntimeError, match="different task"):
        await stream.aclose()
    assert (outcomes(bagtag_spans), errors(bagtag_spans)) == (["cancelled"], [])


async def test_a_cancelled_run_is_not_an_error(framework, bagtag_spans):
    loop = asyncio.get_running_loop()

    def body(carrier):
        loop.call_soon_threadsafe(task.cancel)
        return "done"

    task = asyncio.create_task(framework(body).arun())
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (outcomes(bagtag_spans), errors(bagtag_spans)) == (["cancelled"], [])


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_streamed_model_calls_record_their_time_to_first_token(framework, way, bagtag_spans):
    call(framework(), way)
    spans = bagtag_spans.named(framework.model_span)
    assert len(spans) == 2
    assert all(span.attributes["gen_ai.usage.output_tokens"] > 0 for span in spans)
    # ADK's scripted model sends a tool call whole, and Strands reports no wait of under a millisecond.
    for span in spans[{"google_adk": 1, "strands": 2}.get(framework.framework, 0) :]:
        waited = span.attributes["gen_ai.response.time_to_first_chunk"]
        assert 0 < waited * 1e9 < span.end_time - bagtag_spans.runs[0].start_time


@pytest.mark.filterwarnings("ignore")
async def test_a_graphs_version_3_event_streams_keep_their_request(bagtag_spans):
    graph, question = LangGraph().native, {"messages": [("user", QUESTION)]}
    with bagtag.request(user_id="maker"):
        events, awaitable = (
            graph.stream_events(question, version="v3"),
            graph.astream_events(question, version="v3"),
        )
    assert len(list(events)) == len([event async for event in await awaitable])
    assert (values(bagtag_spans, "user.id"), outcomes(bagtag_spans)) == ({"maker"}, ["completed"] * 2)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_work_between_the_chunks_of_a_fastapi_response_is_in_the_requests_trace(
    framework, kind, bagtag_spans
):
    if (framework, kind) == (PydanticAI, "sync"):
        pytest.skip("PydanticAI's sync stream must stay on one thread, and Starlette reads it on several")
    agent, app = framework(), FastAPI()
    if kind == "sync" and type(agent).stream is AsyncFramework.stream:
        agent.stream()  # Skips the test, which it could not do from within the application.

    def format_chunk(chunk):
        with own_span("between"):
            return agent.text_of(chunk)

    @app.get("/", dependencies=[Depends(lambda: bagtag.identify(user_id="u"))])
    async def chat():
        body = (
            map(format_chunk, agent.stream())
            if kind == "sync"
            else (format_chunk(c) async for c in agent.astream())
        )
        return StreamingResponse(body)

    assert TestClient(app).get("/", headers={"X-Request-ID": "r"}).text.endswith("the answer is done")
    assert len(bagtag_spans.named("between")) >= 4
    if find_spec("fastapi.telemetry"):  # An older FastAPI makes no server span, and so no request's trace.
        assert len({span.context.trace_id for span in bagtag_spans}) == 1
    assert (values(bagtag_spans, "bagtag.request_id"), values(bagtag_spans, "user.id")) == ({"r"}, {"u"})
