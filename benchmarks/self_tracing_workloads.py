"""Agents of the frameworks that make spans of their own. Each is imported only when its run is built."""

from bagtag.cli.demo.models import Call
from benchmarks.openai_workloads import QUESTION

_SCRIPT = (Call("track", order="7"), "Your parcel is {result}.")


async def track(order: str) -> str:
    """Say where an order is."""
    return "in the depot"


def agent_framework_run(_):
    from agent_framework import Agent

    from bagtag.cli.demo.more_models.agent_framework import ScriptedModel

    native = Agent(client=ScriptedModel(*_SCRIPT), name="support", tools=[track])

    async def run(config):
        await native.run(QUESTION)

    return run


def google_adk_run(_):
    from google.adk.agents import LlmAgent
    from google.adk.runners import InMemoryRunner
    from google.genai.types import Content, Part

    from bagtag.cli.demo.more_models.google_adk import ScriptedModel

    runner = InMemoryRunner(LlmAgent(name="support", model=ScriptedModel(*_SCRIPT), tools=[track]))

    async def run(config):
        owner = {"app_name": runner.app_name, "user_id": "u-123"}
        session = await runner.session_service.create_session(**owner)
        question = Content(role="user", parts=[Part(text=QUESTION)])
        async for _ in runner.run_async(user_id="u-123", session_id=session.id, new_message=question):
            pass
        await runner.session_service.delete_session(**owner, session_id=session.id)

    return run


def strands_run(_):
    from strands import Agent, tool

    from bagtag.cli.demo.more_models.strands import ScriptedModel

    native = Agent(name="support", model=ScriptedModel(*_SCRIPT), tools=[tool(track)], callback_handler=None)

    async def run(config):
        native.messages.clear()
        native.event_loop_metrics = type(native.event_loop_metrics)()  # Its record of past runs grows.
        await native.invoke_async(QUESTION)

    return run
