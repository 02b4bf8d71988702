"""Adopts the framework's model and tool spans, so that they follow bagtag's settings for content."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from agent_framework import ResponseStream
from agent_framework.observability import ChatTelemetryLayer
from opentelemetry import trace

from bagtag import names
from bagtag.compat.otel_spans import attributes_of
from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations.frameworks.agent_framework.messages import parts_of, plain, read_message
from bagtag.tracing import wrappers
from bagtag.tracing.operations import ModelCall, ToolExecution, adopted_by
from bagtag.tracing.records import (
    Message,
    Messages,
    ModelRequest,
    ModelResponse,
    ToolCall,
    ToolDefinition,
    ToolResult,
    Usage,
)
from bagtag.tracing.wrappers import Args, Kwargs, argument

OWN_METRICS = frozenset({names.MODEL_DURATION_METRIC, names.TOKEN_METRIC})

_watching = Guard("reading an Agent Framework reply")


def install(patches: Patches) -> None:
    patches.wrap("agent_framework:BaseChatClient.get_response", _get_response)
    patches.wrap("agent_framework:FunctionTool._invoke_function", _invoke_function)


def _unadopted_span(operation: str) -> trace.Span | None:
    """The current span, if the framework has just started it for `operation`. Its tracing may be off."""
    span = trace.get_current_span()
    scope = getattr(span, "instrumentation_scope", None)
    if scope is None or scope.name != "agent_framework" or adopted_by(span) is not None:
        return None
    return span if attributes_of(span).get(names.OPERATION) == operation else None


def _get_response(get_response: Any, client: Any, args: Args, kwargs: Kwargs) -> Any:
    call = wrappers.start(_adopt_model_call, client, args, kwargs)
    result = get_response(*args, **kwargs)
    if call is None:
        return result
    if not isinstance(result, ResponseStream):
        return _keep_result(call, result)
    with _watching:
        result.with_transform_hook(partial(_note_update, call))
        result.with_result_hook(partial(setattr, call, "detail"))
    return result


async def _keep_result(operation: ModelCall | ToolExecution, awaitable: Any) -> Any:
    """The operation ends with the framework's span, and reads the result then."""
    operation.detail = result = await awaitable
    return result


def _note_update(call: ModelCall, update: Any) -> None:
    if update.contents:
        call.first_chunk()


def _adopt_model_call(client: Any, args: Args, kwargs: Kwargs) -> ModelCall | None:
    span = _unadopted_span("chat")
    if span is None or not isinstance(client, ChatTelemetryLayer):
        return None
    options = kwargs.get("options") or {}
    history = list(argument(args, kwargs, 0, "messages"))  # The tool loop goes on adding to the list.
    request = ModelRequest(
        attributes_of(span).get(names.REQUEST_MODEL, "unknown"),
        provider=client.otel_provider_name,
        parameters=options,
        streaming=bool(kwargs.get("stream")),
        server_url=client.service_url(),
        messages=Messages(history, read_message, partial(_instructions, options)),
        tools=partial(_definitions, options),
    )
    call = ModelCall(request, span=span)
    call.own_metrics = OWN_METRICS
    call.read_result = lambda _: _read_reply(call)
    return call


def _instructions(options: Any) -> str | None:
    given = options.get("instructions")
    return "\n".join(given) if isinstance(given, list) else given


def _definitions(options: Any) -> Iterator[ToolDefinition]:
    for tool in options.get("tools") or ():
        if hasattr(tool, "parameters"):
            yield ToolDefinition(tool.name, tool.description, tool.parameters())


def _read_reply(call: ModelCall) -> ModelResponse:
    reply = call.detail
    if reply is None:
        return ModelResponse()
    used = reply.usage_details or {}

    def messages() -> Iterator[Message]:
        parts = [part for message in reply.messages for part in parts_of(message)]
        yield Message("assistant", parts, reply.finish_reason)

    return ModelResponse(
        model=reply.model,
        id=reply.response_id,
        finish_reasons=[reply.finish_reason],
        usage=Usage(
            input_tokens=used.get("input_token_count"),
            output_tokens=used.get("output_token_count"),
            cache_read_tokens=used.get("cache_read_input_token_count"),
            cache_write_tokens=used.get("cache_creation_input_token_count"),
            reasoning_tokens=used.get("reasoning_output_token_count"),
        ),
        messages=messages,
    )


def _invoke_function(invoke: Any, tool: Any, args: Args, kwargs: Kwargs) -> Any:
    execution = wrappers.start(_adopt_tool_call, tool, args, kwargs)
    running = invoke(*args, **kwargs)
    return running if execution is None else _keep_result(execution, running)


def _adopt_tool_call(tool: Any, args: Args, kwargs: Kwargs) -> ToolExecution | None:
    span = _unadopted_span("execute_tool")
    if span is None:
        return None
    given = argument(args, kwargs, 0, "call_kwargs")

    def arguments() -> object:
        # What is not in the schema is the framework's context, which holds the carrier and the session.
        declared = tool.parameters().get("properties", {})
        return {name: value for name, value in given.items() if name in declared}

    execution = ToolExecution(ToolCall(tool.name, arguments=arguments), span=span)
    execution.read_result = lambda _: ToolResult(lambda: plain(execution.detail))
    return execution
