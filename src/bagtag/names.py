"""The names of span attributes, which are also the names of baggage members."""

from typing import Final

SCOPE: Final = "bagtag"
"""The instrumentation scope of the spans that bagtag makes."""
IDENTIFY_SPAN: Final = "identify"
"""The name of the span that says whose its parent is, if that began before `identify()` was called."""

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
TENANT: Final = METADATA_PREFIX + "tenant"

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
RUN_CALLER: Final = "bagtag.run.caller"
"""`run` within a run of this process, `service` if another process's run made the request, or absent."""
MORE_METADATA: Final = "bagtag.more_metadata"
PAUSED_USER_ID: Final = "bagtag.paused_user_id"
APPROVAL_DECISIONS: Final = "bagtag.approval.decisions"
"""On a resume: `approved`, `rejected` or `edited`, for each tool call that was waiting."""
APPROVAL_TOOLS: Final = "bagtag.approval.tools"
"""The tool that each of those decisions is about, or an empty string if that is not known."""
APPROVAL_CALL_IDS: Final = "bagtag.approval.call_ids"

# On a server's span.
REQUEST_OUTCOME: Final = "bagtag.request.outcome"
HTTP_METHOD: Final = "http.request.method"
HTTP_STATUS: Final = "http.response.status_code"
HTTP_ROUTE: Final = "http.route"

# On a graph node's span.
NODE: Final = "bagtag.node"
NODE_STEP: Final = "bagtag.node.step"

# On a model call's span.
PROMPT_NAME: Final = "bagtag.prompt.name"
PROMPT_VERSION: Final = "bagtag.prompt.version"
CACHE_WRITE_1H_TOKENS: Final = "bagtag.usage.cache_write_1h.input_tokens"
FROM_CACHE: Final = "bagtag.from_cache"
"""True if the framework's own cache answered, so that no provider was asked or paid."""

# On a span whose error text had its values left out, because content is off.
ERROR_WITHHELD: Final = "bagtag.error.values_withheld"

# The GenAI semantic conventions.
OPERATION: Final = "gen_ai.operation.name"
AGENT_NAME: Final = "gen_ai.agent.name"
WORKFLOW_NAME: Final = "gen_ai.workflow.name"
TOOL_NAME: Final = "gen_ai.tool.name"
TOOL_CALL_ID: Final = "gen_ai.tool.call.id"
PROVIDER: Final = "gen_ai.provider.name"
REQUEST_PREFIX: Final = "gen_ai.request."
REQUEST_MODEL: Final = "gen_ai.request.model"
REQUEST_STREAM: Final = "gen_ai.request.stream"
SERVICE_TIER: Final = "gen_ai.request.service_tier"
"""The tier that served the call if the reply says, since that sets the price, or else the one asked for."""
RESPONSE_MODEL: Final = "gen_ai.response.model"
RESPONSE_ID: Final = "gen_ai.response.id"
FINISH_REASONS: Final = "gen_ai.response.finish_reasons"
TIME_TO_FIRST_CHUNK: Final = "gen_ai.response.time_to_first_chunk"
USAGE_PREFIX: Final = "gen_ai.usage."
INPUT_TOKENS: Final = "gen_ai.usage.input_tokens"
"""Includes the tokens that were read from the provider's cache, and those written to it."""
OUTPUT_TOKENS: Final = "gen_ai.usage.output_tokens"
"""Includes the reasoning tokens."""
CACHED_TOKENS: Final = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS: Final = "gen_ai.usage.cache_write.input_tokens"
REASONING_TOKENS: Final = "gen_ai.usage.reasoning.output_tokens"
EMBEDDING_DIMENSIONS: Final = "gen_ai.embeddings.dimension.count"
SERVER_ADDRESS: Final = "server.address"
SERVER_PORT: Final = "server.port"
ERROR_TYPE: Final = "error.type"

MODEL_OPERATIONS: Final = frozenset({"chat", "text_completion", "generate_content", "embeddings"})
"""The values of `OPERATION` that stand for one request to a model."""

# Content, recorded only on request. The messages are on a run's span too.
INPUT_MESSAGES: Final = "gen_ai.input.messages"
SYSTEM_INSTRUCTIONS: Final = "gen_ai.system_instructions"
"""Other tracers write this. bagtag's system prompt is the first of the input messages."""
OUTPUT_MESSAGES: Final = "gen_ai.output.messages"
TOOL_DEFINITIONS: Final = "gen_ai.tool.definitions"
"""A JSON array of objects with `type`, `name`, and if they fit `description` and `parameters`."""
TOOL_ARGUMENTS: Final = "gen_ai.tool.call.arguments"
TOOL_RESULT: Final = "gen_ai.tool.call.result"
RETRIEVAL_QUERY: Final = "gen_ai.retrieval.query.text"
RETRIEVAL_DOCUMENTS: Final = "gen_ai.retrieval.documents"
PAUSE_QUESTION: Final = "bagtag.pause.question"
RESUME_ANSWER: Final = "bagtag.resume.answer"

# On the span that carries feedback.
FEEDBACK_REQUEST_ID: Final = "bagtag.feedback.request_id"
FEEDBACK_NAME: Final = "bagtag.feedback.name"
FEEDBACK_VALUE: Final = "bagtag.feedback.value"
FEEDBACK_COMMENT: Final = "bagtag.feedback.comment"
FEEDBACK_USER_ID: Final = "bagtag.feedback.user_id"

# A score, as an event.
EVALUATION_EVENT: Final = "gen_ai.evaluation.result"
EVALUATION_NAME: Final = "gen_ai.evaluation.name"
EVALUATION_VALUE: Final = "gen_ai.evaluation.score.value"
EVALUATION_LABEL: Final = "gen_ai.evaluation.score.label"
EVALUATION_EXPLANATION: Final = "gen_ai.evaluation.explanation"

# Metrics.
MODEL_DURATION_METRIC: Final = "gen_ai.client.operation.duration"
FIRST_CHUNK_METRIC: Final = "gen_ai.client.operation.time_to_first_chunk"
TOKEN_METRIC: Final = "gen_ai.client.token.usage"
TOOL_DURATION_METRIC: Final = "gen_ai.execute_tool.duration"
AGENT_DURATION_METRIC: Final = "gen_ai.invoke_agent.duration"
WORKFLOW_DURATION_METRIC: Final = "gen_ai.invoke_workflow.duration"
TOKEN_TYPE: Final = "gen_ai.token.type"


def is_context_name(name: str) -> bool:
    """Whether an attribute or baggage member of this name holds part of a request context."""
    return name.startswith("bagtag.") or name in (USER_ID, SESSION_ID, THREAD_ID)
