"""Langfuse as a sink."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span

from bagtag import names
from bagtag.compat.langfuse_sdk import is_client_processor, public_key_of
from bagtag.compat.otel_exporters import otlp_target
from bagtag.compat.otel_spans import attributes_of, set_attributes
from bagtag.export import exits
from bagtag.export.batch import BatchQueue
from bagtag.export.sink import Hooks, ProviderInfo, Sink
from bagtag.export.sinks.langfuse.attributes import IN_RUN
from bagtag.export.sinks.langfuse.late import LateTenants
from bagtag.export.sinks.langfuse.mapper import Mapper
from bagtag.export.sinks.langfuse.outlets import (
    ClientOutlet,
    Diversion,
    OtlpOutlet,
    Outlet,
    ProjectOutlet,
    Send,
    SpanFilter,
)
from bagtag.export.sinks.langfuse.router import Router, tenant_on
from bagtag.export.sinks.langfuse.selection import choose, choose_if_from_sdk
from bagtag.export.sinks.langfuse.tenants import Tenants
from bagtag.export.waiting import Future
from bagtag.settings import Settings
from bagtag.settings.export import printable
from bagtag.settings.langfuse import Project, is_langfuse_url, project_of_exporter

if TYPE_CHECKING:
    from bagtag.export.sinks.langfuse.poster import Item, Poster

MAX_THREADS = 16


class LangfuseSink(Sink):
    """Sends each run, with all beneath it, and maps the spans that others send to Langfuse.

    `setup()` always makes one, since a Langfuse client can turn up at any time. It then routes for every
    outlet of the provider. The one in a `LangfuseSpanProcessor` does so only where there is no other.

    Args:
        settings: Raises `SettingError` if Langfuse's cannot be used.
        project: For a `LangfuseSpanProcessor`, in place of the project of the variables.
        own_filter: That processor's `should_export_span`.
        otlp_outlets: bagtag's OTLP sinks that point at Langfuse.
    """

    def __init__(
        self,
        settings: Settings,
        project: Project | None = None,
        own_filter: SpanFilter | None = None,
        otlp_outlets: Sequence[OtlpOutlet] = (),
    ) -> None:
        self.settings = langfuse = settings.langfuse
        self._is_by_hand = project is not None
        function = langfuse.project_of_tenant if langfuse.enabled and not self._is_by_hand else None
        if project is None and langfuse.has_keys:
            project = langfuse.project()
        self.is_configured = project is not None or function is not None
        """Whether it has projects of its own to send to."""
        address = "each tenant's Langfuse project" if project is None else _address(project)
        super().__init__("langfuse", address, settings.export.batching, MAX_THREADS if function else 1)

        self._trace_id_bound = round(langfuse.sample_rate * 2**64) if self.is_configured else 2**64
        self._mapper = Mapper(langfuse)
        self.own_outlet: ProjectOutlet | None = None
        if project is not None and langfuse.enabled:
            add = partial(self._add, project)
            self.own_outlet = ProjectOutlet(project, add, own_filter, is_shared=not self._is_by_hand)
        self._otlp_outlets = otlp_outlets
        self._tenants = None if function is None else Tenants(self, function)
        self.late = LateTenants()
        self._queues: dict[tuple[str, str], BatchQueue[Item]] = {}
        self._poster: Poster | None = None
        self._provider = ProviderInfo()
        self.router: Router | None = None
        self._diversions: dict[int, Diversion] = {}
        self._told: set[str] = set()
        self.leader: LangfuseSink | None = None
        """The sink that routes for this one."""

    def hooks(self, provider: ProviderInfo) -> Hooks | None:
        self._provider = provider
        client_keys = {public_key_of(part) for part in provider.parts if is_client_processor(part)}
        if self.leader is None:
            self.router = self._route_for(provider, client_keys)
        router = self.router if self.leader is None else self.leader.router
        if router is None:
            return self._hooks_for_collector()
        self._load_poster()

        sending: list[Send] = []
        if self.own_outlet is not None and self.own_outlet in router.outlets:
            sending.append(self.own_outlet.on_end)
        if self._tenants is not None:
            sending.append(router.offer)
        on_start = partial(self._on_start, bool(client_keys))
        if len(sending) > 1:
            return Hooks(on_start=on_start, on_end=lambda span: [send(span) for send in sending])
        return Hooks(on_start=on_start, on_end=next(iter(sending), None))

    def _route_for(self, provider: ProviderInfo, client_keys: set[str]) -> Router | None:
        """Put all the provider's ways to Langfuse under one router. `None` if it has none."""
        diverted = [(part, outlet) for part in provider.parts if (outlet := self._outlet_into(part))]
        outlets = [outlet for _, outlet in diverted]
        if not provider.exports_elsewhere:
            outlets += self._otlp_outlets
        for sink in _added_by_hand(provider):
            sink.leader = None if sink is self else self
            if sink.own_outlet is not None and sink.own_outlet.public_key not in client_keys:
                outlets.append(sink.own_outlet)
        if self._is_by_hand and self.own_outlet is not None and self not in provider.sinks:
            outlets.append(self.own_outlet)  # It is behind a wrapper that cannot be looked into.
        keys_in_code = {outlet.public_key for outlet in outlets if not isinstance(outlet, OtlpOutlet)}

        if self.own_outlet is not None and not self._is_by_hand:
            # A span goes to each project once, so this stands down for whatever has the same key.
            same = [outlet for outlet in outlets if outlet.public_key == self.own_outlet.public_key]
            for outlet in same:
                outlet.is_shared = True
            if not same:
                outlets.append(self.own_outlet)
        if not outlets and self._tenants is None:
            return None

        router = Router(
            outlets,
            has_several_keys=len(keys_in_code) > 1,
            add_score=self._add,
            add_for_tenant=None if self._tenants is None else self._tenants.add,
            # Only the sink of `setup()` hears when a request has finished.
            late=None if self._is_by_hand else self.late,
            told=self._told,
        )
        for outlet in outlets:
            outlet.router = router
        for part, outlet in diverted:
            self._diversions[id(part)] = Diversion(part, outlet)
        return router

    def _outlet_into(self, processor: Any) -> Outlet | None:
        """For a Langfuse client's processor, or the application's own whose exporter points at Langfuse."""
        if is_client_processor(processor):
            return ClientOutlet(processor, self._mapper)
        target = otlp_target(getattr(processor, "span_exporter", None))
        if target is None or not is_langfuse_url(target[0]):
            return None
        on_end = Diversion.own_on_end(processor)
        project = project_of_exporter(*target)
        return OtlpOutlet(
            project, lambda span: on_end(self._mapper.for_exporter(span)), processor.force_flush
        )

    def _hooks_for_collector(self) -> Hooks | None:
        """The spans may yet go to Langfuse through a Collector, which cannot see this process's variables."""
        deployment = self._mapper.deployment
        if not deployment or self._is_by_hand:
            return None

        def on_start(span: Span, parent_context: Context | None) -> None:
            known = {*attributes_of(span), *span.resource.attributes}
            set_attributes(span, {name: value for name, value in deployment.items() if name not in known})

        return Hooks(on_start=on_start)

    def _on_start(self, has_clients: bool, span: Span, parent_context: Context | None) -> None:
        if choose(span, parent_context):
            if has_clients and names.OPERATION not in attributes_of(span):
                # A client decides now which span is the outermost that it will send.
                set_attributes(span, {IN_RUN: True})
        elif self._tenants is not None:
            choose_if_from_sdk(span)

    def _load_poster(self) -> Poster:
        if self._poster is None:
            # A program that does not use Langfuse need not load protobuf.
            self._poster = import_module("bagtag.export.sinks.langfuse.poster").Poster(self._mapper)
        return self._poster

    def _is_sampled(self, span: ReadableSpan) -> bool:
        return bool(span.context.trace_id & 0xFFFFFFFFFFFFFFFF < self._trace_id_bound)

    def _add(self, project: Project, span: ReadableSpan) -> None:
        if not self._is_sampled(span):
            return
        poster = self._poster or self._load_poster()
        key = project.secret_key, project.base_url  # The secret key alone picks the project.
        queue = self._queues.get(key)
        if queue is None:
            queue = self._queues.setdefault(
                key, self.new_queue(partial(poster.post, project), _address(project))
            )
        queue.add_lazily(span, poster.encode_with_size)

    def post(self, project: Project, spans: list[ReadableSpan]) -> None:
        """Send spans now, on an export thread. Raises `ExportError`."""
        poster = self._load_poster()
        items = []
        for span in filter(self._is_sampled, spans):
            try:
                items.append(poster.encode(span))
            except Exception as error:
                self.count.fail(1, f"a span could not be prepared ({type(error).__name__})")
        poster.post(project, items)

    def projects_for(self, feedback: ReadableSpan) -> list[Project]:
        """The projects that this feedback would go to. It may call `langfuse_project`, and raise."""
        router, tenant = self.router, tenant_on(feedback)
        if router is None:
            return []
        if self._tenants is None or tenant is None:
            return router.projects_without_function(feedback)
        if (project := self._tenants[tenant].project()) is not None:
            return [project]
        return [outlet.project for outlet in router.outlets_for(None) if outlet.project is not None]

    @property
    def pending(self) -> int:
        return super().pending + self.late.count

    def request_finished(self, now: float) -> None:
        if self.router is None:
            return  # It has nothing to send, as in any program that does not use Langfuse.
        if self.router.is_by_tenant:
            self.late.finish_current_request()
        super().request_finished(now)

    def flush(self, retry_until: float, *, reports: bool = True) -> Future[bool]:
        # Another request that is still open may yet learn its tenant, and keeps its spans.
        self.late.release(current=True, everything=exits.begun)
        return super().flush(retry_until, reports=reports)

    def check(self) -> str | None:
        if self.own_outlet is None:
            return "each project is found when its tenant's first span ends"
        return self._load_poster().check(self.own_outlet.project)

    def release(self) -> None:
        for diversion in self._diversions.values():
            diversion.undo()
        followers = [sink for sink in _added_by_hand(self._provider) if sink.leader is self]
        if followers:
            # The processors have not changed, so nothing else would make one of them take over.
            followers[0].leader = None
            followers[0].hooks(self._provider)
        if self._poster is not None:
            self._poster.client.close()

    def after_fork(self) -> None:
        super().after_fork()
        self.late.clear()
        if self._poster is not None:
            self._poster.client.after_fork()


def _added_by_hand(provider: ProviderInfo) -> list[LangfuseSink]:
    return [sink for sink in provider.sinks if isinstance(sink, LangfuseSink)]


def _address(project: Project) -> str:
    return printable(urlsplit(project.base_url))
