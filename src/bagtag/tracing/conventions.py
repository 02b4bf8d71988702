"""Translates the words of providers and frameworks into those of the GenAI semantic conventions."""

from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.util.types import AttributeValue

from bagtag import names


def _by_alias(table: Mapping[str, str]) -> dict[str, str]:
    return {alias: word for word, aliases in table.items() for alias in aliases.split()}


# Aliases are in lower case, with `_` for `-` and `.`.
_PROVIDERS = _by_alias(
    {
        "openai": "openai openai_chat openai_responses",
        "anthropic": "anthropic",
        "azure.ai.openai": "azure azure_openai azure_ai_openai az_ai_openai azure_responses",
        "azure.ai.inference": "azure_ai azure_ai_inference az_ai_inference",
        "aws.bedrock": "bedrock amazon_bedrock aws_bedrock bedrock_converse amazon_bedrock_converse "
        "anthropic_bedrock",
        "gcp.gemini": "gemini google google_genai google_gla google_ai",
        "gcp.vertex_ai": "vertex vertex_ai vertexai google_vertex google_vertexai google_cloud "
        "anthropic_vertex google_anthropic_vertex",
        "ibm.watsonx.ai": "ibm watsonx",
        "mistral_ai": "mistral mistralai",
        "moonshot_ai": "moonshot moonshotai",
        "x_ai": "xai grok",
    }
)

_FINISH_REASONS = _by_alias(
    {
        "stop": "stop end_turn stop_sequence complete completed finish finished eos eos_token",
        "length": "length max_tokens max_output_tokens model_length model_context_window_exceeded",
        "tool_call": "tool_call tool_calls tool_use function_call",
        "content_filter": "content_filter content_filtered guardrail_intervened refusal safety recitation "
        "blocklist prohibited_content spii image_safety image_prohibited_content image_recitation "
        "model_armor error_toxic",
        "error": "error failed malformed_function_call unexpected_tool_call malformed_model_output "
        "malformed_tool_use",
    }
)

_PARAMETERS = _by_alias(
    {
        "temperature": "temperature ls_temperature",
        "max_tokens": "max_tokens max_completion_tokens max_output_tokens max_tokens_to_sample "
        "max_new_tokens num_predict maxTokens maxOutputTokens ls_max_tokens",
        "top_p": "top_p topP",
        "top_k": "top_k topK",
        "seed": "seed random_seed",
        "stop_sequences": "stop stop_sequences stopSequences ls_stop",
        "frequency_penalty": "frequency_penalty frequencyPenalty",
        "presence_penalty": "presence_penalty presencePenalty",
        "choice.count": "n candidate_count candidateCount",
        "service_tier": "service_tier serviceTier openai_service_tier anthropic_service_tier",
        "encoding_formats": "encoding_format",
    }
)
_WHOLE_NUMBERS = ("max_tokens", "seed", "choice.count")
_LISTS_OF_TEXT = ("stop_sequences", "encoding_formats")
_DEFAULT_PORTS = {"http": 80, "https": 443}


@lru_cache(maxsize=128)
def provider_name(name: str) -> str:
    """The well-known name of a provider, or else `name` as it is."""
    return _PROVIDERS.get(name.lower().replace("-", "_").replace(".", "_"), name)


def finish_reason(reason: object) -> str | None:
    """Why a model stopped. A reason that the conventions have no word for is kept, in lower case."""
    if isinstance(reason, Enum):
        reason = reason.value if isinstance(reason.value, str) else reason.name
    if not reason or not isinstance(reason, str):
        return None
    word = reason.lower()
    return _FINISH_REASONS.get(word, word)


def parameter_attributes(parameters: Mapping[str, Any]) -> dict[str, AttributeValue]:
    """The well-known parameters of a request. The others may hold anything, such as an API key."""
    attributes: dict[str, AttributeValue] = {}
    for alias in filter(_PARAMETERS.__contains__, parameters):
        given = parameters[alias]
        if given is not None:
            name = _PARAMETERS[alias]
            value = _parameter_value(name, given)
            if value is not None:
                attributes[names.REQUEST_PREFIX + name] = value
    return attributes


def _parameter_value(name: str, value: object) -> AttributeValue | None:
    if name == "service_tier":
        return text(value)
    if name in _LISTS_OF_TEXT:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(item for item in map(text, items) if item) or None
    if name in _WHOLE_NUMBERS:
        number = whole_number(value)
        return None if (name, number) == ("choice.count", 1) else number
    if isinstance(value, float) or whole_number(value) is not None:
        return float(value)  # type: ignore[arg-type]
    return None


@lru_cache(maxsize=64)
def server_attributes(url: str) -> Mapping[str, AttributeValue]:
    """The host and port of a base URL, whose other parts may hold a secret."""
    try:
        parts = urlsplit(url if "//" in url else f"//{url}")
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
    except ValueError:
        return {}
    if not parts.hostname:
        return {}
    if port is None:
        return {names.SERVER_ADDRESS: parts.hostname}
    return {names.SERVER_ADDRESS: parts.hostname, names.SERVER_PORT: port}


def text(value: object) -> str | None:
    """`value` as a plain string that an exporter can encode, or `None` if it is empty or is not text."""
    if type(value) is str and value.isascii():
        return value or None
    if isinstance(value, str):
        return value.encode(errors="replace").decode() or None
    return None


def whole_number(value: object) -> int | None:
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    return None
