"""Work on the real `openai` client, whose transport answers at once from a script."""

import json

import httpx2
from openai import AsyncOpenAI

QUESTION = "Where is the parcel that I ordered on Monday?"

_CALL = {"id": "call-1", "type": "function", "function": {"name": "track", "arguments": '{"order": "7"}'}}


def _answer(request):
    asked = json.loads(request.content)
    if asked.get("tools") and asked["messages"][-1]["role"] == "user":
        message, reason = {"content": None, "tool_calls": [_CALL]}, "tool_calls"
    else:
        message, reason = {"content": "Your parcel is in the depot."}, "stop"
    reply = {
        "id": "reply-1",
        "object": "chat.completion",
        "created": 1,
        "model": asked["model"],
        "choices": [{"index": 0, "finish_reason": reason, "message": {"role": "assistant", **message}}],
        "usage": {"prompt_tokens": 30, "completion_tokens": 8, "total_tokens": 38},
    }
    return httpx2.Response(200, json=reply)


def _client():
    scripted = httpx2.AsyncClient(transport=httpx2.MockTransport(_answer))
    return AsyncOpenAI(api_key="none", base_url="http://127.0.0.1/v1", http_client=scripted)


def direct_call(_):
    client = _client()

    async def run(config):
        await client.chat.completions.create(model="gpt-5", messages=[{"role": "user", "content": QUESTION}])

    return run


def agents_run(_):
    import agents

    @agents.function_tool
    async def track(order: str) -> str:
        """Say where an order is."""
        return "in the depot"

    model = agents.OpenAIChatCompletionsModel("gpt-5", _client())
    native = agents.Agent(name="support", model=model, tools=[track])

    async def run(config):
        await agents.Runner.run(native, QUESTION)

    return run
