"""The scripted model, for Microsoft Agent Framework."""

from collections.abc import AsyncIterator
from typing import Any

from agent_framework import (
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    Content,
    FunctionInvocationLayer,
    Message,
)
from agent_framework.observability import ChatTelemetryLayer

from bagtag.cli.demo.more_models import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS
from bagtag.cli.demo.scripted_replies import NAME, Reply, reply_at, tokens

_USAGE = {
    "input_token_count": INPUT_TOKENS,
    "output_token_count": OUTPUT_TOKENS,
    "cache_read_input_token_count": CACHED_TOKENS,
}


class ScriptedModel(FunctionInvocationLayer, ChatMiddlewareLayer, ChatTelemetryLayer, BaseChatClient):  # type: ignore[misc]
    def __init__(self, *script: Reply) -> None:
        super().__init__()
        self.script, self.model = script, NAME

    def _inner_get_response(self, *, messages: list[Any], stream: bool, **kwargs: Any) -> Any:
        results: list[object] = []
        for message in messages:
            for content in message.contents:
                if content.type == "function_result":
                    results.append(content.result)
                elif content.type == "text":
                    results.clear()
        text, calls = reply_at(self.script, len(results), results[-1] if results else "")
        contents = [Content.from_text(piece) for piece in (tokens(text) if stream else [text]) if piece]
        for index, call in enumerate(calls):
            call_id = f"call-{len(messages)}-{index}"
            contents.append(Content.from_function_call(call_id, call.tool, arguments=call.arguments))
        reason = "tool_calls" if calls else "stop"

        async def whole() -> Any:
            reply = Message("assistant", contents)
            return ChatResponse(messages=[reply], usage_details=dict(_USAGE), finish_reason=reason)

        async def in_chunks() -> AsyncIterator[Any]:
            for content in contents:
                yield ChatResponseUpdate(role="assistant", contents=[content])
            yield ChatResponseUpdate(contents=[Content.from_usage(dict(_USAGE))], finish_reason=reason)

        return self._build_response_stream(in_chunks()) if stream else whole()
