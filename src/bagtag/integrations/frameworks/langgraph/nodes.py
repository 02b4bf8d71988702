"""Spans for a graph's nodes, and for the tool calls that an agent turns down."""

from functools import partial
from typing import Any

from langgraph.errors import GraphInterrupt

from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations.frameworks.langchain import tools
from bagtag.integrations.frameworks.langchain.config import NODES_OF_AN_AGENT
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


class _StreamedNode:
    """Watches a node for a pause. Nothing else sees one if the reader leaves at the interrupt's chunk."""

    __slots__ = ("_run", "_step")

    def __init__(self, run: Run, step: NodeStep | None) -> None:
        self._run, self._step = run, step

    def end(self, error: BaseException | None = None, result: object = None) -> None:
        if isinstance(error, GraphInterrupt):
            with _guard:
                self._run.mark_paused(conversation.question(error.args[0] if error.args else ()))
        if self._step is not None:
            self._step.end(error)


def _begin(_: None, args: Args, kwargs: Kwargs) -> NodeStep | _StreamedNode | None:
    task = args[0]
    if task.name == "__start__" or (run := current_graph_run()) is None:
        return None
    step = None
    # An agent's two nodes hold nothing but model and tool calls, which have their own spans.
    needs_span = run.sampled and not (run.detail.is_agent and task.name in NODES_OF_AN_AGENT)
    if needs_span and not traced_elsewhere(task.config.get("callbacks")):
        step = NodeStep(Node(task.name, task.config["metadata"].get("langgraph_step")))
    return _StreamedNode(run, step) if run.detail.streaming else step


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
