"""LangGraph: a node reads the request, and a graph with no checkpointer pauses for an approval."""

import asyncio
from dataclasses import dataclass
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt

import bagtag
from bagtag import RequestContext, RequestContextBuilder
from bagtag.cli.demo.models import langchain_model


@dataclass
class AppContext:
    user_id: str
    region: str
    request_context: RequestContext | None = None


class SupportState(MessagesState):
    approved: bool


def build_support_graph(llm: BaseChatModel, tools: list[BaseTool]) -> Any:
    async def assess(state: SupportState) -> dict[str, Any]:
        return {"messages": [await llm.bind_tools(tools).ainvoke(state["messages"])]}

    async def review(state: SupportState) -> dict[str, Any]:
        return {"approved": interrupt(state["messages"][-1].text) == "approve"}

    async def settle(state: SupportState, runtime: Runtime[AppContext]) -> dict[str, Any]:
        request = runtime.context.request_context
        assert request
        verdict = "Refunded" if state["approved"] else "Declined"
        return {"messages": [("assistant", f"{verdict} in {request.request_id} on {request.framework}")]}

    graph = StateGraph(SupportState, context_schema=AppContext)
    graph.add_node(assess).add_node(review).add_node(settle)
    graph.add_edge(START, "assess").add_edge("assess", "review").add_edge("review", "settle")
    return graph.compile(name="support")


agent = bagtag.Agent(build_support_graph, model=langchain_model("Refund order 7?"))


async def main() -> None:
    rc = (
        RequestContextBuilder()
        .with_request_id("req-1")
        .with_metadata({"tenant": "t-1", "source": "web"})
        .with_user_id("u-123")
        .with_session_id("s-456")
        .with_tags(["beta"])
        .build()
    )
    context = AppContext(user_id="u-123", region="eu", request_context=rc)
    result = await agent.run("Please refund order 7.", context=context)
    if result.is_interrupted():
        print(result.interrupts[0].value)
        result = await agent.resume("approve", context=context)
    print(result.output)


if __name__ == "__main__":
    bagtag.setup()
    asyncio.run(main())
