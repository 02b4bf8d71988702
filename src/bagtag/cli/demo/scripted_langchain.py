"""The scripted model, for LangChain."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self

from langchain_core.language_models import BaseChatModel, LangSmithParams
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from bagtag.cli.demo.scripted_replies import NAME, reply_at, tokens


class ScriptedModel(BaseChatModel):
    script: Any
    delay: float = 0
    model: str = NAME
    provider: str | None = None

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        params = super()._get_ls_params(stop, **kwargs)
        if self.provider is not None:
            params["ls_provider"] = self.provider
        return params

    def bind_tools(self, tools: Any, **kwargs: Any) -> Self:
        return self

    def _reply(self, messages: list[BaseMessage]) -> AIMessage:
        asked = max((index for index, message in enumerate(messages) if message.type == "human"), default=0)
        turn = sum(isinstance(message, AIMessage) for message in messages[asked:])
        text, calls = reply_at(self.script, turn, messages[-1].text)
        read, written = (
            sum(len(tokens(message.text)) for message in messages),
            len(tokens(text)) + 8 * len(calls),
        )
        return AIMessage(
            text,
            tool_calls=[
                {"id": f"call-{len(messages)}-{index}", "name": call.tool, "args": call.arguments}
                for index, call in enumerate(calls)
            ],
            usage_metadata={"input_tokens": read, "output_tokens": written, "total_tokens": read + written},
            response_metadata={"model_name": self.model, "finish_reason": "tool_calls" if calls else "stop"},
        )

    def _chunks(self, messages: list[BaseMessage]) -> Iterator[ChatGenerationChunk]:
        reply = self._reply(messages)
        for token in tokens(reply.text):
            yield ChatGenerationChunk(message=AIMessageChunk(content=token))
        last = AIMessageChunk(
            content="",
            tool_call_chunks=[
                {"id": call["id"], "name": call["name"], "args": json.dumps(call["args"]), "index": index}
                for index, call in enumerate(reply.tool_calls)
            ],
            usage_metadata=reply.usage_metadata,
            response_metadata=reply.response_metadata,
        )
        yield ChatGenerationChunk(message=last)

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        time.sleep(self.delay)
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    async def _agenerate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        await asyncio.sleep(self.delay)
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    def _stream(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        time.sleep(self.delay)
        yield from self._chunks(messages)

    async def _astream(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        await asyncio.sleep(self.delay)
        for chunk in self._chunks(messages):
            yield chunk
