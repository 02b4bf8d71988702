"""Tool calls and retrievals."""

from typing import Any

from bagtag import names
from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.langchain import calls
from bagtag.integrations.frameworks.langchain.other_tracers import callbacks_in, traced_elsewhere
from bagtag.tracing import content, genai, hooks
from bagtag.tracing.hooks import Args, Kwargs, argument
from bagtag.tracing.runs import current_run
from bagtag.tracing.steps import Attributes, Step


def install(patches: Patches) -> None:
    def tools() -> None:
        patches.trace("langchain_core.tools.base:BaseTool.run", hooks.around_call, _begin_tool)
        patches.trace("langchain_core.tools.base:BaseTool.arun", hooks.around_acall, _begin_tool)

    def retrievers() -> None:
        patches.trace("langchain_core.retrievers:BaseRetriever.invoke", hooks.around_call, _begin_retrieval)
        patches.trace("langchain_core.retrievers:BaseRetriever.ainvoke", hooks.around_acall, _begin_retrieval)

    patches.after_import("langchain_core.tools.base", tools)
    patches.after_import("langchain_core.retrievers", retrievers)


def _begin_tool(tool: Any, args: Args, kwargs: Kwargs) -> Step | None:
    run = current_run()
    if run is not None and not run.recording:
        return None
    if traced_elsewhere(argument(args, kwargs, 4, "callbacks"), tool.callbacks):
        return calls.only_a_run(run, tool)
    described = genai.tool(tool.name, kwargs.get("tool_call_id"))
    if content.enabled():
        given = argument(args, kwargs, 0, "tool_input")
        if not isinstance(given, dict):
            described[1][names.TOOL_ARGUMENTS] = content.encode(given)
        elif hasattr(tool, "_filter_injected_args"):  # The injected ones are the state and the carrier.
            described[1][names.TOOL_ARGUMENTS] = content.encode(tool._filter_injected_args(given))
    step = calls.start(run, described, tool)
    step.describe = _describe_result
    return step


def _describe_result(result: Any) -> Attributes:
    attributes: Attributes = {}
    kind = type(result).__name__
    if kind == "ToolMessage" and result.status == "error":
        attributes[names.ERROR_TYPE] = "tool_error"  # The tool handled it, and tells the model.
    # A command holds graph state, which is never recorded.
    if content.enabled() and result is not None and not _holds_command(result):
        attributes[names.TOOL_RESULT] = content.encode(result.content if kind == "ToolMessage" else result)
    return attributes


def _holds_command(result: Any) -> bool:
    items = result if isinstance(result, list) else (result,)
    return any(type(item).__module__.startswith("langgraph.") for item in items)


def _begin_retrieval(retriever: Any, args: Args, kwargs: Kwargs) -> Step | None:
    run = current_run()
    if run is not None and not run.recording:
        return None
    config = argument(args, kwargs, 1, "config")
    if traced_elsewhere(*callbacks_in(config)):
        return calls.only_a_run(run, retriever)
    described = genai.retrieval(calls.name_of(retriever, config))
    if content.enabled():
        described[1][names.RETRIEVAL_QUERY] = content.encode(argument(args, kwargs, 0, "input"))
    step = calls.start(run, described, retriever)
    if content.enabled():
        step.describe = _describe_documents
    return step


def _describe_documents(documents: Any) -> Attributes:
    found = [{"id": document.id, "content": document.page_content} for document in documents or ()]
    return {names.RETRIEVAL_DOCUMENTS: content.encode(found)}
