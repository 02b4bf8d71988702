"""Which span a rating belongs beneath, when callers choose request ids and strangers may share one."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from opentelemetry.sdk.trace import ReadableSpan

from bagtag import names
from bagtag.compat.otel_spans import attributes_of, scope_of
from bagtag.export.sinks.langfuse.attributes import ENVIRONMENT

MAX_REQUESTS = 2000
"""About 1 MB. Every program pays for this, whether or not it gives feedback."""
MAX_USERS_OF_ONE_ID = 20


class SharedIdError(Exception):
    """Unrelated callers have used the id, and the current user is not one of them."""


@dataclass(slots=True)
class Target:
    """A span of the request."""

    trace_id: int
    span_id: int
    end: int
    is_run: bool
    user_id: str | None
    paused_user_id: str | None
    tenant: Any
    environment: str | None

    @classmethod
    def of(cls, trace_id: int, span_id: int, end: int, attributes: Mapping[str, Any]) -> Self:
        get = attributes.get
        is_run = names.RUN_MODE in attributes or names.OPERATION in attributes
        user_id, paused_user_id = get(names.USER_ID), get(names.PAUSED_USER_ID)
        return cls(
            trace_id, span_id, end, is_run, user_id, paused_user_id, get(names.TENANT), get(ENVIRONMENT)
        )


def choose(targets: Iterable[Target], user_id: str | None, tenant: object) -> Target | None:
    """The latest run of the one use of an id that this user, of this tenant, can mean.

    Raises `SharedIdError`.
    """
    found = [
        each for each in targets if tenant is None or each.tenant is None or str(each.tenant) == str(tenant)
    ]
    named_traces = {each.trace_id for each in found if each.user_id is not None}
    tenant_traces = {each.trace_id for each in found if each.tenant is not None}
    run_traces = {each.trace_id for each in found if each.is_run}
    # A span may have ended before its request was identified.
    found = [each for each in found if each.user_id is not None or each.trace_id not in named_traces]
    found = [each for each in found if each.tenant is not None or each.trace_id not in tenant_traces]
    # The call that brings the feedback may itself have come under the id that it rates.
    found = [each for each in found if each.is_run or each.user_id is not None] or found
    # Whoever resumed a pause under the same id is no stranger to it.
    users = {each.user_id for each in found}
    own = [each for each in found if each.paused_user_id is None or each.paused_user_id not in users]

    if len({(each.user_id, each.tenant) for each in own}) > 1:
        own = [each for each in found if user_id is not None and each.user_id == user_id]
        if len({each.tenant for each in own}) != 1:
            raise SharedIdError
    return max(
        own or found, key=lambda each: (each.is_run, each.trace_id in run_traces, each.end), default=None
    )


class RecentRequests:
    """The traces of the requests that this process has served, so that most feedback needs no lookup."""

    def __init__(self) -> None:
        self._requests: OrderedDict[str, dict[tuple[object, object], Target]] = OrderedDict()

    def note(self, span: ReadableSpan) -> None:
        """Called for every span that ends, on any thread, so it does little and takes no lock."""
        attributes = attributes_of(span)
        if names.FRAMEWORK in attributes and names.RUN_MODE not in attributes:
            return  # It is a step of a run, whose own span will be noted.
        request_id = attributes.get(names.REQUEST_ID)
        if request_id is None:
            return
        uses = self._requests.get(request_id)
        if uses is None:
            uses = self._requests.setdefault(request_id, {})
            if len(self._requests) > MAX_REQUESTS:
                self._requests.popitem(last=False)
        asker = attributes.get(names.USER_ID), attributes.get(names.TENANT)
        if span.name == names.IDENTIFY_SPAN and scope_of(span) == names.SCOPE:
            _give_trace(uses, span.context.trace_id, *asker)
            return
        known = uses.get(asker)
        if known is None:
            if len(uses) >= MAX_USERS_OF_ONE_ID:
                return
        elif names.RUN_MODE not in attributes and (known.is_run or names.OPERATION not in attributes):
            return
        context = span.context
        uses[asker] = Target.of(context.trace_id, context.span_id, span.end_time or 0, attributes)

    def targets(self, request_id: str) -> list[Target]:
        return list(self._requests.get(request_id, {}).values())


def _give_trace(uses: dict[tuple[object, object], Target], trace_id: int, user_id: Any, tenant: Any) -> None:
    """`identify()` has said whose an anonymous trace was."""
    for asker, known in list(uses.items()):
        if known.user_id is None and known.trace_id == trace_id:
            uses.pop(asker, None)
            uses[user_id, tenant] = replace(known, user_id=user_id, tenant=tenant)
