"""`Pipeline`: the tracer provider that bagtag has joined, and the sinks that its spans go to."""

from collections.abc import Callable, Sequence
from importlib import metadata
from time import monotonic
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from bagtag import names, runtime
from bagtag.export import exits
from bagtag.export.default_provider import DefaultTracerProvider, may_read_attributes, redirect_tracers
from bagtag.export.destinations import sinks_for, variables_of
from bagtag.export.external import ExternalProcessor
from bagtag.export.processor import RoutingSpanProcessor
from bagtag.export.sink import Sink
from bagtag.export.waiting import all_true
from bagtag.guard import Guard, warn_once
from bagtag.runtime import Runtime
from bagtag.settings import Settings

_guard = Guard("following the tracer provider")
_job_guard = Guard("sending a finished job's spans")


class Pipeline:
    """`connect` makes one, and it is `runtime.current.pipeline` until `disconnect`."""

    def __init__(self, owner: Runtime, settings: Settings) -> None:
        self.settings = settings
        self.sinks: list[Sink] = []
        """The sinks that the settings ask for. Each decides whether it takes a provider's spans."""
        self.extra_processors: tuple[SpanProcessor, ...] = ()
        self.observers: list[Callable[[ReadableSpan], object]] = []
        """Each is shown every sampled span as it ends, before the content policy."""
        self.provider: trace.TracerProvider | None = None
        self.follows_global = True
        self._runtime = owner
        self._routers: list[RoutingSpanProcessor] = []
        """The last is the joined provider's. Earlier providers may still have spans open."""
        self._external_processors: dict[int, ExternalProcessor] = {}
        """By the id of the processor, which two providers may share."""
        self._wrappers: list[object] = []
        exits.watch(self.senders)

    def request_finished(self) -> None:
        """Send the request's spans promptly, where a sink has been quiet for a second. It does not wait."""
        now = monotonic()
        for sink in self.sinks:
            sink.request_finished(now)

    def job_finished(self) -> None:
        """In a worker that its pool may end at any moment, wait briefly for the job's spans to be sent."""
        with _job_guard:
            start = monotonic()
            healthy = [sender for sender in self.senders() if not sender.is_failing]
            all_true([sender.flush(start, reports=False) for sender in healthy], start + exits.JOB_SECONDS)

    def flush(self, timeout: float) -> bool:
        deadline = monotonic() + timeout
        return all_true([sender.flush(deadline) for sender in self.senders()], deadline)

    def senders(self) -> list[exits.Sender]:
        """Everything that may hold spans: bagtag's sinks, and the application's own processors."""
        senders: list[exits.Sender] = [*self.sinks]
        for router in self._routers:
            senders += (*router.info.sinks, *router.external_processors)
        return list(dict.fromkeys(senders))

    def destinations(self) -> list[Sink]:
        """Where bagtag sends the joined provider's spans now."""
        return self._routers[-1].sinks if self._routers else []

    def application_exporters(self) -> list[str]:
        """The class names of the exporters that the joined provider has of its own."""
        parts = self._routers[-1].info.parts if self._routers else ()
        return [type(part).__name__ for part in parts if hasattr(part, "export")]

    def watch(self, processor: SpanProcessor) -> ExternalProcessor:
        if id(processor) not in self._external_processors:
            self._external_processors[id(processor)] = ExternalProcessor(processor)
        return self._external_processors[id(processor)]

    def after_fork(self) -> None:
        for external in self._external_processors.values():
            external.after_fork()

    def join(self, provider: trace.TracerProvider) -> None:
        """Stamp and send this provider's spans, and start bagtag's own on it."""
        if provider is not self.provider:
            self.provider = provider
            if hasattr(provider, "set_provider") and hasattr(provider, "provider"):
                self._join_wrapper(provider)
            else:
                self._add_router(provider)
        self.update_routers()
        tracer = self._runtime.tracer = provider.get_tracer(names.SCOPE, _version())
        self._runtime.sampler_reads_attributes = may_read_attributes(getattr(tracer, "sampler", None))

    def global_provider_replaced(self, before: trace.TracerProvider | None) -> None:
        """Called when the application has just set the global provider."""
        with _guard, runtime.lock:
            provider = trace.get_tracer_provider()
            redirect_tracers()
            if isinstance(before, DefaultTracerProvider):
                before.give_way(provider)
            if self.follows_global:
                self.join(provider)

    def update_routers(self) -> None:
        for router in self._routers:
            router.serve(self)

    def close(self) -> None:
        """Send what is queued, stop the threads and leave the providers."""
        senders = self.senders()
        for router in self._routers:
            router.serve(None)
        _drain_and_close(self.sinks, senders)
        exits.forget(self.senders)
        for external in self._external_processors.values():
            external.release()
        for wrapper in self._wrappers:
            vars(wrapper).pop("set_provider", None)
        for provider in (self.provider, trace.get_tracer_provider()):
            if isinstance(provider, DefaultTracerProvider):
                provider.retire()

    def _join_wrapper(self, wrapper: Any) -> None:
        """Logfire's provider wraps the SDK's, and swaps it for a new one each time that it is configured."""

        def set_provider(inner: trace.TracerProvider) -> None:
            type(wrapper).set_provider(wrapper, inner)
            with _guard, runtime.lock:
                self._add_router(inner)
                self.update_routers()

        wrapper.set_provider = set_provider
        self._wrappers.append(wrapper)
        self._add_router(wrapper.provider)

    def _add_router(self, provider: trace.TracerProvider) -> None:
        if hasattr(provider, "add_span_processor"):
            router = RoutingSpanProcessor.on(
                provider, made_by_bagtag=isinstance(provider, DefaultTracerProvider)
            )
            self._routers = [*(other for other in self._routers if other is not router), router]
        elif not isinstance(provider, trace.NoOpTracerProvider):
            warn_once(
                "bagtag cannot stamp or send the spans of a %s, which takes no span processors",
                type(provider).__name__,
            )


