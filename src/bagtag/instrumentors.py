"""The `opentelemetry_instrumentor` entry points: one instrumentor for each row of the table."""

from collections.abc import Collection
from typing import Any, ClassVar

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from bagtag import _setup


class _Instrumentor(BaseInstrumentor):
    """`instrument()` takes `tracer_provider`, `capture_content` and `trusted_hosts`, as `setup()` does."""

    _name: ClassVar[str]

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()  # The hooks wait for the library's import, so its absence is no conflict.

    def _instrument(self, **kwargs: Any) -> None:
        options = {key: kwargs.get(key) for key in ("tracer_provider", "capture_content", "trusted_hosts")}
        _setup.switch_on_unasked({self._name}, **options)

    def _uninstrument(self, **kwargs: Any) -> None:
        _setup.switch_off({self._name})


class AiohttpInstrumentor(_Instrumentor):
    _name = "aiohttp"


class BaggageInstrumentor(_Instrumentor):
    _name = "baggage"


class CeleryInstrumentor(_Instrumentor):
    _name = "celery"


class DeepAgentsInstrumentor(_Instrumentor):
    _name = "deepagents"


class HttpxInstrumentor(_Instrumentor):
    _name = "httpx"


class Httpx2Instrumentor(_Instrumentor):
    _name = "httpx2"


class LangChainInstrumentor(_Instrumentor):
    _name = "langchain"


class LangGraphInstrumentor(_Instrumentor):
    _name = "langgraph"


class LoggingInstrumentor(_Instrumentor):
    _name = "logging"


class McpInstrumentor(_Instrumentor):
    _name = "mcp"


class PydanticAIInstrumentor(_Instrumentor):
    _name = "pydantic_ai"


class RequestsInstrumentor(_Instrumentor):
    _name = "requests"


class StarletteInstrumentor(_Instrumentor):
    _name = "starlette"


class ThreadsInstrumentor(_Instrumentor):
    _name = "threads"
