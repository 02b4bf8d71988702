"""PydanticAI: a tool reads the request from its deps."""

import asyncio
from dataclasses import dataclass

import pydantic_ai
from pydantic_ai import RunContext

import bagtag
from bagtag import RequestContext, RequestContextBuilder
from bagtag.cli.demo.models import Call, pydantic_ai_model


@dataclass
class AppDeps:
    user_id: str
    region: str
    request_context: RequestContext | None = None


llm = pydantic_ai_model(Call("describe_request"), "{result}")
agent = bagtag.Agent(pydantic_ai.Agent(llm, deps_type=AppDeps, name="support"))


@agent.tool
async def describe_request(ctx: RunContext[AppDeps]) -> str:
    """Say which request this is."""
    assert ctx.deps.request_context
    return f"{ctx.deps.request_context.request_id} on {ctx.deps.request_context.framework}"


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
    deps = AppDeps(user_id="u-123", region="eu", request_context=rc)
    result = await agent.run("Which request is this?", deps=deps)
    print(result.output)


if __name__ == "__main__":
    bagtag.setup()
    asyncio.run(main())
