"""A queue for each tenant, whose export thread asks `langfuse_project` where the spans go."""

from __future__ import annotations

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from opentelemetry.sdk.trace import ReadableSpan

from bagtag.export.errors import ExportError, Retry
from bagtag.export.sinks.langfuse.router import Router, is_feedback
from bagtag.export.sinks.langfuse.selection import is_chosen
from bagtag.export.sizes import size_of
from bagtag.guard import Guard
from bagtag.settings import SettingError
from bagtag.settings.langfuse import Project

if TYPE_CHECKING:
    from bagtag.export.sinks.langfuse.sink import LangfuseSink

CACHE_SECONDS = 300.0
MAX_TENANTS = 5000
"""How many tenants' answers are kept. The queue of one that is forgotten is still sent."""

_guard = Guard("sending a span to its tenant's project")


class Tenants:
    def __init__(self, sink: LangfuseSink, function: Callable[[Any], object]) -> None:
        self._sink = sink
        self._function = function
        self._tenants: OrderedDict[tuple[type, object], Tenant] = OrderedDict()

    def add(self, name: object, span: ReadableSpan, router: Router) -> None:
        if is_chosen(span) or is_feedback(span) or not router.sends_only_runs:
            self[name].add(span, router)

    def __getitem__(self, name: object) -> Tenant:
        key = (type(name), name)  # `1` and `True` are equal.
        tenant = self._tenants.get(key)
        if tenant is None:
            tenant = self._tenants.setdefault(key, Tenant(self._sink, name, self._function))
            if len(self._tenants) > MAX_TENANTS:
                self._tenants.popitem(last=False)
        return tenant


class Tenant:
    def __init__(self, sink: LangfuseSink, name: object, function: Callable[[Any], object]) -> None:
        self._sink = sink
        self._name = name
        self._function = function
        self._queue = sink.new_queue(self._send, f"the Langfuse project of tenant {str(name)[:100]!r}")
        self._answer: tuple[Project | None, float] = (None, -math.inf)
        """The function's latest answer, and until when it is good."""

    def add(self, span: ReadableSpan, router: Router) -> None:
        project, good_until = self._answer
        if project is None and monotonic() < good_until:
            # Tenants that share the project of the variables can share its batches too.
            for outlet in router.outlets_for(None):
                router.send(span, outlet)
        else:
            self._queue.add_lazily((span, router), lambda item: (item, size_of(item[0])))

    def project(self, *, afresh: bool = False) -> Project | None:
        """Raises `ExportError` if the function gives no usable answer."""
        project, good_until = self._answer
        if afresh or monotonic() >= good_until:
            project = self._ask()
            self._answer = project, monotonic() + CACHE_SECONDS
        return project

    def _ask(self) -> Project | None:
        try:
            answer = self._function(self._name)
        except Exception as error:  # Its text may hold a key.
            problem = f"langfuse_project raised {type(error).__name__}; the spans wait until it answers"
            raise ExportError(problem, retry=Retry.UNTIL_DELIVERED) from None
        try:
            return None if answer is None else self._sink.settings.tenant_project(answer)
        except SettingError as error:
            raise ExportError(f"{error}; the spans wait until it does", retry=Retry.UNTIL_DELIVERED) from None

    def _send(self, batch: list[tuple[ReadableSpan, Router]]) -> None:
        project = self.project()
        try:
            self._send_to(project, batch)
        except ExportError as error:
            is_refusal = error.retry is Retry.NEVER and not (error.rejected or error.divisible)
            # The keys may have been changed since the function was asked.
            if is_refusal and self.project(afresh=True) != project:
                raise ExportError(error.problem, retry=Retry.FEW_TIMES) from None
            raise

    def _send_to(self, project: Project | None, batch: list[tuple[ReadableSpan, Router]]) -> None:
        posts: defaultdict[Project, list[ReadableSpan]] = defaultdict(list)

        def post(to: Project, span: ReadableSpan) -> None:
            posts[to].append(span)

        outlets_of = {router: router.outlets_for(project) for router in {router for _, router in batch}}
        for span, router in batch:
            with _guard:
                for outlet in outlets_of[router]:
                    router.send(span, outlet, is_named=project is not None, post=post)
                if project is not None and not outlets_of[router] and (is_chosen(span) or is_feedback(span)):
                    post(project, span)
        for to, spans in posts.items():
            self._sink.post(to, spans)
        for outlets in outlets_of.values():
            for outlet in outlets:
                outlet.flush()
