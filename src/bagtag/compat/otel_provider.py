"""Every use of the private fields of OpenTelemetry's providers and processors."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from opentelemetry import context, metrics, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from bagtag.compat.checks import check

Processors = Callable[[], tuple[SpanProcessor, ...]]
"""Gives a provider's processors: the very same tuple, until one is added."""

GLOBAL_SETTER = "opentelemetry.trace:_set_tracer_provider"
"""The function through which every global provider is set, however `set_tracer_provider` was imported."""


def processors_of(owner: object) -> Processors:
    """The processors of a provider, or of the provider that made an open span. Others have none."""
    found = _processor_field(owner)
    if found is None:
        return tuple
    return partial(getattr, *found)


def _processor_field(owner: object) -> tuple[SpanProcessor, str] | None:
    """The group that holds the processors, and its field for them. Both are found by type, not by name."""
    for group in list(getattr(owner, "__dict__", {}).values()):
        if isinstance(group, SpanProcessor) and hasattr(group, "add_span_processor"):
            for name, value in list(getattr(group, "__dict__", {}).items()):
                if isinstance(value, tuple) and all(hasattr(item, "on_end") for item in value):
                    return group, name
    return None


def add_first(provider: object, processor: SpanProcessor) -> bool:
    """Add a processor ahead of the others, unless it is there already, and say whether that could be done."""
    found = _processor_field(provider)
    if found is None:
        return False
    group, name = found
    with getattr(group, "_lock", nullcontext()):
        if processor not in getattr(group, name):
            setattr(group, name, (processor, *getattr(group, name)))
    return True


def queue_of(processor: object) -> deque[Any] | None:
    """The queue of one of the SDK's batch processors, which drops its oldest span when it is full."""
    queue = getattr(getattr(processor, "_batch_processor", None), "_queue", None)
    return queue if isinstance(queue, deque) else None


def global_provider() -> trace.TracerProvider | None:
    """The global provider, if one is set. Only for use if `CAN_LEND_PROVIDER`."""
    return trace._TRACER_PROVIDER


def lend_global_provider(provider: trace.TracerProvider) -> None:
    """Make `provider` the global one, without using up the application's one chance to set it."""
    if CAN_LEND_PROVIDER:
        trace._TRACER_PROVIDER = provider
    else:
        trace.set_tracer_provider(provider)


def withdraw_global_provider() -> bool:
    """Undo `lend_global_provider`, and say whether that could be done."""
    if CAN_LEND_PROVIDER:
        trace._TRACER_PROVIDER = None
    return CAN_LEND_PROVIDER


def meter_provider_is_unset() -> bool:
    """Whether no global meter provider has been set. False may also mean "not known"."""
    return _CAN_SEE_METER_PROVIDER and metrics._internal._METER_PROVIDER is None


def suppress_instrumentation() -> None:
    """Tell OpenTelemetry's instrumentors to make no spans on this thread, such as of an export's request."""
    if _CAN_SUPPRESS:
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))


def has_only_attributes(span: ReadableSpan) -> bool:
    """Whether the span has no events or links and has dropped nothing. False may also mean "not known"."""
    if not _CAN_SEE_EVENTS or type(span) is not ReadableSpan:
        return False
    held: Any = span
    events, links = held._events, held._links
    # A span that the application built may hold plain lists and a dict, which have no `dropped`.
    if getattr(held._attributes, "dropped", True) or getattr(events, "dropped", True):
        return False
    return not (events or links or getattr(links, "dropped", True))


def _probe_provider() -> TracerProvider:
    """A provider that reads nothing from the environment."""
    limits = SpanLimits(*[9] * 8)
    return TracerProvider(ALWAYS_ON, Resource.get_empty(), shutdown_on_exit=False, span_limits=limits)


def _can_see_processors() -> bool:
    provider, first, second = _probe_provider(), SpanProcessor(), SpanProcessor()
    provider.add_span_processor(second)
    add_first(provider, first)
    return processors_of(provider)() == (first, second)


def _can_see_events() -> bool:
    given: Any = [object()], [object()], {"name": 1}
    span = ReadableSpan(
        "", resource=Resource.get_empty(), events=given[0], links=given[1], attributes=given[2]
    )
    return bool(given == (span._events, span._links, span._attributes))


check(
    "TracerProvider's list of processors",
    _can_see_processors,
    fallback="bagtag cannot see your own exporters: flush() leaves them out, and a span may arrive twice.",
)
CAN_LEND_PROVIDER = check(
    "opentelemetry.trace._TRACER_PROVIDER",
    lambda: hasattr(trace, "_TRACER_PROVIDER") and hasattr(trace, "_set_tracer_provider"),
    fallback="A provider that bagtag makes is the global one for good, so set yours before bagtag.setup().",
)
_CAN_SEE_METER_PROVIDER = check(
    "opentelemetry.metrics._internal._METER_PROVIDER",
    lambda: hasattr(metrics._internal, "_METER_PROVIDER"),
    fallback="Each run asks the public API whether metrics have been switched on, which is slower.",
)
_CAN_SUPPRESS = check(
    "opentelemetry.context._SUPPRESS_INSTRUMENTATION_KEY",
    lambda: context._SUPPRESS_INSTRUMENTATION_KEY,
    fallback="An instrumentor of urllib3 or gRPC may make spans of bagtag's own exports.",
)
_CAN_SEE_EVENTS = check(
    "ReadableSpan._events",
    _can_see_events,
    fallback="Events and links are read through the public API, which is slower.",
)
