"""Other instrumentors of the SDK are its trace processors. A step that one traces gets no second span."""

from enum import Enum
from typing import Any

from agents.tracing import setup

from bagtag.integrations.frameworks.model_apis.fields import get

_TOOLS_ONLY = "opentelemetry.instrumentation.genai."
"""This one leaves model calls to an instrumentor of the model's client."""
_ALL_STEPS = ("openinference.", "opentelemetry.", "logfire.", "microsoft.opentelemetry.")


class Traced(Enum):
    NOTHING = "nothing"
    TOOLS = "tools"
    ALL_STEPS = "all steps"


def traced_by_others(config: Any) -> Traced:
    # `get_trace_provider()` would make a provider, and with it the client that uploads to OpenAI.
    provider = getattr(setup, "GLOBAL_TRACE_PROVIDER", None)
    if provider is None or getattr(provider, "_disabled", False) or get(config, "tracing_disabled"):
        return Traced.NOTHING
    traced = Traced.NOTHING
    for listener in (provider, *getattr(getattr(provider, "_multi_processor", None), "_processors", ())):
        module = type(listener).__module__
        if module.startswith(_TOOLS_ONLY):
            traced = Traced.TOOLS
        elif module.startswith(_ALL_STEPS):
            return Traced.ALL_STEPS
    return traced
