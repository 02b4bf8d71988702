"""Everything that bagtag hooks into. Set-up, the instrumentors and `doctor` all read this table.

An integration is the module of this package that has the row's name, with one function,
`install(patches)`. It is imported when its library is, and not before.
"""

import threading
from importlib import import_module
from typing import NamedTuple

from bagtag import env
from bagtag.integrations.patches import Patches


class Integration(NamedTuple):
    name: str
    """Its entry point is `bagtag_<name>`."""
    package: str | None
    """The distribution that it hooks, or `None` for one that is always there."""
    after: str
    """The module whose import sets off `install`."""
    brings: tuple[str, ...] = ()
    """The integrations that it is incomplete without."""


INTEGRATIONS = {
    row.name: row
    for row in (
        Integration("pydantic_ai", "pydantic-ai-slim", "pydantic_ai"),
        Integration("langchain", "langchain-core", "langchain_core", ("langgraph",)),
        Integration("langgraph", "langgraph", "langgraph.pregel.main", ("langchain",)),
        Integration("deepagents", "deepagents", "deepagents", ("langchain", "langgraph")),
        Integration("starlette", "starlette", "starlette.applications", ("baggage",)),
        Integration("httpx", "httpx", "httpx", ("baggage",)),
        Integration("httpx2", "httpx2", "httpx2", ("baggage",)),
        Integration("requests", "requests", "requests", ("baggage",)),
        Integration("aiohttp", "aiohttp", "aiohttp", ("baggage",)),
        Integration("celery", "celery", "celery.app.task", ("baggage",)),
        Integration("mcp", "mcp", "mcp", ("baggage",)),
        Integration("baggage", None, "opentelemetry.baggage.propagation"),
        Integration("threads", None, "concurrent.futures.thread"),
        Integration("logging", None, "logging"),
    )
}

enabled: dict[str, Patches] = {}
"""The integrations that are on. One whose library is not loaded has no patches yet."""

_lock = threading.Lock()


def switched_off() -> set[str]:
    """The integrations that `OTEL_PYTHON_DISABLED_INSTRUMENTATIONS` names."""
    listed = (env.text("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS") or "").lower().replace("-", "_")
    words = listed.replace(",", " ").split()
    return {name for name in INTEGRATIONS if f"bagtag_{name}" in words or "*" in words}


def enable(integration: Integration) -> None:
    """Install the hooks now if the library is loaded, or else when it is."""
    with _lock:
        if integration.name in enabled:
            return
        patches = enabled[integration.name] = Patches(integration.package or integration.name)
    patches.after_import(
        integration.after, lambda: import_module(f"bagtag.integrations.{integration.name}").install(patches)
    )


def disable(integration: Integration) -> None:
    if (patches := enabled.pop(integration.name, None)) is not None:
        patches.undo()
