"""Each attempt to call a model is one span, whatever class the model is of.

The SDK's retry loop is given a closure that makes one attempt, and the request is read from that.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.openai import responses
from bagtag.tracing import wrappers
from bagtag.tracing.operations import ModelCall
from bagtag.tracing.records import Message, ModelRequest, ModelResponse, ToolDefinition, Usage
from bagtag.tracing.wrappers import Args, Kwargs

_LOOP = "agents.run_internal.run_loop"
_READ_FROM_CLOSURE = ("model", "model_settings", "filtered", "all_tools", "handoffs")
_LAST_EVENTS = frozenset({"response.completed", "response.incomplete", "response.failed"})


def install(patches: Patches) -> None:
    patches.wrap(f"{_LOOP}:get_response_with_retry", _get_response)
    patches.wrap(f"{_LOOP}:stream_response_with_retry", _stream_response)
    for caller in ("get_new_response", "run_single_turn_streamed"):
        if found := patches.find(f"{_LOOP}:{caller}"):
            shared = found[2].__code__.co_cellvars
            patches.missing += [
                f"{_LOOP}:{caller}.{name}" for name in _READ_FROM_CLOSURE if name not in shared
            ]


def _get_response(retry: Any, _: object, args: Args, kwargs: Kwargs) -> Any:
    if attempt := kwargs.get("get_response"):
        kwargs["get_response"] = lambda: _traced_attempt(attempt, attempt, (), {})
    return retry(*args, **kwargs)


def _stream_response(retry: Any, _: object, args: Args, kwargs: Kwargs) -> Any:
    if attempt := kwargs.get("get_stream"):
        kwargs["get_stream"] = lambda: _traced_stream(attempt, attempt, (), {})
    return retry(*args, **kwargs)


def _begin(attempt: Any, args: Args, kwargs: Kwargs, *, streaming: bool = False) -> ModelCall:
    call = ModelCall(_request(attempt, streaming))
    if streaming:
        call.on_chunk = partial(_read_event, call)
        call.read_result = lambda _: responses.read_response(call.detail)
    else:
        call.read_result = _read_response
    return call


_traced_attempt = wrappers.traced(_begin, wrappers.coroutine)
_traced_stream = wrappers.traced(partial(_begin, streaming=True), wrappers.stream_object())


def _request(attempt: Any, streaming: bool) -> ModelRequest:
    cells = dict(zip(attempt.__code__.co_freevars, attempt.__closure__ or (), strict=True))
    model, settings, given, tools, handoffs = [
        cells[name].cell_contents if name in cells else None for name in _READ_FROM_CLOSURE
    ]
    name = getattr(model, "model", None)
    request = ModelRequest(name if isinstance(name, str) else type(model).__name__, streaming=streaming)
    if (client := getattr(model, "_client", None)) is not None:
        request.provider = "azure" if "Azure" in type(client).__name__ else "openai"
    elif "/" in request.model:  # As LiteLLM and any-llm name a model.
        request.provider, request.model = request.model.split("/", 1)
        request.server_url = getattr(model, "base_url", None)
    if settings is not None:
        request.parameters = vars(settings) | settings.extra_args if settings.extra_args else vars(settings)
    if given is not None:
        request.messages = responses.read_input(given.input, given.instructions)
    request.tools = partial(_definitions, tools or (), handoffs or ())
    return request


def _definitions(tools: Any, handoffs: Any) -> Iterator[ToolDefinition]:
    for tool in tools:
        yield ToolDefinition(
            tool.name, getattr(tool, "description", None), getattr(tool, "params_json_schema", None)
        )
    for handoff in handoffs:
        yield ToolDefinition(handoff.tool_name, handoff.tool_description, handoff.input_json_schema)


def _read_response(reply: Any) -> ModelResponse:
    """The SDK's own reply has no model and no finish reason. OpenAI's client adds those, if it was used."""
    if reply is None:
        return ModelResponse()

    def messages() -> Iterator[Message]:
        said = [message for item in reply.output for message in responses.read_item(item)]
        yield Message("assistant", [part for message in said for part in message.parts])

    used = reply.usage
    usage = Usage(
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        cache_read_tokens=used.input_tokens_details.cached_tokens,
        cache_write_tokens=getattr(used.input_tokens_details, "cache_write_tokens", None),
        reasoning_tokens=used.output_tokens_details.reasoning_tokens,
    )
    return ModelResponse(id=reply.response_id, usage=usage, messages=messages)


def _read_event(call: ModelCall, event: object) -> None:
    kind = getattr(event, "type", "")
    if kind in _LAST_EVENTS:
        call.detail = getattr(event, "response", None)
    elif kind.endswith(".delta"):
        call.first_chunk()
