"""The scripted model, for Google ADK."""

from collections.abc import AsyncIterator
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.genai.types import Content, GenerateContentResponseUsageMetadata, Part

from bagtag.cli.demo.more_models import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS
from bagtag.cli.demo.scripted_replies import NAME, Reply, reply_at, tokens


class ScriptedModel(BaseLlm):  # type: ignore[misc]
    script: tuple[Any, ...]

    def __init__(self, *script: Reply) -> None:
        super().__init__(model=NAME, script=script)

    async def generate_content_async(self, llm_request: Any, stream: bool = False) -> AsyncIterator[Any]:
        results: list[object] = []
        for content in llm_request.contents:
            for part in content.parts:
                if part.function_response:
                    results.append(part.function_response.response.get("result"))
                elif part.text:
                    results.clear()
        text, calls = reply_at(self.script, len(results), results[-1] if results else "")
        for token in tokens(text) if stream else ():
            yield LlmResponse(content=Content(role="model", parts=[Part(text=token)]), partial=True)
        parts = [Part.from_function_call(name=call.tool, args=call.arguments) for call in calls]
        usage = GenerateContentResponseUsageMetadata(
            prompt_token_count=INPUT_TOKENS,
            candidates_token_count=OUTPUT_TOKENS,
            cached_content_token_count=CACHED_TOKENS,
        )
        reply = Content(role="model", parts=parts or [Part(text=text)])
        yield LlmResponse(content=reply, finish_reason="STOP", usage_metadata=usage)
