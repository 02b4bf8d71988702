"""Tool calls, output functions, and the calls that are turned down before any tool runs."""

from functools import partial
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations.frameworks.model_apis.fields import get
from bagtag.integrations.frameworks.pydantic_ai.messages import tool_result
from bagtag.integrations.frameworks.pydantic_ai.runs import is_instrumented
from bagtag.tracing import wrappers
from bagtag.tracing.operations import ToolExecution, current_run
from bagtag.tracing.records import ToolCall, ToolResult
from bagtag.tracing.wrappers import Args, Kwargs, argument

_MANAGER = "pydantic_ai.tool_manager:ToolManager"
_guard = Guard("recording a refused tool call")


def install(patches: Patches) -> None:
    wrappers.trace(patches, f"{_MANAGER}.execute_tool_call", _begin_tool)
    patches.wrap(f"{_MANAGER}._make_validation_failure", _note_refusal)
    wrappers.trace(patches, "pydantic_ai._output:execute_output_function", _begin_output_function)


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
        _record_refusal(call, error)
        raise
    if get(refused, "tool", "tool_def", "kind") == "output":
        _record_refusal(call, error)
    return refused


def _record_refusal(part: Any, error: BaseException) -> None:
    with _guard:
        if execution := _start(_read_call(part)):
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
