"""The `openai` client: chat completions, text completions, responses and embeddings."""

import sys
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.model_apis import clients
from bagtag.integrations.frameworks.model_apis.clients import Endpoint, Exchange
from bagtag.integrations.frameworks.openai import chat, embeddings, responses
from bagtag.tracing import wrappers
from bagtag.tracing.operations import current_model_call
from bagtag.tracing.wrappers import Args, Kwargs, argument

_ENDPOINTS = {
    "/chat/completions": Endpoint(chat.read_request, chat.read_response, chat.ChunkJoiner),
    "/completions": Endpoint(chat.read_text_request, chat.read_response, chat.ChunkJoiner),
    "/responses": Endpoint(responses.read_request, responses.read_response, responses.EventJoiner),
    "/responses/compact": Endpoint(responses.read_request, responses.read_response),
    "/embeddings": Endpoint(embeddings.read_request, embeddings.read_response),
}


def install(patches: Patches) -> None:
    for cls in ("SyncAPIClient", "AsyncAPIClient"):
        wrappers.trace(patches, f"openai._base_client:{cls}.request", _begin)
        patches.wrap(f"openai._base_client:{cls}._process_response", clients.watch_response)


def _begin(client: Any, args: Args, kwargs: Kwargs) -> Exchange | None:
    options = argument(args, kwargs, 1, "options")
    endpoint = _ENDPOINTS.get(options.url.partition("?")[0])
    if endpoint is None or not isinstance(options.json_data, dict):
        return None
    # Once it is imported, Langfuse's wrapper makes a span for every call, and never makes that current.
    if "langfuse.openai" in sys.modules and current_model_call() is None:
        return None
    provider = "azure" if "AzureOpenAI" in type(client).__name__ else "openai"
    return clients.begin(clients.read_request(client, options, endpoint, provider), endpoint, "openai")
