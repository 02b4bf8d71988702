"""Model calls with no agent, through `pydantic_ai.direct`. Each is a step of a run, or a run of its own.

Its functions are often imported by name before set-up, so it is the model they prepare that is wrapped.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter
from typing import Any

from pydantic_ai.models.instrumented import InstrumentedModel
from pydantic_ai.models.wrapper import WrapperModel

from bagtag.compat.patching import Patches
from bagtag.context.scope import Snapshot
from bagtag.context.values import usable_id
from bagtag.integrations.frameworks.pydantic_ai.runs import FRAMEWORK
from bagtag.integrations.frameworks.pydantic_ai.steps import describe_request, describe_response
from bagtag.integrations.frameworks.pydantic_ai.streams import Isolated
from bagtag.tracing import errors, genai, hooks
from bagtag.tracing.hooks import Args, Kwargs
from bagtag.tracing.runs import Run, current_run
from bagtag.tracing.steps import Step


def install(patches: Patches) -> None:
    patches.wrap("pydantic_ai.direct:_prepare_model", lambda wrapped, _, a, k: _Traced(wrapped(*a, **k)))


def _begin(streaming: bool, model: Any, args: Args, kwargs: Kwargs) -> Step | None:
    run = current_run()
    known = {"agent_id": usable_id(model.model_name), "framework": FRAMEWORK}
    if isinstance(model, InstrumentedModel):
        return None if run else Run(*genai.workflow(model.model_name), known=known, streaming=streaming)
    described = describe_request(model, args[0])
    step = Step(*described) if run else Run(*described, known=known, streaming=streaming)
    step.describe = describe_response
    return step


_request = hooks.around_acall(lambda model, *a, **k: model.request(*a, **k), partial(_begin, False))


@asynccontextmanager
async def _request_stream(model: Any, args: Args, kwargs: Kwargs) -> AsyncIterator[Any]:
    step, started = hooks.start(partial(_begin, True), model, args, kwargs), perf_counter()
    try:
        async with model.request_stream(*args, **kwargs) as stream:
            if step and step.describe:
                step.describe = lambda _: describe_response(stream.get(), stream.time_to_first_chunk(started))
            yield stream
    except BaseException as error:
        if step:
            step.end(error)
        raise
    if isinstance(step, Run) and not getattr(stream, "_finished", True):
        step.outcome = errors.CANCELLED
    if step:
        step.end()


class _Traced(WrapperModel):
    def __init__(self, wrapped: Any) -> None:
        super().__init__(wrapped)
        self._made_in = Snapshot()

    async def request(self, *args: Any, **kwargs: Any) -> Any:
        return await _request(self.wrapped, *args, **kwargs)

    def request_stream(self, *args: Any, **kwargs: Any) -> Any:
        return Isolated(_request_stream(self.wrapped, args, kwargs), self._made_in)
