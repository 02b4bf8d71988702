"""The tracer provider that bagtag makes when the application has none, and gives up when it sets one."""

import atexit
import random
import weakref
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.util.types import Attributes

from bagtag.compat import otel_provider
from bagtag.compat.forks import in_forked_child
from bagtag.export.processor import RoutingSpanProcessor
from bagtag.guard import warn_once
from bagtag.propagation.trust import trusts_remote_parent
from bagtag.settings.provider import ProviderSettings

_random = random.Random()
in_forked_child(_random.seed)

_tracers: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()
"""The tracers that default providers have handed out, with their arguments. They outlive a set-up."""


class _UnseededIds(RandomIdGenerator):
    """Ids that the application's `random.seed()` cannot repeat, and that do not disturb its sequence."""

    def generate_span_id(self) -> int:
        return _random.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return _random.getrandbits(128) or 1


class _DefaultSampler(sampling.Sampler):
    """Samples every span whose parent is, or that has none.

    It also overrules an untrusted caller who says "not sampled", as load balancers do by default.
    """

    def should_sample(
        self,
        parent_context: Context | None,
        trace_id: int,
        name: str,
        kind: trace.SpanKind | None = None,
        attributes: Attributes = None,
        *args: Any,
        **kwargs: Any,
    ) -> sampling.SamplingResult:
        parent = trace.get_current_span(parent_context).get_span_context()
        if not parent.is_valid:
            return sampling.SamplingResult(sampling.Decision.RECORD_AND_SAMPLE, attributes)
        if parent.trace_flags & trace.TraceFlags.SAMPLED or (
            parent.is_remote and not trusts_remote_parent(parent_context)
        ):
            return sampling.SamplingResult(
                sampling.Decision.RECORD_AND_SAMPLE, attributes, parent.trace_state
            )
        return sampling.SamplingResult(sampling.Decision.DROP, None, parent.trace_state)

    def get_description(self) -> str:
        return "ParentBasedUnlessUntrusted"


class DefaultTracerProvider(TracerProvider, trace.ProxyTracerProvider):
    """A working provider that also passes for "none set yet".

    So a library that sets a provider only when it finds the API's proxy, as Langfuse does, still
    sets its own, with its own sampler and resource.
    """

    def __init__(self, settings: ProviderSettings) -> None:
        super().__init__(
            sampler=_sampler(settings),
            resource=_resource(settings),
            id_generator=_UnseededIds(),
            span_limits=SpanLimits(**settings.limits),
        )
        self.external_processors: list[SpanProcessor] = []
        """The processors that others have added."""
        self.delegate: Any = None
        """The provider that has replaced this one, for code that still holds this one."""
        self._has_been_global = False

    @property
    def is_global(self) -> bool:
        return trace.get_tracer_provider() is self

    def get_tracer(self, *args: Any, **kwargs: Any) -> trace.Tracer:
        if self._has_been_global and not self.is_global:
            return trace.get_tracer_provider().get_tracer(*args, **kwargs)
        tracer = super().get_tracer(*args, **kwargs)
        _tracers[tracer] = (args, kwargs)
        return tracer

    def add_span_processor(self, span_processor: SpanProcessor) -> None:
        if self.delegate is not None:
            self.delegate.add_span_processor(span_processor)
            return
        if not isinstance(span_processor, RoutingSpanProcessor):
            self.external_processors.append(span_processor)
        super().add_span_processor(span_processor)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        if self.delegate is not None:
            return bool(self.delegate.force_flush(timeout_millis))
        return super().force_flush(timeout_millis)

    def become_global(self) -> None:
        otel_provider.lend_global_provider(self)
        self._has_been_global = True
        redirect_tracers()

    def give_way(self, provider: trace.TracerProvider) -> None:
        """Hand the processors that others added to the provider that the application has just set."""
        if hasattr(provider, "add_span_processor"):
            self.delegate = provider
            atexit.unregister(self.shutdown)
            for processor in self.external_processors:
                provider.add_span_processor(processor)

    def retire(self) -> None:
        """Stop being the global provider, unless others have come to rely on this one."""
        if self.external_processors:
            return
        atexit.unregister(self.shutdown)
        if self.is_global and otel_provider.withdraw_global_provider():
            redirect_tracers()


def redirect_tracers() -> None:
    """Make the tracers that default providers handed out start their spans on the global provider."""
    provider = trace.get_tracer_provider()
    for tracer, (args, kwargs) in list(_tracers.items()):
        delegate = provider.get_tracer(*args, **kwargs)
        if delegate is not tracer:
            tracer.start_span = delegate.start_span


def _resource(settings: ProviderSettings) -> Resource:
    detected = Resource.create(settings.resource)
    # The SDK has read the variables too, and takes an env file's opening quote for part of a name.
    attributes = {name: value for name, value in detected.attributes.items() if name[0] not in "\"'"}
    return Resource(attributes, detected.schema_url)


def _sampler(settings: ProviderSettings) -> sampling.Sampler:
    if settings.sampler is None:
        return _DefaultSampler()
    name = settings.sampler.removeprefix("parentbased_")
    root: sampling.Sampler
    if name == "always_on":
        root = sampling.ALWAYS_ON
    elif name == "always_off":
        root = sampling.ALWAYS_OFF
    elif name == "traceidratio":
        root = sampling.TraceIdRatioBased(settings.sampling_ratio)
    else:
        for installed in entry_points(group="opentelemetry_traces_sampler", name=settings.sampler):
            return installed.load()(settings.sampler_argument)  # type: ignore[no-any-return]
        warn_once("OTEL_TRACES_SAMPLER is %r, which is not installed; the default is used", settings.sampler)
        return sampling.DEFAULT_ON
    return root if name == settings.sampler else sampling.ParentBased(root)
