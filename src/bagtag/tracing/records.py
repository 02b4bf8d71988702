"""The facts that an integration reports. Spans, the content rules and metrics are made from them.

An integration fills in what its library says, in the library's own words, and decides nothing.
Provider names, finish reasons and parameter names are translated for it, and a value that is missing
or of the wrong type is left out.

Content is always given as a function or as `Messages`, so that nothing is read unless it is recorded.
Those are called under a guard. Pass text and objects whole: masking and cutting come later.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bagtag.context.labels import Labels
from bagtag.context.model import RequestContext
from bagtag.tracing.pauses import Pause

Content = Callable[[], object]
"""Gives text, or data such as dicts, lists, models and `Media`. `None` means that there is nothing."""


@dataclass(slots=True)
class Text:
    content: str


@dataclass(slots=True)
class Reasoning:
    content: str


@dataclass(slots=True)
class ToolCallPart:
    """The model asks for a tool. `arguments` is data, or JSON text, which may be broken."""

    id: str | None
    name: str
    arguments: object = None


@dataclass(slots=True)
class ToolResultPart:
    id: str | None
    response: object


@dataclass(slots=True)
class Media:
    """Names something that is never copied. `kind` is `image`, `audio`, `video`, `file` or any other word."""

    kind: str
    mime_type: str | None = None


Part = Text | Reasoning | ToolCallPart | ToolResultPart | Media


@dataclass(slots=True)
class Message:
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    parts: Sequence[Part]
    finish_reason: str | None = None


@dataclass(slots=True)
class Messages:
    """A history in the library's own form, oldest first. Only the items that may be kept are read."""

    items: Sequence[Any] | Callable[[], Sequence[Any]]
    read: Callable[[Any], Iterable[Message]]
    """Gives the messages that one item stands for, in order. Usually that is one."""
    instructions: Callable[[], str | None] | None = None
    """Gives the system prompt, if the library keeps it apart from the history."""


@dataclass(slots=True)
class ToolDefinition:
    name: str
    description: str | None = None
    parameters: object = None
    """The JSON schema of its arguments."""


@dataclass(slots=True)
class Usage:
    """What the provider billed for one request. The first two counts include the others."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cache_write_1h_tokens: int | None = None
    """The part of the cache writes that is kept for an hour, which costs more."""


@dataclass(slots=True)
class Node:
    """One node of a graph or workflow. `step` counts the graph's rounds, as the framework does."""

    name: str
    step: int | None = None


@dataclass(slots=True)
class ModelRequest:
    model: str
    provider: str | None = None
    operation: Literal["chat", "text_completion", "generate_content", "embeddings"] = "chat"
    parameters: Mapping[str, Any] | None = None
    """The call's settings under any provider's names. Only the well-known ones are looked at."""
    streaming: bool = False
    server_url: object = None
    """The client's base URL, as text or as a URL object. Only its host and port are recorded."""
    prompt_name: str | None = None
    """The managed prompt that the request was made from."""
    prompt_version: int | str | None = None
    messages: Messages | None = None
    tools: Callable[[], Iterable[ToolDefinition]] | None = None
    node: Node | None = None
    """The node that the call stands for, if that has no span of its own."""
    span_name: str | None = None
    """What the application named the call. It takes the model's place in the span's name."""


@dataclass(slots=True)
class ModelResponse:
    model: str | None = None
    id: str | None = None
    finish_reasons: Sequence[str | None] = ()
    """One for each choice."""
    usage: Usage | None = None
    service_tier: str | None = None
    time_to_first_chunk: float | None = None
    """In seconds. Leave it out if `ModelCall.first_chunk()` was called."""
    from_cache: bool = False
    """The framework's own cache answered, so `usage` was not billed again."""
    error: str | None = None
    """The type of a failure that the provider reported in a reply."""
    dimensions: int | None = None
    """The length of each embedding."""
    messages: Callable[[], Iterable[Message]] | None = None
    """One for each choice."""


@dataclass(slots=True)
class ToolCall:
    name: str
    id: str | None = None
    arguments: Content | None = None
    node: Node | None = None
    span_name: str | None = None


@dataclass(slots=True)
class ToolResult:
    value: Content | None = None
    error: BaseException | str | None = None
    """A failure that the framework turned into a value: the exception, or a type such as `tool_error`."""


@dataclass(slots=True)
class Retrieval:
    name: str
    query: Content | None = None


@dataclass(slots=True)
class Document:
    content: str
    id: str | None = None
    metadata: Mapping[str, Any] | None = None
    score: float | None = None


@dataclass(slots=True)
class Approval:
    """What a person decided about one tool call. It is recorded with content off too."""

    decision: Literal["approved", "rejected", "edited"]
    tool: str | None = None
    call_id: str | None = None


@dataclass(slots=True, kw_only=True)
class RunInfo:
    name: str
    """Names the span."""
    framework: str
    kind: Literal["agent", "workflow"] = "agent"
    streaming: bool = False

    # What the framework knows of the request. An id that cannot be used is ignored.
    agent_id: object = None
    """The default is `name`."""
    thread_id: object = None
    user_id: object = None
    session_id: object = None
    labels: Labels | None = None
    """A user, session, tags and metadata from a config, which may have come from a client."""
    carrier: object = None
    given: RequestContext | None = None
    """The context that the caller put in the carrier."""

    resuming: bool = False
    pause: Pause | None = None
    """What the paused run saved, if this run resumes one."""
    approvals: Sequence[Approval] = ()
    answer: Content | None = None
    """What the pause was answered with."""

    input: Messages | Content | None = None
    """The new messages, and never the whole state. Anything but `Messages` counts as one user message."""
