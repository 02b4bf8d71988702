"""The demo's agents. Each story takes a request id, and returns the one to look up."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pydantic_ai
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, interrupt

import bagtag
from bagtag.cli.demo.models import Call, langchain_model, pydantic_ai_model

_DELAY = 0.06

# The scripted models go by real names, so that their tokens have a price.
_SMALL: dict[str, Any] = {"delay": _DELAY, "provider": "openai", "name": "gpt-5-mini"}
_LARGE: dict[str, Any] = {"delay": _DELAY, "provider": "anthropic", "name": "claude-sonnet-4-5"}


@dataclass
class Shop:
    region: str = "eu"
    request_context: bagtag.RequestContext | None = None


def _asking(text: str) -> Any:
    return {"messages": [("user", text)]}


def _user_of(shop: Shop) -> str | None:
    return shop.request_context.user_id if shop.request_context else None


def _customer(request_id: str) -> Any:
    """The user whose conversation the demo ends with."""
    return bagtag.request(
        request_id=request_id,
        user_id="u-123",
        session_id=session_of(request_id),
        tags="demo",
        metadata={"tenant": "acme"},
    )


def session_of(request_id: str) -> str:
    """Each demo has a session of its own, which ends as its request ids do."""
    return f"s-{request_id.rpartition('-')[2]}"


def order(request_id: str) -> str:
    """PydanticAI: a tool reads the user from its deps"""
    model = pydantic_ai_model(Call("find_order", number=7), "{result}", **_SMALL)
    agent = pydantic_ai.Agent(model, deps_type=Shop, name="orders")

    @agent.tool
    async def find_order(ctx: pydantic_ai.RunContext[Shop], number: int) -> str:
        await asyncio.sleep(_DELAY / 2)
        return f"Order {number} of {_user_of(ctx.deps)} is on its way."

    with _customer(request_id):
        asyncio.run(agent.run("Where is order 7?", deps=Shop()))
    return request_id


def invoice(request_id: str) -> str:
    """LangChain: a stream that fails, read after its request has ended"""

    @tool
    def fetch_invoice(month: str) -> str:
        """Fetch an invoice."""
        time.sleep(_DELAY)
        raise TimeoutError("the billing service did not answer")

    model = langchain_model(Call("fetch_invoice", month="May"), "{result}", **_SMALL)
    agent = create_agent(model, [fetch_invoice], name="billing")
    with bagtag.request(request_id=request_id, user_id="u-789", tags="demo", metadata={"tenant": "globex"}):
        stream = agent.stream(_asking("Send me May's invoice."), stream_mode="messages")
    with suppress(TimeoutError):
        list(stream)
    return request_id


def trip(request_id: str) -> str:
    """Deep Agents: a subagent works in its parent's request"""

    @tool
    def find_booking(runtime: ToolRuntime[Shop]) -> str:
        """Find the traveller's booking."""
        time.sleep(_DELAY / 2)
        return f"{_user_of(runtime.context)} flies on Monday."

    helper: Any = {
        "name": "bookings",
        "description": "Looks bookings up.",
        "system_prompt": "Find the booking.",
        "model": langchain_model(Call("find_booking"), "{result}", **_SMALL),
        "tools": [find_booking],
    }
    delegate = Call("task", description="Find the booking.", subagent_type="bookings")
    model = langchain_model(delegate, "{result}", **_LARGE)
    agent = create_deep_agent(model, subagents=[helper], context_schema=Shop, name="travel")
    with bagtag.request(request_id=request_id, user_id="u-555", tags="demo", metadata={"tenant": "initech"}):
        agent.invoke(_asking("When do I fly?"), context=Shop())
    return request_id


def refund(request_id: str) -> str:
    """LangGraph: an approval, resumed by a worker that knows only the thread"""
    model = langchain_model("Order 7 can be refunded.", **_LARGE)

    def assess(state: MessagesState) -> Any:
        return {"messages": [model.invoke(state["messages"])]}

    def approve(state: MessagesState) -> None:
        interrupt("Refund order 7?")

    def pay(state: MessagesState, runtime: Runtime[Shop]) -> Any:
        time.sleep(_DELAY)
        return {"messages": [("assistant", f"Refunded {_user_of(runtime.context)}.")]}

    nodes: list[Any] = [assess, approve, pay]
    builder = StateGraph(MessagesState, context_schema=Shop).add_sequence(nodes)
    graph = builder.add_edge(START, "assess").compile(InMemorySaver(), name="refunds")
    config: RunnableConfig = {"configurable": {"thread_id": "thread-7"}}
    with _customer(request_id):
        graph.invoke(_asking("Refund order 7."), config, context=Shop())
    time.sleep(1.2)
    graph.invoke(Command(resume="approve"), config, context=Shop())
    return request_id


STORIES = (order, invoice, trip, refund)
