"""Tells apart the uses of one request id. Callers choose ids, so strangers can send the same one."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from bagtag import names
from bagtag.analysis.feedback import is_feedback
from bagtag.analysis.spans import TENANT, Span

_Ref = tuple[str, str | None]
"""A trace id and a span id."""


def split_uses(spans: list[Span]) -> list[list[Span]]:
    """Group one request id's spans by who made them. `spans` and the result are by start time.

    Each user has a use, which includes another user's resume of their pause. Anonymous spans go with
    the one user whom they are beneath, above or beside, and the rest form one more use. Feedback goes
    with the use that it rates, and is left out if that cannot be told.
    """
    work = [span for span in spans if not is_feedback(span)]
    owners = _named_owners(work)
    if owners:
        owners |= _anonymous_owners(work, owners)
    by_owner = defaultdict(list)
    for span in work:
        by_owner[owners.get(span.ref)].append(span)
    uses = [use for use in by_owner.values() if any(span.request_id for span in use)]
    for feedback in filter(is_feedback, spans):
        if rated := _rated(feedback, uses):
            rated.append(feedback)
    return uses


def _named_owners(spans: list[Span]) -> dict[_Ref, Hashable]:
    """The owner of each span that names a user. One user id in two tenants is two people."""
    named = [(span, user) for span in spans if span.request_id and (user := span.text(names.USER_ID))]
    tenants = {user: tenant for span, user in named if (tenant := span.text(TENANT))}
    people: dict[_Ref, Hashable] = {}
    ties: list[tuple[Hashable, Hashable]] = []
    for span, user in named:
        person = people[span.ref] = user, span.text(TENANT) or tenants.get(user)
        ties.append((person, person))
        if paused_user := span.text(names.PAUSED_USER_ID):
            ties.append((person, (paused_user, tenants.get(paused_user))))
    group_of = _connect(ties)
    return {ref: group_of[person] for ref, person in people.items()}


def _anonymous_owners(spans: list[Span], named: dict[_Ref, Hashable]) -> dict[_Ref, Hashable]:
    anonymous: dict[_Ref, Span] = {span.ref: span for span in spans if span.ref not in named}
    ties = [(ref, other) for ref, span in anonymous.items() for other in _above(span) if other in anonymous]
    group_of = _connect([*ties, *((ref, ref) for ref in anonymous)])

    users_above: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
    users_beneath: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
    periods: defaultdict[str, dict[Hashable, tuple[Span, Span]]] = defaultdict(dict)
    for span in spans:
        for other in _above(span):
            if span.ref in anonymous and other in named:
                users_above[group_of[span.ref]].add(named[other])
            elif span.ref in named and other in anonymous:
                users_beneath[group_of[other]].add(named[span.ref])
        if span.ref in named:
            first, last = periods[span.trace_id].get(named[span.ref], (span, span))
            periods[span.trace_id][named[span.ref]] = first, max(last, span, key=lambda each: each.end)

    # The middleware's own span does not know a user who was named only in a block inside the request.
    users_beside: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
    for ref, span in anonymous.items():
        for user, (first, last) in periods[span.trace_id].items():
            if span.start <= last.end and span.end >= first.start:
                users_beside[group_of[ref]].add(user)

    owners = {}
    for ref in anonymous:
        group = group_of[ref]
        users = users_above[group] or users_beneath[group] or users_beside[group]
        if len(users) == 1:
            [owners[ref]] = users
    return owners


def _above(span: Span) -> list[_Ref]:
    """Its parent, and what it links to, such as the run that it resumes."""
    return [(span.trace_id, span.parent_span_id), *span.links]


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


def _rated(feedback: Span, uses: list[list[Span]]) -> list[Span] | None:
    user = feedback.text(names.FEEDBACK_USER_ID)
    if user:
        uses = [use for use in uses if any(span.text(names.USER_ID) == user for span in use)]
    in_trace = [use for use in uses if any(span.trace_id == feedback.trace_id for span in use)]
    if len(in_trace) == 1:
        return in_trace[0]
    return uses[0] if user and len(uses) == 1 else None
