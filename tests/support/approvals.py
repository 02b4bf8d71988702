"""Agents that pause. Each reports the user that it acts for once it is resumed."""

from typing import Any

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

import bagtag
from bagtag.cli.demo.models import Call, langchain_model, pydantic_ai_model

SCRIPT = (Call("refund", order=7), "{result}")
ASK = {"messages": [("user", "Refund order 7.")]}


def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded for {bagtag.current().user_id}"


def _pay(state):
    return {"messages": [("assistant", refund(7))]}


def _graph(*nodes, checkpointer=None, **options):
    builder = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, nodes[0][0])
    return builder.compile(checkpointer, name="refunds", **options)


def in_a_node(checkpointer, times=1):
    def ask(state):
        for _ in range(times):
            interrupt("Refund order 7?")

    return _graph(("ask", ask), ("pay", _pay), checkpointer=checkpointer), Command(resume="yes")


def static(checkpointer):
    graph = _graph(
        ("ask", lambda state: None), ("pay", _pay), checkpointer=checkpointer, interrupt_before=["pay"]
    )
    return graph, None


def in_a_subgraph(checkpointer):
    inner, answer = in_a_node(None)
    return _graph(("inner", inner), checkpointer=checkpointer), answer


def in_a_tool(checkpointer):
    from langchain.agents import create_agent
    from langchain.tools import tool

    @tool("refund")
    def asking(order: int) -> str:
        """Refund an order."""
        interrupt("Refund order 7?")
        return refund(order)

    return create_agent(langchain_model(*SCRIPT), [asking], checkpointer=checkpointer), Command(resume="yes")


APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


def by_middleware(checkpointer, script=SCRIPT, rule=True, **options):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    middleware = [HumanInTheLoopMiddleware({"refund": rule}, **options)]
    return create_agent(
        langchain_model(*script), [refund], middleware=middleware, checkpointer=checkpointer
    ), APPROVE


def in_a_deep_agent(checkpointer, script=SCRIPT):
    from deepagents import create_deep_agent

    model = langchain_model(*script)
    return create_deep_agent(
        model, [refund], interrupt_on={"refund": True}, checkpointer=checkpointer
    ), APPROVE


PAUSING_GRAPHS = [in_a_node, static, in_a_subgraph, in_a_tool, by_middleware, in_a_deep_agent]


def pydantic_agent(pause="declared", script=SCRIPT):
    from pydantic_ai import Agent, ApprovalRequired, CallDeferred, DeferredToolRequests, RunContext

    agent = Agent(pydantic_ai_model(*script), output_type=[str, DeferredToolRequests], name="refunds")

    @agent.tool(name="refund", requires_approval=pause == "declared")
    async def asking(ctx: RunContext[Any], order: int) -> str:
        if not ctx.tool_call_approved:
            raise CallDeferred if pause == "deferred" else ApprovalRequired
        return refund(order)

    return agent
