"""The work that is traced: real frameworks on scripted models, so that nothing waits."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple, TypedDict

import pydantic_ai
from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, StateGraph

import bagtag
from bagtag.cli.demo.models import Call, langchain_model, pydantic_ai_model
from benchmarks import openai_workloads, self_tracing_workloads
from benchmarks.openai_workloads import QUESTION

SCRIPT = (Call("track", order="7"), "Your parcel is {result}.")


@dataclass
class Carrier:
    region: str = "eu"
    request_context: bagtag.RequestContext | None = None


class Workload(NamedTuple):
    """`build(size)` gives a function, sync or async, that does one run with the LangChain config given."""

    title: str
    build: Callable[[int], Callable[[Any], Any]]
    size: int = 0
    runs: int = 4
    """In one round. A machine's speed drifts, so short rounds pair better."""
    together: bool = False
    """Whether the runs of a round are concurrent."""
    copies: int = 3
    """Of each contender's process. A long run needs more, as it adds little to a large time."""
    patience: int = 1
    """How many times the usual seconds its comparison takes, for the same reason."""


@tool
def track(order: str, runtime: ToolRuntime[Carrier]) -> str:
    """Say where an order is."""
    return f"in the {runtime.context.region} depot"


def langchain_agent(*script, **options):
    return create_agent(langchain_model(*script), [track], context_schema=Carrier, name="support", **options)


def pydantic_agent(*script):
    native = pydantic_ai.Agent(pydantic_ai_model(*script), deps_type=Carrier, name="support")

    @native.tool
    async def track(ctx: pydantic_ai.RunContext[Carrier], order: str) -> str:
        """Say where an order is."""
        return f"in the {ctx.deps.region} depot"

    return native


def agent(messages):
    native = langchain_agent(*SCRIPT)
    kinds = (HumanMessage, AIMessage)
    history = [
        kinds[n % 2](f"Message {n}." + " Something said earlier." * 8, id=str(n)) for n in range(messages)
    ]
    return lambda config: native.invoke(
        {"messages": [*history, ("user", QUESTION)]}, config, context=Carrier()
    )


def async_agent(_):
    native = langchain_agent(*SCRIPT)

    async def run(config):
        await native.ainvoke({"messages": [("user", QUESTION)]}, config, context=Carrier())

    return run


class State(TypedDict):
    question: str
    count: int


def graph(nodes):
    builder = StateGraph(State, context_schema=Carrier)
    builder.add_sequence([(f"step{n}", lambda state: {"count": state["count"] + 1}) for n in range(nodes)])
    native = builder.add_edge(START, "step0").compile(name="steps")
    return lambda config: native.invoke({"question": QUESTION, "count": 0}, config, context=Carrier())


def _reading(stream):
    async def run(config):
        async for _ in stream(config):
            pass

    return run


def graph_stream(tokens):
    native, question = langchain_agent(" word" * tokens), {"messages": [("user", QUESTION)]}
    return _reading(
        lambda config: native.astream(question, config, context=Carrier(), stream_mode="messages")
    )


def sync_graph_stream(tokens):
    native, question = langchain_agent(" word" * tokens), {"messages": [("user", QUESTION)]}
    return lambda config: list(native.stream(question, config, context=Carrier(), stream_mode="messages"))


def model_stream(tokens):
    model = langchain_model(" word" * tokens)
    return _reading(lambda config: model.astream(QUESTION, config))


def pydantic_run(_):
    native = pydantic_agent(*SCRIPT)

    async def run(config):
        await native.run(QUESTION, deps=Carrier())

    return run


def pydantic_stream(tokens):
    native = pydantic_agent(" word" * tokens)

    async def run(config):
        async with native.run_stream(QUESTION, deps=Carrier()) as result:
            async for _ in result.stream_text(delta=True, debounce_by=None):
                pass

    return run


# Building a model loads its module, once for all the processes that are forked from this one.
langchain_model(), pydantic_ai_model()

_LONG = {"runs": 3, "copies": 5, "patience": 4}

WORKLOADS = {
    "agent": Workload("Agent: 2 model calls, 1 tool", agent),
    "async": Workload("The same, async", async_agent),
    "history": Workload("The same, 100 messages", agent, 100),
    "graph": Workload("10-node graph", graph, 10),
    "stream": Workload("500-token async stream", graph_stream, 500, **_LONG),
    "sync-stream": Workload("500-token sync stream", sync_graph_stream, 500, **_LONG),
    "pydantic-ai": Workload("PydanticAI: 2 model calls, 1 tool", pydantic_run),
    "openai": Workload("One call of the `openai` client", openai_workloads.direct_call, runs=8),
}

SELF_TRACING = {
    "agent-framework": Workload("Microsoft Agent Framework", self_tracing_workloads.agent_framework_run),
    "google-adk": Workload("Google ADK", self_tracing_workloads.google_adk_run),
    "strands": Workload("Strands", self_tracing_workloads.strands_run),
}
"""These have no peer: they are compared with their own spans."""

if find_spec("agents"):
    import agents

    agents.set_trace_processors([])  # The default one uploads to OpenAI.
    WORKLOADS["openai-agents"] = Workload("OpenAI Agents: 2 calls, 1 tool", openai_workloads.agents_run)
