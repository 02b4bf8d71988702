"""Microsoft Agent Framework: a manager approves a customer's refund, in a request linked to theirs."""

import asyncio

from agent_framework import Agent, AgentSession, tool

import bagtag
from bagtag.cli.demo.models import Call
from bagtag.cli.demo.more_models.agent_framework import ScriptedModel


@tool(approval_mode="always_require")
def refund(order: int) -> str:
    """Refund an order."""
    return f"{bagtag.current().user_id} approved order {order}, asked in {bagtag.current().parent_id}"


agent = Agent(client=ScriptedModel(Call("refund", order=7), "{result}"), name="billing", tools=[refund])


async def main() -> None:
    session = AgentSession()
    with bagtag.request(request_id="req-1", user_id="u-123"):
        paused = await agent.run("Refund order 7.", session=session)
    approval = paused.user_input_requests[0].to_function_approval_response(True)
    with bagtag.request(request_id="req-2", user_id="manager"):
        print((await agent.run(approval, session=session)).text)


if __name__ == "__main__":
    bagtag.setup()
    asyncio.run(main())
