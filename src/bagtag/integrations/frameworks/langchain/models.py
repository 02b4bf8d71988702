"""Model calls: one span for each request, by whichever method it is made."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from bagtag import names
from bagtag.compat.patching import Patches
from bagtag.context.scope import Snapshot
from bagtag.context.streams import aisolate, isolate
from bagtag.integrations.frameworks.langchain import calls
from bagtag.integrations.frameworks.langchain.other_tracers import callbacks_in, traced_elsewhere
from bagtag.integrations.frameworks.langchain.replies import Reply, encode_prompt
from bagtag.tracing import content, genai, hooks
from bagtag.tracing.hooks import Args, Kwargs, argument
from bagtag.tracing.runs import Run, current_run
from bagtag.tracing.steps import Attributes, Step, is_current

_CHAT = "langchain_core.language_models.chat_models"
_TEXT = "langchain_core.language_models.llms"


def install(patches: Patches) -> None:
    patches.after_import(_CHAT, partial(_install_chat, patches))
    patches.after_import(_TEXT, partial(_install_public, f"{_TEXT}:BaseLLM", "text_completion", patches))


def _install_public(cls: str, operation: str, patches: Patches) -> None:
    patches.trace(f"{cls}.generate", hooks.around_call, partial(_begin_generate, operation))
    patches.trace(f"{cls}.agenerate", hooks.around_acall, partial(_begin_generate, operation))
    patches.wrap(f"{cls}.stream", hooks.around_stream(partial(_begin_stream, operation, False)))
    patches.wrap(f"{cls}.astream", hooks.around_astream(partial(_begin_stream, operation, True)))


def _install_chat(patches: Patches) -> None:
    cls = f"{_CHAT}:BaseChatModel"
    _install_public(cls, "chat", patches)
    patches.trace(f"{cls}._generate_with_cache", hooks.around_call, _begin_request)
    patches.trace(f"{cls}._agenerate_with_cache", hooks.around_acall, _begin_request)
    # `stream_events(version="v3")` goes past all of the above.
    patches.wrap(f"{cls}.stream_events", _note_events)
    patches.wrap(f"{cls}._achat_model_stream_v3", _anote_request)
    patches.wrap(f"{cls}._iter_v2_events", partial(_trace_events, isolate, _to_the_end))
    patches.wrap(f"{cls}._aiter_v2_events", partial(_trace_events, aisolate, lambda events: events))


def _start(
    run: Run | None, operation: str, model: Any, params: Any, prompt: Any, *, streaming: bool = False
) -> tuple[Step, Reply]:
    name = params.get("ls_model_name") or type(model).__name__
    described = genai.model(str(name), params.get("ls_provider"), operation)
    if content.enabled() and prompt is not None:
        described[1][names.INPUT_MESSAGES] = encode_prompt(prompt)
    step, reply = calls.start(run, described, model, streaming=streaming), Reply()
    step.describe = reply.describe
    if streaming:
        step.on_chunk = reply.add_first
    return step, reply


def _params(model: Any, kwargs: Kwargs) -> Any:
    """The model's name and provider, as it reports them to LangSmith."""
    with suppress(Exception):  # It is the provider package's code, and is private.
        return model._get_ls_params(**({"model": kwargs["model"]} if "model" in kwargs else {}))
    return {}


def _begin_generate(operation: str, model: Any, args: Args, kwargs: Kwargs) -> Step | None:
    """A text model's request, or a chat model's when no run is around it."""
    run = current_run()
    if run is not None and (operation == "chat" or not run.recording or is_current(model)):
        return None
    prompts = argument(args, kwargs, 0, "messages" if operation == "chat" else "prompts")
    callbacks = argument(args, kwargs, 2, "callbacks")
    if isinstance(callbacks, list) and callbacks and operation != "chat" and len(callbacks) == len(prompts):
        each = callbacks[0]  # A text model takes callbacks for each prompt.
        callbacks = each if each is None or isinstance(each, list) or hasattr(each, "handlers") else callbacks
    if traced_elsewhere(callbacks, model.callbacks) or (operation == "chat" and len(prompts) != 1):
        return calls.only_a_run(run, model)
    prompt = prompts[0] if operation == "chat" else prompts
    step, reply = _start(run, operation, model, _params(model, kwargs), prompt)
    if isinstance(step, Run):
        step.detail = reply
    return step


