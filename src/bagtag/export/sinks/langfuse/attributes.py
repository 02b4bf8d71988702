"""The attribute names that Langfuse's server reads, for the sink that writes them and for the reader."""

from typing import Final

from bagtag import names

TRACE_NAME: Final = "langfuse.trace.name"
TRACE_INPUT: Final = "langfuse.trace.input"
TRACE_OUTPUT: Final = "langfuse.trace.output"
TAGS: Final = "langfuse.trace.tags"
METADATA_PREFIX: Final = "langfuse.trace.metadata."
"""Only what is under this prefix can be filtered on."""
ENVIRONMENT: Final = "langfuse.environment"
RELEASE: Final = "langfuse.release"
APP_ROOT: Final = "langfuse.internal.is_app_root"

TYPE: Final = "langfuse.observation.type"
INPUT: Final = "langfuse.observation.input"
OUTPUT: Final = "langfuse.observation.output"
LEVEL: Final = "langfuse.observation.level"
STATUS_MESSAGE: Final = "langfuse.observation.status_message"
COMPLETION_START: Final = "langfuse.observation.completion_start_time"
PROMPT_NAME: Final = "langfuse.observation.prompt.name"
PROMPT_VERSION: Final = "langfuse.observation.prompt.version"
NODE: Final = "langfuse.observation.metadata.langgraph_node"
NODE_STEP: Final = "langfuse.observation.metadata.langgraph_step"
USAGE_DETAILS: Final = "langfuse.observation.usage_details"
CACHE_WRITE_TOKENS: Final = "gen_ai.usage.cache_creation.input_tokens"

EXACT_KEY: Final = "bagtag_exact"
EXACT: Final = "langfuse.observation.metadata." + EXACT_KEY
"""A JSON object of the ids and metadata that Langfuse would hand back changed, as it does `1.10`."""

IN_RUN: Final = "gen_ai.bagtag.in_run"
"""The Langfuse SDK exports a span if it has any `gen_ai.*` attribute."""

SDK_SCOPE: Final = "langfuse-sdk"
MAX_VALUE_LENGTH: Final = 200

ID_KEYS: Final = {names.REQUEST_ID: "request_id", names.PARENT_ID: "parent_id", names.AGENT_ID: "agent_id"}
"""The ids that are also sent as metadata, and the key of each."""

_SECTIONS = ("attributes", "scope", "resourceAttributes")
_READ_BY_THE_SERVER = ("langfuse_", "langgraph_", EXACT_KEY)


def metadata_key(key: str) -> str | None:
    """The key that a request's metadata has in Langfuse, or `None` if it would pass for one of the ids."""
    if key in ID_KEYS.values():
        return None
    # These would overwrite a section of the server's own, or name a user or a node.
    if key.partition(".")[0] in _SECTIONS or key.startswith(_READ_BY_THE_SERVER):
        return "metadata." + key
    return key
