import os

from strands import Agent, ToolContext, tool
from strands.session import SnapshotSessionManager
from strands.storage import LocalFileStorage

from bagtag.cli.demo.more_models.strands import ScriptedModel
from tests.support.frameworks import QUESTION
from tests.support.more_frameworks.base import AsyncFramework, as_dict, from_dict

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def snapshots(session_id, folder):
    return SnapshotSessionManager(session_id, storage=LocalFileStorage(folder))


def answer(interrupt_id, response="yes"):
    return [{"interruptResponse": {"interruptId": interrupt_id, "response": response}}]


class Strands(AsyncFramework):
    """An agent holds its conversation and serves one call at a time, so `native` makes a new one."""

    framework = "strands"
    carrier = "dict"

    def build(self, body, schema, name, script, approval=False, model=None, tools=(), **options):
        @tool(context=True)
        def work(topic: str, tool_context: ToolContext) -> str:
            """Do the work."""
            if approval and tool_context.interrupt("approve", reason=topic) != "yes":
                return "refused"
            return body(from_dict(tool_context.invocation_state))

        # With no model, Strands would call Bedrock.
        options |= {
            "model": model or ScriptedModel(*script),
            "tools": [work, *tools],
            "callback_handler": None,
        }
        return lambda **more: Agent(name=name, **options, **more)

    def as_tool(self):
        return self.native().as_tool(name="ask"), {"input": QUESTION}

    def run(self, carrier=None):
        return str(self.native()(QUESTION, invocation_state=as_dict(carrier))).strip()

    async def arun(self, carrier=None):
        return str(await self.native().invoke_async(QUESTION, invocation_state=as_dict(carrier))).strip()

    def astream(self, carrier=None):
        return self.native().stream_async(QUESTION, invocation_state=as_dict(carrier))

    def text_of(self, event):
        return event.get("data", "")

    def _saved_in(self, folder):
        return self.native(session_manager=snapshots("s-1", str(folder)))

    async def pause(self, folder):
        return (await self._saved_in(folder).invoke_async(QUESTION)).interrupts[0].id

    async def resume(self, folder, saved, approve=True):
        return str(
            await self._saved_in(folder).invoke_async(answer(saved, "yes" if approve else "no"))
        ).strip()
