"""Embeddings, caches, fallbacks and wrappers: each request is one span, and is counted once."""

import asyncio
import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import OpenAIEmbeddings
from pydantic_ai import Agent, BinaryContent, Embedder
from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.providers.openai import OpenAIProvider

import bagtag
from bagtag.cli.demo.models import Call, langchain_model, pydantic_ai_model
from tests.models import clients, providers
from tests.models.providers import Reply
from tests.support.spans import errors, everything_in, outcomes, values


def billed(spans):
    return [(span.name, span.attributes.get("gen_ai.usage.input_tokens")) for span in spans]


def langchain_embeddings(url, **options):
    return OpenAIEmbeddings(
        model="embed", base_url=url, api_key="dummy", check_embedding_ctx_length=False, **options
    )


def embedder(url):
    return Embedder(OpenAIEmbeddingModel("embed", provider=OpenAIProvider(base_url=url, api_key="dummy")))


EMBEDDINGS = {
    "LangChain query": lambda url: langchain_embeddings(url).embed_query("private"),
    "LangChain documents": lambda url: langchain_embeddings(url).embed_documents(["private"]),
    "LangChain async": lambda url: asyncio.run(langchain_embeddings(url).aembed_query("private")),
    "PydanticAI": lambda url: asyncio.run(embedder(url).embed_query("private")),
    "the client": lambda url: clients.openai_client("openai", url).embeddings.create(
        model="embed", input="private"
    ),
}


@pytest.mark.parametrize("way", EMBEDDINGS)
def test_embeddings_are_a_client_span(way, server, bagtag_spans):
    with bagtag.request(user_id="u"):
        EMBEDDINGS[way](server.url)
    (span,) = bagtag_spans
    assert (billed([span]), span.kind.name) == ([("embeddings embed", 120)], "CLIENT")
    assert (span.attributes["gen_ai.provider.name"], span.attributes["user.id"]) == ("openai", "u")
    assert span.attributes["gen_ai.embeddings.dimension.count"] == 2
    assert "private" not in everything_in(bagtag_spans)


def test_the_batches_of_one_embeddings_call_add_up(server, bagtag_spans):
    langchain_embeddings(server.url, chunk_size=1).embed_documents(["a", "b", "c"])
    assert billed(bagtag_spans) == [("embeddings embed", 360)]


async def test_an_applications_own_embeddings_and_a_wrapper_of_them(bagtag_spans):
    class Lengths(Embeddings):
        def embed_documents(self, texts):
            return [[float(len(text))] for text in texts]

        def embed_query(self, text):
            return self.embed_documents([text])[0]

    class Lowering(Lengths):
        def __init__(self, inner):
            self.inner = inner

        def embed_query(self, text):
            return self.inner.embed_query(text.lower())

    assert Lowering(Lengths()).embed_query("Hi") == await Lengths().aembed_query("Hi") == [2.0]
    assert [span.name for span in bagtag_spans] == ["embeddings Lengths"] * 2


@pytest.mark.parametrize("api", ["openai", "openai text"])
def test_a_cache_hit_costs_nothing(api, server, bagtag_spans):
    model = clients.langchain_model(api, server.url, cache=InMemoryCache())
    model.invoke("Hi"), model.invoke("Hi")
    assert (len(server.requests), [tokens or 0 for _, tokens in billed(bagtag_spans)]) == (1, [120, 0])


def test_running_totals_within_invoke(server, bagtag_spans):
    server.will_say(Reply(running_totals=True))
    clients.langchain_model("openai", server.url, streaming=True).invoke("Hi")
    assert billed(bagtag_spans) == [("chat tiny", 120)]
    assert bagtag_spans[0].attributes["gen_ai.response.time_to_first_chunk"] > 0


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("method", ["invoke", "ainvoke"])
async def test_every_chunk_counts_when_langchain_streams_within_invoke(method, breaks, bagtag_spans):
    class Chunked(FakeListChatModel):
        def _stream(self, *args, **kwargs):
            for written, word in enumerate(["On ", "its ", "way"], 1):
                usage = {"input_tokens": 7, "output_tokens": written, "total_tokens": 7 + written}
                yield ChatGenerationChunk(message=AIMessageChunk(word, usage_metadata=usage))
            if breaks:
                raise ConnectionError

        async def _astream(self, *args, **kwargs):
            for chunk in self._stream():
                yield chunk

    bagtag.setup(capture_content=True)
    with pytest.raises(ConnectionError) if breaks else nullcontext():
        reply = getattr(Chunked(responses=[]), method)("Where?", stream=True)
        assert (await reply if method == "ainvoke" else reply).text == "On its way"
    (span,) = bagtag_spans
    assert "On its way" in span.attributes["gen_ai.output.messages"]
    assert [span.attributes[f"gen_ai.usage.{kind}_tokens"] for kind in ("input", "output")] == [7, 3]
    assert span.attributes["gen_ai.response.time_to_first_chunk"] > 0


