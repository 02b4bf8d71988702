"""Decides which of a provider's outlets may have each span, so that no tenant's reaches another's project."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from opentelemetry.sdk.trace import ReadableSpan

from bagtag import names
from bagtag.compat.otel_spans import attributes_of, copy_of
from bagtag.export.sinks.langfuse.attributes import IN_RUN
from bagtag.export.sinks.langfuse.late import LateTenants
from bagtag.export.sinks.langfuse.outlets import ClientOutlet, Outlet, ProjectOutlet
from bagtag.export.sinks.langfuse.selection import sdk_key_of
from bagtag.guard import logger
from bagtag.settings.langfuse import Project

Post = Callable[[Project, ReadableSpan], None]

_NO_RULE = (
    "bagtag keeps tenants' spans from Langfuse: the tracer provider has clients or processors for several "
    "projects, and nothing says which is whose. Pass langfuse_project= to bagtag.setup(), or give each of "
    "them a should_export_span that looks at the attribute bagtag.metadata.tenant"
)


def is_feedback(span: ReadableSpan) -> bool:
    return names.FEEDBACK_REQUEST_ID in attributes_of(span)


def tenant_on(span: ReadableSpan) -> object:
    tenant = attributes_of(span).get(names.TENANT)
    return None if tenant == "" else tenant


class Router:
    """One for each provider, made again whenever its processors change.

    Args:
        outlets: All the ways from this provider to Langfuse.
        has_several_keys: Whether the application's clients and processors are for several projects.
        add_score: Queues feedback for a project.
        add_for_tenant: Queues a span until `langfuse_project` has answered, if there is such a function.
        late: Holds spans whose request may yet learn its tenant.
        told: The errors that have been logged.
    """

    def __init__(
        self,
        outlets: Sequence[Outlet],
        *,
        has_several_keys: bool,
        add_score: Post,
        add_for_tenant: Callable[[object, ReadableSpan, Router], None] | None,
        late: LateTenants | None,
        told: set[str],
    ) -> None:
        self.outlets = outlets
        self.sends_only_runs = all(isinstance(outlet, ProjectOutlet) for outlet in outlets)
        self.is_by_tenant = has_several_keys or add_for_tenant is not None
        self._has_several_keys = has_several_keys
        self._add_score = add_score
        self._add_for_tenant = add_for_tenant
        self._late = late
        self._told = told

    def offer(self, span: ReadableSpan, outlet: Outlet | None = None) -> None:
        """Send the span through `outlet` if it may go there. With no outlet, to its tenant's project."""
        if outlet is not None and not self.is_by_tenant:
            self.send(span, outlet)
            return
        route = partial(self._route, outlet)
        is_held = tenant_on(span) is None and self._late is not None and self._late.hold(span, route)
        if not is_held:
            route(span)

    def _route(self, outlet: Outlet | None, span: ReadableSpan) -> None:
        tenant = tenant_on(span)
        if outlet is None:
            if tenant is not None and self._add_for_tenant is not None:
                self._add_for_tenant(tenant, span, self)
        elif tenant is None or (self._add_for_tenant is None and self._has_rule(outlet, span)):
            self.send(span, outlet)

    def _has_rule(self, outlet: Outlet, span: ReadableSpan) -> bool:
        """Whether, among several projects, something other than `langfuse_project` picks this one."""
        if outlet.own_filter is not None:
            return True
        if isinstance(outlet, ClientOutlet) and sdk_key_of(span) is not None:
            return True  # The SDK gives a span that a client made to that client alone.
        if not outlet.is_shared and _NO_RULE not in self._told:
            self._told.add(_NO_RULE)
            logger.error(_NO_RULE)
        return False

    def outlets_for(self, project: Project | None) -> list[Outlet]:
        """Those that take a tenant for which `langfuse_project` gave this answer."""
        if project is not None:
            return [outlet for outlet in self.outlets if outlet.public_key == project.public_key]
        return [
            outlet
            for outlet in self.outlets
            if outlet.is_shared or (self._has_several_keys and outlet.own_filter is not None)
        ]

    def send(
        self, span: ReadableSpan, outlet: Outlet, *, is_named: bool = False, post: Post | None = None
    ) -> None:
        """Send a span that may go through `outlet`.

        An export thread passes `post`, which then gets what bagtag would otherwise queue a second time.
        """
        if is_feedback(span) and outlet.project is not None:
            if is_named or self._takes_feedback(outlet, span):
                (post or self._add_score)(outlet.project, outlet.as_rated(span))
        elif post is not None and isinstance(outlet, ProjectOutlet):
            if outlet.accepts(span, is_named=is_named):
                post(outlet.project, span)
        else:
            outlet.send(span, is_named=is_named)

    def projects_without_function(self, feedback: ReadableSpan) -> list[Project]:
        """The projects that this feedback would go to, where `langfuse_project` has no say."""
        outlets = list(self.outlets)
        if self._has_several_keys and tenant_on(feedback) is not None:
            outlets = [each for each in outlets if each.own_filter and self._takes_feedback(each, feedback)]
        return [outlet.project for outlet in outlets if outlet.project is not None]

    def _takes_feedback(self, outlet: Outlet, span: ReadableSpan) -> bool:
        """A filter is about spans, so it is asked about feedback only where it tells projects apart."""
        if not self._has_several_keys:
            return True
        return outlet.passes_filter(copy_of(span, attributes={IN_RUN: True, **attributes_of(span)}))
