import asyncio
import json

import agents
from agents import Agent, RunContextWrapper, Runner, RunState, function_tool

from bagtag.cli.demo.more_models.openai_agents import ScriptedModel
from tests.support.frameworks import QUESTION
from tests.support.more_frameworks.base import AsyncFramework

# By default it uploads its own traces to OpenAI.
agents.set_trace_processors([])
agents.set_tracing_disabled(True)


class OpenAIAgents(AsyncFramework):
    framework = "openai_agents"

    def build(self, body, schema, name, script, approval=False, model=None, tools=(), **options):
        @function_tool(needs_approval=approval)
        def work(ctx: RunContextWrapper, topic: str) -> str:
            return body(ctx.context)

        return Agent(name=name, model=model or ScriptedModel(*script), tools=[work, *tools], **options)

    def as_tool(self):
        return self.native.as_tool("ask", "Ask."), {"input": QUESTION}

    async def arun(self, carrier=None):
        return (await Runner.run(self.native, QUESTION, context=carrier)).final_output

    def astream(self, carrier=None):
        result = Runner.run_streamed(self.native, QUESTION, context=carrier)

        async def read():
            try:
                async for event in result.stream_events():
                    yield event
            finally:
                result.cancel()  # Or the run goes on without its reader.
                await asyncio.wait([result.run_loop_task])

        return read()

    def text_of(self, event):
        is_text = event.type == "raw_response_event" and event.data.type == "response.output_text.delta"
        return event.data.delta if is_text else ""

    async def pause(self, folder):
        return (await Runner.run(self.native, QUESTION)).to_state().to_string()

    async def resume(self, folder, saved, approve=True):
        state = await RunState.from_json(self.native, json.loads(saved))
        (asked,) = state.get_interruptions()
        state.approve(asked) if approve else state.reject(asked)
        return (await Runner.run(self.native, state)).final_output
