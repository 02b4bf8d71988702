"""Deep Agents: two travellers ask the same question, and no name is in any prompt or span."""

import asyncio
from dataclasses import dataclass

from deepagents import SubAgent, create_deep_agent
from langchain.tools import ToolRuntime, tool

import bagtag
from bagtag.cli.demo.models import Call, langchain_model

BOOKINGS = {"first traveller": "Lisbon on Monday", "second traveller": "Oslo on Friday"}


@dataclass
class Traveller:
    name: str


@tool
def my_booking(runtime: ToolRuntime[Traveller]) -> str:
    """Find the booking of whoever is asking."""
    return BOOKINGS[runtime.context.name]


looks_it_up = langchain_model(Call("my_booking"), "You fly to {result}.")
delegates = langchain_model(Call("task", description="Find the booking.", subagent_type="desk"), "{result}")
desk = SubAgent(
    name="desk",
    description="Finds bookings.",
    system_prompt="Find the booking.",
    model=looks_it_up,
    tools=[my_booking],
)

direct = bagtag.Agent(create_deep_agent(looks_it_up, [my_booking], context_schema=Traveller, name="travel"))
via_desk = bagtag.Agent(
    create_deep_agent(delegates, subagents=[desk], context_schema=Traveller, name="travel")
)


async def main() -> None:
    for agent in (direct, via_desk):
        asked = (agent.run("Where am I flying?", context=Traveller(name)) for name in BOOKINGS)
        for result in await asyncio.gather(*asked):
            print(result.output)


if __name__ == "__main__":
    bagtag.setup()
    asyncio.run(main())
