"""The scripted model, for the OpenAI Agents SDK. Unlike the SDK's own, it can serve many runs."""

from typing import Any

from agents import Model, testing
from agents.usage import InputTokensDetails, Usage

from bagtag.cli.demo.more_models import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS
from bagtag.cli.demo.scripted_replies import NAME, Reply, reply_at


class ScriptedModel(Model):  # type: ignore[misc]
    model = NAME

    def __init__(self, *script: Reply) -> None:
        self.script = script
        # After a handoff the history also holds another agent's calls, which this tells apart.
        self._prefix = f"call-{getattr(script[0], 'tool', '') if script else ''}-"

    async def get_response(self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        return await self._for_one_reply(input).get_response(system_instructions, input, *args, **kwargs)

    def stream_response(self, system_instructions: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        return self._for_one_reply(input).stream_response(system_instructions, input, *args, **kwargs)

    def _for_one_reply(self, items: list[Any]) -> Any:
        results: list[object] = []
        for item in items:
            if item.get("role") == "user":
                results.clear()
            elif item.get("type") == "function_call_output" and item["call_id"].startswith(self._prefix):
                results.append(item["output"])
        text, calls = reply_at(self.script, len(results), results[-1] if results else "")
        output = [
            testing.function_call(call.tool, call.arguments, call_id=f"{self._prefix}{len(items)}-{index}")
            for index, call in enumerate(calls)
        ]
        cached = InputTokensDetails.model_construct(cached_tokens=CACHED_TOKENS)
        usage = Usage(1, INPUT_TOKENS, cached, OUTPUT_TOKENS)
        return testing.ScriptedModel([output or [testing.assistant_message(text)]], default_usage=usage)
