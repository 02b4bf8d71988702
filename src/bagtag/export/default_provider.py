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

_FIXED_SAMPLERS = {
    "always_on": sampling.ALWAYS_ON,
    "always_off": sampling.ALWAYS_OFF,
    "parentbased_always_on": sampling.DEFAULT_ON,
    "parentbased_always_off": sampling.DEFAULT_OFF,
}
_SAMPLED = sampling.SamplingResult(sampling.Decision.RECORD_AND_SAMPLE)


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
        trace_state = trace.DEFAULT_TRACE_STATE
        if parent.is_valid:
            trace_state = parent.trace_state
            is_sampled = parent.trace_flags & trace.TraceFlags.SAMPLED
            if not is_sampled and (not parent.is_remote or trusts_remote_parent(parent_context)):
                return sampling.SamplingResult(sampling.Decision.DROP, None, trace_state)
        if attributes is None and trace_state is trace.DEFAULT_TRACE_STATE:
            return _SAMPLED
        return sampling.SamplingResult(sampling.Decision.RECORD_AND_SAMPLE, attributes, trace_state)

    def get_description(self) -> str:
        return "ParentBasedUnlessUntrusted"


def may_read_attributes(sampler: object) -> bool:
    """False for the samplers that are known to decide by the parent and the trace id alone."""
    by_id = (_DefaultSampler, sampling.TraceIdRatioBased, sampling.ParentBasedTraceIdRatio)
    return type(sampler) not in by_id and sampler not in _FIXED_SAMPLERS.values()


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
    if settings.sampler in _FIXED_SAMPLERS:
        return _FIXED_SAMPLERS[settings.sampler]
    if settings.sampler == "traceidratio":
        return sampling.TraceIdRatioBased(settings.sampling_ratio)
    if settings.sampler == "parentbased_traceidratio":
        return sampling.ParentBasedTraceIdRatio(settings.sampling_ratio)
    for installed in entry_points(group="opentelemetry_traces_sampler", name=settings.sampler):
        return installed.load()(settings.sampler_argument)  # type: ignore[no-any-return]
    warn_once("OTEL_TRACES_SAMPLER is %r, which is not installed; the default is used", settings.sampler)
    return sampling.DEFAULT_ON
