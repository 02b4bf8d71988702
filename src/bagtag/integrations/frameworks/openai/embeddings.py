"""Reads the embeddings API."""

from collections.abc import Mapping
from typing import Any

from bagtag.integrations.frameworks.model_apis.fields import get, items, text
from bagtag.integrations.frameworks.openai.usage import read_usage
from bagtag.tracing.records import ModelRequest, ModelResponse

_BYTES_IN_A_FLOAT = 4


def read_request(body: Mapping[str, Any]) -> ModelRequest:
    return ModelRequest(text(body, "model"), operation="embeddings")


def read_response(reply: object) -> ModelResponse:
    first = next(iter(items(reply, "data")), None)
    return ModelResponse(
        model=get(reply, "model"), usage=read_usage(get(reply, "usage")), dimensions=_dimensions(first)
    )


def _dimensions(entry: object) -> int | None:
    # The client asks for base64 unless it is told otherwise.
    if encoded := text(entry, "embedding").rstrip("="):
        return len(encoded) * 3 // 4 // _BYTES_IN_A_FLOAT
    return len(items(entry, "embedding")) or None
