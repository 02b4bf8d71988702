"""Adopts ADK's model and tool spans, so that they follow bagtag's settings for content."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from opentelemetry import trace

from bagtag import names
from bagtag.compat import otel_spans
from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations.frameworks.google_adk.messages import parts_of, read_content
from bagtag.tracing.operations import ModelCall, ToolExecution, adopted_by
from bagtag.tracing.records import (
    Message,
    Messages,
    ModelRequest,
    ModelResponse,
    Text,
    ToolCall,
    ToolDefinition,
    ToolResult,
    Usage,
)
from bagtag.tracing.wrappers import Args, Kwargs, argument

_TELEMETRY = "google.adk.telemetry"

_adopting = Guard("adopting a span of Google ADK")


def install(patches: Patches) -> None:
    patches.wrap(f"{_TELEMETRY}.tracing:_set_common_generate_content_attributes", _start_model_call)
    patches.wrap(f"{_TELEMETRY}._instrumentation:InferenceScope.record_llm_response", _record_response)
    patches.wrap(f"{_TELEMETRY}.tracing:trace_tool_call", _trace_tool_call)
    patches.on_native_span_ending = _correct


def _correct(span: Any) -> None:
    """ADK adds a span for joining the results of parallel calls, and describes it as one more call."""
    if span.name == "execute_tool (merged)":
        otel_spans.rename(span, "merge_tool_results")
        otel_spans.remove_attributes(span, (names.OPERATION, names.TOOL_NAME, names.TOOL_CALL_ID))


def _start_model_call(describe: Any, _: object, args: Args, kwargs: Kwargs) -> Any:
    result = describe(*args, **kwargs)
    with _adopting:
        span, asked = argument(args, kwargs, 0, "span"), argument(args, kwargs, 1, "llm_request")
        described = otel_spans.attributes_of(span)
        request = ModelRequest(
            asked.model or "unknown",
            provider=described.get(names.PROVIDER) or described.get("gen_ai.system"),
            operation="generate_content",
            parameters=vars(asked.config),
            messages=Messages(list(asked.contents), read_content, partial(_instructions, asked.config)),
            tools=partial(_definitions, asked.config),
        )
        call = ModelCall(request, span=span)
        call.detail = []
        call.read_result = lambda _: _read_replies(call.detail)
    return result


def _instructions(config: Any) -> str | None:
    given = config.system_instruction
    if given is None or isinstance(given, str):
        return given
    return "\n".join(part.content for part in parts_of(given) if isinstance(part, Text))


def _definitions(config: Any) -> Iterator[ToolDefinition]:
    for tool in config.tools or ():
        for function in getattr(tool, "function_declarations", None) or ():
            schema = function.parameters_json_schema or function.parameters
            yield ToolDefinition(function.name, function.description, schema)


def _record_response(record: Any, scope: Any, args: Args, kwargs: Kwargs) -> Any:
    with _adopting:
        reply = argument(args, kwargs, 1, "response")
        # There is no span if the instrumentor of Google's client makes it.
        call = adopted_by(scope.span.span) if scope.span is not None else None
        if isinstance(call, ModelCall):
            call.detail.append(reply)
            if reply.partial and reply.content:
                call.first_chunk()
    return record(*args, **kwargs)


def _read_replies(replies: list[Any]) -> ModelResponse:
    """A stream's chunks are followed by the whole reply, unless it broke off. Each usage is a total."""
    if not replies:
        return ModelResponse()
    last = replies[-1]
    reason = last.finish_reason and last.finish_reason.name
    whole = [reply for reply in replies if not reply.partial] or replies
    used = next((reply.usage_metadata for reply in reversed(replies) if reply.usage_metadata), None)

    def messages() -> Iterator[Message]:
        yield Message("assistant", [part for reply in whole for part in parts_of(reply.content)], reason)

    return ModelResponse(
        model=last.model_version, finish_reasons=[reason], usage=used and _usage(used), messages=messages
    )


def _usage(used: Any) -> Usage:
    return Usage(
        input_tokens=(used.prompt_token_count or 0) + (used.tool_use_prompt_token_count or 0),
        output_tokens=(used.candidates_token_count or 0) + (used.thoughts_token_count or 0),
        cache_read_tokens=used.cached_content_token_count,
        # ADK adds this field for the models that have it.
        cache_write_tokens=getattr(used, "cache_creation_input_tokens", None),
        reasoning_tokens=used.thoughts_token_count,
    )


def _trace_tool_call(describe: Any, _: object, args: Args, kwargs: Kwargs) -> Any:
    """ADK describes a tool's span only as the call ends."""
    result = describe(*args, **kwargs)
    with _adopting:
        tool, arguments = argument(args, kwargs, 0, "tool"), argument(args, kwargs, 1, "args")
        event = argument(args, kwargs, 2, "function_response_event")
        span = kwargs.get("span") or trace.get_current_span()
        execution = ToolExecution(ToolCall(tool.name, arguments=lambda: arguments), span=span)
        execution.read_result = lambda _: ToolResult(partial(_tool_result, event))
    return result


def _tool_result(event: Any) -> object:
    results = event.get_function_responses() if event is not None else ()
    return results[0].response if results else None
