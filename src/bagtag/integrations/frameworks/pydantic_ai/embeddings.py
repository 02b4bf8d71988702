"""Embeddings, through `Embedder`."""

from contextlib import suppress
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.integrations.frameworks.pydantic_ai.messages import read_usage
from bagtag.integrations.frameworks.pydantic_ai.runs import FRAMEWORK
from bagtag.tracing import wrappers
from bagtag.tracing.operations import ModelCall
from bagtag.tracing.records import ModelRequest, ModelResponse, RunInfo
from bagtag.tracing.wrappers import Args, Kwargs

_MODULE = "pydantic_ai.embeddings"


def install(patches: Patches) -> None:
    def hook() -> None:
        if patches.require(f"{_MODULE}:Embedder._get_model"):
            wrappers.trace(patches, f"{_MODULE}:Embedder.embed", _begin)

    patches.after_import(_MODULE, hook)


def _begin(embedder: Any, args: Args, kwargs: Kwargs) -> ModelCall | None:
    model = None
    with suppress(Exception):  # The embedder is about to raise the same, for a model that it cannot make.
        model = embedder._get_model()
    if model is None:
        return None
    call = ModelCall(
        ModelRequest(model.model_name, model.system, "embeddings", server_url=model.base_url),
        own_run=RunInfo(name=model.model_name, framework=FRAMEWORK, kind="workflow"),
        traced_elsewhere=type(model).__name__ == "InstrumentedEmbeddingModel",
    )
    call.read_result = _read_result
    return call


def _read_result(result: Any) -> ModelResponse:
    if result is None:
        return ModelResponse()
    usage = read_usage(result.usage)
    if usage is not None:
        usage.output_tokens = None
    dimensions = len(result.embeddings[0]) if len(result.embeddings) else None
    return ModelResponse(result.model_name, result.provider_response_id, usage=usage, dimensions=dimensions)