def _begin_request(model: Any, args: Args, kwargs: Kwargs) -> Any:
    run = current_run()
    manager = argument(args, kwargs, 2, "run_manager")
    if run is None or not run.recording or manager is None:
        return None
    if is_current(model):
        step, reply = None, run.detail
        if type(reply) is not Reply:
            return None
    elif traced_elsewhere(manager):
        return None
    else:
        step, reply = _start(run, "chat", model, manager.metadata, argument(args, kwargs, 0, "messages"))
    may_stream = manager.handlers or "stream" in kwargs or model.__dict__.get("streaming")
    return _Request(step, reply, manager) if may_stream else step


class _Request:
    __slots__ = ("_manager", "_step")

    def __init__(self, step: Step | None, reply: Reply, manager: Any) -> None:
        self._step, self._manager = step, manager
        reply.time_first_token(manager)

    def end(self, error: BaseException | None = None, result: Any = None) -> None:
        Reply.forget(self._manager)
        if self._step is not None:
            self._step.end(error, result)


def _begin_stream(operation: str, is_async: bool, model: Any, args: Args, kwargs: Kwargs) -> Step | None:
    run = current_run()
    if run is not None and (not run.recording or is_current(model)):
        return None
    with suppress(Exception):
        if not model._should_stream(async_api=is_async, stream=True, tools=kwargs.get("tools")):
            return None  # It falls back on `invoke`, whose span ends with the reply.
    if traced_elsewhere(*callbacks_in(argument(args, kwargs, 1, "config")), model.callbacks):
        return calls.only_a_run(run, model, streaming=True)
    prompt = None
    if content.enabled():
        with suppress(Exception):  # The model refuses bad input itself.
            prompt = model._convert_input(argument(args, kwargs, 0, "input")).to_messages()
    return _start(run, operation, model, _params(model, kwargs), prompt, streaming=True)[0]


def _note_request(stream: Any, snapshot: Snapshot | None = None) -> Any:
    stream._bagtag = snapshot or Snapshot()
    return stream


def _note_events(wrapped: Any, model: Any, args: Args, kwargs: Kwargs) -> Any:
    """Hooks the public method: the private one gives a beta warning to any caller but LangChain."""
    stream = wrapped(*args, **kwargs)
    return _note_request(stream) if kwargs.get("version") == "v3" else stream


def _anote_request(wrapped: Any, model: Any, args: Args, kwargs: Kwargs) -> Any:
    async def noted(snapshot: Snapshot) -> Any:
        return _note_request(await wrapped(*args, **kwargs), snapshot)

    return noted(Snapshot())


def _trace_events(drive: Any, adapt: Any, wrapped: Any, model: Any, args: Args, kwargs: Kwargs) -> Any:
    snapshot = getattr(kwargs.get("stream"), "_bagtag", None)
    if snapshot is None:
        return wrapped(*args, **kwargs)
    return adapt(drive(hooks.TracedStream(_begin_events, wrapped, model, args, kwargs), snapshot))


def _to_the_end(events: Iterator[Any]) -> Iterator[Any]:
    """The reader stops at the last event, so the span must have ended by then."""
    for event in events:
        yield from [event, *events] if event["event"] == "message-finish" else (event,)


def _begin_events(model: Any, args: Args, kwargs: Kwargs) -> Step | None:
    run, manager, stream = current_run(), kwargs["run_manager"], kwargs["stream"]
    if run is not None and not run.recording:
        return None
    if traced_elsewhere(manager):
        return calls.only_a_run(run, model, streaming=True)
    step, reply = _start(run, "chat", model, manager.metadata, args[0], streaming=True)

    def describe(_: None) -> Attributes:
        return reply.describe_messages([stream.output_message] if stream.output_message else [], {})

    step.describe = describe
    return step
