"""Two agents in one session: the first stores its research, and the second reads it back typed."""

import asyncio

import pydantic_ai
from langchain.agents import create_agent
from pydantic import BaseModel

import bagtag
from bagtag.cli.demo.models import Call, langchain_model, pydantic_ai_model


class Finding(BaseModel):
    topic: str
    sources: int


researcher = bagtag.Agent(
    pydantic_ai.Agent(pydantic_ai_model(Call("research", topic="tides"), "{result}"), name="researcher")
)
writer = bagtag.Agent(create_agent, model=langchain_model(Call("read_research"), "{result}"))


@researcher.tool
def research(topic: str) -> str:
    """Research a topic."""
    bagtag.current().store.set("findings", [{"topic": topic, "sources": 3}])
    return "Stored."


@writer.tool
def read_research() -> str:
    """Read what the researcher found."""
    findings = bagtag.current().store.get("findings", list[Finding]) or []
    return ", ".join(f"{finding.sources} sources on {finding.topic}" for finding in findings)


async def main() -> None:
    first = bagtag.RequestContext(request_id="req-1", user_id="u-123", session_id="s-456")
    with bagtag.request(first):
        await researcher.run("Research tides.")
    with bagtag.request(first.child()):
        result = await writer.run("Write it up.")
    print(f"{result.output}, as a child of {result.request_context.parent_id}")


if __name__ == "__main__":
    bagtag.setup()
    asyncio.run(main())
