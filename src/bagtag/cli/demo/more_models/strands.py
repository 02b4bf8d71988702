"""The scripted model, for Strands."""

import json
from collections.abc import AsyncIterator
from typing import Any

from strands.models import Model

from bagtag.cli.demo.more_models import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS
from bagtag.cli.demo.scripted_replies import NAME, Reply, reply_at, tokens

_USAGE = {
    "inputTokens": INPUT_TOKENS - CACHED_TOKENS,  # As Bedrock counts.
    "cacheReadInputTokens": CACHED_TOKENS,
    "outputTokens": OUTPUT_TOKENS,
    "totalTokens": INPUT_TOKENS + OUTPUT_TOKENS,
}


class ScriptedModel(Model):  # type: ignore[misc]
    def __init__(self, *script: Reply) -> None:
        self.script, self.config = script, {"model_id": NAME}

    def update_config(self, **config: Any) -> None:
        self.config.update(config)

    def get_config(self) -> dict[str, str]:
        return self.config

    def structured_output(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A script holds only text and tool calls")

    async def stream(self, messages: list[Any], *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        results: list[object] = []
        for message in messages:
            for block in message["content"]:
                if "toolResult" in block:
                    results.append(block["toolResult"]["content"][0].get("text"))
                elif "text" in block:
                    results.clear()
        text, calls = reply_at(self.script, len(results), results[-1] if results else "")
        yield {"messageStart": {"role": "assistant"}}
        for token in tokens(text):
            yield {"contentBlockDelta": {"delta": {"text": token}}}
        if text:
            yield {"contentBlockStop": {}}
        for index, call in enumerate(calls):
            use = {"name": call.tool, "toolUseId": f"call-{len(messages)}-{index}"}
            yield {"contentBlockStart": {"start": {"toolUse": use}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": json.dumps(call.arguments)}}}}
            yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if calls else "end_turn"}}
        yield {"metadata": {"usage": dict(_USAGE), "metrics": {"latencyMs": 1}}}
