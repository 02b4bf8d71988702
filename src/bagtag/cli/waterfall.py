"""Lays a story out as rows on a time axis, for the terminal and the page to draw."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import pairwise

from bagtag import names
from bagtag.analysis.calls import Tokens, model_calls
from bagtag.analysis.outcomes import working_periods
from bagtag.analysis.tree import Node, build_tree, walk
from bagtag.cli import wording
from bagtag.query import Span, Story

_KINDS = {
    "invoke_agent": "run",
    "invoke_workflow": "run",
    "chat": "model",
    "text_completion": "model",
    "generate_content": "model",
    "embeddings": "model",
    "execute_tool": "tool",
    "retrieval": "retrieval",
}


@dataclass(eq=False, slots=True)
class Row:
    """A span, or the wait before a resume. All its text is safe to print."""

    kind: str
    """`run`, `node`, `model`, `tool`, `retrieval`, `other` or `wait`."""
    name: str
    start: datetime
    end: datetime
    span: Span | None = None
    notes: list[str] = field(default_factory=list)
    """What differs from the row above it in the tree: user, request, service."""
    state: str | None = None
    """`failed`, `interrupted` or `cancelled`."""
    error: str | None = None
    """Set only where an error began, and not on the spans that it passed through."""
    tokens: Tokens | None = None
    children: "list[Row]" = field(default_factory=list)

    @property
    def duration(self) -> timedelta:
        return self.end - self.start


class Axis:
    """Maps time onto 0 to 1. Long idle stretches are cut short, so that they do not squash the work."""

    def __init__(self, nodes: list[Node]) -> None:
        stretches = working_periods(nodes)
        first = min(node.span.start for node in nodes)
        last = max(node.span.start + node.span.duration for node in nodes)
        self._times = [first, *(time for stretch in stretches for time in stretch), last]
        # These alternate: idle, working, idle, and so on.
        lengths = [(end - start).total_seconds() for start, end in pairwise(self._times)]
        work = sum(lengths[1::2]) or 1e-6
        long = [i for i in range(0, len(lengths), 2) if lengths[i] > work / 2]
        for i in long:
            lengths[i] = work * min(0.2, 0.5 / len(long))
        self._places = [0.0]
        total = sum(lengths) or 1
        for length in lengths:
            self._places.append(self._places[-1] + length / total)
        self.cuts = [(self._places[i], self._places[i + 1]) for i in long]
        """The parts of the axis that are not to scale."""
        self.start, self.length = first, last - first

    def place(self, time: datetime) -> float:
        """Where on the axis a moment is."""
        i = min(max(bisect_right(self._times, time), 1), len(self._times) - 1)
        start, end = self._times[i - 1 : i + 1]
        share = (time - start) / (end - start) if end > start else 1
        return self._places[i - 1] + share * (self._places[i] - self._places[i - 1])


def lay_out(story: Story, *, everything: bool = False) -> tuple[list[Row], Axis]:
    """The top rows, and their axis. Unless `everything`, a span that only repeats its run has no row."""
    nodes = list(walk(build_tree(story.spans)))
    tokens = {span.ref: used for span, used in model_calls(story.spans) if used and any(used)}
    waits = _waits(nodes)
    repeats = set() if everything else _repeated_runs(nodes)
    several_services = len(set(map(wording.service, story.spans))) > 1
    several_users = len({span.text(names.USER_ID) for span in story.spans} - {None}) > 1
    top: list[Row] = []
    rows: dict[Node, Row] = {}
    for node in nodes:
        span = node.span
        if node.parent and node in repeats and span.ref not in tokens:
            rows[node] = rows[node.parent]
            if error := _error_begun_in(node):
                rows[node].error = error
            continue
        row = rows[node] = Row(
            kind=_kind(node, span.ref in tokens),
            name=wording.printable(span.name),
            start=span.start,
            end=span.start + span.duration,
            span=span,
            notes=_notes(node, story, several_users or bool(story.shared_ids), several_services),
            state=_state(node),
            error=_error_begun_in(node),
            tokens=tokens.get(span.ref),
        )
        siblings = rows[node.parent].children if node.parent else top
        siblings += [*waits.get(node, ()), row]
    return top, Axis(nodes)


def _repeated_runs(nodes: list[Node]) -> set[Node]:
    """The spans that a framework which traces itself makes for the very agent that a run's span is about."""
    repeats = set()
    # The run that a span is in, for as long as only wrappers lie between them.
    run_of: dict[Node | None, Node] = {}
    for node in nodes:
        operation = node.span.text(names.OPERATION)
        run = run_of.get(node.parent)
        if node.outcome:
            run_of[node] = node
        elif run is not None and operation is None:
            run_of[node] = run
        elif run is not None and operation in ("invoke_agent", "invoke_workflow"):
            # A name is the operation and then the agent.
            is_same_agent = node.span.name.partition(" ")[2] in ("", run.span.name.partition(" ")[2])
            if is_same_agent and (run.span.error or not node.span.error):
                repeats.add(node)
                run_of[node] = run
    return repeats


def _state(node: Node) -> str | None:
    if node.span.error:
        return "failed"
    outcome = node.outcome or node.span.text(names.REQUEST_OUTCOME)
    return outcome if outcome in ("interrupted", "cancelled") else None


def _error_begun_in(node: Node) -> str | None:
    error = node.span.error
    if error and all(child.span.error != error for child in node.children):
        return wording.one_line(error)
    return None


def _notes(node: Node, story: Story, names_users: bool, names_services: bool) -> list[str]:
    span = node.span
    above = node.parent.span if node.parent else None
    notes = []
    if names.REQUEST_OUTCOME in span.attributes and (status := span.text(names.HTTP_STATUS)):
        notes.append(f"status {status}")
    user = span.text(names.USER_ID)
    if names_users and user and user != (above and above.text(names.USER_ID)):
        notes.append(f"user {user}")
    if span.request_id and span.request_id != ((above and above.request_id) or story.request_id):
        # The heading has the ids in full.
        short = span.request_id if len(span.request_id) < 24 else f"…{span.request_id[-8:]}"
        notes.append(f"request {short}")
    if names_services and wording.service(span) and span.service != (above and above.service):
        notes.append(f"in {span.service}")
    return [wording.printable(note) for note in notes]


def _kind(node: Node, has_tokens: bool) -> str:
    if kind := _KINDS.get(node.span.text(names.OPERATION) or ""):
        return kind
    if node.outcome:
        return "run"
    if names.NODE in node.span.attributes:
        return "node"
    return "model" if has_tokens else "other"


def _waits(nodes: list[Node]) -> dict[Node, list[Row]]:
    """Each wait, under the node that it is drawn before."""
    waits = defaultdict(list)
    in_resume: set[Node | None] = set()
    for node in nodes:
        if node.resumes or node.parent in in_resume:
            in_resume.add(node)
        # A subagent that resumes along with its parent has waited the same wait.
        if node.resumes is None or (node.parent in in_resume and node.resumes.in_run):
            continue
        paused, before = node.resumes.span, node
        while before.parent and before.parent.span.start >= paused.end:
            before = before.parent
        user = node.span.text(names.USER_ID)
        name = "waited" if user in (None, paused.text(names.USER_ID)) else f"waited for {user}"
        start = min(paused.end, node.span.start)
        waits[before].append(Row("wait", wording.printable(name), start, node.span.start))
    return waits
