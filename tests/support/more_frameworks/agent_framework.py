import json

from agent_framework import (
    Agent,
    AgentSession,
    Content,
    FunctionInvocationContext,
    Message,
    tool,
)

from bagtag.cli.demo.more_models.agent_framework import ScriptedModel
from tests.support.frameworks import QUESTION
from tests.support.more_frameworks.base import AsyncFramework, as_dict, from_dict


class AgentFramework(AsyncFramework):
    framework = "agent_framework"
    carrier = "dict"

    def build(self, body, schema, name, script, approval=False, model=None, tools=(), **options):
        @tool(approval_mode="always_require" if approval else "never_require")
        def work(topic: str, ctx: FunctionInvocationContext) -> str:
            return body(from_dict(ctx.kwargs))

        return Agent(client=model or ScriptedModel(*script), name=name, tools=[work, *tools], **options)

    def as_tool(self):
        return self.native.as_tool(name="ask"), {"task": QUESTION}

    async def arun(self, carrier=None):
        return (await self.native.run(QUESTION, function_invocation_kwargs=as_dict(carrier))).text

    def astream(self, carrier=None):
        made = self.native.run(QUESTION, stream=True, function_invocation_kwargs=as_dict(carrier))

        async def read():
            async with made:
                async for update in made:
                    yield update

        return read()

    def text_of(self, update):
        return update.text

    async def pause(self, folder):
        response = await self.native.run(QUESTION, session=(session := AgentSession()))
        return json.dumps([session.to_dict(), response.user_input_requests[0].to_dict()])

    async def resume(self, folder, saved, approve=True):
        session, asked = json.loads(saved)
        answer = Message("user", [Content.from_dict(asked).to_function_approval_response(approve)])
        return (await self.native.run(answer, session=AgentSession.from_dict(session))).text
