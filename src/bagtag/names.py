"""The names of span attributes, which are also the names of baggage members."""

from typing import Final

SCOPE: Final = "bagtag"
"""The instrumentation scope of the spans that bagtag makes."""

# On every span of a request.
REQUEST_ID: Final = "bagtag.request_id"
PARENT_ID: Final = "bagtag.parent_id"
AGENT_ID: Final = "bagtag.agent_id"
FRAMEWORK: Final = "bagtag.framework"
USER_ID: Final = "user.id"
SESSION_ID: Final = "session.id"
THREAD_ID: Final = "gen_ai.conversation.id"
TAGS: Final = "bagtag.tags"
METADATA_PREFIX: Final = "bagtag.metadata."

ID_FIELDS: Final = {
    "request_id": REQUEST_ID,
    "user_id": USER_ID,
    "session_id": SESSION_ID,
    "parent_id": PARENT_ID,
    "thread_id": THREAD_ID,
    "agent_id": AGENT_ID,
    "framework": FRAMEWORK,
}
"""The context's text fields that leave the process, and the name that each one takes."""

# On a run's span.
RUN_MODE: Final = "bagtag.run.mode"
RUN_OUTCOME: Final = "bagtag.run.outcome"
MORE_METADATA: Final = "bagtag.more_metadata"
PAUSED_USER_ID: Final = "bagtag.paused_user_id"

# On a graph node's span.
NODE: Final = "bagtag.node"

# The GenAI semantic conventions.
OPERATION: Final = "gen_ai.operation.name"
AGENT_NAME: Final = "gen_ai.agent.name"
WORKFLOW_NAME: Final = "gen_ai.workflow.name"
TOOL_NAME: Final = "gen_ai.tool.name"
TOOL_CALL_ID: Final = "gen_ai.tool.call.id"
PROVIDER: Final = "gen_ai.provider.name"
REQUEST_MODEL: Final = "gen_ai.request.model"
RESPONSE_MODEL: Final = "gen_ai.response.model"
FINISH_REASONS: Final = "gen_ai.response.finish_reasons"
TIME_TO_FIRST_CHUNK: Final = "gen_ai.response.time_to_first_chunk"
INPUT_TOKENS: Final = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS: Final = "gen_ai.usage.output_tokens"
CACHED_TOKENS: Final = "gen_ai.usage.cache_read.input_tokens"
ERROR_TYPE: Final = "error.type"

# Content, recorded only on request.
INPUT_MESSAGES: Final = "gen_ai.input.messages"
OUTPUT_MESSAGES: Final = "gen_ai.output.messages"
TOOL_ARGUMENTS: Final = "gen_ai.tool.call.arguments"
TOOL_RESULT: Final = "gen_ai.tool.call.result"
RETRIEVAL_QUERY: Final = "gen_ai.retrieval.query.text"
RETRIEVAL_DOCUMENTS: Final = "gen_ai.retrieval.documents"


def is_context_name(name: str) -> bool:
    """Whether an attribute or baggage member of this name holds part of a request context."""
    return name.startswith("bagtag.") or name in (USER_ID, SESSION_ID, THREAD_ID)
