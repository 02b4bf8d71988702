"""The `openai` and `anthropic` clients, called by the application itself."""

import asyncio
import gc
import json
import pickle
from itertools import pairwise

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace

import bagtag
from bagtag.integrations.frameworks.anthropic import messages
from bagtag.integrations.frameworks.model_apis.bodies import EventSplitter
from bagtag.integrations.frameworks.openai import chat, responses
from tests.models import clients, providers
from tests.models.providers import Reply
from tests.support.spans import errors, everything_in, outcomes, values

SAID = [{"role": "user", "content": "Hi"}]
CHAT, RESPONSES = {"model": "tiny", "messages": SAID}, {"model": "tiny", "input": "Hi"}


class Order(pydantic.BaseModel):
    number: int


def tokens(span):
    return span.attributes.get("gen_ai.usage.input_tokens"), span.attributes.get("gen_ai.usage.output_tokens")


def inside(manager, read):
    with manager as entered:
        return read(entered)


async def ainside(manager, read):
    async with manager as entered:
        return await read(entered)


async def drain(stream):
    return [item async for item in stream]


async def opened(opening):
    return await drain(await opening)


WAYS = {
    "parse": lambda c: c.chat.completions.parse(**CHAT, response_format=Order),
    "helper": lambda c: inside(c.chat.completions.stream(**CHAT), lambda s: s.get_final_completion()),
    "raw": lambda c: c.chat.completions.with_raw_response.create(**CHAT).headers,
    "raw stream": lambda c: list(c.chat.completions.with_raw_response.create(**CHAT, stream=True).parse()),
    "unread": lambda c: inside(c.chat.completions.with_streaming_response.create(**CHAT), lambda r: r.json()),
    "lines": lambda c: inside(
        c.chat.completions.with_streaming_response.create(**CHAT, stream=True), lambda r: list(r.iter_lines())
    ),
    "responses parse": lambda c: c.responses.parse(**RESPONSES, text_format=Order),
    "responses helper": lambda c: inside(c.responses.stream(**RESPONSES), lambda s: s.get_final_response()),
}
ASYNC_WAYS = {
    "create": lambda c: c.chat.completions.create(**CHAT),
    "stream": lambda c: opened(c.chat.completions.create(**CHAT, stream=True)),
    "parse": lambda c: c.chat.completions.parse(**CHAT, response_format=Order),
    "helper": lambda c: ainside(c.chat.completions.stream(**CHAT), drain),
    "unread": lambda c: ainside(
        c.chat.completions.with_streaming_response.create(**CHAT), lambda r: r.parse()
    ),
    "responses": lambda c: c.responses.create(**RESPONSES),
    "responses stream": lambda c: opened(c.responses.create(**RESPONSES, stream=True)),
}


@pytest.fixture
def client(server):
    return clients.openai_client("openai", server.url)


def assert_one_whole_call(spans):
    (span,) = spans
    assert (span.name, tokens(span), span.attributes["user.id"]) == ("chat tiny", (120, 30), "u")
    assert (outcomes(spans), errors(spans)) == (["completed"], [])


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_call_is_one_span(way, server, client, bagtag_spans):
    server.will_say(Reply(text='{"number": 7}'))
    with bagtag.request(user_id="u"):
        WAYS[way](client)
        assert not trace.get_current_span().is_recording()
    assert_one_whole_call(bagtag_spans)


@pytest.mark.parametrize("way", ASYNC_WAYS)
async def test_each_async_way_to_call_is_one_span(way, server, bagtag_spans):
    server.will_say(Reply(text='{"number": 7}'))
    async with openai.AsyncOpenAI(base_url=server.url, api_key="dummy") as client:
        with bagtag.request(user_id="u"):
            await ASYNC_WAYS[way](client)
    assert_one_whole_call(bagtag_spans)


def test_outside_a_request_there_is_no_span(client, bagtag_spans):
    client.chat.completions.create(**CHAT)
    assert not bagtag_spans


