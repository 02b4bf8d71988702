"""What `Agent` needs from a framework."""

from collections.abc import AsyncGenerator, Generator
from typing import Any, NamedTuple, Protocol

from bagtag.agent.pauses import Interrupt, Paused, Thread


class Call(NamedTuple):
    input: Any
    carrier: Any
    thread: Thread
    options: dict[str, Any]
    """Keywords for the native call."""


class Outcome(NamedTuple):
    output: Any
    raw: Any
    interrupts: tuple[Interrupt, ...] = ()
    pause: Any = None
    """Becomes `Paused.native`."""


class Adapter(Protocol):
    """A stream yields text, and then its `Outcome`."""

    native: Any
    integration: str
    """The row of the integrations' table that follows this framework's runs."""
    keeps_threads: bool
    """Whether the framework stores threads itself, where other processes can find them."""

    def thread_in(self, options: dict[str, Any]) -> str | None:
        """The thread that the caller named in the framework's own way."""

    def question(self, prompt: Any) -> Any:
        """The input for a new turn."""

    def answer(self, paused: Paused, value: Any) -> Any:
        """The input that resumes. Raises `ResumeError` if `value` does not answer the pause."""

    def stored_pause(self, thread: Thread, options: dict[str, Any]) -> Paused | None:
        """The pause that the framework holds for this thread. Called only if it `keeps_threads`."""

    async def astored_pause(self, thread: Thread, options: dict[str, Any]) -> Paused | None: ...

    def run(self, call: Call) -> Outcome: ...

    async def arun(self, call: Call) -> Outcome: ...

    def stream(self, call: Call) -> Generator[str | Outcome]: ...

    def astream(self, call: Call) -> AsyncGenerator[str | Outcome]: ...
