"""`Agent` on a PydanticAI agent."""

import asyncio
import warnings
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, Tool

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


def adapt(agent: Any) -> "PydanticAIAdapter":
    return PydanticAIAdapter(agent)


def as_tool(function: Callable[..., Any], options: dict[str, Any]) -> object:
    return Tool(function, **options)


class PydanticAIAdapter:
    integration = "pydantic_ai"
    keeps_threads = False

    def __init__(self, agent: Any) -> None:
        self.native = agent
        self.carrier_type: object = agent.deps_type

    def add_tool(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        register = self.native.tool if Tool(function).takes_ctx else self.native.tool_plain
        register(**options)(function)

    def thread_in(self, options: dict[str, Any]) -> str | None:
        if (conversation := options.get("conversation")) is not None:
            return clean_id(conversation.conversation_id)
        return clean_id(options.get("conversation_id"))

    def question(self, prompt: Any) -> dict[str, Any]:
        return {"user_prompt": prompt}

    def answer(self, paused: Paused, value: Any) -> dict[str, Any]:
        asked: DeferredToolRequests = paused.native.output
        results = value if isinstance(value, DeferredToolResults) else _results(asked, value)
        if (left := asked.remaining(results)) is not None:
            waiting = ", ".join(call.tool_call_id for call in (*left.approvals, *left.calls))
            raise ResumeError(f"These tool calls need an answer too; give a dict by call id: {waiting}")
        history = paused.native.all_messages()
        return {"message_history": history, "deferred_tool_results": results, "conversation": None}

    def stored_pause(self, thread: Thread, options: dict[str, Any]) -> None:
        return None

    async def astored_pause(self, thread: Thread, options: dict[str, Any]) -> None:
        return None

    def run(self, call: Call) -> Outcome:
        return _outcome(call, self.native.run_sync(**_keywords(call)))

    async def arun(self, call: Call) -> Outcome:
        return _outcome(call, await self.native.run(**_keywords(call)))

    def stream(self, call: Call) -> Generator[str | Outcome]:
        # `run_stream_sync` would end the run at the first text, before any tool that follows it.
        loop, items = _event_loop(), self.astream(call)
        try:
            while (item := loop.run_until_complete(anext(items, None))) is not None:
                yield item
        finally:
            loop.run_until_complete(items.aclose())

    async def astream(self, call: Call) -> AsyncGenerator[str | Outcome]:
        async with self.native.run_stream_events(**_keywords(call)) as events:
            async for event in events:
                kind = event.event_kind
                if kind == "part_delta" and event.delta.part_delta_kind == "text":
                    yield event.delta.content_delta
                elif kind == "part_start" and event.part.part_kind == "text" and event.part.content:
                    yield event.part.content
                elif kind == "agent_run_result":
                    result = event.result
        yield _outcome(call, result)


def _keywords(call: Call) -> dict[str, Any]:
    # The variable that PydanticAI would name the agent after is one of ours.
    keywords = {"infer_name": False, **call.options, **call.input, "deps": call.carrier}
    if keywords.get("conversation") is None:
        keywords.setdefault("conversation_id", call.thread.id)
        keywords.setdefault("message_history", call.thread.memory)
    return keywords


def _outcome(call: Call, result: Any) -> Outcome:
    asked = result.output
    if not isinstance(asked, DeferredToolRequests):
        call.thread.memory = result.all_messages()
        return Outcome(asked, result)
    calls = (*asked.approvals, *asked.calls)
    interrupts = tuple(Interrupt(c.tool_call_id, c, c.tool_name, c.args_as_dict()) for c in calls)
    return Outcome(None, result, interrupts, result)


def _results(asked: DeferredToolRequests, value: Any) -> DeferredToolResults:
    approvals = [call.tool_call_id for call in asked.approvals]
    calls = [call.tool_call_id for call in asked.calls]
    if isinstance(value, Mapping) and value and value.keys() <= {*approvals, *calls}:
        answers = value
    else:
        answers = dict.fromkeys(approvals or calls[:1], value)
    return asked.build_results(
        approvals={call: _approval(answers[call]) for call in approvals if call in answers},
        calls={call: answers[call] for call in calls if call in answers},
    )


def _approval(value: Any) -> Any:
    if getattr(value, "kind", None) in ("tool-approved", "tool-denied"):
        return value
    if (approved := decision(value)) is None:
        raise ResumeError(f'A tool waits for approval: answer "approve" or "reject", not {value!r}')
    return approved


def _event_loop() -> asyncio.AbstractEventLoop:
    """The thread's own loop, which `run_sync` uses too: a model's connections belong to one loop."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            loop = asyncio.get_event_loop()
        except RuntimeError:
            loop = None
    if loop is None or loop.is_closed():
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop
