"""Strands: a worker answers an interrupt, and the run goes on as the user who paused it."""

import tempfile

from strands import Agent, ToolContext, tool
from strands.session import SnapshotSessionManager
from strands.storage import LocalFileStorage

import bagtag
from bagtag.cli.demo.models import Call
from bagtag.cli.demo.more_models.strands import ScriptedModel


@tool(context=True)
def refund(order: int, tool_context: ToolContext) -> str:
    """Refund an order."""
    tool_context.interrupt("approve", reason=f"Refund order {order}?")
    return f"{bagtag.current().agent_id} refunded order {order} for {bagtag.current().user_id}"


def billing(folder: str) -> Agent:
    return Agent(
        name="billing",
        model=ScriptedModel(Call("refund", order=7), "{result}"),
        tools=[refund],
        session_manager=SnapshotSessionManager("thread-1", storage=LocalFileStorage(folder)),
        callback_handler=None,
    )


def main(folder: str) -> None:
    with bagtag.request(request_id="req-1", user_id="u-123"):
        (question,) = billing(folder)("Refund order 7.").interrupts
    answer = {"interruptResponse": {"interruptId": question.id, "response": "yes"}}
    print(str(billing(folder)([answer])).strip())


if __name__ == "__main__":
    bagtag.setup()
    with tempfile.TemporaryDirectory() as sessions:
        main(sessions)
