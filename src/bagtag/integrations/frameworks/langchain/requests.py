"""Reads what a LangChain model is about to ask of its provider."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from bagtag.integrations.frameworks.langchain import prompts
from bagtag.integrations.frameworks.langchain.config import agent_node
from bagtag.integrations.frameworks.model_apis import blocks
from bagtag.integrations.frameworks.model_apis.fields import get
from bagtag.tracing.records import Messages, ModelRequest

Operation = Literal["chat", "text_completion"]

_URL_FIELDS = ("base_url", "azure_endpoint", "openai_api_base", "anthropic_api_url", "api_base", "endpoint")
_URLS_IN_CLIENTS = {
    "langchain_aws": ("client", "meta", "endpoint_url"),
    "langchain_google_genai": ("client", "_api_client", "_http_options", "base_url"),
    "langchain_ollama": ("_client", "_client", "base_url"),
}
"""Where these packages keep the address that they use when the application gives none."""


def names_of(model: Any, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The model's name and provider, as it reports them to LangSmith."""
    with suppress(Exception):  # It is the provider package's code, and is private.
        return dict(model._get_ls_params(**{key: kwargs[key] for key in ("model",) if key in kwargs}))
    return {}


def read_request(
    model: Any,
    operation: Operation,
    metadata: Mapping[str, Any],
    kwargs: Mapping[str, Any],
    prompt: Messages,
) -> ModelRequest:
    """`metadata` is the call's, with what `names_of` gives."""
    fields = model.__dict__
    given = {name: value for name, value in kwargs.items() if value is not None}
    request = ModelRequest(
        str(metadata.get("ls_model_name") or type(model).__name__),
        provider_of(model, metadata.get("ls_provider")),
        operation,
        parameters={**fields, **(fields.get("model_kwargs") or {}), **given},
        server_url=server_url(model),
        node=agent_node(metadata),
        messages=prompt,
    )
    if tools := given.get("tools") or given.get("functions"):
        request.tools = lambda: blocks.tool_definitions(tools)
    prompts.link(request, metadata)
    return request


def provider_of(model: Any, reported: str | None) -> str | None:
    # One class serves both of Google's services, under one name.
    if reported == "google_genai" and (model.__dict__.get("vertexai") or get(model, "client", "vertexai")):
        return "google_vertexai"
    return reported


def server_url(model: Any) -> object:
    fields = model.__dict__
    for name in _URL_FIELDS:
        if isinstance(url := fields.get(name), str) and url:
            return url
    path = _URLS_IN_CLIENTS.get(type(model).__module__.partition(".")[0])
    return get(model, *path) if path else None
