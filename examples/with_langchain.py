"""LangChain: a tool reads the request from its runtime's context."""

import asyncio
from dataclasses import dataclass
from functools import partial

from langchain.agents import create_agent
from langchain.tools import ToolRuntime

import bagtag
from bagtag import RequestContext, RequestContextBuilder
from bagtag.cli.demo.models import Call, langchain_model


@dataclass
class AppContext:
    user_id: str
    region: str
    request_context: RequestContext | None = None


llm = langchain_model(Call("describe_request"), "{result}")
agent = bagtag.Agent(partial(create_agent, context_schema=AppContext, name="support"), model=llm)


@agent.tool
async def describe_request(runtime: ToolRuntime[AppContext]) -> str:
    """Say which request this is."""
    assert runtime.context.request_context
    return f"{runtime.context.request_context.request_id} on {runtime.context.request_context.framework}"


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
    result = await agent.run("Which request is this?", context=context)
    print(result.output)


if __name__ == "__main__":
    bagtag.setup()
    asyncio.run(main())
