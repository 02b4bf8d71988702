"""Other instrumentors of the SDK are its trace processors. While one listens, the steps are left to it."""

from typing import Any

from agents.tracing import setup

_MAKE_SPANS = ("openinference.", "opentelemetry.", "logfire.", "microsoft.opentelemetry.")


def are_listening(config: Any) -> bool:
    # `get_trace_provider()` would make a provider, and with it the client that uploads to OpenAI.
    provider: Any = getattr(setup, "GLOBAL_TRACE_PROVIDER", None)
    if provider is None or getattr(provider, "_disabled", False):
        return False
    if config.get("tracing_disabled") if isinstance(config, dict) else config and config.tracing_disabled:
        return False
    processors = getattr(getattr(provider, "_multi_processor", None), "_processors", ())
    return any(type(each).__module__.startswith(_MAKE_SPANS) for each in (provider, *processors))
