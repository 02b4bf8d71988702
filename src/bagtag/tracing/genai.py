"""Span names and attributes by the GenAI semantic conventions."""

from opentelemetry.trace import SpanKind

from bagtag import names
from bagtag.tracing.steps import Attributes

Described = tuple[str, Attributes, SpanKind]


def agent(name: str) -> Described:
    return (
        f"invoke_agent {name}",
        {names.OPERATION: "invoke_agent", names.AGENT_NAME: name},
        SpanKind.INTERNAL,
    )


def workflow(name: str) -> Described:
    attributes = {names.OPERATION: "invoke_workflow", names.WORKFLOW_NAME: name}
    return f"invoke_workflow {name}", attributes, SpanKind.INTERNAL


def node(name: str) -> Described:
    return f"node {name}", {names.NODE: name}, SpanKind.INTERNAL


def tool(name: str, call_id: object) -> Described:
    attributes = {names.OPERATION: "execute_tool", names.TOOL_NAME: name}
    if isinstance(call_id, str):
        attributes[names.TOOL_CALL_ID] = call_id
    return f"execute_tool {name}", attributes, SpanKind.INTERNAL


def retrieval(name: str) -> Described:
    return f"retrieval {name}", {names.OPERATION: "retrieval"}, SpanKind.CLIENT


def model(name: str, provider: object, operation: str = "chat") -> Described:
    attributes = {names.OPERATION: operation, names.REQUEST_MODEL: name}
    if isinstance(provider, str):
        attributes[names.PROVIDER] = provider
    return f"{operation} {name}", attributes, SpanKind.CLIENT


def reply(
    *,
    model: object,
    finish_reason: object,
    input_tokens: object,
    output_tokens: object,
    cached_tokens: object,
    first_chunk: float | None,
) -> Attributes:
    """What a model said about its reply. A value that is missing, or of the wrong type, is left out."""
    attributes: Attributes = {}
    if model and isinstance(model, str):
        attributes[names.RESPONSE_MODEL] = model
    if finish_reason and isinstance(finish_reason, str):
        attributes[names.FINISH_REASONS] = (finish_reason,)
    if (input_tokens or output_tokens) and isinstance(input_tokens, int) and isinstance(output_tokens, int):
        attributes[names.INPUT_TOKENS] = input_tokens
        attributes[names.OUTPUT_TOKENS] = output_tokens
    if cached_tokens and isinstance(cached_tokens, int):
        attributes[names.CACHED_TOKENS] = cached_tokens
    if first_chunk is not None:
        attributes[names.TIME_TO_FIRST_CHUNK] = first_chunk
    return attributes
