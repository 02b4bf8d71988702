"""What is asked of a back end, what it hands over, and how it can fail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from bagtag.analysis.calls import Billed, PriceClass, Tokens
from bagtag.analysis.spans import EPOCH, Event, Span, SpanRef, time_at

__all__ = [
    "EPOCH",
    "AmbiguousError",
    "BackendError",
    "Billed",
    "Event",
    "Filters",
    "NotFoundError",
    "PriceClass",
    "Span",
    "SpanRef",
    "Tokens",
    "Totals",
    "UnsupportedError",
    "UsageKey",
    "time_at",
]

UsageKey = Literal["tenant", "user", "session", "agent", "model", "tool", "day"]


class BackendError(Exception):
    """A back end could not be read. The message is one line that names it and the cause."""


class UnsupportedError(BackendError):
    """This back end cannot answer the question. The message names those that can."""

    def __init__(self, where: str, question: str, able: Sequence[str] = ("local",)) -> None:
        """`question` completes "cannot ...", as in `filter by feedback`. `able` holds values of `--from`."""
        advice = " or ".join(f"--from {name}" for name in able)
        super().__init__(f"{where} cannot {question}; use {advice}")


class NotFoundError(LookupError):
    """Nothing has the id. The message says where bagtag looked."""


class AmbiguousError(NotFoundError):
    """Several requests fit what was given. The message lists them."""

    def __init__(self, message: str, request_ids: Sequence[str]) -> None:
        super().__init__(message)
        self.request_ids = tuple(request_ids)


@dataclass(frozen=True, slots=True)
class Filters:
    """What a search asks for. A request must meet every condition that is set.

    An id, a tag or a metadata value is met if any span of the request has it, and different spans may
    meet different conditions. Times are in UTC.
    """

    user_id: str | None = None
    session_id: str | None = None
    agent_id: str | None = None
    thread_id: str | None = None
    tags: tuple[str, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Values are text. A number or a boolean is spelled as in JSON. `--tenant` is the key `tenant`."""
    outcome: str | None = None
    """`completed`, `failed`, `cancelled`, `interrupted`, `resumed` or `unfinished`."""
    feedback: Mapping[str, str] = field(default_factory=dict)
    """The latest feedback of each name has this value, spelled by `analysis.feedback.spelled`."""
    since: datetime | None = None
    """Some span of the request started at this time or later. For `usage`, its first span did."""
    until: datetime | None = None
    """The request's first span started before this time."""
    notable: bool = False
    """Some span of the request has error status, or one of `analysis.summary.NOTABLE_NAMES`."""
    limit: int = 20
    """How many requests the caller wants. For a reader it is only a hint for the size of a page."""

    @property
    def failed(self) -> bool:
        """Every failed request has a span with error status, though not every such request has failed."""
        return self.outcome == "failed"


class Totals(NamedTuple):
    """All that a back end knows about one value of a usage key, such as one tenant. It holds no price.

    Only spans with a request id count, and a span that is stored twice counts once. A *request* is
    one line of `find`: the spans of one id and one user, together with anonymous spans in the same
    tree and with another user's resume under that id. Filters choose whole requests. A *model call*
    is what `analysis.calls.model_calls` finds.

    | Key                   | Taken from              | `failed` counts | `calls`     | Times of  |
    |-----------------------|-------------------------|-----------------|-------------|-----------|
    | tenant, user, session | the request's first one | requests        | model calls | requests  |
    | day                   | its start, in UTC       | requests        | model calls | requests  |
    | agent                 | each run and model call | runs            | model calls | runs      |
    | model                 | each model call         | calls           | model calls | calls     |
    | tool                  | each `execute_tool`     | calls           | tool calls  | calls     |

    `requests` counts the requests in which the value occurs. Only `Filters.notable` requests count,
    so that probes do not skew the times.
    A request's time is the length of the union of its spans. A run has `bagtag.run.outcome`, and it
    and a model call belong to their own `bagtag.agent_id`. A model is the first of `MODEL_NAMES`,
    and a tool is `gen_ai.tool.name`. A call has failed if its status is an error.
    """

    key: str | None
    """`None` stands for what has no such value. A day is `YYYY-MM-DD`."""
    requests: int
    failed: int
    calls: int
    p50: float | None
    """Seconds. Of n times in rising order, the one at index `floor(0.5 * n)`. `None` with no times."""
    p95: float | None
    """The same, at `floor(0.95 * n)`."""
    billed: Sequence[Billed]
    """Empty for a tool. A call that failed and reported no usage is in none. A class may be repeated."""
