"""The OpenAI clients of LangChain and PydanticAI, over HTTP: the spans say what the server sent."""

import logging

import pytest
from opentelemetry.trace import SpanKind, StatusCode

import bagtag
from tests.real.calls import CALLS, STREAMED, Clients
from tests.support.frameworks import LangChain
from tests.support.spans import ancestors, errors, everything_in, outcomes, values


def what_was_sent(exchange):
    events = [event for _, event in exchange.events]
    (model,) = {event["model"] for event in events}
    (usage,) = [event["usage"] for event in events if event.get("usage")]
    reasons = [choice["finish_reason"] for event in events for choice in event["choices"]]
    return {
        "gen_ai.response.model": model,
        "gen_ai.response.finish_reasons": tuple(
            reason.replace("tool_calls", "tool_call") for reason in reasons if reason
        ),
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
        "gen_ai.usage.cache_read.input_tokens": usage["prompt_tokens_details"]["cached_tokens"] or None,
    }


def assert_first_chunk_is_timed(span, exchange):
    """It is no sooner than the first event, and no later than the client's reading on past a token."""
    read = [when for when, _ in exchange.events]
    deltas = [event["choices"][0]["delta"] for _, event in exchange.events if event["choices"]]
    token = next(i for i, delta in enumerate(deltas) if delta.get("content") or delta.get("tool_calls"))
    wait = span.attributes["gen_ai.response.time_to_first_chunk"] * 1e9
    assert read[0] - exchange.sent <= wait <= read[token + 1] - span.start_time


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("server", ["stand_in", "llama_cpp"])
def test_a_model_span_says_what_the_server_sent(request, bagtag_spans, server, call):
    clients = Clients(request.getfixturevalue(server))

    with bagtag.request(request_id="req-1", user_id="u-123"):
        CALLS[call](clients)

    chats = bagtag_spans.named("chat")
    assert len(chats) == len(clients.wire) > 0
    for span, exchange in zip(chats, clients.wire, strict=True):
        sent = what_was_sent(exchange)
        assert {name: span.attributes.get(name) for name in sent} == sent
        assert (span.name, span.kind) == ("chat tiny", SpanKind.CLIENT)
        assert span.attributes["gen_ai.request.model"] == "tiny"
        assert span.attributes["gen_ai.provider.name"] == "openai"
        if call in STREAMED:
            assert_first_chunk_is_timed(span, exchange)
        else:
            assert "gen_ai.response.time_to_first_chunk" not in span.attributes
    assert outcomes(bagtag_spans) == ["completed"]
    assert values(bagtag_spans, "user.id") == {"u-123"}
    assert "private" not in everything_in(bagtag_spans)


FAULTS = [
    *((call, fault) for call in CALLS for fault in ("status-400", "status-429", "status-500", "cut")),
    *((call, "broken") for call in STREAMED),
]


@pytest.mark.parametrize(("call", "fault"), FAULTS)
def test_a_provider_fault_fails_the_model_and_the_run_without_the_prompt(bagtag_spans, stand_in, call, fault):
    with pytest.raises(Exception) as raised:
        CALLS[call](Clients(stand_in, fault))

    chat, (run,) = bagtag_spans.named("chat")[-1], bagtag_spans.runs
    for span in (chat, run):
        assert span.status.status_code is StatusCode.ERROR
        assert span.attributes["error.type"].endswith(raised.type.__name__)
        if fault.startswith("status-"):
            assert fault.replace("-", " ") in span.status.description
    assert outcomes(bagtag_spans) == ["failed"]
    assert fault == "cut" or "a private question" in str(raised.value)
    assert "private" not in everything_in(bagtag_spans)


@pytest.mark.parametrize("call", STREAMED)
def test_a_reader_who_leaves_early_is_no_error(bagtag_spans, stand_in, caplog, call):
    clients = Clients(stand_in)

    STREAMED[call](clients, limit=2)

    assert len(bagtag_spans.named("chat")) >= len(clients.wire) > 0
    assert outcomes(bagtag_spans) == ["cancelled"]
    assert errors(bagtag_spans) == []
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize("call", [call for call in STREAMED if "agent" not in call])
def test_a_tool_that_leaves_a_model_stream_early_does_not_cancel_its_run(bagtag_spans, stand_in, call):
    LangChain(lambda _: STREAMED[call](Clients(stand_in), limit=2) or "done").run()

    (chat,) = bagtag_spans.named("chat tiny")
    assert list(ancestors(bagtag_spans, chat)) == ["execute_tool work", "invoke_agent support"]
    assert outcomes(bagtag_spans) == ["completed"]


@pytest.fixture
def http_spans(bagtag_spans):
    stock = pytest.importorskip("opentelemetry.instrumentation.httpx").HTTPX2ClientInstrumentor()
    stock.instrument()
    yield
    stock.uninstrument()


@pytest.mark.parametrize("call", CALLS)
def test_the_http_span_is_beneath_the_model_span(bagtag_spans, http_spans, stand_in, call):
    with bagtag.request(request_id="req-1"):
        CALLS[call](Clients(stand_in))

    chats = [span.context.span_id for span in bagtag_spans.named("chat")]
    assert [span.parent.span_id for span in bagtag_spans.named("POST")] == chats != []
    assert values(bagtag_spans, "bagtag.request_id") == {"req-1"}
