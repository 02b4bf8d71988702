"""One agent for each framework, behind one interface, so that one suite can test them all.

Each agent calls the tool `work` once and then repeats its result. The tool calls `body(carrier)`.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

import pytest

from bagtag import RequestContext
from bagtag.cli.demo.models import Call, langchain_model, pydantic_ai_model

QUESTION = "a private question"
SCRIPT = (Call("work", topic="a private topic"), "the answer is {result}")


@dataclass
class Carrier:
    region: str = "eu"
    count: int = 0
    request_context: RequestContext | None = None


def done(carrier):
    return "done"


class Framework:
    """`run` and `arun` give the reply. `stream` and `astream` make the native stream at once, unread."""

    framework = "langchain"
    root = "invoke_agent support"
    model_span = "chat"
    carrier = "object"
    """What the framework takes as a carrier: any object, a dict, or nothing."""
    own_user = None
    """The user that the framework insists on being told."""

    def __init__(self, body=done, *, schema=Carrier, name="support", script=SCRIPT, **options):
        self.native = self.build(body, schema, name, script, **options)

    def __repr__(self):
        return type(self).__name__

    @classmethod
    def needs_a_carrier(cls):
        if cls.carrier is None:
            pytest.skip(f"{cls.__name__} has no carrier")


WAYS = ["run", "arun", "stream", "astream"]


def call(agent, way, carrier=None):
    async def drain():
        return [chunk async for chunk in agent.astream(carrier)]

    if way == "stream":
        return list(agent.stream(carrier))
    return (
        agent.run(carrier) if way == "run" else asyncio.run(agent.arun(carrier) if way == "arun" else drain())
    )


class LangChain(Framework):
    def build(self, body, schema, name, script, model=None, **options):
        from langchain.tools import ToolRuntime, tool

        @tool
        def work(topic: str, runtime: ToolRuntime[Any]) -> str:
            """Do the work."""
            return body(runtime.context)

        return self.assemble(model or langchain_model(*script), work, schema, name, **options)

    def assemble(self, model, work, schema, name, **options):
        from langchain.agents import create_agent

        return create_agent(model, [work], context_schema=schema, name=name, **options)

    def _call(self, method, carrier, history=(), config=None, **options):
        messages = {"messages": [*history, ("user", QUESTION)]}
        return getattr(self.native, method)(messages, config, context=carrier, **options)

    def run(self, carrier=None, **options):
        return self._call("invoke", carrier, **options)["messages"][-1].text

    async def arun(self, carrier=None, **options):
        return (await self._call("ainvoke", carrier, **options))["messages"][-1].text

    def stream(self, carrier=None):
        return self._call("stream", carrier, stream_mode="messages")

    def astream(self, carrier=None):
        return self._call("astream", carrier, stream_mode="messages")

    def aevents(self):
        return self.native.astream_events({"messages": [("user", QUESTION)]})

    def text_of(self, chunk):
        return chunk[0].text

    def history(self, turns):
        return [("user", "earlier " * 40), ("assistant", "reply " * 40)] * turns


class DeepAgents(LangChain):
    def assemble(self, model, work, schema, name, **options):
        from deepagents import create_deep_agent

        return create_deep_agent(model, [work], context_schema=schema, name=name, **options)


class LangGraph(LangChain):
    framework = "langgraph"
    root = "invoke_workflow support"

    def assemble(self, model, work, schema, name, **options):
        from langchain_core.runnables import RunnableLambda
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, tools_condition

        def think(state):
            return {"messages": [model.invoke(state["messages"])]}

        async def athink(state):
            return {"messages": [await model.ainvoke(state["messages"])]}

        graph = StateGraph(MessagesState, context_schema=schema)
        graph.add_node("think", RunnableLambda(think, athink)).add_node("tools", ToolNode([work]))
        graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge(
            "tools", "think"
        )
        return graph.compile(name=name, **options)


class PydanticAI(Framework):
    framework = "pydantic_ai"

    def build(self, body, schema, name, script, model=None, **options):
        from pydantic_ai import Agent, DeferredToolRequests, RunContext

        model = model or pydantic_ai_model(*script)
        agent = Agent(model, deps_type=schema, name=name, output_type=[str, DeferredToolRequests], **options)

        @agent.tool
        def work(ctx: RunContext[Any], topic: str) -> str:
            return body(ctx.deps)

        return agent

    def run(self, carrier=None, history=None):
        # `run_sync` refuses to start within another run's tool, and leaves its event loop open.
        return asyncio.run(self.arun(carrier, history))

    async def arun(self, carrier=None, history=None):
        return (await self.native.run(QUESTION, deps=carrier, message_history=history)).output

    def stream(self, carrier=None):
        made = self.native.run_stream_sync(QUESTION, deps=carrier)

        def read():
            with made as result:
                yield from result.stream_text(delta=True, debounce_by=None)

        return read()

    def astream(self, carrier=None):
        made = self.native.run_stream(QUESTION, deps=carrier)

        async def read():
            async with made as result:
                async for text in result.stream_text(delta=True, debounce_by=None):
                    yield text

        return read()

    def aevents(self):
        made = self.native.run_stream_events(QUESTION)

        async def read():
            async with made as events:
                async for event in events:
                    yield event

        return read()

    def text_of(self, chunk):
        return chunk

    def history(self, turns):
        from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart

        return [
            message
            for _ in range(turns)
            for message in (
                ModelRequest([UserPromptPart("earlier " * 40)]),
                ModelResponse([TextPart("reply " * 40)]),
            )
        ]


GRAPHS = [LangChain, LangGraph, DeepAgents]
FRAMEWORKS = [PydanticAI, *GRAPHS]