def connect(current: Runtime, settings: Settings) -> None:
    """Join the given provider, or the application's, or make one that gives way to the application's.

    Calling it again changes nothing, unless the provider or the variables are new. A bad setting raises
    `SettingError` and leaves everything as it was.
    """
    with runtime.lock:
        if settings.export.sdk_disabled:
            return
        pipeline = current.pipeline
        if pipeline is not None and variables_of(pipeline.settings) == variables_of(settings):
            sinks = pipeline.sinks
        else:
            sinks = sinks_for(settings) if current.exports else []
        provider, follows_global = _choose_provider(pipeline, settings)

        if pipeline is None:
            pipeline = current.pipeline = Pipeline(current, settings)
        replaced = [sink for sink in pipeline.sinks if sink not in sinks]
        pipeline.settings, pipeline.sinks, pipeline.follows_global = settings, sinks, follows_global
        pipeline.join(provider)
        _drain_and_close(replaced, replaced)


def _choose_provider(pipeline: Pipeline | None, settings: Settings) -> tuple[trace.TracerProvider, bool]:
    """The provider to join, and whether to move on to any that later becomes the global one."""
    given, installed = settings.options.tracer_provider, trace.get_tracer_provider()
    if given is not None and type(given) is not trace.ProxyTracerProvider:
        return given, given is installed
    if type(installed) is not trace.ProxyTracerProvider:
        return installed, True
    if pipeline is not None and isinstance(pipeline.provider, DefaultTracerProvider):
        return pipeline.provider, True
    provider = DefaultTracerProvider(settings.export.provider)
    if not settings.is_switched_off("tracer_provider"):
        provider.become_global()
    return provider, True


def disconnect(current: Runtime) -> None:
    """Undo `connect`, which works again afterwards."""
    with runtime.lock:
        pipeline, current.pipeline = current.pipeline, None
        current.tracer = trace.NoOpTracer()
        if pipeline is not None:
            pipeline.close()


def flush(timeout: float = 10) -> bool:
    """Whether every span that has ended has arrived, through the application's exporters too."""
    pipeline = runtime.current.pipeline
    return pipeline is None or pipeline.flush(timeout)


def add_processor(processor: SpanProcessor) -> None:
    """Add a processor to whichever provider is joined, now or later, until `disconnect()`."""
    with runtime.lock:
        pipeline = runtime.current.pipeline
        if pipeline is not None:
            pipeline.extra_processors += (processor,)
            pipeline.update_routers()


def destinations() -> list[Sink]:
    """Where bagtag sends spans now. Each has `kind`, `address`, `dropped`, `failed` and `probe(timeout)`."""
    pipeline = runtime.current.pipeline
    return [] if pipeline is None else pipeline.destinations()


def application_exporters() -> list[str]:
    """The class names of the exporters that the joined provider has of its own."""
    pipeline = runtime.current.pipeline
    return [] if pipeline is None else pipeline.application_exporters()


def _version() -> str | None:
    try:
        return metadata.version("bagtag")
    except metadata.PackageNotFoundError:  # In a frozen program, say.
        return None


def _drain_and_close(sinks: Sequence[Sink], senders: Sequence[exits.Sender]) -> None:
    exits.drain(senders)
    for sink in sinks:
        sink.close()
