"""Model calls: an agent's, those of `pydantic_ai.direct`, and each attempt of a `FallbackModel`."""

import copy
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter
from typing import Any

from pydantic_ai.models.instrumented import InstrumentedModel
from pydantic_ai.models.wrapper import WrapperModel

from bagtag.compat.patching import Patches
from bagtag.context.scope import Snapshot
from bagtag.integrations.frameworks.model_apis.fields import get
from bagtag.integrations.frameworks.pydantic_ai.messages import read_request, read_response
from bagtag.integrations.frameworks.pydantic_ai.runs import FRAMEWORK, is_instrumented
from bagtag.integrations.frameworks.pydantic_ai.streams import Isolated
from bagtag.tracing import wrappers
from bagtag.tracing.operations import ModelCall, Run, current_run, in_model_call
from bagtag.tracing.records import ModelRequest, ModelResponse, RunInfo
from bagtag.tracing.wrappers import Args, Kwargs, argument

_GRAPH = "pydantic_ai._agent_graph"
_FALLBACK = "pydantic_ai.models.fallback"


def install(patches: Patches) -> None:
    def hook_direct() -> None:
        # Its functions are often imported by name before set-up, so the model that they prepare is wrapped.
        patches.wrap("pydantic_ai.direct:_prepare_model", _trace_direct)

    def hook_fallbacks() -> None:
        for method in ("request", "request_stream"):
            patches.wrap(f"{_FALLBACK}:FallbackModel.{method}", _trace_attempts)

    wrappers.trace(patches, f"{_GRAPH}:model_request", partial(_begin_in_agent, False))
    patches.wrap(f"{_GRAPH}:model_request_stream", _trace_stream_in_agent)
    patches.after_import("pydantic_ai.direct", hook_direct)
    patches.after_import(_FALLBACK, hook_fallbacks)


def _start(
    model: Any, request: ModelRequest, streaming: bool, instrumented: bool = False
) -> ModelCall | Run | None:
    request.streaming = streaming
    own_run = None
    if current_run() is None:
        own_run = RunInfo(name=request.model, framework=FRAMEWORK, kind="workflow", streaming=streaming)
    instrumented = instrumented or _has_instrumentation(model)
    if model.system.startswith("fallback:") and not instrumented:  # Each model that it tries gets a span.
        return None if own_run is None else Run(own_run)
    call = ModelCall(request, own_run=own_run, traced_elsewhere=instrumented)
    if streaming:
        call.detail = _StreamedReply()
        call.read_result = call.detail.read
    else:
        call.read_result = read_response
    return call


def _has_instrumentation(model: Any) -> bool:
    while isinstance(model, WrapperModel) and not isinstance(model, InstrumentedModel):
        model = model.wrapped
    return isinstance(model, InstrumentedModel)


def _begin_in_agent(streaming: bool, _: None, args: Args, kwargs: Kwargs) -> ModelCall | Run | None:
    if (run := current_run()) is None:
        return None
    model, context = argument(args, kwargs, 0, "model"), kwargs["request_context"]
    request = read_request(model, context.messages, context.model_settings, context.model_request_parameters)
    return _start(model, request, streaming, is_instrumented(run))


def _begin_on_model(streaming: bool, model: Any, args: Args, kwargs: Kwargs) -> ModelCall | Run | None:
    history = argument(args, kwargs, 0, "messages")
    settings = argument(args, kwargs, 1, "model_settings")
    parameters = argument(args, kwargs, 2, "model_request_parameters")
    return _start(model, read_request(model, history, settings, parameters), streaming)


def _trace_stream_in_agent(wrapped: Any, _: None, args: Args, kwargs: Kwargs) -> Any:
    start = partial(wrappers.start, partial(_begin_in_agent, True), None, args, kwargs)
    return _traced_stream(start, wrapped(*args, **kwargs))


@asynccontextmanager
async def _traced_stream(start: Any, native: Any) -> AsyncIterator[Any]:
    """The call is current while the stream is opened. The block, and the reader, may be the application's."""
    call = start()
    if call is None:
        async with native as stream:
            yield stream
        return
    stream = None
    try:
        async with native as stream:
            if isinstance(call, ModelCall):
                call.leave()
                call.detail.stream = stream
            yield stream
    except BaseException as error:
        call.end(get(stream, "iteration_error") or error)
        raise
    # The reader is another task, and what is raised to it never comes through this block.
    left_early = None if getattr(stream, "_finished", True) else GeneratorExit()
    call.end(get(stream, "iteration_error") or left_early)


class _StreamedReply:
    """Reads a call's reply from its stream, once that is open."""

    def __init__(self) -> None:
        self.stream: Any = None
        self._started = perf_counter()

    def read(self, _: None) -> ModelResponse:
        if self.stream is None:
            return ModelResponse()
        response = read_response(self.stream.get())
        response.time_to_first_chunk = self.stream.time_to_first_chunk(self._started)
        return response


class _TracedModel(WrapperModel):
    async def request(self, *args: Any, **kwargs: Any) -> Any:
        return await _trace_request(self.wrapped.request, self.wrapped, args, kwargs)

    def request_stream(self, *args: Any, **kwargs: Any) -> Any:
        start = partial(wrappers.start, partial(_begin_on_model, True), self.wrapped, args, kwargs)
        return _traced_stream(start, self.wrapped.request_stream(*args, **kwargs))


_trace_request = wrappers.traced(partial(_begin_on_model, False), wrappers.coroutine)


class _DirectModel(_TracedModel):
    """Its stream may be opened later, on another thread, and still belongs to the request that made it."""

    def __init__(self, wrapped: Any) -> None:
        super().__init__(wrapped)
        self._made_in = Snapshot()

    def request_stream(self, *args: Any, **kwargs: Any) -> Any:
        return Isolated(super().request_stream(*args, **kwargs), self._made_in)


def _trace_direct(wrapped: Any, _: None, args: Args, kwargs: Kwargs) -> Any:
    return _DirectModel(wrapped(*args, **kwargs))


def _trace_attempts(wrapped: Any, fallback: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run the method on a copy whose models are traced. The application's own is never changed."""
    if current_run() is None or in_model_call():
        return wrapped(*args, **kwargs)
    traced = copy.copy(fallback)
    traced.models = [_TracedModel(model) for model in fallback.models]
    return wrapped.__func__(traced, *args, **kwargs)
