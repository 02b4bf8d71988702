"""Tool calls, output functions, and the calls that are turned down before any tool runs."""

from functools import partial
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations.frameworks.model_apis.fields import get
from bagtag.integrations.frameworks.pydantic_ai import conversation
from bagtag.integrations.frameworks.pydantic_ai.messages import tool_result
from bagtag.integrations.frameworks.pydantic_ai.runs import is_instrumented
from bagtag.tracing import wrappers
from bagtag.tracing.operations import Run, ToolExecution, current_run
from bagtag.tracing.records import ToolCall, ToolResult
from bagtag.tracing.wrappers import Args, Kwargs, argument

_MANAGER = "pydantic_ai.tool_manager:ToolManager"
_guard = Guard("recording a refused tool call")


def install(patches: Patches) -> None:
    wrappers.trace(patches, f"{_MANAGER}.execute_tool_call", _begin_tool)
    patches.wrap(f"{_MANAGER}._make_validation_failure", _note_refusal)
    wrappers.trace(patches, "pydantic_ai._output:execute_output_function", _begin_output_function)
    wrappers.trace(patches, "pydantic_ai._output:OutputValidator.validate", _begin_validation)
    wrappers.trace(patches, f"{_MANAGER}.resolve_deferred_tool_calls", _begin_deciding)


def _start(call: ToolCall) -> ToolExecution | None:
    if (run := current_run()) is None:
        return None
    execution = ToolExecution(call, traced_elsewhere=is_instrumented(run))
    execution.read_result = _read_result
    return execution


def _read_result(result: object) -> ToolResult:
    return ToolResult(partial(tool_result, result))


def _read_call(part: Any) -> ToolCall:
    return ToolCall(part.tool_name, part.tool_call_id, lambda: part.args or {})


def _begin_tool(manager: Any, args: Args, kwargs: Kwargs) -> ToolExecution | None:
    return _start(_read_call(argument(args, kwargs, 0, "validated").call))


def _note_refusal(wrapped: Any, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    """A refused call usually goes on to fail in `execute_tool_call`. These two kinds never get there."""
    call, error = argument(args, kwargs, 1, "call"), argument(args, kwargs, 4, "error")
    try:
        refused = wrapped(*args, **kwargs)
    except Exception:  # The model has had all its retries.
        _record_refusal(_read_call(call), error)
        raise
    if get(refused, "tool", "tool_def", "kind") == "output":
        _record_refusal(_read_call(call), error)
    return refused


def _record_refusal(call: ToolCall, error: BaseException) -> None:
    with _guard:
        if execution := _start(call):
            execution.end(error)


def _begin_output_function(_: None, args: Args, kwargs: Kwargs) -> ToolExecution | None:
    context = kwargs["run_context"]
    # A stream also calls the function on each unfinished output.
    if context.partial_output:
        return None
    function = argument(args, kwargs, 0, "function_schema").function
    name = getattr(function, "__name__", None) or context.tool_name or "output_function"
    # The default name of an output tool says nothing about the function.
    if context.tool_name and not context.tool_name.startswith("final_result"):
        name = context.tool_name
    given = kwargs["args"]
    return _start(ToolCall(name, context.tool_call_id, lambda: given))


class _Validation:
    """An output validator gets a span only when it sends the reply back to the model, or fails."""

    def __init__(self, call: ToolCall) -> None:
        self._call = call

    def end(self, error: BaseException | None = None, result: object = None) -> None:
        if isinstance(error, Exception):
            _record_refusal(self._call, error)


def _begin_validation(validator: Any, args: Args, kwargs: Kwargs) -> _Validation | None:
    output, context = argument(args, kwargs, 0, "result"), argument(args, kwargs, 1, "run_context")
    if context.partial_output:
        return None
    name = getattr(validator.function, "__name__", "output_validator")
    return _Validation(ToolCall(name, context.tool_call_id, lambda: {"output": output}))


class _Deciding:
    """A handler may decide on approvals within the run, which then never pauses."""

    def __init__(self, run: Run, requests: Any) -> None:
        self._run, self._requests = run, requests

    def end(self, error: BaseException | None = None, result: object = None) -> None:
        with _guard:
            self._run.add_approvals(conversation.approvals(result, self._requests.approvals))


def _begin_deciding(manager: Any, args: Args, kwargs: Kwargs) -> _Deciding | None:
    run = current_run()
    return None if run is None else _Deciding(run, argument(args, kwargs, 0, "requests"))
