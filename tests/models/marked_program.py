"""Runs every framework, and every way to fail, with a marker in each piece of content.

Each marker is `kept-<place> secret-<place>`. The mask takes out the second word.
"""

import asyncio
import json
import os
import re
import sys
from contextlib import suppress

import pydantic
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.documents import Document
from langchain_core.output_parsers import JsonOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import ToolException, tool
from langchain_openai import OpenAIEmbeddings
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelRetry, Tool, ToolDenied

import bagtag
from bagtag.cli.demo.models import Call, langchain_model, pydantic_ai_model
from tests.models import clients, providers
from tests.models.providers import Reply

PLACES = (
    *("prompt", "system", "argument", "result", "reply", "reasoning", "error"),
    *("query", "document", "source", "question", "answer", "refusal"),
)


def marker(place):
    return f"kept-{place} secret-{place}"


ASK = {"messages": [("user", marker("prompt"))]}
THREAD = {"configurable": {"thread_id": "t"}}


class Order(pydantic.BaseModel):
    number: int


def work(topic: str, ending: str = "returns") -> str:
    """Do the work."""
    if ending == "raises":
        raise LookupError(f"no order for {marker('error')}")
    if ending == "invalid":
        Order(number=marker("error"))
    if ending == "retry":
        raise ModelRetry(marker("error"))
    if ending == "handled":
        raise ToolException(marker("error"))
    return marker("result")


CALLS = [
    *(
        Call("work", topic=marker("argument"), ending=e)
        for e in ("returns", "raises", "invalid", "retry", "handled")
    ),
    Call("work", topic=[marker("argument")]),
    Call("no_such_tool", topic=marker("argument")),
]


class Shelf(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        return [Document(marker("document"), metadata={"source": marker("source")})]


async def streamed(agent):
    async with agent.run_stream(marker("prompt")) as result:
        await result.get_output()


def agents():
    handling = tool(work)
    handling.handle_tool_error = True
    for call in CALLS:
        script = (call, marker("reply"))
        for make in (create_agent, create_deep_agent):
            agent = make(langchain_model(*script), [handling], system_prompt=marker("system"))
            yield lambda agent=agent: agent.invoke(ASK)
        yield lambda agent=agent: list(agent.stream(ASK, stream_mode="messages"))
        agent = Agent(pydantic_ai_model(*script), tools=[work], instructions=marker("system"))
        yield lambda agent=agent: asyncio.run(agent.run(marker("prompt")))
        yield lambda agent=agent: asyncio.run(streamed(agent))
    for output_type in (Order, work):
        agent = Agent(pydantic_ai_model(Call("final_result", **CALLS[1].arguments)), output_type=output_type)
        yield lambda agent=agent: asyncio.run(agent.run(marker("prompt")))


def chains():
    chain = ChatPromptTemplate.from_template("{q}") | langchain_model(marker("reply"))
    yield lambda: list(chain.stream({"q": marker("prompt")}))
    yield lambda: (chain | JsonOutputParser()).invoke({"q": marker("prompt")})
    yield lambda: (chain | JsonOutputParser()).batch([{"q": marker("prompt")}], return_exceptions=True)
    yield lambda: chain.invoke({"wrong": marker("prompt")})
    yield lambda: langchain_model("ok").invoke([{"text": marker("prompt")}])
    yield lambda: Shelf().invoke(marker("query"))


def pauses():
    graph = StateGraph(MessagesState).add_node("ask", lambda state: interrupt(marker("question")) and None)
    graph = graph.add_edge(START, "ask").compile(InMemorySaver())
    yield lambda: graph.invoke(ASK, THREAD)
    yield lambda: graph.invoke(Command(resume=marker("answer")), THREAD)

    middleware = [HumanInTheLoopMiddleware({"work": True})]
    careful = create_agent(
        langchain_model(CALLS[0], "ok"), [work], middleware=middleware, checkpointer=InMemorySaver()
    )
    yield lambda: careful.invoke(ASK, THREAD)
    yield lambda: careful.invoke(
        Command(resume={"decisions": [{"type": "reject", "message": marker("answer")}]}), THREAD
    )

    async def deny():
        tools, output_type = [Tool(work, requires_approval=True)], [str, DeferredToolRequests]
        agent = Agent(pydantic_ai_model(CALLS[0], "ok"), tools=tools, output_type=output_type)
        paused = await agent.run(marker("prompt"))
        denied = {paused.output.approvals[0].tool_call_id: ToolDenied(marker("answer"))}
        await agent.run(
            message_history=paused.all_messages(), deferred_tool_results=DeferredToolResults(approvals=denied)
        )

    yield lambda: asyncio.run(deny())


def real_clients(server):
    clients.SYSTEM, clients.QUESTION = marker("system"), marker("prompt")
    whole = Reply(marker("reply"), marker("reasoning"), f'{{"topic": "{marker("argument")}"}}', "tool_call")
    midway = providers.events(
        {"type": "error", "error": {"type": "server_error", "message": marker("refusal")}}
    )
    callers = {
        clients.through_langchain: ("openai", "responses", "anthropic", "bedrock", "gemini", "ollama"),
        clients.through_pydantic_ai: ("openai", "responses", "anthropic", "bedrock", "gemini"),
        clients.through_the_client: ("openai", "responses"),
    }
    for reply, stream in (
        (whole, False),
        (whole, True),
        (providers.refusal(400, marker("refusal")), False),
        (midway, True),
    ):
        for call, apis in callers.items():
            for api in apis:
                server.will_say(reply)
                yield lambda call=call, api=api, stream=stream: call(api, server.url, stream)
        yield lambda stream=stream: anthropic_itself(server.url, stream)
    server.will_say(providers.refusal(400, marker("refusal")))
    embeddings = OpenAIEmbeddings(base_url=server.url, api_key="dummy", check_embedding_ctx_length=False)
    yield lambda: embeddings.embed_query(marker("query"))


def anthropic_itself(url, stream):
    import anthropic

    client = anthropic.Anthropic(
        base_url=url, api_key="dummy", open_telemetry={"traces": {"content_mode": "content"}}
    )
    messages = [{"role": "user", "content": marker("prompt")}]
    list(
        client.messages.create(
            model="tiny", max_tokens=9, system=marker("system"), messages=messages, stream=stream
        )
    )


def run_everything():
    with providers.provider() as server:
        for jobs in (agents(), chains(), pauses(), real_clients(server)):
            for job in jobs:
                with suppress(Exception), bagtag.request(request_id="marked", user_id="u"):
                    job()
    assert bagtag.flush(120)
    bagtag.shutdown()


if __name__ == "__main__":
    destinations = json.loads(sys.argv[1])
    os.environ.update(destinations["off"])
    bagtag.setup()
    run_everything()
    os.environ.update(destinations["masked"])
    bagtag.setup(capture_content=True, mask=lambda text: re.sub(r"secret-\w*", "[masked]", text))
    run_everything()
