import asyncio
import json
import uuid

from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import AgentTool, FunctionTool
from google.genai import types

import bagtag
from bagtag.cli.demo.more_models.google_adk import ScriptedModel
from tests.support.frameworks import QUESTION, Carrier
from tests.support.more_frameworks.base import AsyncFramework

OWNER = "owner"
STREAMING = RunConfig(streaming_mode=StreamingMode.SSE)


def said(*parts, role="user"):
    return types.Content(role=role, parts=[types.Part(text=p) if isinstance(p, str) else p for p in parts])


def runner(root, folder=None):
    sessions = InMemorySessionService() if folder is None else SqliteSessionService(f"{folder}/adk.db")
    return Runner(app_name="app", agent=root, session_service=sessions, auto_create_session=True)


async def reply_in(events):
    return [event async for event in events][-1].content.parts[0].text


class GoogleADK(AsyncFramework):
    framework = "google_adk"
    carrier = None
    model_span = "generate_content"
    own_user = OWNER

    def build(self, body, schema, name, script, approval=False, model=None, tools=(), **options):
        async def work(topic: str) -> str:
            """Do the work."""
            # In a thread, as the other frameworks run a tool that blocks.
            return await asyncio.to_thread(body, Carrier(request_context=bagtag.current()))

        tools = [FunctionTool(work, require_confirmation=approval), *tools]
        return LlmAgent(name=name, model=model or ScriptedModel(*script), tools=tools, **options)

    def as_tool(self):
        self.native.name = "ask"
        return AgentTool(self.native), {"request": QUESTION}

    def _call(self, method, folder=None, **options):
        asked = {"user_id": OWNER, "session_id": uuid.uuid4().hex, "new_message": said(QUESTION)}
        return getattr(runner(self.native, folder), method)(**asked | options)

    async def arun(self, carrier=None):
        return await reply_in(self._call("run_async"))

    def stream(self, carrier=None):
        return self._call("run", run_config=STREAMING)

    def astream(self, carrier=None):
        return self._call("run_async", run_config=STREAMING)

    def text_of(self, event):
        return event.content.parts[0].text if event.partial else ""

    async def pause(self, folder):
        events = [event async for event in self._call("run_async", folder, session_id="s-1")]
        (asking,) = [event for event in events if event.long_running_tool_ids]
        return asking.model_dump_json()

    async def resume(self, folder, saved, approve=True):
        asked = json.loads(saved)["content"]["parts"][0]["function_call"]
        answer = types.FunctionResponse(id=asked["id"], name=asked["name"], response={"confirmed": approve})
        message = said(types.Part(function_response=answer))
        return await reply_in(self._call("run_async", folder, session_id="s-1", new_message=message))
