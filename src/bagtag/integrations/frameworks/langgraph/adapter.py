"""`Agent` on a compiled graph, which LangChain's and Deep Agents' agents are."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from contextlib import aclosing, closing
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import BaseTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from bagtag.context.model import EMPTY
from bagtag.context.values import clean_id
from bagtag.integrations.frameworks.adapter import (
    Call,
    Interrupt,
    Outcome,
    Paused,
    ResumeError,
    Thread,
    decision,
)
from bagtag.integrations.frameworks.langgraph import checkpoints

_INTERRUPT = "__interrupt__"
_MODES = ["updates", "values"]


def adapt(graph: Any) -> "GraphAdapter":
    return GraphAdapter(graph)


def as_tool(function: Any, options: dict[str, Any]) -> object:
    if isinstance(function, BaseTool):
        return function
    described = {} if function.__doc__ else {"description": function.__name__}
    return tool(options.pop("name", function.__name__), **(described | options))(function)


class GraphAdapter:
    integration = "langgraph"

    def __init__(self, graph: Any) -> None:
        self.native = graph
        self.keeps_threads = bool(graph.checkpointer)
        self.carrier_type: object = graph.context_schema

    def add_tool(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        raise TypeError(
            "A compiled graph cannot take more tools; pass a function instead: "
            "Agent(build, model=llm), where build(llm, tools) returns the graph"
        )

    def thread_in(self, options: dict[str, Any]) -> str | None:
        return clean_id(((options.get("config") or {}).get("configurable") or {}).get("thread_id"))

    def question(self, prompt: Any) -> Any:
        if not isinstance(prompt, str):
            return prompt
        if "messages" in self.native.channels:
            return {"messages": [HumanMessage(prompt)]}
        if isinstance(self.native.output_channels, str):
            return prompt  # An `@entrypoint` takes any value.
        raise TypeError("This graph's state has no `messages`, so give it a dict and not a string")

    def answer(self, paused: Paused, value: Any) -> Any:
        asked = paused.native
        if isinstance(value, Command):
            return value
        if not asked:
            if decision(value) is False:
                raise ResumeError(
                    "The graph stopped at a static interrupt, which can go on but cannot be rejected"
                )
            return None
        if isinstance(value, Mapping) and value and value.keys() <= {interrupt.id for interrupt in asked}:
            return Command(resume={i.id: _answer(i.value, value[i.id]) for i in asked if i.id in value})
        return Command(resume={interrupt.id: _answer(interrupt.value, value) for interrupt in asked})

    def stored_pause(self, thread: Thread, options: dict[str, Any]) -> Paused | None:
        return _as_paused(thread, checkpoints.read(self.native, self._config(thread, options)))

    async def astored_pause(self, thread: Thread, options: dict[str, Any]) -> Paused | None:
        return _as_paused(thread, await checkpoints.aread(self.native, self._config(thread, options)))

    def run(self, call: Call) -> Outcome:
        return _Reader(self.native.invoke(call.input, **self._keywords(call, _MODES))).outcome()

    async def arun(self, call: Call) -> Outcome:
        return _Reader(await self.native.ainvoke(call.input, **self._keywords(call, _MODES))).outcome()

    def stream(self, call: Call) -> Generator[str | Outcome]:
        reader = _Reader()
        with closing(self.native.stream(call.input, **self._keywords(call, [*_MODES, "messages"]))) as chunks:
            yield from filter(None, map(reader.read, chunks))
        yield reader.outcome()

    async def astream(self, call: Call) -> AsyncGenerator[str | Outcome]:
        reader = _Reader()
        keywords = self._keywords(call, [*_MODES, "messages"])
        async with aclosing(self.native.astream(call.input, **keywords)) as chunks:
            async for chunk in chunks:
                if text := reader.read(chunk):
                    yield text
        yield reader.outcome()

    def _config(self, thread: Thread, options: dict[str, Any]) -> dict[str, Any]:
        config = options.get("config") or {}
        configurable = {"thread_id": thread.id, **(config.get("configurable") or {})}
        if self.native.checkpointer is None:
            # One saver for each thread, so that forgetting a thread is dropping a reference.
            thread.memory = configurable["__pregel_checkpointer"] = thread.memory or InMemorySaver()
        return {**config, "configurable": configurable}

    def _keywords(self, call: Call, modes: list[str]) -> dict[str, Any]:
        defaults = {"durability": "exit"} if self.native.checkpointer is None else {}
        return {
            **defaults,
            "output_keys": self.native.output_channels,
            **call.options,
            "config": self._config(call.thread, call.options),
            "context": call.carrier,
            "stream_mode": modes,
        }


class _Reader:
    """Finds the final state and the interrupts among a run's chunks, which saves reading the checkpoint."""

    def __init__(self, chunks: Any = ()) -> None:
        self._state: Any = None
        self._interrupts: list[Any] | None = None
        for chunk in chunks:
            self.read(chunk)

    def read(self, chunk: tuple[str, Any]) -> str | None:
        """Returns the text that the chunk adds to the reply."""
        mode, data = chunk
        if mode == "messages":
            return str(data[0].text) if isinstance(data[0], AIMessage) else None
        if mode == "values":
            self._state = data
        elif isinstance(data, dict) and _INTERRUPT in data:
            self._interrupts = [*(self._interrupts or ()), *data[_INTERRUPT]]
        return None

    def outcome(self) -> Outcome:
        state, asked = self._state, self._interrupts
        if asked is None:
            return Outcome(_output(state), state)
        raw = {**(state if isinstance(state, dict) else {}), _INTERRUPT: asked} if asked else state
        described = tuple(item for interrupt in asked for item in _describe(interrupt))
        return Outcome(None, raw, described or (Interrupt(None, "static interrupt"),), asked)


def _output(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    if state.get("structured_response") is not None:
        return state["structured_response"]
    if not (messages := state.get("messages")):
        return state
    last = messages[-1]
    if isinstance(last, dict | tuple):  # A state with no reducer keeps messages as they were written.
        return last.get("content") if isinstance(last, dict) else last[-1]
    return str(getattr(last, "text", last))


def _as_paused(thread: Thread, found: checkpoints.Found) -> Paused | None:
    if found.interrupts is None:
        return None
    return Paused(thread, EMPTY if found.pause is None else found.pause.context, list(found.interrupts))


def _approvals(asked: Any) -> list[Any] | None:
    """The tool calls that LangChain's approval middleware asks about, or `None` for a bare `interrupt()`."""
    if not isinstance(asked, dict):
        return None
    if asked.get("type") == "tool_approval" and "tool_call_id" in asked:
        return [asked]
    return asked["action_requests"] if {"action_requests", "review_configs"} <= asked.keys() else None


def _describe(interrupt: Any) -> Iterator[Interrupt]:
    if (calls := _approvals(interrupt.value)) is None:
        yield Interrupt(interrupt.id, interrupt.value)
    for call in calls or ():
        yield Interrupt(interrupt.id, call, call["name"], call["args"])


def _answer(asked: Any, value: Any) -> Any:
    if (calls := _approvals(asked)) is None or isinstance(value, Mapping):
        return value
    if (approved := decision(value)) is None:
        raise ResumeError(
            f'A tool waits for approval: answer "approve", "reject" or a decision, not {value!r}'
        )
    word = "approve" if approved else "reject"
    for review in asked.get("review_configs", ()):
        if word not in review["allowed_decisions"]:
            raise ResumeError(
                f"{review['action_name']} allows only: {', '.join(review['allowed_decisions'])}"
            )
    return {"decisions": [{"type": word} for _ in calls]} if "action_requests" in asked else {"type": word}
