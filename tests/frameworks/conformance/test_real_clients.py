"""The newer frameworks with their real model clients, which talk to a stand-in for the provider."""

import json

import pytest
from pytest import importorskip

import bagtag
from tests.models.providers import Reply, provider, refusal
from tests.support.frameworks import call
from tests.support.more_frameworks import load
from tests.support.spans import outcomes

GEMINI, NOVA = "gemini-2.5-flash", "amazon.nova-pro-v1:0"


def openai_agents(api, url):
    agents = importorskip("agents")
    client = importorskip("openai").AsyncOpenAI(base_url=url, api_key="none", max_retries=0)
    kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
    settings = agents.ModelSettings(temperature=0.5, include_usage=True)
    return load("OpenAIAgents")(model=kind("tiny", client), model_settings=settings)


def agent_framework(api, url):
    if api == "anthropic":
        client = importorskip("anthropic").AsyncAnthropic(base_url=url, api_key="none", max_retries=0)
        model = importorskip("agent_framework_anthropic").AnthropicClient(
            model="tiny", anthropic_client=client
        )
    else:
        module = importorskip("agent_framework_openai")
        kind = module.OpenAIChatClient if api == "responses" else module.OpenAIChatCompletionClient
        model = kind(model="tiny", base_url=url, api_key="none")
    return load("AgentFramework")(model=model, default_options={"temperature": 0.5})


def google_adk(api, url):
    model = importorskip("google.adk.models").Gemini(model=GEMINI, base_url=url)
    config = importorskip("google.genai.types").GenerateContentConfig(temperature=0.5)
    return load("GoogleADK")(model=model, generate_content_config=config)


def strands(api, url):
    framework, where = load("Strands"), {"base_url": url, "api_key": "none", "max_retries": 0}
    common = {"client_args": where, "model_id": "tiny", "params": {"temperature": 0.5}}
    if api == "bedrock":
        session = importorskip("boto3").Session("none", "none", region_name="us-east-1")
        models = importorskip("strands.models")
        model = models.BedrockModel(boto_session=session, endpoint_url=url, model_id=NOVA, temperature=0.5)
    elif api == "anthropic":
        where["default_headers"] = {"anthropic-version": "2023-06-01"}  # Later ones take no temperature.
        model = importorskip("strands.models.anthropic").AnthropicModel(max_tokens=200, **common)
    else:
        model = importorskip("strands.models.openai").OpenAIModel(**common)
    return framework(model=model)


CLIENTS = [
    (openai_agents, "chat", "openai"),
    (openai_agents, "responses", "openai"),
    (agent_framework, "chat", "openai"),
    (agent_framework, "responses", "openai"),
    (agent_framework, "anthropic", "anthropic"),
    (google_adk, "gemini", "gcp.gemini"),
    (strands, "chat", "openai"),
    (strands, "anthropic", "anthropic"),
    (strands, "bedrock", "aws.bedrock"),
]
pytestmark = [
    pytest.mark.parametrize(("build", "api", "provider_name"), CLIENTS),
    pytest.mark.parametrize("way", ["arun", "astream"]),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "none")
    with provider() as running:
        yield running


def model_spans(spans):
    return [
        span for span in spans if span.attributes.get("gen_ai.operation.name") in ("chat", "generate_content")
    ]


def test_one_span_has_the_request_the_reply_and_what_was_billed(
    build, api, provider_name, way, server, bagtag_spans
):
    bagtag.setup(capture_content=True)
    server.will_say(Reply(text="It is on its way", input=120, output=30, cache_read=100))
    call(build(api, server.url), way)
    (span,) = model_spans(bagtag_spans)
    counts = {
        (each.name, name): count
        for each in bagtag_spans
        for name, count in each.attributes.items()
        if name.startswith("gen_ai.usage.") and count
    }
    assert sorted(counts.values()) == [30, 100, 120], counts
    expected = {
        "gen_ai.usage.input_tokens": 120,
        "gen_ai.provider.name": provider_name,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.finish_reasons": ("stop",),
    }
    assert {name: span.attributes.get(name) for name in expected} == expected
    for holder in (span, *bagtag_spans.runs):
        (reply,) = json.loads(holder.attributes["gen_ai.output.messages"])
        assert "".join(part["content"] for part in reply["parts"]) == "It is on its way"
    assert "a private question" in span.attributes["gen_ai.input.messages"]
    assert '"work"' in span.attributes["gen_ai.tool.definitions"]
    assert "bagtag" not in server.requests[0][0].get("baggage", "")


def test_a_refusal_fails_the_model_span_and_the_run(build, api, provider_name, way, server, bagtag_spans):
    server.will_say(refusal(400))
    with pytest.raises(Exception, match=r"400|overloaded"):
        call(build(api, server.url), way)
    (span,) = model_spans(bagtag_spans)
    assert (span.status.is_ok, outcomes(bagtag_spans)) == (False, ["failed"])
