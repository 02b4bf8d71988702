"""Reads what a LangChain model is about to ask of its provider."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Literal

from bagtag.integrations.frameworks.langchain import prompts
from bagtag.integrations.frameworks.langchain.config import agent_node
from bagtag.integrations.frameworks.model_apis import blocks
from bagtag.integrations.frameworks.model_apis.fields import get
from bagtag.tracing.operations import Run
from bagtag.tracing.records import Messages, ModelRequest

Operation = Literal["chat", "text_completion"]

_URL_FIELDS = ("base_url", "azure_endpoint", "openai_api_base", "anthropic_api_url", "api_base", "endpoint")
_URLS_IN_CLIENTS = {
    "langchain_aws": ("client", "meta", "endpoint_url"),
    "langchain_google_genai": ("client", "_api_client", "_http_options", "base_url"),
    "langchain_ollama": ("_client", "_client", "base_url"),
}
"""Where these packages keep the address that they use, which may be a default."""


def names_of(model: Any, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The model's name and provider, as it reports them to LangSmith."""
    with suppress(Exception):  # It is the provider package's code, and is private.
        return dict(model._get_ls_params(**{key: kwargs[key] for key in ("model",) if key in kwargs}))
    return {}


def read_request(
    run: Run | None,
    model: Any,
    operation: Operation,
    metadata: Mapping[str, Any],
    kwargs: Mapping[str, Any],
    prompt: Messages,
) -> ModelRequest:
    """`metadata` is the call's, with what `names_of` gives."""
    if run is not None and not run.is_observed:
        return ModelRequest(type(model).__name__, operation=operation)
    fields = model.__dict__
    parameters = {**fields, **(fields.get("model_kwargs") or {}), **kwargs}
    parameters["stop"] = kwargs.get("stop") or metadata.get("ls_stop")
    request = ModelRequest(
        metadata.get("ls_model_name") or type(model).__name__,
        provider_of(model, metadata.get("ls_provider")),
        operation,
        parameters=parameters,
        server_url=server_url(model),
        node=agent_node(run, metadata),
        messages=prompt,
    )
    if tools := kwargs.get("tools") or kwargs.get("functions"):
        request.tools = partial(blocks.tool_definitions, tools)
    prompts.link(run, request, metadata)
    return request


def provider_of(model: Any, reported: str | None) -> str | None:
    # One class serves both of Google's services, under one name.
    if reported == "google_genai" and (model.__dict__.get("vertexai") or get(model, "client", "vertexai")):
        return "google_vertexai"
    return reported


def server_url(model: Any) -> object:
    for path in _paths_to_url(model.__class__):
        if url := get(model, *path):
            return url
    return None


@lru_cache(maxsize=64)
def _paths_to_url(cls: Any) -> list[tuple[str, ...]]:
    declared = getattr(cls, "model_fields", ())
    paths: list[tuple[str, ...]] = [(name,) for name in _URL_FIELDS if name in declared]
    if in_client := _URLS_IN_CLIENTS.get(cls.__module__.partition(".")[0]):
        paths.insert(0, in_client)
    return paths
