"""One table of replies, read through every provider's real client and every framework."""

import json
from contextlib import suppress

import pytest

import bagtag
from bagtag.integrations import activation
from bagtag.registry import INTEGRATIONS
from tests.models import clients
from tests.models.providers import RESPONSE_ID, RESPONSE_MODEL, Reply

pytestmark = pytest.mark.filterwarnings("ignore")

OPENAI = ("openai", "responses", "azure")
HOSTED = (*OPENAI, "anthropic", "bedrock", "gemini")
CHAT = (*HOSTED, "ollama")
TEXT = ("openai text", "anthropic text", "bedrock text", "gemini text", "ollama text")
ONLY_IN_LANGCHAIN = (*TEXT, "bedrock invoke")

# Each reply, and the APIs that have a way to say it.
REPLIES = {
    "plain": (Reply(), CHAT + ONLY_IN_LANGCHAIN),
    "cut short": (Reply(finish="length"), CHAT + ONLY_IN_LANGCHAIN),
    "filtered": (Reply(finish="content_filter"), HOSTED),
    "tool call": (Reply(text="Let me look", arguments='{"number": 7}', finish="tool_call"), CHAT),
    "reasoning": (Reply(reasoning="Order 7 has left"), CHAT),
    "reasoning tokens": (Reply(reasoning_tokens=12), (*OPENAI, "anthropic", "gemini")),
    "cache read": (Reply(cache_read=80), (*HOSTED, "bedrock invoke", "gemini text")),
    "cache write": (Reply(cache_read=40, cache_write=60), (*OPENAI, "anthropic", "bedrock")),
    "cache write for an hour": (Reply(cache_write=60, cache_write_1h=25), ("anthropic", "bedrock")),
    **{
        f"{tier} tier": (Reply(tier=tier, cache_read=80, reasoning_tokens=12), ("openai", "responses"))
        for tier in ("default", "flex", "priority", "scale")
    },
    "Anthropic's priority tier": (Reply(tier="priority"), ("anthropic",)),
    "running totals": (Reply(running_totals=True, cache_read=80), ("openai", "azure", "anthropic", "gemini")),
    "repeated last chunk": (Reply(repeats_last_chunk=True), (*OPENAI, "anthropic", "gemini", "ollama")),
    "two choices": (Reply(second_choice=("It has been", "length")), ("openai",)),
    "broken JSON": (Reply(text="", arguments='{"number": "sev', finish="tool_call"), ("openai", "responses")),
}
CALLERS = {
    "LangChain": (clients.through_langchain, CHAT + ONLY_IN_LANGCHAIN),
    "PydanticAI": (clients.through_pydantic_ai, CHAT),
    "the client": (clients.through_the_client, (*OPENAI, "openai text")),
}
PROVIDERS = {
    "responses": "openai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
}
CASES = [
    pytest.param(reply, api, call, id=f"{name}-{api}-{caller}")
    for name, (reply, apis) in REPLIES.items()
    for caller, (call, known) in CALLERS.items()
    for api in apis
    if api in known
]


def text(content):
    return {"type": "text", "content": content}


def right_usage(reply):
    counts = {
        "input_tokens": reply.input,
        "output_tokens": reply.output,
        "cache_read.input_tokens": reply.cache_read,
        "cache_write.input_tokens": reply.cache_write,
        "reasoning.output_tokens": reply.reasoning_tokens,
    }
    return {f"gen_ai.usage.{name}": count for name, count in counts.items() if count}


def right_messages(reply):
    parts = [{"type": "reasoning", "content": reply.reasoning}] if reply.reasoning else []
    parts += [text(reply.text)] if reply.text else []
    if reply.arguments:
        arguments = reply.arguments
        with suppress(ValueError):
            arguments = json.loads(arguments)
        parts.append({"type": "tool_call", "id": "call-1", "name": "find_order", "arguments": arguments})
    choices = [(parts, reply.finish)]
    if reply.second_choice:
        choices.append(([text(reply.second_choice[0])], reply.second_choice[1]))
    return [{"role": "assistant", "parts": parts, "finish_reason": reason} for parts, reason in choices]


