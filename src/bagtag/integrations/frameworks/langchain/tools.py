"""Tool calls and retrievals."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage

from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.langchain.config import agent_node, enclosing_config, own_run, run_name
from bagtag.integrations.frameworks.langchain.other_tracers import callbacks_in, traced_elsewhere
from bagtag.integrations.frameworks.model_apis import blocks
from bagtag.integrations.frameworks.model_apis.fields import get, items
from bagtag.tracing import wrappers
from bagtag.tracing.operations import RetrievalCall, ToolExecution, current_run
from bagtag.tracing.records import Document, Retrieval, ToolCall, ToolResult
from bagtag.tracing.wrappers import Args, Kwargs, argument

UNKNOWN_TOOL = "unknown_tool"
INVALID_ARGUMENTS = "invalid_arguments"

_TOOLS = "langchain_core.tools.base"
_RETRIEVERS = "langchain_core.retrievers"
_STAND_INS = {"InvalidTool": UNKNOWN_TOOL, "ExceptionTool": "invalid_model_output"}
"""The classic `AgentExecutor` runs these tools to tell the model of its mistake."""


def install(patches: Patches) -> None:
    def hook_tools() -> None:
        for method in ("run", "arun"):
            wrappers.trace(patches, f"{_TOOLS}:BaseTool.{method}", _begin_tool)
        patches.require(f"{_TOOLS}:BaseTool._filter_injected_args")

    def hook_retrievers() -> None:
        for method in ("invoke", "ainvoke"):
            wrappers.trace(patches, f"{_RETRIEVERS}:BaseRetriever.{method}", _begin_retrieval)

    patches.after_import(_TOOLS, hook_tools)
    patches.after_import(_RETRIEVERS, hook_retrievers)


def _begin_tool(tool: Any, args: Args, kwargs: Kwargs) -> ToolExecution | None:
    run = current_run()
    if run is not None and not run.is_observed:
        return None
    given = argument(args, kwargs, 0, "tool_input")
    call = ToolCall(
        tool.name,
        kwargs.get("tool_call_id"),
        partial(_arguments, tool, given),
        node=agent_node(run, kwargs.get("metadata")),
        span_name=run_name(kwargs),
    )
    mistake = _STAND_INS.get(type(tool).__name__)
    if mistake is not None and not type(tool).__module__.startswith("langchain_"):
        mistake = None
    if mistake == UNKNOWN_TOOL:
        call.name, call.arguments = given["requested_tool_name"], None
    execution = ToolExecution(
        call,
        subject=tool,
        own_run=None if run else own_run(tool.name, kwargs.get("config") or kwargs),
        traced_elsewhere=traced_elsewhere(argument(args, kwargs, 4, "callbacks"), tool.callbacks),
    )
    execution.read_result = partial(_read_result, call.id, mistake)
    return execution


def _arguments(tool: Any, given: object) -> object:
    if not isinstance(given, dict):
        return given
    # The injected arguments are the graph's state and the carrier, which are never recorded.
    return tool._filter_injected_args(given) if hasattr(tool, "_filter_injected_args") else None


def _read_result(call_id: str | None, mistake: str | None, result: object) -> ToolResult:
    if not isinstance(result, ToolMessage):
        outputs = result if isinstance(result, list) else [result]
        if any(map(_is_command, outputs)):
            result = next((each for each in _messages_in(outputs) if each.tool_call_id == call_id), None)
    if isinstance(result, ToolMessage):
        # With this status the tool has handled an error, and tells the model.
        error = "tool_error" if result.status == "error" else None
        return ToolResult(partial(blocks.tool_result, result.content), error)
    return ToolResult(partial(blocks.tool_result, result), mistake)


def _is_command(output: object) -> bool:
    return type(output).__module__.startswith("langgraph.")


def _messages_in(outputs: list[Any]) -> Iterator[ToolMessage]:
    """Of a command, only the message for the model is read. The rest is the graph's state."""
    for output in outputs:
        for message in items(output, "update", "messages") or [output]:
            if isinstance(message, ToolMessage):
                yield message


def record_refusal(call: Any, error: BaseException | str) -> None:
    """Give a failed span to a model's tool call that no tool will ever get."""
    config = enclosing_config()
    refused = ToolCall(
        str(call.get("name")),
        call.get("id"),
        lambda: call.get("args"),
        node=agent_node(current_run(), get(config, "metadata")),
    )
    ToolExecution(refused).end(None, ToolResult(error=error))


def _begin_retrieval(retriever: Any, args: Args, kwargs: Kwargs) -> RetrievalCall:
    query, config = argument(args, kwargs, 0, "input"), argument(args, kwargs, 1, "config")
    name = run_name(config) or retriever.get_name()
    retrieval = RetrievalCall(
        Retrieval(name, lambda: query),
        subject=retriever,
        own_run=own_run(name, config),
        traced_elsewhere=traced_elsewhere(*callbacks_in(config)),
    )
    retrieval.read_result = _read_documents
    return retrieval


def _read_documents(found: object) -> Iterator[Document]:
    for document in items(found):
        content = document if isinstance(document, str) else get(document, "page_content")
        yield Document(content, get(document, "id"), get(document, "metadata"))
