"""What `bagtag.Agent` needs from a framework, and which frameworks offer it."""

from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from bagtag.context.model import RequestContext


class Framework(NamedTuple):
    """Classes are named as `module:Class`, so that no framework is imported in order to recognise one."""

    agent_class: str
    model_class: str
    module: str
    """It has `adapt(agent)`, which gives an `Adapter`, and `as_tool(function, options)`."""


FRAMEWORKS = (
    Framework(
        agent_class="pydantic_ai.agent.abstract:AbstractAgent",
        model_class="pydantic_ai.models:Model",
        module="bagtag.integrations.frameworks.pydantic_ai.adapter",
    ),
    Framework(
        agent_class="langgraph.pregel.main:Pregel",
        model_class="langchain_core.runnables.base:Runnable",
        module="bagtag.integrations.frameworks.langgraph.adapter",
    ),
)


class ResumeError(ValueError):
    """`resume` was refused, for the reason in the message. Any pause is still intact."""


@dataclass(frozen=True)
class Interrupt:
    """One thing that a paused run asks."""

    id: str | None
    value: Any
    """What `interrupt()` was given, or the framework's description of a tool call."""
    tool: str | None = None
    """The tool that waits for approval or for its result, if one does."""
    arguments: dict[str, Any] | None = None


@dataclass
class Thread:
    """One conversation."""

    id: str
    owner: tuple[str | None, str | None] = (None, None)
    """Tenant and user. Callers choose thread ids, so two users' threads of one id are kept apart."""
    memory: Any = None
    """What the adapter keeps in memory for this thread."""


@dataclass(eq=False)
class Paused:
    """A run that waits for an answer."""

    thread: Thread
    context: RequestContext
    native: Any
    """What the adapter needs in order to answer."""
    carrier: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    used: bool = False


def decision(value: object) -> bool | None:
    """True to approve, False to reject, and `None` if `value` is neither."""
    if isinstance(value, str):
        return {"approve": True, "reject": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


class Call(NamedTuple):
    """One turn or resume, ready for the framework."""

    input: Any
    carrier: Any
    thread: Thread
    options: dict[str, Any]
    """Keywords for the native call."""


class Outcome(NamedTuple):
    """How a call ended."""

    output: Any
    raw: Any
    interrupts: tuple[Interrupt, ...] = ()
    pause: Any = None
    """Becomes `Paused.native`."""


class Adapter(Protocol):
    """A stream yields text, and then its `Outcome`."""

    native: Any
    integration: str
    """The row of the registry that follows this framework's runs."""
    keeps_threads: bool
    """Whether the framework stores threads itself, where other processes can find them."""

    carrier_type: object
    """The type that the agent declares for its `deps` or `context`."""

    def add_tool(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        """Raises `TypeError` if the agent cannot take more tools."""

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
