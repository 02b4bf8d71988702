"""Where other tracers put content, and how a mask is applied to what they have already encoded."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from bagtag import names
from bagtag.tracing import json_text
from bagtag.tracing.policy import Policy

_ATTRIBUTES = frozenset(
    {
        # The GenAI conventions, now and earlier.
        names.INPUT_MESSAGES,
        names.OUTPUT_MESSAGES,
        names.SYSTEM_INSTRUCTIONS,
        names.TOOL_DEFINITIONS,
        names.TOOL_ARGUMENTS,
        names.TOOL_RESULT,
        names.RETRIEVAL_QUERY,
        names.RETRIEVAL_DOCUMENTS,
        names.EVALUATION_EXPLANATION,
        "gen_ai.prompt",
        "gen_ai.completion",
        "gen_ai.memory.query.text",
        "gen_ai.memory.records",
        # OpenInference.
        "input.value",
        "output.value",
        "llm.prompts",
        "llm.function_call",
        "llm.invocation_parameters",
        "embedding.invocation_parameters",
        "tool.parameters",
        "reranker.query",
        # OpenLLMetry.
        "traceloop.entity.input",
        "traceloop.entity.output",
        "gen_ai.task.input",
        "gen_ai.task.output",
        "gen_ai.tool.arguments",
        "gen_ai.tool.result",
        # PydanticAI and Logfire.
        "pydantic_ai.all_messages",
        "pydantic_ai.tool.deferral.metadata",
        "all_messages_events",
        "events",
        "final_result",
        "tool_arguments",
        "tool_response",
        "model_request_parameters",
        "request_data",
        "response_data",
        # Langfuse.
        "langfuse.observation.input",
        "langfuse.observation.output",
        "langfuse.observation.status_message",
        "langfuse.trace.input",
        "langfuse.trace.output",
        # Google ADK.
        "gcp.vertex.agent.llm_request",
        "gcp.vertex.agent.llm_response",
        "gcp.vertex.agent.tool_call_args",
        "gcp.vertex.agent.tool_response",
        "gcp.vertex.agent.data",
        # Strands.
        "system_prompt",
        "content",
        # Error text that is not in an `exception` event.
        "error.message",
        "exception.message",
        "exception.stacktrace",
    }
)
_PREFIXES = (
    "gen_ai.prompt.",
    "gen_ai.completion.",
    "llm.input_messages.",
    "llm.output_messages.",
    "llm.prompts.",
    "llm.choices.",
    "llm.prompt_template.",
    "llm.tools.",
    "llm.request.functions.",
    "input.images.",
    "output.images.",
    "retrieval.documents.",
    "reranker.input_documents.",
    "reranker.output_documents.",
    "embedding.embeddings.",
    "traceloop.prompt.template",
    "adk.experimental.grounding.",
)
_NOT_CONTENT = ("gen_ai.prompt.name", "gen_ai.prompt.version")
_EVENT_PREFIXES = ("gen_ai.", "llm.", "db.query.result", "db.search.result")

# A mask never sees the schema's own words, so that messages stay messages whatever it does.
_STRUCTURE_KEYS = frozenset("role parts type content id name arguments response finish_reason".split())  # noqa: SIM905
_STRUCTURE_WORDS = frozenset(
    "system user assistant tool text reasoning tool_call tool_call_response stop length".split()  # noqa: SIM905
)


@lru_cache(maxsize=4096)
def is_content(attribute: str) -> bool:
    return attribute in _ATTRIBUTES or (attribute.startswith(_PREFIXES) and attribute not in _NOT_CONTENT)


def is_content_event(name: str) -> bool:
    """Every attribute of such an event counts as content. A score is kept, but not its explanation."""
    return name.startswith(_EVENT_PREFIXES) and name != names.EVALUATION_EVENT


def masked(name: str, value: Any, policy: Policy) -> Any:
    """The value of an attribute, or of a field in its JSON, with each string masked. Raises `MaskError`."""
    if isinstance(value, str):
        if value in _STRUCTURE_WORDS and name.rpartition(".")[2] in _STRUCTURE_KEYS:
            return value
        # A mask gets the strings in JSON, since escapes would hide words from it.
        data = json_text.parsed(value)
        if data is value:
            return policy.mask(value)
        changed = masked("", data, policy)
        return value if changed == data else json_text.dumps(changed).decode()
    if isinstance(value, list | tuple):
        return type(value)(masked("", item, policy) for item in value)
    if isinstance(value, Mapping):
        return {
            key if key in _STRUCTURE_KEYS else policy.mask(key): masked(key, item, policy)
            for key, item in value.items()
        }
    if isinstance(value, bytes):
        return b""
    return value
