"""Tells apart the uses of one request id. Callers choose ids, so strangers can send the same one."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from bagtag import names
from bagtag.analysis.feedback import FEEDBACK_USER_ID, is_feedback
from bagtag.analysis.spans import TENANT, Span


def split_uses(spans: list[Span]) -> list[list[Span]]:
    """Group one request id's spans by who made them. `spans` and the result are by start time.

    Spans belong together if they have the same user, if one is above the other, or if one resumes the
    other's pause. Anonymous spans that belong with no user form one more use. Feedback goes with
    the use that it rates, and is left out if that cannot be told.
    """
    work = [span for span in spans if not is_feedback(span)]
    group_of = _connect(_ties(work))
    named = {group_of[span.ref] for span in work if span.request_id and span.text(names.USER_ID)}
    groups = defaultdict(list)
    for span in work:
        groups[group_of[span.ref]].append(span)
    named_in_trace: defaultdict[str, set[Hashable]] = defaultdict(set)
    for group in named:
        for span in groups[group]:
            named_in_trace[span.trace_id].add(group)

    owner_of: dict[Hashable, Hashable] = {group: group for group in named}
    for group in groups.keys() - named:
        # The middleware's own span does not know a user who was named only in a block inside the request.
        beside = named_in_trace[groups[group][0].trace_id]
        owners = [other for other in beside if _overlap(groups[group], groups[other])]
        owner_of[group] = owners[0] if len(owners) == 1 else None

    by_owner = defaultdict(list)
    for span in work:
        by_owner[owner_of[group_of[span.ref]]].append(span)
    uses = [use for use in by_owner.values() if any(span.request_id for span in use)]
    for feedback in filter(is_feedback, spans):
        if rated := _rated(feedback, uses):
            rated.append(feedback)
    return uses


def _ties(spans: list[Span]) -> list[tuple[Hashable, Hashable]]:
    present = {span.ref for span in spans}
    tenants = {span.text(names.USER_ID): tenant for span in spans if (tenant := span.text(TENANT))}
    ties: list[tuple[Hashable, Hashable]] = []
    for span in spans:
        ties.append((span.ref, span.ref))
        for other in ((span.trace_id, span.parent_span_id), *span.links):
            if other in present:
                ties.append((span.ref, other))
        if span.request_id and (user := span.text(names.USER_ID)):
            ties.append((span.ref, ("user", user, span.text(TENANT) or tenants.get(user))))
        if paused_user := span.text(names.PAUSED_USER_ID):
            ties.append((span.ref, ("user", paused_user, tenants.get(paused_user))))
    return ties


def _connect(ties: Iterable[tuple[Hashable, Hashable]]) -> dict[Hashable, Hashable]:
    """Map things that are tied together, however indirectly, to the same one of them."""
    neighbours = defaultdict(set)
    for a, b in ties:
        neighbours[a].add(b)
        neighbours[b].add(a)
    group_of: dict[Hashable, Hashable] = {}
    for first in neighbours:
        stack = [first]
        while stack:
            thing = stack.pop()
            if thing not in group_of:
                group_of[thing] = first
                stack += neighbours[thing]
    return group_of


def _overlap(some: list[Span], others: list[Span]) -> bool:
    start, end = some[0].start, max(span.end for span in some)
    return any(span.start <= end and span.end >= start for span in others)


def _rated(feedback: Span, uses: list[list[Span]]) -> list[Span] | None:
    user = feedback.text(FEEDBACK_USER_ID)
    if user:
        uses = [use for use in uses if any(span.text(names.USER_ID) == user for span in use)]
    in_trace = [use for use in uses if any(span.trace_id == feedback.trace_id for span in use)]
    if len(in_trace) == 1:
        return in_trace[0]
    return uses[0] if user and len(uses) == 1 else None
