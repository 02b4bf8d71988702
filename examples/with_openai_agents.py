"""The OpenAI Agents SDK: after a handoff, a tool reads the request from its context."""

import asyncio
from dataclasses import dataclass

import agents
from agents import Agent, RunContextWrapper, Runner, function_tool

import bagtag
from bagtag.cli.demo.models import Call
from bagtag.cli.demo.more_models.openai_agents import ScriptedModel


@dataclass
class App:
    request_context: bagtag.RequestContext | None = None


@function_tool
def refund(ctx: RunContextWrapper[App], order: int) -> str:
    """Refund an order."""
    assert ctx.context.request_context
    return f"{ctx.context.request_context.agent_id} refunded order {order} for {bagtag.current().user_id}"


billing = Agent(name="billing", model=ScriptedModel(Call("refund", order=7), "{result}"), tools=[refund])
triage = Agent(name="triage", model=ScriptedModel(Call("transfer_to_billing")), handoffs=[billing])


async def main() -> None:
    with bagtag.request(request_id="req-1", user_id="u-123"):
        result = await Runner.run(triage, "Refund order 7.", context=App())
    print(result.final_output)


if __name__ == "__main__":
    agents.set_tracing_disabled(True)  # Or the SDK uploads traces of its own to OpenAI.
    bagtag.setup()
    asyncio.run(main())
