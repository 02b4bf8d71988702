"""Recognises a framework's agent, or builds one, and gives it tools."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from bagtag.compat.forks import new_lock
from bagtag.integrations.frameworks.adapter import FRAMEWORKS, Adapter


def _is_instance(value: object, class_name: str) -> bool:
    """`isinstance` without an import: a framework that is not loaded has made nothing."""
    module, _, name = class_name.partition(":")
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _adapter_for(native: object) -> Adapter | None:
    for framework in FRAMEWORKS:
        if _is_instance(native, framework.agent_class):
            adapter: Adapter = import_module(framework.module).adapt(native)
            return adapter
    return None


def _not_an_agent(value: object) -> TypeError:
    advice = "call its compile() first" if hasattr(value, "compile") else "or a function that builds one"
    return TypeError(
        f"Agent takes a PydanticAI agent, a LangChain or Deep agent or a compiled graph, {advice}; "
        f"it got {type(value).__name__}"
    )


class Native:
    """The framework's agent. One that comes from a build function is built again after each new tool."""

    def __init__(self, source: Any, model: Any) -> None:
        self._adapter = _adapter_for(source)
        self._build = None if self._adapter else source
        self._model = model
        self._tools: list[Any] = []
        self._lock = new_lock()
        if self._adapter is None and not callable(source):
            raise _not_an_agent(source)
        if self._adapter is not None and model is not None:
            raise TypeError("model= goes with a build function; this agent has its model already")

    @property
    def adapter(self) -> Adapter:
        with self._lock:
            if self._adapter is None and self._build is not None:
                built = self._build(self._model, list(self._tools))
                if (adapter := _adapter_for(built)) is None:
                    raise _not_an_agent(built)
                self._adapter = adapter
            assert self._adapter is not None
            return self._adapter

    def add_tool(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        if self._build is not None:
            with self._lock:
                self._tools.append(self._as_tool(function, options))
                self._adapter = None
        else:
            self.adapter.add_tool(function, options)

    def _as_tool(self, function: Any, options: dict[str, Any]) -> Any:
        """In the form of the model's framework. Every framework takes a plain function too."""
        for framework in FRAMEWORKS:
            if _is_instance(self._model, framework.model_class):
                return import_module(framework.module).as_tool(function, options)
        if options:
            raise TypeError(
                "Tool options need model= to be a model object, which says what framework they are for"
            )
        return function
