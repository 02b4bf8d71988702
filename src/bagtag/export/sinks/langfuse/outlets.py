"""The ways by which a provider's spans can reach a Langfuse project.

Each outlet is given every ended span, asks the provider's `Router` whether it may have it, and maps it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from bagtag import names
from bagtag.compat import langfuse_sdk
from bagtag.compat.otel_spans import attributes_of, copy_of
from bagtag.export.sinks.langfuse.attributes import ENVIRONMENT, RELEASE, SDK_SCOPE
from bagtag.export.sinks.langfuse.mapper import Mapper
from bagtag.export.sinks.langfuse.selection import is_chosen, sdk_key_of
from bagtag.guard import Guard, warn_once
from bagtag.settings.langfuse import Project, environment_name

if TYPE_CHECKING:
    from bagtag.export.sinks.langfuse.router import Router

SpanFilter = Callable[[ReadableSpan], bool]
Send = Callable[[ReadableSpan], object]

_guard = Guard("preparing a span for Langfuse")


class Outlet:
    router: Router | None = None
    is_shared = False
    """Whether this is the project of the variables, which takes the tenants that have none of their own."""

    @property
    def project(self) -> Project | None:
        """Its keys, if they can be known."""
        raise NotImplementedError

    @property
    def public_key(self) -> str | None:
        project = self.project
        return None if project is None else project.public_key

    @property
    def own_filter(self) -> SpanFilter | None:
        """The `should_export_span` that the application gave it."""
        return None

    def on_end(self, span: ReadableSpan) -> None:
        if self.router is not None:
            self.router.offer(span, self)

    def send(self, span: ReadableSpan, *, is_named: bool) -> None:
        """Send a span that the router has let through, unless this outlet has no use for it.

        `is_named` says that `langfuse_project` named this project. That outranks the client that made
        the span, if one did.
        """
        raise NotImplementedError

    def flush(self) -> None:
        """Wait until the spans that were sent have left."""

    def as_rated(self, feedback: ReadableSpan) -> ReadableSpan:
        """The feedback, with what this outlet adds to the spans that it rates."""
        return feedback

    def passes_filter(self, span: ReadableSpan) -> bool:
        own_filter = self.own_filter
        try:
            return own_filter is None or bool(own_filter(span))
        except Exception as error:
            warn_once("should_export_span raised %s, so that span is not sent", type(error).__name__)
            return False


class ProjectOutlet(Outlet):
    """bagtag's own sending, to the project of the variables or of a `LangfuseSpanProcessor`."""

    def __init__(
        self, project: Project, add: Send, own_filter: SpanFilter | None, *, is_shared: bool
    ) -> None:
        self.is_shared = is_shared
        self._project = project
        self._add = add
        self._own_filter = own_filter

    @property
    def project(self) -> Project:
        return self._project

    @property
    def own_filter(self) -> SpanFilter | None:
        return self._own_filter

    def accepts(self, span: ReadableSpan, *, is_named: bool) -> bool:
        is_ours = is_named or sdk_key_of(span) in (None, self._project.public_key)
        return is_chosen(span) and is_ours and self.passes_filter(span)

    def send(self, span: ReadableSpan, *, is_named: bool) -> None:
        if self.accepts(span, is_named=is_named):
            self._add(span)


class OtlpOutlet(Outlet):
    """An OTLP exporter whose endpoint is Langfuse's. `send` maps the span."""

    is_shared = True

    def __init__(self, project: Project | None, send: Send, flush: Callable[[], object]) -> None:
        self._project = project
        self._send = send
        self._flush = flush

    @property
    def project(self) -> Project | None:
        return self._project

    def send(self, span: ReadableSpan, *, is_named: bool) -> None:
        self._send(span)

    def flush(self) -> None:
        self._flush()


class ClientOutlet(Outlet):
    """A client of the Langfuse SDK, which sends with its own masking and filter."""

    def __init__(self, processor: Any, mapper: Mapper) -> None:
        self._processor = processor
        self._send = Diversion.own_on_end(processor)
        self._mapper = mapper
        self._public_key = langfuse_sdk.public_key_of(processor)
        self._found: langfuse_sdk.Client | None = None

    @property
    def _client(self) -> langfuse_sdk.Client:
        self._found = self._found or langfuse_sdk.client_of(self._public_key)
        return self._found or langfuse_sdk.Client()

    @property
    def public_key(self) -> str:
        return self._public_key

    @property
    def project(self) -> Project | None:
        client = self._client
        if not (client.secret_key and client.base_url):
            return None
        keys_setting = "the keys of the Langfuse client"
        return Project(
            self._public_key, client.secret_key, client.base_url.rstrip("/"), "base_url", keys_setting
        )

    @property
    def own_filter(self) -> SpanFilter | None:
        return self._client.own_filter

    def on_end(self, span: ReadableSpan) -> None:
        langfuse_sdk.forget_span(self._processor, span)
        super().on_end(span)

    def send(self, span: ReadableSpan, *, is_named: bool) -> None:
        if is_named and sdk_key_of(span) not in (None, self._public_key):
            span = _with_scope(
                span, InstrumentationScope(SDK_SCOPE, attributes={"public_key": self._public_key})
            )
        if is_chosen(span) or names.REQUEST_ID in attributes_of(span):
            span = self._mapper.for_client(span, self._deployment(), masks_spans=self._client.masks_spans)
        self._send(span)

    def flush(self) -> None:
        self._processor.force_flush()

    def as_rated(self, feedback: ReadableSpan) -> ReadableSpan:
        return copy_of(feedback, attributes={**self._deployment(), **attributes_of(feedback)})

    def _deployment(self) -> dict[str, str]:
        """The client puts these only on the spans that it makes, unless it also made the provider."""
        given = {ENVIRONMENT: environment_name(self._client.environment), RELEASE: self._client.release}
        return {name: value for name, value in given.items() if value}


def _with_scope(span: ReadableSpan, scope: InstrumentationScope) -> ReadableSpan:
    return ReadableSpan(
        name=span.name,
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes=span.attributes,
        events=span.events,
        links=span.links,
        kind=span.kind,
        status=span.status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=scope,
    )


class Diversion:
    """Takes the place of `on_end` on someone else's processor, so that spans reach it through an outlet."""

    def __init__(self, processor: Any, outlet: Outlet) -> None:
        current = vars(processor).get("on_end")
        self.shadowed: Send | None = current.shadowed if isinstance(current, Diversion) else current
        self._processor = processor
        self._outlet = outlet
        processor.on_end = self

    @staticmethod
    def own_on_end(processor: Any) -> Send:
        """The processor's `on_end`, as it is without a diversion."""
        on_end: Send = processor.on_end
        if isinstance(on_end, Diversion):
            return on_end.shadowed or partial(type(processor).on_end, processor)
        return on_end

    def __call__(self, span: ReadableSpan) -> None:
        with _guard:
            self._outlet.on_end(span)

    def undo(self) -> None:
        """Does nothing if a newer diversion has taken its place."""
        if vars(self._processor).get("on_end") is self:
            del self._processor.on_end
            if self.shadowed is not None:
                self._processor.on_end = self.shadowed