def test_a_stream_is_the_clients_own_and_stays_in_its_request(client, bagtag_spans):
    with bagtag.request(user_id="u") as request:
        stream = client.chat.completions.create(**CHAT, stream=True)
        assert bagtag.current() == request
    assert (type(stream), len(bagtag_spans)) == (openai.Stream, 0)
    with bagtag.request(user_id="the reader"):
        assert {bagtag.current().user_id for _ in stream} == {"the reader"}
    assert_one_whole_call(bagtag_spans)
    assert pickle.loads(pickle.dumps(stream.response)).status_code == 200


@pytest.mark.parametrize(
    "leave", [lambda stream: stream.close(), lambda stream: None], ids=["closed", "dropped"]
)
def test_a_stream_that_is_never_read_is_cancelled(leave, client, bagtag_spans):
    with bagtag.request():
        leave(client.chat.completions.create(**CHAT, stream=True))
    gc.collect()
    assert (outcomes(bagtag_spans), errors(bagtag_spans)) == (["cancelled"], [])


@pytest.mark.parametrize("finish", ["length", "content_filter"])
@pytest.mark.parametrize("way", ["parse", "responses parse"])
def test_a_reply_that_is_cut_and_raised_was_still_billed(way, finish, server, client, bagtag_spans):
    server.will_say(Reply(text='{"numb', finish=finish))
    with bagtag.request(), pytest.raises((openai.OpenAIError, pydantic.ValidationError)):
        WAYS[way](client)
    (span,) = bagtag_spans
    assert (tokens(span), span.attributes["gen_ai.response.finish_reasons"]) == ((120, 30), (finish,))
    assert outcomes(bagtag_spans) == ["failed"]


def test_a_refusal_fails_the_span(server, client, bagtag_spans):
    server.will_say(providers.refusal(429))
    with bagtag.request(), pytest.raises(openai.RateLimitError):
        client.chat.completions.create(**CHAT)
    assert values(bagtag_spans, "error.type") == {"openai.RateLimitError"}


def test_an_error_in_the_middle_of_a_stream_fails_the_span(server, client, bagtag_spans):
    failure = {"error": {"message": "overloaded", "type": "server_error"}}
    server.will_say(providers.events(*providers.openai_chat(Reply(), True)[:2], failure))
    with bagtag.request(), pytest.raises(openai.APIError):
        list(client.chat.completions.create(**CHAT, stream=True))
    assert (outcomes(bagtag_spans), values(bagtag_spans, "error.type")) == (["failed"], {"server_error"})


def test_a_failed_response_is_a_failure_though_nothing_is_raised(server, client, bagtag_spans):
    body = providers.openai_responses(Reply(), False) | {
        "status": "failed",
        "error": {"code": "server_error"},
    }
    server.will_say((200, "application/json", json.dumps(body).encode()))
    with bagtag.request():
        assert client.responses.create(**RESPONSES).status == "failed"
    assert (outcomes(bagtag_spans), values(bagtag_spans, "error.type")) == (["failed"], {"server_error"})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("call", [clients.through_the_client, clients.through_langchain])
def test_a_reply_of_unknown_shape_costs_only_that_detail(call, stream, server, bagtag_spans):
    server.will_say(Reply(odd_usage={"prompt_tokens_details": {"cached_tokens": None, "new": {"kind": []}}}))
    with bagtag.request():
        call("openai", server.url, stream)
    assert tokens(bagtag_spans[0]) == (120, 30)


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "text", "tool_use", "message", "error"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text"]), inner),
    max_leaves=4,
)


def damaged(value, data):
    """`value` with one field, at any depth, replaced by anything."""
    if not isinstance(value, (dict, list)) or not value or data.draw(st.integers(0, 4)) == 0:
        return data.draw(anything)
    copy = value.copy()
    key = data.draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    copy[key] = damaged(copy[key], data)
    return copy


