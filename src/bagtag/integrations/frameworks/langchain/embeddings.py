"""Embeddings. Their base class has no code that runs, so each class that implements it is hooked."""

import inspect
import sys
from functools import partial
from typing import Any

from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations.frameworks.langchain.config import own_run
from bagtag.integrations.frameworks.langchain.requests import provider_of, server_url
from bagtag.integrations.frameworks.model_apis.fields import items
from bagtag.tracing import wrappers
from bagtag.tracing.operations import ModelCall, is_current
from bagtag.tracing.records import ModelRequest, ModelResponse
from bagtag.tracing.wrappers import Args, Kwargs

_MODULE = "langchain_core.embeddings.embeddings"
_METHODS = ("embed_documents", "embed_query", "aembed_documents", "aembed_query")
_NAME_FIELDS = ("model", "model_name", "model_id")
_guard = Guard("hooking a LangChain embeddings class")


def install(patches: Patches) -> None:
    patches.after_import(_MODULE, partial(_install, patches))


def _install(patches: Patches) -> None:
    base = sys.modules[_MODULE].Embeddings

    def init_subclass(cls: type[Any], /, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)
        with _guard:
            _hook(patches, base, cls)

    patches.replace(f"{_MODULE}:Embeddings.__init_subclass__", lambda _: classmethod(init_subclass))
    for cls in _descendants(base):
        _hook(patches, base, cls)


def _descendants(cls: type) -> set[type]:
    children: list[type] = cls.__subclasses__()
    return set(children).union(*map(_descendants, children))


def _hook(patches: Patches, base: type, cls: type) -> None:
    for name in _METHODS:
        if inspect.isfunction(vars(cls).get(name)):
            wrappers.trace(patches, (cls, name), partial(_begin, base))


def _begin(base: type, model: Any, args: Args, kwargs: Kwargs) -> ModelCall | None:
    fields = getattr(model, "__dict__", {})
    # One that wraps another, such as a cache, makes no request of its own.
    if is_current(model) or any(base in type(value).__mro__ for value in fields.values()):
        return None
    names = (fields.get(field) for field in _NAME_FIELDS)
    name = next((each for each in names if isinstance(each, str) and each), type(model).__name__)
    request = ModelRequest(name.removeprefix("models/"), _provider(model), "embeddings")
    request.server_url = server_url(model)
    call = ModelCall(request, subject=model, own_run=own_run(request.model, None))
    call.read_result = _read_result
    return call


def _provider(model: Any) -> str | None:
    """Embeddings do not report one, but each provider has a package of its own."""
    for cls in type(model).__mro__:
        package = cls.__module__.partition(".")[0]
        if package == "langchain_aws":
            return "bedrock"
        if package == "langchain_openai" and cls.__name__.startswith("Azure"):
            return "azure"
        provider = package.removeprefix("langchain_")
        if provider not in (package, "core", "community", "classic"):
            return provider_of(model, provider)
    return None


def _read_result(result: object) -> ModelResponse:
    """`result` is one vector, or a list of them."""
    numbers = items(result)
    if numbers and isinstance(numbers[0], list):
        numbers = numbers[0]
    return ModelResponse(dimensions=len(numbers) or None)
