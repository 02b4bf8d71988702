"""Chains, bare models, tools and retrievers."""

import asyncio
import copy
import inspect
import pickle

import pytest
from langchain_core.documents import Document
from langchain_core.language_models import FakeStreamingListLLM
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableBranch, RunnableLambda, RunnableParallel, RunnablePassthrough
from langchain_core.tools import ToolException, tool

import bagtag
from bagtag.cli.demo.models import langchain_model
from tests.support.spans import errors, outcomes, own_span, values

MODEL = langchain_model("one two three")
PROMPT = ChatPromptTemplate.from_template("{q}")


class Shelf(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        with own_span():
            return [Document("a page", id="d-1")]


RUNNABLES = {
    "model": lambda: MODEL,
    "bound model": lambda: MODEL.bind(stop=["x"]),
    "model that cannot stream": lambda: MODEL.model_copy(update={"disable_streaming": True}),
    "sequence": lambda: RunnableLambda(lambda q: {"q": q}) | PROMPT | MODEL | StrOutputParser(),
    "parallel": lambda: RunnableParallel(a=MODEL, b=RunnablePassthrough()),
    "branch": lambda: RunnableBranch((lambda q: True, MODEL), MODEL),
    "fallbacks": lambda: MODEL.with_fallbacks([MODEL]),
    "retry": lambda: MODEL.with_retry(),
    "lambda": lambda: RunnableLambda(lambda q: MODEL.invoke(q)),
    "configured": lambda: (MODEL | StrOutputParser()).with_config(run_name="named"),
}


def later(runnable, way):
    """Makes the call, and returns what finishes it."""
    if way in ("invoke", "batch"):
        getattr(runnable, way)(["hi"] if way == "batch" else "hi")
        return lambda: None
    if way in ("ainvoke", "abatch"):
        asyncio.run(getattr(runnable, way)(["hi"] if way == "abatch" else "hi"))
        return lambda: None
    stream = getattr(runnable, way)("hi")

    async def drain():
        async for _ in stream:
            assert not bagtag.current()

    return lambda: list(stream) if way == "stream" else asyncio.run(drain())


@pytest.mark.parametrize(
    "way", ["invoke", "ainvoke", "batch", "abatch", "stream", "astream", "astream_events"]
)
@pytest.mark.parametrize("name", RUNNABLES)
def test_any_call_is_one_run_with_one_model_span(name, way, bagtag_spans):
    with bagtag.request(user_id="u"):
        finish = later(RUNNABLES[name](), way)
    finish()
    (run,), (chat,) = bagtag_spans.runs, bagtag_spans.named("chat")
    assert len(bagtag_spans) == (1 if chat is run else 2), bagtag_spans
    assert chat is run or chat.parent.span_id == run.context.span_id
    assert (values(bagtag_spans, "user.id"), outcomes(bagtag_spans)) == ({"u"}, ["completed"])
    assert (chat.name, chat.attributes["gen_ai.usage.output_tokens"]) == ("chat scripted-1", 3)


@pytest.mark.filterwarnings("ignore")
def test_a_models_own_event_stream(bagtag_spans):
    async def read(made):
        return await (await made).output

    with bagtag.request(user_id="u"):
        stream, made = MODEL.stream_events("hi", version="v3"), MODEL.astream_events("hi", version="v3")
    assert stream.output.text == asyncio.run(read(made)).text == "one two three"
    assert [(span.name, span.attributes["user.id"]) for span in bagtag_spans] == [
        ("chat scripted-1", "u")
    ] * 2
    assert outcomes(bagtag_spans) == ["completed"] * 2


def test_several_prompts_at_once_are_one_run_with_a_span_each(bagtag_spans):
    from langchain_core.messages import HumanMessage

    MODEL.generate([[HumanMessage("a")], [HumanMessage("b")]])
    assert bagtag_spans.tree() == "invoke_workflow ScriptedModel\n  chat scripted-1\n  chat scripted-1\n"


def test_a_text_model(bagtag_spans):
    bagtag.setup(capture_content=True)
    model = FakeStreamingListLLM(responses=["a reply"])
    assert model.invoke("hi") == model.batch(["hi"])[0] == "a reply"
    assert [span.name for span in bagtag_spans] == ["text_completion FakeStreamingListLLM"] * 2
    assert "a reply" in bagtag_spans[0].attributes["gen_ai.output.messages"]


async def test_a_retriever_in_a_chain(bagtag_spans):
    bagtag.setup(capture_content=True)
    chain = (Shelf() | RunnableLambda(len)).with_config(run_name="search")
    assert chain.invoke("a query") == await chain.ainvoke("a query") == 1
    assert bagtag_spans.tree() == "invoke_workflow search\n  retrieval Shelf\n    mine\n" * 2
    assert values(bagtag_spans.named("retrieval"), "gen_ai.retrieval.query.text") == {"a query"}


def test_a_tool_that_handles_its_own_error_is_marked(bagtag_spans):
    @tool
    def lookup(key: str) -> str:
        """Look up."""
        raise ToolException("no such key")

    lookup.handle_tool_error = True
    lookup.invoke({"type": "tool_call", "id": "c", "name": "lookup", "args": {"key": "k"}})
    assert errors(bagtag_spans) == ["execute_tool lookup"]


def test_hooked_methods_still_look_like_themselves(bagtag_spans):
    chain = PROMPT | StrOutputParser()
    assert inspect.iscoroutinefunction(chain.ainvoke)
    assert inspect.isgeneratorfunction(chain.transform)
    assert inspect.isasyncgenfunction(chain.astream)
    assert list(inspect.signature(chain.ainvoke).parameters) == ["input", "config", "kwargs"]
    assert pickle.loads(pickle.dumps(chain.ainvoke)).__self__ == copy.deepcopy(chain.invoke).__self__ == chain