def model_span(server, spans, reply, api, call, stream):
    server.will_say(reply)
    try:
        with bagtag.request(user_id="u"):
            call(api, server.url, stream)
    except Exception:
        # Some clients raise on such a reply. It was billed all the same.
        if reply.finish != "content_filter" and not reply.second_choice:
            raise
    (span,) = [span for span in spans if "gen_ai.request.model" in span.attributes]
    return span


def starting(span, prefix):
    return {name: value for name, value in span.attributes.items() if name.startswith(prefix)}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("reply", "api", "call"), CASES)
def test_the_span_says_what_the_server_meant(server, bagtag_spans, reply, api, call, stream):
    bagtag.setup(capture_content=True)

    span = model_span(server, bagtag_spans, reply, api, call, stream)

    held, model = span.attributes, clients.MODELS.get(api, "tiny")
    service = api.split()[0]
    assert span.name == f"{'text_completion' if api in TEXT else 'chat'} {model}"
    assert held["gen_ai.provider.name"] == PROVIDERS.get(service, service)
    assert (held["server.address"], held["server.port"]) == ("127.0.0.1", server.server_port)
    assert held["gen_ai.request.temperature"] == clients.TEMPERATURE
    assert held["gen_ai.request.max_tokens"] == clients.MAX_TOKENS

    assert starting(span, "gen_ai.usage.") == right_usage(reply)
    assert held.get("bagtag.usage.cache_write_1h.input_tokens", 0) == reply.cache_write_1h
    assert held.get("gen_ai.request.service_tier") == reply.tier
    if service != "bedrock":  # It does not say.
        assert held["gen_ai.response.model"] == RESPONSE_MODEL
    # Ollama's own API has no ids, and LangChain drops those of Bedrock's older one.
    if call is not clients.through_langchain or not api.startswith(("ollama", "bedrock ")):
        assert held["gen_ai.response.id"] == RESPONSE_ID
    if stream:
        assert held["gen_ai.response.time_to_first_chunk"] > 0

    said, wanted = json.loads(held["gen_ai.output.messages"]), right_messages(reply)
    if api == "ollama" and reply.arguments:
        said[0]["parts"][-1]["id"] = "call-1"  # LangChain makes one up.
    assert said == wanted
    assert held["gen_ai.response.finish_reasons"] == tuple(each["finish_reason"] for each in wanted)
    assert json.loads(held["gen_ai.input.messages"])[-1] == {
        "role": "user",
        "parts": [text(clients.QUESTION)],
    }
    if api not in TEXT:
        assert clients.SYSTEM in held["gen_ai.input.messages"] + held.get("gen_ai.system_instructions", "")
        (tool,) = json.loads(held["gen_ai.tool.definitions"])
        assert (tool["name"], tool["description"]) == ("find_order", "Find an order.")
        assert list(tool["parameters"]["properties"]) == ["number"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("caller", "name"),
    [
        *(
            ("LangChain", name)
            for name in ("priority tier", "cache write", "running totals", "repeated last chunk")
        ),
        *(
            ("PydanticAI", name) for name in ("priority tier", "cache write")
        ),  # It shows only its own sum of chunks.
    ],
)
def test_usage_is_right_from_the_framework_alone(server, bagtag_spans, name, caller, stream):
    """Providers whose clients bagtag does not hook are read in this way."""
    activation.disable(INTEGRATIONS["openai"])
    reply = REPLIES[name][0]

    span = model_span(server, bagtag_spans, reply, "openai", CALLERS[caller][0], stream)

    assert starting(span, "gen_ai.usage.") == right_usage(reply)
    assert span.attributes["gen_ai.response.finish_reasons"] == ("stop",)
