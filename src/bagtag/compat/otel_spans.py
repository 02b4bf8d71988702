"""Every use of the private fields of the SDK's spans.

The public API checks and copies each attribute, which is a seventh of what a run costs, and refuses
any change once a span is ending. Each shortcut here is tried on a real span at import, and has a
public fallback.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, Span, SpanLimits, SpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status
from opentelemetry.util.types import AttributeValue

from bagtag.compat.checks import check

AnySpan = trace.Span | ReadableSpan
"""A span that is open or has ended, of the SDK or of any other implementation."""

_NOTE = "_bagtag_note"
_SAME: Any = object()


class EndingSpanProcessor(SpanProcessor):
    """A processor with a public name for the SDK's `_on_ending` hook.

    If `HAS_ENDING_HOOK` is false the SDK never calls it, and `on_end` should do that work first.
    """

    def on_ending(self, span: Span) -> None:
        """Called as a span ends, before any processor's `on_end`, while it can still be changed."""

    def __init_subclass__(cls) -> None:
        cls._on_ending = cls.on_ending  # type: ignore[method-assign,assignment]


def notify_ending(processor: SpanProcessor, span: Span) -> None:
    """Call another processor's hook, as the SDK would."""
    if HAS_ENDING_HOOK:
        processor._on_ending(span)


def attributes_of(span: AnySpan) -> Mapping[str, Any]:
    """The span's attributes, for reading only. A span that records nothing has none."""
    if _HAS_DICT:
        held = getattr(span, "_attributes", None)
        if held is not None:
            return getattr(held, "_dict", held)  # type: ignore[no-any-return]
    return getattr(span, "attributes", None) or {}


def set_attributes(span: AnySpan, attributes: Mapping[str, AttributeValue]) -> None:
    """Set attributes that are known to be valid, even on a span that is full or is ending."""
    held: Any = getattr(span, "_attributes", None) if _HAS_DICT else None
    if type(held) is not BoundedAttributes:
        if is_open(span):
            span.set_attributes(attributes)  # type: ignore[union-attr]
    elif held.max_value_len is None:
        held._dict.update(attributes)
    else:
        for name, value in attributes.items():
            held._dict[name] = _shortened(value, held.max_value_len)


def writer_for(span: AnySpan) -> Callable[[Mapping[str, AttributeValue]], None]:
    """`set_attributes` for one span that is written several times."""
    held: Any = getattr(span, "_attributes", None) if _HAS_DICT else None
    if type(held) is BoundedAttributes and held.max_value_len is None:
        return held._dict.update
    return partial(set_attributes, span)


def scope_of(span: ReadableSpan) -> str:
    """The name of the instrumentation scope."""
    scope = span._instrumentation_scope if _HAS_SCOPE else span.instrumentation_scope
    if scope is None:
        return ""
    return scope._name if _HAS_SCOPE else scope.name


def _shortened(value: Any, limit: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_shortened(item, limit) for item in value)
    return value[:limit] if isinstance(value, str) else value


def remove_attributes(span: AnySpan, names: Iterable[str]) -> None:
    """Remove those of `names` that the span has. The public API cannot, so the fallback does nothing."""
    values = getattr(getattr(span, "_attributes", None), "_dict", None) if _HAS_DICT else None
    if values is not None:
        for name in names:
            values.pop(name, None)


def value_length_limit(span: AnySpan) -> int | None:
    """The characters at which the span's provider cuts an attribute, if it does."""
    if _HAS_LIMIT:
        return getattr(getattr(span, "_attributes", None), "max_value_len", None)
    return SpanLimits().max_span_attribute_length


def rename(span: AnySpan, name: str, kind: SpanKind | None = None) -> None:
    """Change the name, and perhaps the kind, of a span that is open or is ending."""
    if _HAS_NAME and isinstance(span, ReadableSpan):
        span._name = name
        if kind is not None:
            span._kind = kind
    elif is_open(span):
        span.update_name(name)  # type: ignore[union-attr]


def is_open(span: AnySpan) -> bool:
    return isinstance(span, trace.Span) and span.is_recording()


def before_end(span: trace.Span, callback: Callable[[], object]) -> None:
    """Call `callback` when its owner ends `span`. No processor hears of a span that is not sampled."""

    def end(*args: Any, **kwargs: Any) -> None:
        vars(span).pop("end", None)
        callback()
        span.end(*args, **kwargs)

    vars(span)["end"] = end


def set_note(span: AnySpan, note: object) -> None:
    """Keep one object with an open span. `note_of` finds it, in `on_end` too. It is never exported."""
    held = getattr(span, "_attributes", None) if _HAS_HOLDER else None
    if held is not None:
        # `on_end` gets a new span object, which shares only this holder with the one that started.
        setattr(held, _NOTE, note)
    elif isinstance(span, Span):
        _notes[_key_for(span)] = note


def note_of(span: AnySpan) -> Any:
    """What `set_note` was given, or `None`."""
    if _HAS_HOLDER:
        return getattr(getattr(span, "_attributes", None), _NOTE, None)
    return _notes.get(_Key(span))


