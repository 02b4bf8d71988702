"""Holds the spans of a request that has no tenant yet, since `identify()` may still name one.

Sent at once, they would go to the shared project, and the rest of their trace to the tenant's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from weakref import WeakSet

from opentelemetry.sdk.trace import ReadableSpan

from bagtag import names, runtime
from bagtag.compat.otel_spans import attributes_of, copy_of
from bagtag.context.model import tenant_of
from bagtag.context.scope import active_state
from bagtag.context.state import State
from bagtag.export import exits
from bagtag.guard import Guard
from bagtag.tracing.stamping import attributes_of as stamp_of

MAX_SECONDS = 60.0
MAX_SPANS = 5000
"""For all requests together."""

Route = Callable[[ReadableSpan], None]

_guard = Guard("sending a span to its tenant's project")


@dataclass
class _Held:
    since: float = field(default_factory=monotonic)
    spans: list[tuple[ReadableSpan, Route]] = field(default_factory=list)


class LateTenants:
    """It takes no lock, since spans also end in finalizers and signal handlers."""

    def __init__(self) -> None:
        self._held: dict[State, _Held] = {}
        self._finished: WeakSet[State] = WeakSet()

    @property
    def count(self) -> int:
        return sum(len(held.spans) for held in list(self._held.values()))

    def clear(self) -> None:
        self._held = {}

    def hold(self, span: ReadableSpan, route: Route) -> bool:
        """Keep a span that has no tenant, if its request may get one. `route` is given it later."""
        request = _inbound_request()
        if request is None or self._is_decided(request) or not _is_of(span, request):
            return False
        if exits.begun:
            return False
        if request not in self._held:
            self.release()
        if self.count >= MAX_SPANS:
            return False
        held = self._held.setdefault(request, _Held())
        held.spans.append((span, route))
        if self._held.get(request) is not held:  # Another thread has just released them.
            _send(request, held)
        return True

    def release(self, *, current: bool = False, everything: bool = False) -> None:
        """Route the spans of the requests that have a tenant or have ended, and perhaps of others."""
        if not self._held:
            return
        this_request = _inbound_request() if current else None
        too_old = monotonic() - MAX_SECONDS
        for request, held in self._held.copy().items():
            if self._is_decided(request) or everything or request is this_request or held.since < too_old:
                self._held.pop(request, None)
                _send(request, held)

    def finish_current_request(self) -> None:
        """Its response is complete, though its scope has not yet ended."""
        request = _inbound_request()
        if request is not None:
            self._finished.add(request)
        self.release()

    def _is_decided(self, request: State) -> bool:
        return request.has_ended or request in self._finished or tenant_of(request.context) is not None


def _inbound_request() -> State | None:
    state = active_state()
    if state is None:
        return None
    request = state.root or state
    return request if request.inbound else None


def _is_of(span: ReadableSpan, request: State) -> bool:
    """A span can be ended from another request, and a block inside a request can act for someone else."""
    attributes, context = attributes_of(span), request.context
    same_user = attributes.get(names.USER_ID) in (None, context.user_id)
    return same_user and attributes.get(names.REQUEST_ID) == context.request_id


def _learnt(span: ReadableSpan, request: State) -> dict[str, object]:
    """The user and tenant that were named for a span. A second user gets nothing that came before them."""
    attributes = attributes_of(span)
    for stamp in (request.first_users_stamp, stamp_of(request)):
        if stamp is not None and attributes.get(names.USER_ID) in (None, stamp.get(names.USER_ID)):
            return {name: stamp[name] for name in (names.TENANT, names.USER_ID) if name in stamp}
    return {}


def _send(request: State, held: _Held) -> None:
    pipeline = runtime.current.pipeline
    while held.spans:
        with _guard:
            span, route = held.spans.pop(0)
            if learnt := _learnt(span, request):
                span = copy_of(span, attributes={**attributes_of(span), **learnt})
                # Feedback must find the request in the project where its spans really went.
                for observer in () if pipeline is None else pipeline.observers:
                    observer(span)
            route(span)