@pytest.mark.parametrize(
    ("write", "read", "joiner"),
    [
        (providers.openai_chat, chat.read_response, chat.ChunkJoiner),
        (providers.openai_responses, responses.read_response, responses.EventJoiner),
        (providers.anthropic, messages.read_response, messages.EventJoiner),
    ],
    ids=["chat", "responses", "anthropic"],
)
@given(data=st.data())
def test_no_damage_to_a_reply_makes_its_reader_fail(write, read, joiner, data):
    reply = Reply(reasoning="Hm", arguments='{"number": 7}', finish="tool_call")
    joined, events = joiner(), damaged(write(reply, True), data)
    for event in events if isinstance(events, list) else ():
        if isinstance(event, dict):
            joined.add(event)
    for body in (joined.whole(), damaged(write(reply, False), data)):
        assert {message.role for message in read(body).messages()} <= {"assistant"}


@given(st.lists(st.integers(0, 70), max_size=6), st.sampled_from(["\n", "\r\n"]))
def test_events_are_found_wherever_the_bytes_are_split(cuts, newline):
    body = ': ping\n\nevent: a\ndata: {"text": "é"}\n\ndata:{"n":1}\n\ndata: [DONE]\n\n'.replace(
        "\n", newline
    ).encode()
    edges, splitter = [0, *sorted(cuts), None], EventSplitter()
    pieces = [body[start:end] for start, end in pairwise(edges)]
    assert [event for piece in pieces for event in splitter.feed(piece)] == [{"text": "é"}, {"n": 1}]


ANTHROPIC_WAYS = {
    "create": lambda c: c.messages.create(**CHAT, max_tokens=9),
    "stream": lambda c: list(c.messages.create(**CHAT, max_tokens=9, stream=True)),
    "helper": lambda c: inside(c.messages.stream(**CHAT, max_tokens=9), lambda s: s.get_final_message()),
    "beta": lambda c: c.beta.messages.create(**CHAT, max_tokens=9),
}


@pytest.mark.parametrize("own_spans", [None, False], ids=["its own span", "its tracing off"])
@pytest.mark.parametrize("way", ANTHROPIC_WAYS)
def test_one_span_has_all_of_an_anthropic_call(way, own_spans, server, bagtag_spans):
    pytest.importorskip("anthropic._tracing")
    anthropic = pytest.importorskip("anthropic")
    bagtag.setup(capture_content=True)
    server.will_say(Reply(cache_write=60))
    client = anthropic.Anthropic(base_url=server.url, api_key="dummy", open_telemetry=own_spans)
    with bagtag.request(user_id="u"):
        ANTHROPIC_WAYS[way](client)
    (span,) = bagtag_spans
    assert (span.instrumentation_scope.name == "bagtag") == (own_spans is False)
    assert (tokens(span), span.attributes["gen_ai.request.max_tokens"]) == ((120, 30), 9)
    assert span.attributes["gen_ai.usage.cache_write.input_tokens"] == 60
    assert "Hi" in span.attributes["gen_ai.input.messages"]
    assert Reply.text in span.attributes["gen_ai.output.messages"]
    assert "baggage" not in server.requests[0][0]


def test_concurrent_calls_keep_their_own_replies(server, bagtag_spans):
    async def ask(client, user):
        with bagtag.request(user_id=user):
            chunks = await opened(client.chat.completions.create(**CHAT, stream=True))
        return user, chunks[-1].usage.completion_tokens

    async def main():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="dummy") as client:
            return await asyncio.gather(*(ask(client, f"u-{number}") for number in range(4)))

    server.will_say(*(Reply(output=number) for number in range(1, 6)))
    billed = dict(asyncio.run(main()))
    assert {span.attributes["user.id"]: tokens(span)[1] for span in bagtag_spans} == billed
    assert "Hi" not in everything_in(bagtag_spans)