class _Key:
    """Stands for a span in the fallback's table. Keys are equal if their spans have the same ids."""

    def __init__(self, span: AnySpan) -> None:
        context = span.get_span_context()
        self._ids = context and (context.trace_id, context.span_id)

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._ids == other._ids


def _key_for(span: Span) -> _Key:
    """The span holds its key, so the note lasts as long as the span does."""
    key: _Key = vars(span).setdefault(_NOTE, _Key(span))
    return key


_notes: WeakKeyDictionary[_Key, object] = WeakKeyDictionary()


def set_flag(context: SpanContext, name: str) -> None:
    """Flag a span for its children and its copies, which have nothing of it but its `SpanContext`."""
    if _HAS_FLAGS:
        vars(context)[name] = True


def has_flag(context: SpanContext | None, name: str) -> bool:
    return _HAS_FLAGS and context is not None and name in vars(context)


def copy_of(
    span: ReadableSpan,
    *,
    name: str = _SAME,
    parent: SpanContext | None = _SAME,
    attributes: Mapping[str, Any] = _SAME,
    events: Sequence[Event] = _SAME,
    links: Sequence[Link] = _SAME,
    status: Status = _SAME,
    resource: Resource = _SAME,
) -> ReadableSpan:
    """A copy of an ended span with some fields replaced. Other processors share the original."""
    copy = _Copy(
        name=span.name if name is _SAME else name,
        context=span.context,
        parent=span.parent if parent is _SAME else parent,
        resource=span.resource if resource is _SAME else resource,
        attributes=attributes_of(span) if attributes is _SAME else attributes,
        events=span.events if events is _SAME else events,
        links=span.links if links is _SAME else links,
        kind=span.kind,
        status=span.status if status is _SAME else status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )
    copy.dropped = (span.dropped_attributes, span.dropped_events, span.dropped_links)
    return copy


class _Copy(ReadableSpan):
    """Still says how much the original had dropped."""

    dropped = (0, 0, 0)

    @property
    def dropped_attributes(self) -> int:
        return self.dropped[0]

    @property
    def dropped_events(self) -> int:
        return self.dropped[1]

    @property
    def dropped_links(self) -> int:
        return self.dropped[2]


class _Probe(EndingSpanProcessor):
    """Takes one real span through its life, for the checks to look at."""

    def __init__(self) -> None:
        self.saw_ending = False
        self.ended: Any = None
        # A provider would read the environment. Without one, the SDK makes only a subclass of `Span`.
        self.span: Any = type("ProbeSpan", (Span,), {})(
            "probe",
            SpanContext(1, 1, is_remote=False),
            resource=Resource.get_empty(),
            span_processor=self,
            instrumentation_scope=InstrumentationScope("probe"),
            limits=SpanLimits(*[9] * 7),
        )
        self.span.start(parent_context=Context())
        self.span.end()

    def on_ending(self, span: Span) -> None:
        self.saw_ending = True

    def on_end(self, span: ReadableSpan) -> None:
        self.ended = span


def _can_write() -> bool:
    probe = _Probe()
    probe.span._attributes._dict["written"] = True
    is_bounded = type(probe.span._attributes) is BoundedAttributes
    return "written" in probe.ended.attributes and is_bounded and _HAS_LIMIT


def _can_keep_notes() -> bool:
    probe = _Probe()
    setattr(probe.span._attributes, _NOTE, True)
    return getattr(probe.ended._attributes, _NOTE)  # type: ignore[no-any-return]


def _can_rename() -> bool:
    span = _Probe().span
    span._name, span._kind = "renamed", SpanKind.CLIENT
    return (span.name, span.kind) == ("renamed", SpanKind.CLIENT)


HAS_ENDING_HOOK = check(
    "SpanProcessor._on_ending",
    lambda: _Probe().saw_ending,
    fallback="Spans get their last changes in on_end, which a processor ahead of bagtag's may not see.",
)
_HAS_HOLDER = check(
    "Span._attributes",
    _can_keep_notes,
    fallback="What bagtag knows about each open span is kept in a table, which is slower.",
)
_HAS_LIMIT = check(
    "BoundedAttributes.max_value_len",
    lambda: _Probe().span._attributes.max_value_len == 9,
    fallback="The limit on an attribute's length is taken from the environment, and not from the provider.",
)
_HAS_DICT = check(
    "BoundedAttributes._dict",
    _can_write,
    fallback="Attributes are set through the public API, which is slower and cannot change a span as it "
    "ends: a user who is identified late may be missing, and a model call may be counted twice.",
)
_HAS_NAME = check(
    "Span._name",
    _can_rename,
    fallback="A model span that gives way to another tracer's keeps its name and kind.",
)
_HAS_SCOPE = check(
    "Span._instrumentation_scope",
    lambda: _Probe().ended._instrumentation_scope._name == "probe",
    fallback="A span's scope is read through the public API, which is slower.",
)
_HAS_FLAGS = check(
    "SpanContext.__dict__",
    lambda: vars(SpanContext(1, 1, is_remote=False)) is not None,
    fallback="A span cannot tell what became of its parent, so Langfuse may show a trace in several pieces.",
)
