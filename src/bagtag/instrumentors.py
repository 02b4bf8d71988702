"""The `opentelemetry_instrumentor` entry points: one class for each row of the registry.

The row whose title is `LangGraph` gives `LangGraphInstrumentor`, and so on.
"""

from collections.abc import Collection
from dataclasses import fields
from typing import Any, ClassVar

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from bagtag import _setup, runtime
from bagtag.registry import INTEGRATIONS
from bagtag.settings import Options


class _Instrumentor(BaseInstrumentor):
    """Switches one integration on or off. `instrument()` takes the arguments of `setup()`."""

    name: ClassVar[str]

    @property
    def is_instrumented_by_opentelemetry(self) -> bool:
        return self.name in runtime.current.requested

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()  # The patches wait for the library's import, so its absence is no conflict.

    # The base class keeps a flag of its own around these two, which `shutdown()` would leave stale.
    def instrument(self, **kwargs: Any) -> None:
        self._instrument(**kwargs)

    def uninstrument(self, **kwargs: Any) -> None:
        self._uninstrument(**kwargs)

    def _instrument(self, **kwargs: Any) -> None:
        arguments = {option.name: kwargs.get(option.name) for option in fields(Options)}
        _setup.auto_instrument([self.name], _setup.options_from(**arguments))

    def _uninstrument(self, **kwargs: Any) -> None:
        _setup.uninstrument(self.name)


_CLASSES = {
    f"{row.title}Instrumentor": type(
        f"{row.title}Instrumentor", (_Instrumentor,), {"name": row.name, "__module__": __name__}
    )
    for row in INTEGRATIONS.values()
}


def __getattr__(name: str) -> type[_Instrumentor]:
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _CLASSES[name]


def __dir__() -> list[str]:
    return list(_CLASSES)
