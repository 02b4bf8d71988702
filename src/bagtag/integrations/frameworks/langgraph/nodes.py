"""Spans for a graph's nodes, and for the tool calls that an agent turns down."""

from functools import partial
from typing import Any

from langchain_core.messages import AIMessage
from langgraph.errors import GraphInterrupt

from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations.frameworks.langchain import tools
from bagtag.integrations.frameworks.langchain.other_tracers import traced_elsewhere
from bagtag.integrations.frameworks.langgraph import conversation
from bagtag.integrations.frameworks.langgraph.graph_run import current_graph_run
from bagtag.integrations.frameworks.model_apis.fields import get, items
from bagtag.tracing import wrappers
from bagtag.tracing.operations import NodeStep, Run, current_run
from bagtag.tracing.records import Node
from bagtag.tracing.wrappers import Args, Kwargs

_guard = Guard("following a graph's node")


def install(patches: Patches) -> None:
    for function in ("run_with_retry", "arun_with_retry"):
        wrappers.trace(patches, f"langgraph.pregel._runner:{function}", _begin)
    for module, name, wrapper in (
        ("langgraph.prebuilt.tool_node", "ToolNode._validate_tool_call", _note_unknown_tool),
        ("langchain.agents.factory", "_handle_structured_output_error", _note_invalid_output),
    ):
        patches.after_import(module, partial(patches.wrap, f"{module}:{name}", wrapper))


class _RunningNode:
    __slots__ = ("_run", "_step", "_task")

    def __init__(self, run: Run, task: Any, step: NodeStep | None) -> None:
        self._run, self._task, self._step = run, task, step

    def end(self, error: BaseException | None = None, result: object = None) -> None:
        with _guard:
            # Nothing else sees the pause of a stream whose reader leaves at the interrupt's chunk.
            if isinstance(error, GraphInterrupt):
                self._run.mark_paused(conversation.question(error.args[0] if error.args else ()))
            elif self._step is None and self._task.name == "model":
                _note_broken_tool_calls(self._task)
        if self._step is not None:
            self._step.end(error)


def _begin(_: None, args: Args, kwargs: Kwargs) -> _RunningNode | None:
    run, task = current_graph_run(), args[0]
    if run is None or task.name == "__start__":
        return None
    step = None
    # An agent's two nodes hold nothing but model and tool calls, which have their own spans.
    is_plumbing = run.detail.is_agent and task.name in ("model", "tools")
    if not is_plumbing and not traced_elsewhere(task.config.get("callbacks")):
        step = NodeStep(Node(task.name, task.config["metadata"].get("langgraph_step")))
    return _RunningNode(run, task, step)


def _note_broken_tool_calls(task: Any) -> None:
    """An agent never passes on a call whose arguments are not JSON."""
    for channel, written in task.writes:
        for message in items(written) if channel == "messages" else ():
            if isinstance(message, AIMessage):
                for call in message.invalid_tool_calls:
                    tools.record_refusal(call, tools.INVALID_ARGUMENTS, task.config)


def _note_unknown_tool(wrapped: Any, node: Any, args: Args, kwargs: Kwargs) -> Any:
    refusal = wrapped(*args, **kwargs)
    if refusal is not None and current_run() is not None:
        with _guard:
            tools.record_refusal(args[0], tools.UNKNOWN_TOOL)
    return refusal


def _note_invalid_output(wrapped: Any, _: None, args: Args, kwargs: Kwargs) -> Any:
    """An agent's structured output comes as a tool call. If that is invalid, the model is asked again."""
    if current_run() is not None:
        with _guard:
            error = args[0]
            names = get(error, "tool_names") or [get(error, "tool_name")]
            for call in items(error, "ai_message", "tool_calls"):
                if call["name"] in names:
                    tools.record_refusal(call, error)
    return wrapped(*args, **kwargs)