def test_a_model_that_wraps_another_is_not_billed_again(server, bagtag_spans):
    class Router(BaseChatModel):
        @property
        def _llm_type(self):
            return "router"

        def _generate(self, messages, *args, **kwargs):
            reply = clients.langchain_model("openai", server.url).invoke(messages)
            return ChatResult(generations=[ChatGeneration(message=reply)])

    Router().invoke("Hi")
    assert [each for each in billed(bagtag_spans) if each[1]] == [("chat tiny", 120)]


def pydantic_ai_fallback(url, **options):
    first, second = (clients.pydantic_ai_model("openai", url, name) for name in ("first", "second"))
    return Agent(FallbackModel(first, second, **options))


async def streamed(agent):
    async with agent.run_stream("Hi") as result:
        return await result.get_output()


def langchain_fallback(url):
    first, second = (clients.langchain_model("openai", url, model=name) for name in ("first", "second"))
    return first.with_fallbacks([second])


FALLBACKS = {
    "LangChain": lambda url: langchain_fallback(url).invoke("Hi"),
    "LangChain stream": lambda url: list(langchain_fallback(url).stream("Hi")),
    "PydanticAI": lambda url: asyncio.run(pydantic_ai_fallback(url).run("Hi")),
    "PydanticAI stream": lambda url: asyncio.run(streamed(pydantic_ai_fallback(url))),
}


@pytest.mark.parametrize("way", FALLBACKS)
def test_each_model_that_is_tried_has_a_span_in_its_own_name(way, server, bagtag_spans):
    server.will_say(providers.refusal(503), Reply())
    FALLBACKS[way](server.url)
    run, *calls = bagtag_spans
    assert billed(calls) == [("chat first", None), ("chat second", 120)]
    assert {call.parent.span_id for call in calls} == {run.context.span_id}
    assert (errors(bagtag_spans), outcomes(bagtag_spans)) == (["chat first"], ["completed"])
    assert values(calls, "gen_ai.provider.name") == {"openai"}


async def test_a_reply_that_a_fallback_rejects_was_billed_too(server, bagtag_spans):
    from pydantic_ai.messages import ModelResponse

    def is_rude(response: ModelResponse) -> bool:
        return response.text == "No"

    server.will_say(Reply(text="No", input=50), Reply())
    await pydantic_ai_fallback(server.url, fallback_on=is_rude).run("Hi")
    assert billed(bagtag_spans.named("chat")) == [("chat first", 50), ("chat second", 120)]


def test_a_call_of_the_client_in_a_tool_is_a_span_of_that_tool(server, bagtag_spans):
    def summarise() -> str:
        clients.through_the_client("openai", server.url, True)
        return "done"

    asyncio.run(Agent(pydantic_ai_model(Call("summarise"), "ok"), name="a", tools=[summarise]).run("Hi"))
    assert "  execute_tool summarise\n    chat tiny\n" in bagtag_spans.tree()
    assert len(bagtag_spans.runs) == 1


def managed(name, **fields):
    return {"langfuse_prompt": SimpleNamespace(name=name, version=3, **fields)}


@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_a_model_call_names_the_managed_prompt_that_it_was_made_from(way, bagtag_spans):
    def step(words, metadata):
        template = ChatPromptTemplate([("user", words + " {q}")], metadata=metadata)
        return template | langchain_model("ok") | (lambda reply: {"q": reply.text})

    chain = (
        step("Sort", managed("triage"))
        | step("Answer", None)
        | step("Polish", managed("polish"))
        | step("Sign", managed("sign", is_fallback=True))
    )
    list(getattr(chain, way)({"q": "Hi"}))
    calls = bagtag_spans.named("chat")
    assert [call.attributes.get("bagtag.prompt.name") for call in calls] == ["triage", None, "polish", None]
    assert values(calls, "bagtag.prompt.version") == {3, None}


PICTURE = "cGl4ZWxz" * 500
PICTURES = {
    "LangChain": {"type": "image", "base64": PICTURE, "mime_type": "image/png"},
    "OpenAI": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}},
    "Responses": {"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}"},
    "Anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}},
    "Gemini": {"type": "media", "mime_type": "image/png", "data": PICTURE},
    "PydanticAI": BinaryContent(b"pixels" * 500, media_type="image/png"),
}


@pytest.mark.parametrize("shape", PICTURES)
def test_media_is_named_and_never_copied(shape, bagtag_spans):
    from langchain.agents import create_agent

    def screenshot():
        """Take one."""
        return [PICTURES[shape]]

    bagtag.setup(capture_content=True)
    script = (Call("screenshot"), "A page")
    if shape == "PydanticAI":
        asyncio.run(Agent(pydantic_ai_model(*script), tools=[screenshot]).run(["Look", PICTURES[shape]]))
    else:
        question = {"role": "user", "content": [{"type": "text", "text": "Look"}, PICTURES[shape]]}
        create_agent(langchain_model(*script), [screenshot]).invoke({"messages": [question]})

    named = {"type": "image", "mime_type": "image/png"}
    asked = json.loads(bagtag_spans.named("chat")[-1].attributes["gen_ai.input.messages"])[0]
    assert asked["parts"] == [{"type": "text", "content": "Look"}, named]
    assert "image/png" in bagtag_spans.named("execute_tool")[0].attributes["gen_ai.tool.call.result"]
    assert PICTURE[:100] not in everything_in(bagtag_spans)
