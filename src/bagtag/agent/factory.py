"""Recognises a framework's agent, or builds one, and gives it tools."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from bagtag.agent.adapter import Adapter


def _is(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: a framework that is not loaded has made nothing."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _adapter_for(native: Any) -> Adapter | None:
    if _is(native, "pydantic_ai.agent.abstract", "AbstractAgent"):
        from bagtag.agent.pydantic_agents import PydanticAIAdapter

        return PydanticAIAdapter(native)
    if _is(native, "langgraph.pregel.main", "Pregel"):
        from bagtag.agent.graphs import GraphAdapter

        return GraphAdapter(native)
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
        self._lock = threading.Lock()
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
        elif self.adapter.integration == "pydantic_ai":
            from pydantic_ai import Tool

            agent = self.adapter.native
            (agent.tool if Tool(function).takes_ctx else agent.tool_plain)(**options)(function)
        else:
            raise TypeError(
                "A compiled graph cannot take more tools; pass a function instead: "
                "Agent(build, model=llm), where build(llm, tools) returns the graph"
            )

    def _as_tool(self, function: Any, options: dict[str, Any]) -> Any:
        """In the form of the model's framework. Every framework takes a plain function too."""
        if _is(self._model, "langchain_core.runnables.base", "Runnable"):
            from langchain_core.tools import BaseTool, tool

            if isinstance(function, BaseTool):
                return function
            described = {} if function.__doc__ else {"description": function.__name__}
            return tool(options.pop("name", function.__name__), **(described | options))(function)
        if _is(self._model, "pydantic_ai.models", "Model"):
            from pydantic_ai import Tool

            return Tool(function, **options)
        if options:
            raise TypeError(
                "Tool options need model= to be a model object, which says what framework they are for"
            )
        return function
