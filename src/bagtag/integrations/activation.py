"""Switches the registry's rows on and off."""

from importlib import import_module

from bagtag import runtime
from bagtag.compat.patching import Patches
from bagtag.registry import INTEGRATIONS, Integration


def enable(integration: Integration) -> None:
    """Install the row's patches now if its library is loaded, or else when it is."""
    patches = Patches(integration.package or integration.name)
    if runtime.current.patches.setdefault(integration.name, patches) is not patches:
        return

    def install() -> None:
        import_module(integration.module, "bagtag.integrations").install(patches)

    patches.after_import(integration.after_import, install)


def disable(integration: Integration) -> None:
    patches = runtime.current.patches.pop(integration.name, None)
    if patches is not None:
        patches.undo()


def require(name: str) -> None:
    """Keep a row on until `shutdown()`, with or without `setup()`, unless the user has switched it off."""
    if name not in runtime.current.required:
        with runtime.lock:
            runtime.current.required.add(name)
            if not runtime.current.settings.is_switched_off(name):
                enable(INTEGRATIONS[name])


def apply() -> None:
    """Switch on exactly the rows that the runtime asks for, and those that they need."""
    current = runtime.current
    needed = current.required | _with_requirements(current.requested)
    if current.requested:
        needed.update(row.name for row in INTEGRATIONS.values() if row.always)
    wanted = current.requested | {name for name in needed if not current.settings.is_switched_off(name)}

    for integration in reversed(INTEGRATIONS.values()):
        if integration.name not in wanted:
            disable(integration)
    for integration in INTEGRATIONS.values():
        if integration.name in wanted:
            enable(integration)


def _with_requirements(names: set[str]) -> set[str]:
    """`names`, the rows that they require, the rows that those require, and so on."""
    found: set[str] = set()
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending.extend(INTEGRATIONS[name].requires)
    return found
