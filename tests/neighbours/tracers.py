"""How people switch each other tracer on. Each step may add agents that use it in a particular way."""

import logging

import openai
from opentelemetry import trace

from tests.support.frameworks import QUESTION, LangChain, LangGraph, PydanticAI
from tests.support.openai_server import langchain_client, pydantic_ai_client


def work(carrier):
    with trace.get_tracer("application").start_as_current_span("own work"):
        return "done"


class Bare(LangChain):
    """A model with no agent around it."""

    def __init__(self, model):
        self.native = model

    def _call(self, method, config=None):
        return getattr(self.native, method)(QUESTION, config)

    def run(self):
        return self._call("invoke").text

    async def arun(self):
        return (await self._call("ainvoke")).text

    def stream(self):
        return self._call("stream")

    def astream(self):
        return self._call("astream")

    def text_of(self, chunk):
        return chunk.text


class Direct:
    """The `openai` client with no framework around it."""

    def __init__(self, url):
        self.where = {"base_url": url, "api_key": "none"}
        self.ask = {"model": "tiny", "messages": [{"role": "user", "content": QUESTION}]}
        self.streamed = self.ask | {"stream": True, "stream_options": {"include_usage": True}}

    def run(self):
        return openai.OpenAI(**self.where).chat.completions.create(**self.ask).choices[0].message.content

    async def arun(self):
        async with openai.AsyncOpenAI(**self.where) as client:
            return (await client.chat.completions.create(**self.ask)).choices[0].message.content

    def stream(self):
        return openai.OpenAI(**self.where).chat.completions.create(**self.streamed)

    async def astream(self):
        async with openai.AsyncOpenAI(**self.where) as client:
            async for chunk in await client.chat.completions.create(**self.streamed):
                yield chunk

    def text_of(self, chunk):
        return "".join(choice.delta.content or "" for choice in chunk.choices)


class Agents(dict):
    """Functions that make an agent, by name."""

    def __init__(self, url):
        self.url = url

    def langchain(self, **model_options):
        return LangChain(work, model=langchain_client(self.url, **model_options))

    def langgraph(self):
        tool = {"type": "function", "function": {"name": "work"}}
        return LangGraph(work, model=langchain_client(self.url).bind(tools=[tool]))

    def bare(self, **model_options):
        return Bare(langchain_client(self.url, **model_options))

    def pydantic_ai(self, wrap=lambda model: model, **options):
        return PydanticAI(work, model=wrap(pydantic_ai_client(self.url)), **options)


def _changed(make, change):
    def make_changed():
        change(agent := make())
        return agent

    return make_changed


def _passing(make, methods, **options):
    """The agent is given `options` at each call."""

    def change(agent):
        for name in methods:
            method = getattr(agent.native, name)
            vars(agent.native)[name] = lambda *args, call=method, **kwargs: call(*args, **kwargs | options)

    return _changed(make, change)


def _complains_by_itself(logger):
    """For a tracer that logs this with or without bagtag."""
    logging.getLogger(logger).disabled = True


def langchain_agents(app, agents):
    agents.update(langchain=agents.langchain, langgraph=agents.langgraph, bare=agents.bare)


def pydantic_ai_agents(app, agents):
    agents["pydantic_ai"] = agents.pydantic_ai


def direct_calls(app, agents):
    agents["direct"] = lambda: Direct(agents.url)


def stock(app, agents):
    from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
    from opentelemetry.instrumentation.httpx import HTTPX2ClientInstrumentor

    FastAPIInstrumentor.instrument_app(app)
    HTTPX2ClientInstrumentor().instrument()


def pydantic_ai_all(app, agents):
    from pydantic_ai import Agent

    Agent.instrument_all()
    agents["pydantic_ai"] = agents.pydantic_ai
    agents["opted_out"] = _changed(agents.pydantic_ai, lambda a: setattr(a.native, "instrument", False))


def pydantic_ai_each(app, agents):
    from pydantic_ai.capabilities import Instrumentation
    from pydantic_ai.models.instrumented import InstrumentedModel

    make = agents.pydantic_ai
    agents["property"] = _changed(make, lambda agent: setattr(agent.native, "instrument", True))
    agents["capability"] = lambda: make(capabilities=[Instrumentation()])
    agents["per_call"] = _passing(make, ("run", "run_stream"), capabilities=[Instrumentation()])
    agents["on_model"] = lambda: make(InstrumentedModel)


def pydantic_ai_inner(app, agents):
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.instrumented import InstrumentedModel

    _complains_by_itself("opentelemetry.context")
    agents["inner"] = lambda: agents.pydantic_ai(lambda model: FallbackModel(InstrumentedModel(model)))


def logfire(app, agents, **options):
    import logfire

    logfire.configure(send_to_logfire=False, console=False, metrics=False, inspect_arguments=False, **options)


def logfire_keeping_sessions(app, agents):
    from logfire import ScrubbingOptions

    def keep_session_id(match):
        return match.value if match.path == ("attributes", "session.id") else None

    logfire(app, agents, scrubbing=ScrubbingOptions(callback=keep_session_id))


def logfire_frameworks(app, agents):
    import logfire

    logfire.instrument_fastapi(app)
    logfire.instrument_pydantic_ai()
    logfire.instrument_httpx()


def logfire_openai(app, agents):
    import logfire

    logfire.instrument_openai()


def langfuse(app, agents):
    from langfuse import Langfuse
    from langfuse.langchain import CallbackHandler

    Langfuse()
    config = {"callbacks": [CallbackHandler()]}

    def per_call(agent):
        call = agent._call
        agent._call = lambda *args, **options: call(*args, config=config, **options)

    def bind(agent):
        agent.native = agent.native.with_config(config)

    agents["per_call"] = _changed(agents.langchain, per_call)
    agents["bound"] = _changed(agents.langgraph, bind)
    agents["on_model"] = lambda: agents.langchain(**config)
    agents["bare_per_call"] = _changed(agents.bare, per_call)
    agents["bare_bound"] = _changed(agents.bare, bind)
    agents["bare_on_model"] = lambda: agents.bare(**config)
    agents["without"] = agents.langchain


def langfuse_openai(app, agents):
    import langfuse.openai  # noqa: F401


def openinference(app, agents):
    from openinference.instrumentation.langchain import LangChainInstrumentor

    LangChainInstrumentor().instrument()


def openinference_openai(app, agents):
    from openinference.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()


def openai_v2(app, agents):
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

    _complains_by_itself("opentelemetry.attributes")
    OpenAIInstrumentor().instrument()


def genai_langchain(app, agents):
    from opentelemetry.instrumentation.genai.langchain import LangChainInstrumentor

    LangChainInstrumentor().instrument()


def genai_openai(app, agents):
    from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()


def openllmetry(app, agents):
    from opentelemetry.instrumentation.langchain import LangchainInstrumentor

    LangchainInstrumentor().instrument()


def openllmetry_openai(app, agents):
    from opentelemetry.instrumentation.openai import OpenAIInstrumentor

    _complains_by_itself("opentelemetry.attributes")
    OpenAIInstrumentor().instrument()
