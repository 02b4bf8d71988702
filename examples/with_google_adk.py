"""Google ADK: its own user and session label the run, and a sub-agent's work has that agent's name."""

import asyncio

from google.adk.agents import LlmAgent
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool

import bagtag
from bagtag.cli.demo.models import Call
from bagtag.cli.demo.more_models.google_adk import ScriptedModel


def refund(order: int) -> str:
    """Refund an order."""
    return f"{bagtag.current().agent_id} refunded order {order} for {bagtag.current().user_id}"


billing = LlmAgent(name="billing", model=ScriptedModel(Call("refund", order=7), "{result}"), tools=[refund])
script = (Call("billing", request="Refund order 7."), "{result}")
triage = LlmAgent(name="triage", model=ScriptedModel(*script), tools=[AgentTool(billing)])


async def main() -> None:
    events = await InMemoryRunner(triage).run_debug("Refund order 7.", user_id="u-123", quiet=True)
    print(events[-1].content.parts[0].text)


if __name__ == "__main__":
    bagtag.setup()
    asyncio.run(main())
