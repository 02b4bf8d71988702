"""Model calls: one span for each request, by whichever method it is made."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from langchain_core.outputs import ChatGeneration, ChatResult

from bagtag.compat.patching import Patches
from bagtag.context.scope import Snapshot
from bagtag.guard import Guard
from bagtag.integrations.frameworks.langchain.config import (
    Config,
    common_to,
    enclosing_config,
    own_run,
    run_name,
)
from bagtag.integrations.frameworks.langchain.messages import read_message
from bagtag.integrations.frameworks.langchain.other_tracers import callbacks_in, traced_elsewhere
from bagtag.integrations.frameworks.langchain.replies import Reply, TextReply
from bagtag.integrations.frameworks.langchain.requests import Operation, names_of, read_request
from bagtag.integrations.frameworks.model_apis.fields import get
from bagtag.tracing import wrappers
from bagtag.tracing.operations import ModelCall, Run, current_model_call, current_run, is_current
from bagtag.tracing.records import Messages, ModelRequest
from bagtag.tracing.wrappers import Args, Kwargs, Wrapper, argument

_CHAT = "langchain_core.language_models.chat_models"
_TEXT = "langchain_core.language_models.llms"
_GEMINI = "langchain_google_genai.chat_models"
_guard = Guard("following a text model")


def install(patches: Patches) -> None:
    patches.after_import(_CHAT, partial(_install_chat, patches))
    patches.after_import(_TEXT, partial(_install_text, patches))
    patches.after_import(_GEMINI, partial(patches.wrap, f"{_GEMINI}:_response_to_result", _note_gemini_id))


def _install_chat(patches: Patches) -> None:
    cls = f"{_CHAT}:BaseChatModel"
    for prefix in ("", "a"):
        wrappers.trace(patches, f"{cls}.{prefix}generate", _begin_chat)
        wrappers.trace(patches, f"{cls}._{prefix}generate_with_cache", _begin_chat_request)
        wrappers.trace(patches, f"{cls}.{prefix}stream", partial(_begin_stream, "chat", prefix == "a"))
    # `stream_events(version="v3")` goes past all of the above.
    patches.wrap(f"{cls}.stream_events", _note_events)
    patches.wrap(f"{cls}._achat_model_stream_v3", _anote_events)
    events = wrappers.traced(_begin_events, wrappers.generator)
    patches.wrap(f"{cls}._iter_v2_events", partial(_trace_events, events))
    aevents = wrappers.traced(_begin_events, wrappers.async_generator)
    patches.wrap(f"{cls}._aiter_v2_events", partial(_trace_events, aevents))


def _install_text(patches: Patches) -> None:
    cls = f"{_TEXT}:BaseLLM"
    for prefix in ("", "a"):
        wrappers.trace(patches, f"{cls}.{prefix}generate", _begin_text)
        begin = partial(_begin_stream, "text_completion", prefix == "a")
        wrappers.trace(patches, f"{cls}.{prefix}stream", begin)
    for manager in ("CallbackManager", "AsyncCallbackManager"):
        wrappers.trace(
            patches, f"langchain_core.callbacks.manager:{manager}.on_llm_start", _begin_text_callbacks
        )


def _start(
    run: Run | None, model: Any, request: ModelRequest, config: Config | None, elsewhere: bool
) -> ModelCall:
    if config is not None:
        request.span_name = run_name(config)
    call = ModelCall(
        request,
        subject=model,
        own_run=None if run else own_run(request.model, config, streaming=request.streaming),
        traced_elsewhere=elsewhere,
    )
    call.detail = reply = Reply(call) if request.operation == "chat" else TextReply(call)
    call.read_result = reply.read
    return call


def _metadata(model: Any, config: Config | None, kwargs: Kwargs) -> Mapping[str, Any]:
    return {**(get(config, "metadata") or {}), **names_of(model, kwargs)}


def _begin_chat(model: Any, args: Args, kwargs: Kwargs) -> ModelCall | Run | None:
    """`generate` takes several conversations, so it starts a span only if it has something to add."""
    run = current_run()
    if (run is not None and not kwargs.get("run_name")) or is_current(model):
        return None
    conversations = argument(args, kwargs, 0, "messages")
    if len(conversations) != 1:
        info = own_run(model.get_name(), kwargs)
        return None if info is None else Run(info)
    settings = {**kwargs, "stop": argument(args, kwargs, 1, "stop")}
    prompt = Messages(conversations[0], read_message)
    request = read_request(run, model, "chat", _metadata(model, kwargs, kwargs), settings, prompt)
    elsewhere = traced_elsewhere(argument(args, kwargs, 2, "callbacks"), model.callbacks)
    return _start(run, model, request, kwargs, elsewhere)


def _begin_chat_request(model: Any, args: Args, kwargs: Kwargs) -> ModelCall | None:
    run, manager = current_run(), kwargs.get("run_manager")
    if run is None or manager is None:
        return None
    if is_current(model):
        if isinstance(reply := get(current_model_call(), "detail"), Reply):
            reply.listen_to(manager)
        return None
    prompt = Messages(argument(args, kwargs, 0, "messages"), read_message)
    request = read_request(run, model, "chat", manager.metadata, kwargs, prompt)
    call = _start(run, model, request, None, traced_elsewhere(manager))
    if call.is_observed and _may_stream(model, manager, kwargs):
        call.detail.listen_to(manager)
    return call


def _may_stream(model: Any, manager: Any, kwargs: Kwargs) -> bool:
    """`invoke` streams for a callback that wants chunks, or when it is told to. Ollama's always does."""
    told_to = "stream" in kwargs or model.__dict__.get("streaming")
    return bool(manager.handlers or told_to or "Ollama" in type(model).__name__)


