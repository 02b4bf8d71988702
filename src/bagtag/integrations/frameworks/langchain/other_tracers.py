"""Finds other tracers among LangChain's callback handlers, so that nothing gets a second span."""

import sys
from functools import lru_cache
from typing import Any

from bagtag import runtime
from bagtag.compat.patching import Patches
from bagtag.guard import Guard
from bagtag.integrations import activation
from bagtag.integrations.frameworks.langchain.config import enclosing_config
from bagtag.registry import INTEGRATIONS

_TRACERS = ("langfuse.", "openinference.", "opentelemetry.")
_INSTRUMENTORS = "opentelemetry.instrumentation.instrumentor"


def install(patches: Patches) -> None:
    target = f"{_INSTRUMENTORS}:BaseInstrumentor.instrument"
    patches.after_import(_INSTRUMENTORS, lambda: patches.wrap(target, _stay_outermost))


def _stay_outermost(wrapped: Any, instrumentor: object, args: Any, kwargs: Any) -> Any:
    """Hook again after another instrumentor of LangChain.

    One that wraps bagtag's streams enters its context inside their isolation, and fails to leave it outside.
    """
    result = wrapped(*args, **kwargs)
    module = type(instrumentor).__module__
    if module.startswith("opentelemetry.") and "langchain" in module:
        with Guard("hooking LangChain again"):
            for name in runtime.current.patches.keys() & {"langchain", "langgraph"}:
                activation.disable(INTEGRATIONS[name])
                activation.enable(INTEGRATIONS[name])
    return result


def traced_elsewhere(*callbacks: Any) -> bool:
    """Each argument is a callback manager, a list of handlers or `None`."""
    managed = False
    for given in callbacks:
        if given is not None:
            managed = managed or not isinstance(given, list)
            for handler in getattr(given, "handlers", given):
                if _is_tracer(handler.__class__):
                    return True
    if managed or (base := sys.modules.get("langchain_core.callbacks.base")) is None:
        return False
    # Instrumentors add their handler to each manager as it is made.
    manager = base.BaseCallbackManager
    return hasattr(manager.__init__, "__wrapped__") and traced_elsewhere(manager([]))


@lru_cache(maxsize=64)
def _is_tracer(handler: Any) -> bool:
    return any(cls.__module__.startswith(_TRACERS) for cls in handler.__mro__)


def callbacks_in(config: Any) -> tuple[Any, Any]:
    """The callbacks of a call with this config: its own, and those of the runnable around it."""
    around = enclosing_config()
    return config and config.get("callbacks"), around and around.get("callbacks")
