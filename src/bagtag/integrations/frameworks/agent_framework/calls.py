"""Adopts the framework's model and tool spans, so that they follow bagtag's settings for content.

Where it makes none, because its instrumentation is off or a client lacks that layer, bagtag makes them.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from agent_framework import ChatResponse, ResponseStream, observability
from opentelemetry import trace

from bagtag import names
from bagtag.compat.otel_spans import attributes_of
from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations.frameworks.agent_framework import streams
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

_OWN_METRICS = frozenset({names.MODEL_DURATION_METRIC, names.TOKEN_METRIC})

_watching = Guard("reading an Agent Framework reply")


def install(patches: Patches) -> None:
    if patches.require("agent_framework.observability:OBSERVABILITY_SETTINGS.ENABLED"):
        patches.wrap("agent_framework:BaseChatClient.get_response", _get_response)
    patches.wrap("agent_framework:FunctionTool._invoke_function", _invoke_function)


def _get_response(get_response: Any, client: Any, args: Args, kwargs: Kwargs) -> Any:
    if not (
        observability.OBSERVABILITY_SETTINGS.ENABLED and isinstance(client, observability.ChatTelemetryLayer)
    ):
        if kwargs.get("stream"):
            return streams.traced(_begin_model_call, get_response, client, args, kwargs)
        return wrappers.coroutine(_begin_model_call, get_response, client, args, kwargs)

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


def _native_span(operation: str) -> trace.Span | None:
    """The current span, if it is recording and the framework has just started it for `operation`."""
    span = trace.get_current_span()
    scope = getattr(span, "instrumentation_scope", None)
    if scope is None or scope.name != "agent_framework" or adopted_by(span) is not None:
        return None
    return span if attributes_of(span).get(names.OPERATION) == operation else None


async def _keep_result(call: ModelCall | ToolExecution, awaitable: Any) -> Any:
    """The call ends with the framework's span, and reads the result then."""
    call.detail = result = await awaitable
    return result


def _note_update(call: ModelCall, update: Any) -> None:
    if getattr(update, "contents", None):
        call.first_chunk()


def _adopt_model_call(client: Any, args: Args, kwargs: Kwargs) -> ModelCall | None:
    span = _native_span("chat")
    if span is None:
        return None
    call = ModelCall(_request(client, args, kwargs), span=span)
    call.own_metrics = _OWN_METRICS
    call.read_result = lambda _: _read_reply(call.detail)
    return call


def _begin_model_call(client: Any, args: Args, kwargs: Kwargs) -> ModelCall:
    call = ModelCall(_request(client, args, kwargs))
    call.read_result, call.on_chunk = _read_reply, partial(_note_update, call)
    return call


def _request(client: Any, args: Args, kwargs: Kwargs) -> ModelRequest:
    options = kwargs.get("options") or {}
    history = list(argument(args, kwargs, 0, "messages"))  # The tool loop goes on adding to the list.
    url = client.service_url()
    return ModelRequest(
        options.get("model") or getattr(client, "model", None) or "unknown",
        provider=getattr(client, "otel_provider_name", None) or getattr(client, "OTEL_PROVIDER_NAME", None),
        parameters=options,
        streaming=bool(kwargs.get("stream")),
        server_url=url if "://" in str(url) else None,
        messages=Messages(history, read_message, partial(_instructions, options)),
        tools=partial(_definitions, options),
    )


def _instructions(options: Any) -> str | None:
    given = options.get("instructions")
    return "\n".join(given) if isinstance(given, list) else given


def _definitions(options: Any) -> Iterator[ToolDefinition]:
    for tool in options.get("tools") or ():
        if hasattr(tool, "parameters"):
            yield ToolDefinition(tool.name, tool.description, tool.parameters())


def _read_reply(reply: Any) -> ModelResponse:
    if not isinstance(reply, ChatResponse):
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
    if _native_span("execute_tool") is None:
        return wrappers.coroutine(_begin_tool_call, invoke, tool, args, kwargs)
    execution = wrappers.start(_begin_tool_call, tool, args, kwargs)
    running = invoke(*args, **kwargs)
    return running if execution is None else _keep_result(execution, running)


def _begin_tool_call(tool: Any, args: Args, kwargs: Kwargs) -> ToolExecution:
    given = argument(args, kwargs, 0, "call_kwargs")

    def arguments() -> object:
        # What is not in the schema is the framework's context, which holds the carrier and the session.
        declared = tool.parameters().get("properties", {})
        return {name: value for name, value in given.items() if name in declared}

    execution = ToolExecution(ToolCall(tool.name, arguments=arguments), span=_native_span("execute_tool"))
    execution.read_result = lambda result: ToolResult(
        partial(plain, execution.detail if execution.adopted else result)
    )
    return execution