def _begin_text(model: Any, args: Args, kwargs: Kwargs) -> ModelCall | None:
    if is_current(model):
        return None
    run, prompts = current_run(), argument(args, kwargs, 0, "prompts")
    if not isinstance(prompts, list):
        return None  # The model refuses it.
    callbacks, config = argument(args, kwargs, 2, "callbacks"), kwargs
    # A text model takes either one config for all its prompts, or a list of each of its parts.
    if isinstance(callbacks, list) and callbacks and not hasattr(callbacks[0], "ignore_llm"):
        callbacks = callbacks[0]
    if isinstance(kwargs.get("metadata"), list):
        parts = {name: kwargs.get(name) or [None] * len(prompts) for name in ("run_name", "tags", "metadata")}
        configs = [dict(zip(parts, each, strict=True)) for each in zip(*parts.values(), strict=False)]
        config = {**kwargs, **common_to(configs)}
    settings = {**kwargs, "stop": argument(args, kwargs, 1, "stop")}
    metadata = _metadata(model, config, kwargs)
    request = read_request(run, model, "text_completion", metadata, settings, Messages(prompts, read_message))
    return _start(run, model, request, config, traced_elsewhere(callbacks, model.callbacks))


class _NewManagers:
    """Hands the run managers that `on_llm_start` makes to the text model's call."""

    def __init__(self, reply: TextReply) -> None:
        self._reply = reply

    def end(self, error: BaseException | None = None, result: Any = None) -> None:
        with _guard:
            for manager in result or ():
                self._reply.listen_to(manager)


def _begin_text_callbacks(manager: Any, args: Args, kwargs: Kwargs) -> _NewManagers | None:
    reply = get(current_model_call(), "detail")
    return _NewManagers(reply) if isinstance(reply, TextReply) else None


def _begin_stream(
    operation: Operation, is_async: bool, model: Any, args: Args, kwargs: Kwargs
) -> ModelCall | None:
    if is_current(model):
        return None
    with suppress(Exception):
        if not model._should_stream(async_api=is_async, stream=True, tools=kwargs.get("tools")):
            return None  # It falls back on `invoke`, whose span ends with the reply.
    given, config = argument(args, kwargs, 0, "input"), argument(args, kwargs, 1, "config")

    def as_messages() -> list[Any]:
        try:
            prompt = model._convert_input(given)
        except Exception:  # The model refuses bad input itself.
            return []
        return list(prompt.to_messages()) if operation == "chat" else [prompt.to_string()]

    run = current_run()
    metadata = {**(get(enclosing_config(), "metadata") or {}), **_metadata(model, config, kwargs)}
    request = read_request(run, model, operation, metadata, kwargs, Messages(as_messages, read_message))
    request.streaming = True
    call = _start(run, model, request, config, traced_elsewhere(*callbacks_in(config), model.callbacks))
    call.on_chunk = call.detail.add
    return call


def _note_gemini_id(wrapped: Any, _: None, args: Args, kwargs: Kwargs) -> Any:
    reply = get(current_model_call(), "detail")
    if isinstance(reply, Reply) and (
        response_id := get(argument(args, kwargs, 0, "response"), "response_id")
    ):
        reply.dropped["id"] = response_id
    return wrapped(*args, **kwargs)


def _note_events(wrapped: Any, model: Any, args: Args, kwargs: Kwargs) -> Any:
    """Hooks the public method: the private one gives a beta warning to any caller but LangChain."""
    stream = wrapped(*args, **kwargs)
    if kwargs.get("version") == "v3":
        stream._bagtag = Snapshot(), argument(args, kwargs, 1, "config")
    return stream


def _anote_events(wrapped: Any, model: Any, args: Args, kwargs: Kwargs) -> Any:
    async def noted(made_in: Snapshot) -> Any:
        stream = await wrapped(*args, **kwargs)
        stream._bagtag = made_in, argument(args, kwargs, 1, "config")
        return stream

    return noted(Snapshot())


def _trace_events(traced: Wrapper, wrapped: Any, model: Any, args: Args, kwargs: Kwargs) -> Any:
    noted = getattr(kwargs.get("stream"), "_bagtag", None)
    if noted is None:
        return wrapped(*args, **kwargs)  # It is within `invoke`, which has the span.
    with noted[0].scope():
        events = traced(wrapped, model, args, kwargs)
    return _to_the_end(events) if isinstance(events, Iterator) else events


def _to_the_end(events: Iterator[Any]) -> Iterator[Any]:
    """The reader stops at the last event, so the span must have ended by then."""
    for event in events:
        if event["event"] == "message-finish":
            yield from [event, *events]
        else:
            yield event


def _begin_events(model: Any, args: Args, kwargs: Kwargs) -> ModelCall:
    run, manager, stream = current_run(), kwargs["run_manager"], kwargs["stream"]
    request = read_request(run, model, "chat", manager.metadata, kwargs, Messages(args[0], read_message))
    request.streaming = True
    call = _start(run, model, request, stream._bagtag[1], traced_elsewhere(manager))
    reply: Reply = call.detail
    reply.listen_to(manager)
    call.read_result = lambda _: reply.read(_as_result(stream.output_message))
    return call


def _as_result(message: Any) -> ChatResult | None:
    return None if message is None else ChatResult(generations=[ChatGeneration(message=message)])
