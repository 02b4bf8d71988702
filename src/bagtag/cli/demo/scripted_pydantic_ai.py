"""The scripted model, for PydanticAI."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, FunctionModel

from bagtag.cli.demo.scripted_replies import Call, Reply, reply_at, tokens


def scripted_model(script: Sequence[Reply], delay: float, name: str, provider: str | None) -> FunctionModel:
    async def reply(messages: list[ModelMessage]) -> tuple[str, dict[str, Call]]:
        await asyncio.sleep(delay)
        turn = 0
        for message in messages:
            asks = any(part.part_kind == "user-prompt" for part in message.parts)
            turn = 0 if asks else turn + (message.kind == "response")
        text, calls = reply_at(script, turn, getattr(messages[-1].parts[-1], "content", ""))
        return text, {f"call-{len(messages)}-{index}": call for index, call in enumerate(calls)}

    async def whole(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        text, calls = await reply(messages)
        parts: list[Any] = [
            ToolCallPart(call.tool, call.arguments, call_id) for call_id, call in calls.items()
        ]
        return ModelResponse(parts or [TextPart(text)], finish_reason="tool_call" if calls else "stop")

    async def in_chunks(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[Any]:
        text, calls = await reply(messages)
        for token in tokens(text):
            yield token
        for index, (call_id, call) in enumerate(calls.items()):
            yield {index: DeltaToolCall(call.tool, json.dumps(call.arguments), tool_call_id=call_id)}

    class ScriptedModel(FunctionModel):
        @property
        def system(self) -> str:
            return provider or super().system

    return ScriptedModel(whole, stream_function=in_chunks, model_name=name)
