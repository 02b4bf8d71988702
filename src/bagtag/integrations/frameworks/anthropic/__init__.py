"""The `anthropic` client, which makes spans of its own as soon as a tracer provider exists.

One request to a model must be one span. Within a framework's model call the client makes none. Called
directly, it keeps its span, and bagtag adds the messages and the usage in the conventions' names.
"""

import sys
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.anthropic import messages
from bagtag.integrations.frameworks.model_apis import clients
from bagtag.integrations.frameworks.model_apis.clients import Endpoint, Exchange
from bagtag.integrations.frameworks.model_apis.fields import get
from bagtag.tracing import wrappers
from bagtag.tracing.operations import in_model_call
from bagtag.tracing.wrappers import Args, Kwargs, argument

_CLIENTS = "anthropic._base_client"
_MESSAGES = Endpoint(messages.read_request, messages.read_response, messages.EventJoiner)


def install(patches: Patches) -> None:
    traces_itself = "anthropic._tracing" in sys.modules
    if traces_itself:
        patches.replace(f"{_CLIENTS}:BaseClient._tracer", _none_within_a_model_call)
    # The client's span, in the versions that have one, is open around `_request`.
    method = "_request" if traces_itself else "request"
    for cls in ("SyncAPIClient", "AsyncAPIClient"):
        wrappers.trace(patches, f"{_CLIENTS}:{cls}.{method}", _begin)
        patches.wrap(f"{_CLIENTS}:{cls}._process_response", clients.watch_response)


def _none_within_a_model_call(original: Any) -> property:
    def tracer(client: Any) -> Any:
        # A client that was given a provider of its own was asked for its spans.
        if in_model_call() and "tracer_provider" not in client.open_telemetry:
            return None
        return original.__get__(client)

    return property(tracer, doc=original.__doc__)


def _begin(client: Any, args: Args, kwargs: Kwargs) -> Exchange | None:
    options = argument(args, kwargs, 1, "options")
    if options.url.partition("?")[0] != "/v1/messages" or not isinstance(options.json_data, dict):
        return None
    provider = get(client, "_otel", "provider_name") or "anthropic"
    request = clients.read_request(client, options, _MESSAGES, provider)
    return clients.begin(request, _MESSAGES, "anthropic", get(kwargs, "call", "span"))
