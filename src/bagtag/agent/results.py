"""What a call of `Agent` gives back."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from bagtag.agent.pauses import Interrupt, Paused, ResumeError
from bagtag.context.model import RequestContext

if TYPE_CHECKING:
    from bagtag.agent.agent import Agent


@dataclass(frozen=True)
class AgentResult:
    output: Any
    """The reply's text or structured output, or a graph's state if it has no messages. `None` at a pause."""
    interrupts: tuple[Interrupt, ...]
    """What the paused run asks."""
    request_context: RequestContext
    trace_id: str | None
    raw: Any = field(repr=False)
    """What the framework returned."""
    _agent: Agent = field(repr=False)
    _paused: Paused | None = field(repr=False)

    def is_interrupted(self) -> bool:
        return bool(self.interrupts)

    async def resume(self, value: Any = None, **options: Any) -> AgentResult:
        """Resume this very pause. It takes what `Agent.resume` takes."""
        return await self._agent._resume(value, options, self._pause())

    def resume_sync(self, value: Any = None, **options: Any) -> AgentResult:
        return self._agent._resume_sync(value, options, self._pause())

    def _pause(self) -> Paused:
        if self._paused is None:
            raise ResumeError("Nothing to resume: this run finished without a pause")
        return self._paused


class _Stream:
    _result: AgentResult | None = None

    @property
    def result(self) -> AgentResult:
        """There once the stream has been read to its end."""
        if self._result is None:
            raise RuntimeError("The stream has no result until it has been read to its end")
        return self._result


class AsyncStream(_Stream):
    """The reply's text, piece by piece. Leaving an `async with` block around it stops the run."""

    def __init__(self, items: AsyncGenerator[str | AgentResult]) -> None:
        self._items = items

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while not isinstance(item := await anext(self._items), str):
            self._result = item
        return item

    async def aclose(self) -> None:
        await self._items.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()


class SyncStream(_Stream):
    """The reply's text, piece by piece. Leaving a `with` block around it stops the run."""

    def __init__(self, items: Generator[str | AgentResult]) -> None:
        self._items = items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while not isinstance(item := next(self._items), str):
            self._result = item
        return item

    def close(self) -> None:
        self._items.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
