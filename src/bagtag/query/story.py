"""Gathers everything that belongs with one request id."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from bagtag import names
from bagtag.query.model import NotFoundError, Span
from bagtag.query.reader import Reader
from bagtag.query.summary import Summary, summarize
from bagtag.query.tree import grow, in_order

MAX_REQUESTS = 200


@dataclass(frozen=True, slots=True)
class Story:
    """A request, with the requests that it came from and led to."""

    request_id: str
    spans: tuple[Span, ...]
    """By start time. Spans in no request are here if they are above or beneath one that is."""
    summary: Summary
    """Who asked under `request_id`, with the outcome, time and tokens of the whole story."""
    shared_ids: dict[str, tuple[Summary, ...]]
    """Each request id that unrelated users have used, with a summary of each use. Normally empty."""
    truncated: bool
    """Whether more requests are related than the `MAX_REQUESTS` nearest, which are the ones here."""


def gather(reader: Reader, request_id: str) -> Story:
    found: dict[str, list[Span]] = {}
    queue = deque([request_id])
    while queue and len(found) < MAX_REQUESTS:
        current = queue.popleft()
        if current not in found:
            spans = found[current] = spans_of(reader, current)
            parents = {span.text(names.PARENT_ID) for span in spans if span.request_id}
            queue.extendleft(sorted(filter(None, parents)))
            queue.extend(sorted(set(reader.children(current))))
    spans = in_order(span for spans in found.values() for span in spans)
    if not spans:
        raise NotFoundError(f"No request {request_id!r} in {reader.where}")
    uses = {name: split_uses(spans) for name, spans in found.items()}
    return Story(
        request_id=request_id,
        spans=tuple(spans),
        summary=summarize(request_id, grow(spans)),
        shared_ids={
            name: tuple(summarize(name, grow(use)) for use in each)
            for name, each in uses.items()
            if len(each) > 1
        },
        truncated=any(name not in found for name in queue),
    )


def spans_of(reader: Reader, request_id: str) -> list[Span]:
    """The request's spans, and those in no request that are above or beneath them."""
    own, loose = [], {}
    for span in reader.spans(request_id):
        if span.request_id == request_id:
            own.append(span)
        elif span.request_id is None:
            loose[span.trace_id, span.span_id] = span
    beneath = defaultdict(list)
    for span in loose.values():
        beneath[span.trace_id, span.parent_span_id].append(span)
    below = list(own)
    for span in below:
        below += beneath.pop(span.ref, ())
    above = list(own)
    for span in above:
        if parent := loose.pop((span.trace_id, span.parent_span_id or ""), None):
            above.append(parent)
    return in_order(below + above)


def split_uses(spans: list[Span]) -> list[list[Span]]:
    """Part one request id's spans by user, keeping together users who share a trace or a pause."""
    tenant_name = names.METADATA_PREFIX + "tenant"
    named = [(span, user) for span in spans if span.request_id and (user := span.text(names.USER_ID))]
    tenants = {user: tenant for span, user in named if (tenant := span.text(tenant_name))}
    ties: list[tuple[Hashable, Hashable]] = []
    for span, user in named:
        ties.append((span.trace_id, (user, span.text(tenant_name) or tenants.get(user))))
    for span in spans:
        if paused_user := span.text(names.PAUSED_USER_ID):
            ties.append((span.trace_id, (paused_user, tenants.get(paused_user))))
    group_of = _connect(ties)
    if len({group_of[span.trace_id] for span, _ in named}) <= 1:
        return [spans] if spans else []
    # Which user an anonymous trace belongs to cannot be told, so those form a use of their own.
    uses = defaultdict(list)
    for span in spans:
        uses[group_of.get(span.trace_id)].append(span)
    return list(uses.values())


def _connect(ties: Iterable[tuple[Hashable, Hashable]]) -> dict[Hashable, Hashable]:
    """Maps things that are tied together, however indirectly, to the same one of them."""
    neighbours = defaultdict(set)
    for a, b in ties:
        neighbours[a].add(b)
        neighbours[b].add(a)
    group_of: dict[Hashable, Hashable] = {}
    for first in neighbours:
        stack = [first]
        while stack:
            if (thing := stack.pop()) not in group_of:
                group_of[thing] = first
                stack += neighbours[thing]
    return group_of
