"""Spans for model calls and tool calls."""

from collections.abc import Iterator
from time import perf_counter
from types import TracebackType
from typing import Any

from bagtag import names
from bagtag.compat.patching import Patches
from bagtag.tracing import content, genai, hooks
from bagtag.tracing.hooks import Args, Kwargs, argument
from bagtag.tracing.runs import current_run
from bagtag.tracing.steps import Attributes, Step


def install(patches: Patches) -> None:
    patches.trace("pydantic_ai._agent_graph:model_request", hooks.around_acall, _begin_model)
    patches.wrap("pydantic_ai._agent_graph:model_request_stream", lambda *call: _ModelStream(*call))
    patches.trace("pydantic_ai.tool_manager:ToolManager.execute_tool_call", hooks.around_acall, _begin_tool)


def _begin_tool(manager: Any, args: Args, kwargs: Kwargs) -> Step | None:
    if (run := current_run()) is None or not run.recording:
        return None
    call = argument(args, kwargs, 0, "validated").call
    described = genai.tool(call.tool_name, call.tool_call_id)
    if not content.enabled():
        return Step(*described)
    described[1][names.TOOL_ARGUMENTS] = content.encode(call.args or {})
    step = Step(*described)
    step.describe = _describe_result
    return step


def _describe_result(result: Any) -> Attributes:
    # The rest of a `ToolReturn` is for the application, and not for the model.
    value = result.return_value if type(result).__name__ == "ToolReturn" else result
    return {} if value is None else {names.TOOL_RESULT: content.encode(value)}


def _begin_model(model: Any, args: Args, kwargs: Kwargs) -> Step | None:
    if (run := current_run()) is None or not run.recording:
        return None
    step = Step(*describe_request(model, kwargs["request_context"].messages))
    step.describe = describe_response
    return step


def describe_request(model: Any, messages: list[Any]) -> genai.Described:
    described = genai.model(model.model_name, model.system)
    if content.enabled():
        described[1][names.INPUT_MESSAGES] = content.encode_messages(_prompt(messages))
    return described


def describe_response(response: Any, first_chunk: float | None = None) -> Attributes:
    if response is None:
        return {}
    usage = response.usage
    attributes = genai.reply(
        model=response.model_name,
        # The provider's own word, where PydanticAI has kept it.
        finish_reason=(response.provider_details or {}).get("finish_reason") or response.finish_reason,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_tokens,
        first_chunk=first_chunk,
    )
    if content.enabled():
        reply = _as_reply(response) | {"finish_reason": response.finish_reason}
        attributes[names.OUTPUT_MESSAGES] = content.encode_messages([reply])
    return attributes


class _ModelStream:
    def __init__(self, wrapped: Any, instance: None, args: Args, kwargs: Kwargs) -> None:
        self._native, self._kwargs = wrapped(*args, **kwargs), kwargs
        self._model = argument(args, kwargs, 0, "model")

    async def __aenter__(self) -> Any:
        self._step = step = hooks.start(_begin_model, self._model, (), self._kwargs)
        started = perf_counter()
        try:
            self._stream = stream = await self._native.__aenter__()
        except BaseException as error:
            self._end(error)
            raise
        if step is not None:
            step.describe = lambda _: describe_response(stream.get(), stream.time_to_first_chunk(started))
        return stream

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Any:
        try:
            return await self._native.__aexit__(kind, error, traceback)
        finally:
            # The reader is another task, and what is raised to it never comes through this block.
            self._end(getattr(self._stream, "iteration_error", None) or error)

    def _end(self, error: BaseException | None) -> None:
        if self._step is not None:
            self._step.end(error)


def _prompt(messages: list[Any]) -> Iterator[dict[str, Any]]:
    """The messages, newest first."""
    for message in reversed(messages):
        if message.kind == "response":
            yield _as_reply(message)
            continue
        for part in reversed(message.parts):
            if part.part_kind in ("tool-return", "retry-prompt") and part.tool_name:
                yield content.message("tool", [content.tool_result_part(part.tool_call_id, part.content)])
            elif (said := getattr(part, "content", None)) is not None:
                items = said if isinstance(said, list) else (said,)
                role = "system" if part.part_kind == "system-prompt" else "user"
                yield content.message(role, [_text_or_kind(item) for item in items])
    if instructions := messages and getattr(messages[-1], "instructions", None):
        yield content.message("system", [content.text_part(instructions)])


def _text_or_kind(item: Any) -> dict[str, Any]:
    """Images and files are named, and not copied."""
    return content.text_part(item) if isinstance(item, str) else {"type": type(item).__name__}


def _as_reply(response: Any) -> dict[str, Any]:
    parts = []
    for part in response.parts:
        if part.part_kind == "text":
            parts.append(content.text_part(part.content))
        elif part.part_kind == "tool-call":
            parts.append(content.tool_call_part(part.tool_call_id, part.tool_name, part.args))
        else:
            parts.append({"type": part.part_kind})
    return content.message("assistant", parts)
