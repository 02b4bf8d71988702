"""Adopts Strands' model and tool spans. They lack the provider, and hold content in a shape of their own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from strands import Agent

from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations.frameworks.strands.messages import read_message, tool_output
from bagtag.tracing.operations import ModelCall, ToolExecution, adopted_by, current_run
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

_TRACER = "strands.telemetry.tracer:Tracer"

_adopting = Guard("adopting a span of Strands")


def install(patches: Patches) -> None:
    patches.wrap(f"{_TRACER}.start_model_invoke_span", _start_model_span)
    patches.wrap(f"{_TRACER}.end_model_invoke_span", _end_model_span)
    patches.wrap(f"{_TRACER}.start_tool_call_span", _start_tool_span)
    patches.wrap(f"{_TRACER}.end_tool_call_span", _end_tool_span)
    patches.wrap(f"{_TRACER}.end_span_with_error", _end_failed_span)


def _start_model_span(start: Any, tracer: object, args: Args, kwargs: Kwargs) -> Any:
    span = start(*args, **kwargs)
    with _adopting:
        history = list(argument(args, kwargs, 0, "messages"))  # The agent goes on adding to the list.
        request = ModelRequest(
            kwargs.get("model_id") or "unknown",
            streaming=True,
            messages=Messages(history, read_message, lambda: kwargs.get("system_prompt")),
        )
        agent = getattr(getattr(current_run(), "detail", None), "target", None)
        if isinstance(agent, Agent):
            _add_settings(request, agent)
        call = ModelCall(request, span=span)
        call.read_result = lambda _: call.detail or ModelResponse()
        if not kwargs.get("model_id"):
            span.update_name("chat")  # With no model to add to it, the span keeps Strands' name.
    return span


def _add_settings(request: ModelRequest, agent: Agent) -> None:
    config = getattr(agent.model, "config", None)
    # A router, a middleware or the memory may call another model than the agent's.
    if not isinstance(config, dict) or config.get("model_id") != request.model:
        return
    request.parameters = config | (config.get("params") or {})
    request.tools = partial(_definitions, agent)
    for base in type(agent.model).__mro__:
        package, _, module = base.__module__.rpartition(".")
        if package == "strands.models" and module != "model":
            request.provider = module.removesuffix("_responses")
            break


def _definitions(agent: Agent) -> Iterator[ToolDefinition]:
    for tool in agent.tool_registry.registry.values():
        spec = tool.tool_spec
        yield ToolDefinition(spec["name"], spec["description"], spec["inputSchema"].get("json"))


def _end_model_span(end: Any, tracer: object, args: Args, kwargs: Kwargs) -> Any:
    with _adopting:
        span, message, used, timing, reason = [
            argument(args, kwargs, position, name)
            for position, name in enumerate(("span", "message", "usage", "metrics", "stop_reason"))
        ]

        def messages() -> Iterator[Message]:
            for said in read_message(message):
                yield Message(said.role, said.parts, reason)

        if (call := adopted_by(span)) is not None:
            waited = timing.get("timeToFirstByteMs")
            call.detail = ModelResponse(
                finish_reasons=[reason],
                usage=_usage(used),
                time_to_first_chunk=waited / 1000 if waited else None,
                messages=messages,
            )
            _end_if_unsampled(span)
    return end(*args, **kwargs)


def _usage(used: Any) -> Usage:
    read, written = used.get("cacheReadInputTokens"), used.get("cacheWriteInputTokens")
    usage = Usage(used["inputTokens"], used["outputTokens"], read, written)
    # Bedrock and Anthropic count the cache beside the input, and OpenAI within it. The total shows which.
    if used["inputTokens"] + used["outputTokens"] != used["totalTokens"]:
        usage.input_tokens = used["inputTokens"] + (read or 0) + (written or 0)
    return usage


def _start_tool_span(start: Any, tracer: object, args: Args, kwargs: Kwargs) -> Any:
    span = start(*args, **kwargs)
    with _adopting:
        asked = argument(args, kwargs, 0, "tool")
        call = ToolCall(asked["name"], asked["toolUseId"], lambda: asked["input"])
        execution = ToolExecution(call, span=span)
        execution.read_result = lambda _: execution.detail or ToolResult()
    return span


def _end_tool_span(end: Any, tracer: object, args: Args, kwargs: Kwargs) -> Any:
    with _adopting:
        span, error = argument(args, kwargs, 0, "span"), argument(args, kwargs, 2, "error")
        execution = adopted_by(span)
        result = argument(args, kwargs, 1, "tool_result")
        if execution is not None and result is not None:
            execution.detail = ToolResult(partial(tool_output, result))
            if result.get("status") == "error" and error is None:
                execution.detail.error = "tool_error"
        _end_if_unsampled(span, error)
    return end(*args, **kwargs)


def _end_failed_span(end: Any, tracer: object, args: Args, kwargs: Kwargs) -> Any:
    with _adopting:
        _end_if_unsampled(argument(args, kwargs, 0, "span"), argument(args, kwargs, 2, "exception"))
    return end(*args, **kwargs)


def _end_if_unsampled(span: Any, error: BaseException | None = None) -> None:
    """Strands never ends a span that records nothing, and its call must still be measured."""
    if (operation := adopted_by(span)) is not None and not span.is_recording():
        operation.end(error)
