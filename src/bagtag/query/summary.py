"""Sums spans up: who asked, how it ended, how long it took and how many tokens it used."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from bagtag import names
from bagtag.query.model import Span
from bagtag.query.tree import Node, walk

Interval = tuple[datetime, datetime]

# Another instrumentor may have made the model spans, under its own names.
_TOKEN_NAMES = (
    (names.INPUT_TOKENS, names.OUTPUT_TOKENS),
    ("gen_ai.usage.prompt_tokens", "gen_ai.usage.completion_tokens"),
    ("llm.token_count.prompt", "llm.token_count.completion"),
)
_WORST_FIRST = ("failed", "unfinished", "interrupted", "cancelled")


class Tokens(NamedTuple):
    input: int
    output: int


@dataclass(frozen=True, slots=True)
class Summary:
    request_id: str
    user_id: str | None
    session_id: str | None
    parent_id: str | None
    agent_id: str | None
    tags: tuple[str, ...]
    metadata: dict[str, Any]
    outcome: str
    """A run's outcome; `unfinished` if a run's span has not arrived; `resumed` if another request went on."""
    error: str | None
    """Why the request failed."""
    start: datetime
    end: datetime
    duration: timedelta
    """The time in which something ran. It leaves out pauses."""
    input_tokens: int
    output_tokens: int
    span_count: int


def summarize(request_id: str, roots: list[Node]) -> Summary:
    """Totals are over all the spans. Identity is that of `request_id`, unless it has no span of its own."""
    nodes = list(walk(roots))
    stamped = sorted((node.span for node in nodes if node.span.request_id), key=lambda span: span.start)
    own = [span for span in stamped if span.request_id == request_id] or stamped

    def first(name: str, spans: list[Span]) -> str | None:
        return next(filter(None, (span.text(name) for span in spans)), None)

    user_id = first(names.USER_ID, own)
    # Another user who resumed under this id has a session and labels of their own.
    theirs = [span for span in own if span.text(names.USER_ID) in (user_id, None)]
    metadata: dict[str, Any] = {}
    for span in theirs:
        metadata |= {key: value for key, value in span.metadata.items() if key not in metadata}
    outcome, error = _ending(nodes)
    tokens = counted_tokens(nodes).values()
    return Summary(
        request_id=request_id,
        user_id=user_id,
        session_id=first(names.SESSION_ID, theirs),
        parent_id=first(names.PARENT_ID, own) if own is not stamped else None,
        agent_id=first(names.AGENT_ID, own),
        tags=tuple(dict.fromkeys(tag for span in theirs for tag in span.tags)),
        metadata=metadata,
        outcome=outcome,
        error=error,
        start=stamped[0].start,
        end=max(span.end for span in stamped),
        duration=sum((end - start for start, end in busy(nodes)), timedelta()),
        input_tokens=sum(count.input for count in tokens),
        output_tokens=sum(count.output for count in tokens),
        span_count=len(nodes),
    )


def langfuse_tokens(usage: dict[str, Any]) -> tuple[int | None, int | None]:
    """Langfuse keeps cached and reasoning tokens apart from the rest, as `input_cache_read` and the like."""

    def total(*starts: str) -> int | None:
        counts = [count for name, count in usage.items() if name.startswith(starts) and type(count) is int]
        return sum(counts) if counts else None

    return total("input", "prompt"), total("output", "completion")


def _tokens(span: Span) -> Tokens | None:
    pairs = [(span.attributes.get(a), span.attributes.get(b)) for a, b in _TOKEN_NAMES]
    for pair in (*pairs, langfuse_tokens(span.json_object("langfuse.observation.usage_details"))):
        if pair != (None, None):
            counts = (str(count).removesuffix(".0") for count in pair)
            return Tokens(*(int(count) if count.isdecimal() else 0 for count in counts))
    return None


def counted_tokens(nodes: list[Node]) -> dict[Node, Tokens]:
    """The innermost spans that report usage, since those around them repeat it. `nodes` is from `walk`."""
    counted, covered = {}, set()
    for node in reversed(nodes):
        if node not in covered and (tokens := _tokens(node.span)) and any(tokens):
            counted[node] = tokens
        if node in covered or node in counted:
            covered.add(node.parent)
    return counted


def busy(nodes: Iterable[Node]) -> list[Interval]:
    """The separate stretches of time in which the request worked, in order."""
    nodes = list(nodes)
    # A span that stays open around both a pause and its resume is only waiting.
    waiting = set()
    for node in nodes:
        above = node.parent
        while node.resumes and above and above not in waiting:
            if above.span.start < node.resumes.span.end and above.span.end > node.span.start:
                waiting.add(above)
            above = above.parent
    stretches: list[Interval] = []
    working = (node.span for node in nodes if node.span.request_id and node not in waiting)
    for start, end in sorted((span.start, span.start + span.duration) for span in working):
        if stretches and start <= stretches[-1][1]:
            stretches[-1] = stretches[-1][0], max(end, stretches[-1][1])
        else:
            stretches.append((start, end))
    return stretches


def _ending(nodes: list[Node]) -> tuple[str, str | None]:
    """The worst outcome among the outermost runs that were neither resumed nor tried again."""
    has_run = set()
    for node in reversed(nodes):
        if node.outcome or node in has_run:
            has_run.add(node.parent)
    resumed = {node.resumes for node in nodes}
    endings: list[tuple[str, Span]] = []
    for node in nodes:
        span = node.span
        if node.in_run or node in resumed or not span.request_id:
            continue
        if node.outcome:
            endings.append((node.outcome, span))
        elif (
            node.parent is None
            and span.parent_span_id
            and span.attributes.keys() & {names.NODE, names.OPERATION}
        ):
            endings.append(("unfinished", span))
        elif not (node.parent and node.parent.span.request_id) and (node in has_run or not has_run):
            # The application's own outermost span, such as its server's.
            endings.append(("failed" if span.status == "error" else "completed", span))
    endings.sort(key=lambda ending: ending[1].start)
    last_start = {(span.name, span.request_id, span.text(names.USER_ID)): span.start for _, span in endings}
    standing = {
        outcome: span
        for outcome, span in endings
        if outcome == "interrupted"
        or last_start[span.name, span.request_id, span.text(names.USER_ID)] <= span.end
    }
    outcome = next((word for word in _WORST_FIRST if word in standing), "completed")
    return outcome, standing[outcome].error if outcome == "failed" else None
