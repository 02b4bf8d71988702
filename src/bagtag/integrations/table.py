"""Everything that bagtag hooks into. Set-up, the instrumentors and `doctor` all read this table.

An integration is a module of this package with one function, `install(patches)`. It is imported when
its library is, and not before.
"""

import threading
from importlib import import_module
from typing import NamedTuple

import wrapt

from bagtag.guard import Guard, warn_once
from bagtag.integrations.patches import Patches


class Integration(NamedTuple):
    name: str
    """Its entry point is `bagtag_<name>`."""
    package: str | None
    """The distribution that it hooks, or `None` for the standard library."""
    after: str
    """The module whose import sets off `install`."""
    module: str
    """The module, under `bagtag.integrations`, that has `install`."""


INTEGRATIONS = (
    Integration("pydantic_ai", "pydantic-ai-slim", "pydantic_ai", "pydantic_ai"),
    Integration("langchain", "langchain-core", "langchain_core.runnables.base", "langchain"),
    Integration("langgraph", "langgraph", "langgraph.pregel.main", "langgraph"),
)

installed: dict[str, Patches] = {}
"""The integrations whose hooks are in place."""

_wanted: set[str] = set()
_waiting: set[str] = set()
_lock = threading.Lock()


def enable(integration: Integration) -> None:
    """Install the hooks now if the library is loaded, or else when it is."""
    with _lock:
        _wanted.add(integration.name)
        if integration.name in _waiting:
            return
        _waiting.add(integration.name)
    wrapt.register_post_import_hook(lambda _: _install(integration), integration.after)


def disable(integration: Integration) -> None:
    with _lock:
        _wanted.discard(integration.name)
        patches = installed.pop(integration.name, None)
    if patches is not None:
        patches.undo()


def _install(integration: Integration) -> None:
    with _lock:
        _waiting.discard(integration.name)
        if integration.name not in _wanted or integration.name in installed:
            return
        patches = installed[integration.name] = Patches()
    with Guard(f"hooking {integration.name}"):
        import_module(f"bagtag.integrations.{integration.module}").install(patches)
    if patches.missing:
        warn_once(
            f"bagtag cannot hook %s in this version of {integration.package}; see `bagtag doctor`",
            ", ".join(patches.missing),
        )
