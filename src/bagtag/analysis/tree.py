"""Arranges spans as a person reads them: what ran inside what, and which run resumed which."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta

from bagtag import names
from bagtag.analysis.spans import Span, in_order

_CLOCK_SKEW = timedelta(seconds=5)


@dataclass(eq=False, slots=True)
class Node:
    span: Span
    parent: "Node | None" = field(default=None, repr=False)
    children: "list[Node]" = field(default_factory=list, repr=False)
    resumes: "Node | None" = field(default=None, repr=False)
    """The paused run that this run continues."""
    in_run: bool = False
    """Whether some span above this one is a run."""

    @property
    def outcome(self) -> str | None:
        """Set for a run, and for nothing else."""
        return self.span.text(names.RUN_OUTCOME)


def walk(roots: list[Node]) -> Iterator[Node]:
    """Parents before children, to any depth."""
    stack = roots[::-1]
    while stack:
        node = stack.pop()
        yield node
        stack += node.children[::-1]


def build_tree(spans: Iterable[Span]) -> list[Node]:
    """The roots, by start time. A resume stands beside the run that it continues, not inside it."""
    nodes: dict[tuple[str, str | None], Node] = {(s.trace_id, s.span_id): Node(s) for s in in_order(spans)}
    for node in nodes.values():
        node.parent = nodes.get((node.span.trace_id, node.span.parent_span_id))
    _break_cycles(nodes.values())
    paused = [node for node in nodes.values() if node.outcome == "interrupted"]
    for node in nodes.values():
        if node.span.attributes.get(names.RUN_MODE) == "resume":
            node.resumes = _paused_run(node, [nodes[ref] for ref in node.span.links if ref in nodes], paused)
    roots: list[Node] = []
    for node in nodes.values():
        if node.resumes is not None and node.resumes is node.parent:
            node.parent = node.resumes.parent
        (node.parent.children if node.parent else roots).append(node)
    for node in walk(roots):
        node.in_run = node.parent is not None and (node.parent.in_run or node.parent.outcome is not None)
    return roots


def _break_cycles(nodes: Iterable[Node]) -> None:
    """Repeated span ids can make a span its own ancestor, and it would then be under no root."""
    reached_from: dict[Node, Node] = {}
    for first in nodes:
        node: Node | None = first
        while node is not None and node not in reached_from:
            reached_from[node] = first
            node = node.parent
        if node is not None and reached_from[node] is first:
            node.parent = None


def _paused_run(resume: Node, linked: list[Node], paused: list[Node]) -> Node | None:
    """The run that `resume` continues: the one it links to, else its parent, else the best guess."""
    for node in linked:
        if node is not resume and node.outcome is not None:
            return node
    span, parent = resume.span, resume.parent
    # A parent that outlasts the resume is a graph whose subgraph resumed. It was not resumed itself.
    if parent is not None and parent.outcome is not None and parent.span.end < span.end:
        return parent
    if span.links:
        return None
    # Some back ends keep no links, so look for a pause of the same request, user and thread.
    ids, user = (span.request_id, span.text(names.PARENT_ID)), span.text(names.PAUSED_USER_ID)
    candidates = [
        node
        for node in paused
        if node.span.request_id in ids
        and node.span.start < span.start
        and node.span.end < min(span.end, span.start + _CLOCK_SKEW)
        and node.span.text(names.USER_ID) in (None, user or span.text(names.USER_ID))
        and node.span.text(names.THREAD_ID) in (None, span.text(names.THREAD_ID))
    ]
    return max(candidates, key=lambda node: (node.span.name == span.name, node.span.end), default=None)
