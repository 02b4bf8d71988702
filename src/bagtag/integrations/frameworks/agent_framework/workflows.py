"""A workflow's run. Its pause is kept in the checkpoint and on the workflow, which stay on the server."""

from contextlib import suppress
from functools import partial
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.context import carriers
from bagtag.context.model import RequestContext
from bagtag.guard import Guard
from bagtag.integrations.frameworks.agent_framework.messages import plain
from bagtag.tracing import pauses, wrappers
from bagtag.tracing.operations import Run, current_run
from bagtag.tracing.pauses import Pause
from bagtag.tracing.records import RunInfo
from bagtag.tracing.wrappers import Args, Kwargs, argument

CARRIER = "function_invocation_kwargs"

_MARK = "bagtag.current()"
"""Stands for the context in a workflow's carrier, until one of its agents is given that.

The carrier is saved in every checkpoint, and one that holds a `RequestContext` would be refused on loading.
"""
_PAUSE = "_bagtag_pause"
"""The attribute of a workflow that holds its pause, for a resume with no checkpoint."""

_reading = Guard("reading an Agent Framework workflow")


def install(patches: Patches) -> None:
    # `run` makes one stream of this generator, and reads it itself unless the caller asked to.
    wrappers.trace(patches, "agent_framework:Workflow._run_core", _begin)
    wrappers.trace(patches, "agent_framework:FunctionalWorkflow._run_core", _begin)
    patches.wrap("agent_framework:InProcRunnerContext.build_checkpoint", _build_checkpoint_async)
    patches.wrap("agent_framework:FunctionalWorkflow._build_checkpoint", _build_checkpoint)


def unmark(carrier: Any) -> Any:
    if isinstance(carrier, dict) and isinstance(value := carrier.get(carriers.FIELD), str) and value == _MARK:
        return carrier | {carriers.FIELD: RequestContext()}
    return carrier


async def _begin(workflow: Any, args: Args, kwargs: Kwargs) -> Run:
    message, responses = argument(args, kwargs, 0, "message"), kwargs.get("responses")
    is_named = workflow.name and workflow.name != getattr(workflow, "_generated_name", None)
    info = RunInfo(
        name=workflow.name if is_named else "workflow",
        framework="agent_framework",
        kind="workflow",
        streaming=bool(kwargs.get("streaming")),
        input=lambda: plain(message),
    )
    if kwargs.get("checkpoint_id") is not None:
        info.resuming, info.pause = True, await _pause_in_checkpoint(workflow, kwargs)
    elif responses:
        info.resuming, info.pause = True, pauses.load(getattr(workflow, _PAUSE, None), identity=True)
    if responses:
        info.answer = lambda: plain(list(responses.values()))

    carrier, info.given = carriers.prepare(kwargs.get(CARRIER))
    if isinstance(carrier, dict):
        kwargs[CARRIER] = {**carrier, carriers.FIELD: _MARK}

    run = Run(info)
    run.on_chunk = _Events(workflow, run).read
    return run


async def _pause_in_checkpoint(workflow: Any, kwargs: Kwargs) -> Pause | None:
    storage = kwargs.get("checkpoint_storage") or getattr(workflow, "_checkpoint_storage", None)
    # The workflow is about to load it too, and will raise the same error to its caller.
    with suppress(Exception):
        load = workflow._runner.context.load_checkpoint if storage is None else storage.load
        return pauses.load((await load(kwargs["checkpoint_id"])).metadata, identity=True)
    return None


class _Events:
    """Follows the events of one run."""

    def __init__(self, workflow: object, run: Run) -> None:
        self._workflow, self._run = workflow, run
        self._questions: list[object] = []
        self._outputs: list[object] = []

    def read(self, event: Any) -> None:
        with _reading:
            if event.type == "output":
                self._outputs.append(event.data)
                self._run.output = partial(_output, self._outputs)
            elif event.type == "request_info":
                self._questions.append(event.data)
                self._pause()
            elif event.type == "status" and event.state == "IDLE_WITH_PENDING_REQUESTS":
                self._pause()  # An earlier question may still be open.
            elif event.type == "status" and event.state == "IDLE":
                vars(self._workflow).pop(_PAUSE, None)
                self._run.mark_finished()

    def _pause(self) -> None:
        self._run.mark_paused(partial(plain, self._questions))
        setattr(self._workflow, _PAUSE, _saved(self._run))


def _output(outputs: list[Any]) -> object:
    if all(type(output).__name__ == "AgentResponseUpdate" for output in outputs):
        return "".join(update.text for update in outputs)
    return plain(outputs[0] if len(outputs) == 1 else outputs)


def _saved(run: Run) -> dict[str, str]:
    return {pauses.KEY: pauses.dump(run.context, run.span.get_span_context(), identity=True)}


def _build_checkpoint(build: Any, owner: object, args: Args, kwargs: Kwargs) -> Any:
    return _with_pause(build(*args, **kwargs))


async def _build_checkpoint_async(build: Any, owner: object, args: Args, kwargs: Kwargs) -> Any:
    return _with_pause(await build(*args, **kwargs))


def _with_pause(checkpoint: Any) -> Any:
    with _reading:
        if checkpoint.pending_request_info_events and (run := current_run()) is not None:
            checkpoint.metadata = checkpoint.metadata | _saved(run)
    return checkpoint
