"""Tool calls, and handoffs, which the model also asks for as it does for a tool."""

from contextvars import ContextVar
from functools import partial
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations.frameworks.model_apis.fields import get
from bagtag.integrations.frameworks.openai_agents.other_tracers import Traced
from bagtag.tracing import wrappers
from bagtag.tracing.operations import ToolExecution, current_run
from bagtag.tracing.records import ToolCall, ToolResult
from bagtag.tracing.wrappers import Args, Kwargs

_BUILT_IN_TOOLS = {
    "ApplyPatchAction": "apply_patch_tool",
    "ComputerAction": "computer_tool",
    "CustomToolAction": "custom_tool",
    "LocalShellAction": "local_shell_tool",
    "ShellAction": "shell_tool",
}
"""The class that runs each kind of tool which is not a function, and the field that holds the tool."""

_running: ContextVar[ToolExecution | None] = ContextVar("bagtag.openai_agents.tool", default=None)
"""The SDK gives each call of a function tool a task of its own, so this is never reset."""

_handing_off = Guard("following a handoff")


def install(patches: Patches) -> None:
    internal = "agents.run_internal"
    wrappers.trace(patches, f"{internal}.tool_execution:_invoke_function_tool_with_metadata", _begin_function)
    patches.wrap("agents.tool:maybe_invoke_function_tool_failure_error_function", _note_failure)
    patches.wrap(f"{internal}.turn_resolution:execute_handoffs", _hand_off)
    for action, field in _BUILT_IN_TOOLS.items():
        wrappers.trace(patches, f"{internal}.tool_actions:{action}.execute", partial(_begin_built_in, field))


def _start(call: ToolCall) -> ToolExecution:
    run = current_run()
    return ToolExecution(call, traced_elsewhere=run is not None and run.detail is Traced.TOOLS)


def _begin_function(_: object, args: Args, kwargs: Kwargs) -> ToolExecution:
    arguments = kwargs["arguments"]
    tool = _start(ToolCall(kwargs["function_tool"].name, kwargs["context"].tool_call_id, lambda: arguments))
    tool.read_result = partial(_read_output, tool)
    _running.set(tool)
    return tool


def _note_failure(make_message: Any, _: object, args: Args, kwargs: Kwargs) -> Any:
    """By default a tool's exception becomes a message for the model, before `_begin_function` can see it."""
    tool = _running.get()
    if tool is not None and tool.open:
        tool.detail = kwargs.get("error")
    return make_message(*args, **kwargs)


def _read_output(tool: ToolExecution, result: Any) -> ToolResult:
    if result is None:
        return ToolResult()
    error = tool.detail or ("tool_error" if result.is_sdk_generated_error else None)
    return ToolResult(lambda: result.output, error)


def _begin_built_in(field: str, action: object, args: Args, kwargs: Kwargs) -> ToolExecution:
    planned = kwargs.get("call") or kwargs["action"]
    asked = planned.tool_call

    def arguments() -> object:
        return get(asked, "input") or get(asked, "actions") or get(asked, "action") or get(asked, "operation")

    tool = _start(ToolCall(getattr(planned, field).name, get(asked, "call_id"), arguments))
    tool.read_result = lambda item: ToolResult(lambda: getattr(item, "output", None))
    return tool


async def _hand_off(execute: Any, _: object, args: Args, kwargs: Kwargs) -> Any:
    step = await wrappers.coroutine(_begin_handoff, execute, None, args, kwargs)
    with _handing_off:
        agent = getattr(step.next_step, "new_agent", None)
        if agent is not None and (run := current_run()) is not None:
            run.set_agent(agent.name)
    return step


def _begin_handoff(_: object, args: Args, kwargs: Kwargs) -> ToolExecution:
    asked = kwargs["run_handoffs"][0].tool_call  # The SDK takes only the first.
    return ToolExecution(ToolCall(asked.name, asked.call_id, lambda: asked.arguments))
