"""What a call of `Agent` gives back."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from bagtag.context.model import RequestContext
from bagtag.integrations.frameworks.adapter import Interrupt, ResumeError


class Resumers(NamedTuple):
    """The two ways to resume one pause. Each takes the answer and the call's keywords."""

    asynchronous: Callable[[Any, dict[str, Any]], Awaitable["AgentResult"]]
    synchronous: Callable[[Any, dict[str, Any]], "AgentResult"]


@dataclass(frozen=True)
class AgentResult:
    """How one call of `Agent` ended.

    Example:
        >>> result = agent.run_sync("Refund order 7")
        >>> if result.is_interrupted():
        ...     result = result.resume_sync("approve")
    """

    output: Any
    """The reply's text or structured output, or a graph's state if it has no messages. `None` at a pause."""
    interrupts: tuple[Interrupt, ...]
    """What the paused run asks."""
    request_context: RequestContext
    trace_id: str | None
    raw: Any = field(repr=False)
    """What the framework returned."""
    _resumers: Resumers | None = field(repr=False, compare=False)

    def is_interrupted(self) -> bool:
        """Whether the run has paused, and waits for `resume`."""
        return bool(self.interrupts)

    async def resume(self, value: Any = None, **options: Any) -> "AgentResult":
        """Resume this very pause. It takes what `Agent.resume` takes."""
        return await self._resumers_of_pause().asynchronous(value, options)

    def resume_sync(self, value: Any = None, **options: Any) -> "AgentResult":
        """`resume`, for code that is not async."""
        return self._resumers_of_pause().synchronous(value, options)

    def _resumers_of_pause(self) -> Resumers:
        if self._resumers is None:
            raise ResumeError("Nothing to resume: this run finished without a pause")
        return self._resumers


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
