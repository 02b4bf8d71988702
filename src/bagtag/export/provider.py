"""Joining a tracer provider, and sending its spans where the environment says."""

from time import monotonic
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor

from bagtag import env, names, runtime
from bagtag.export import default_provider, exits, settings
from bagtag.export.destination import Destination
from bagtag.export.processor import RoutingSpanProcessor, release_neighbours
from bagtag.export.waiting import all_true
from bagtag.guard import Guard, warn_once
from bagtag.runtime import Runtime
from bagtag.settings import Settings

_guard = Guard("joining a tracer provider")
_lock = runtime.lock


class Pipeline:
    def __init__(self) -> None:
        self.provider: Any = None
        self.given = False
        self.variables: dict[str, str] | None = None
        self.routes: list[settings.Route] = []
        self.extras: list[SpanProcessor] = []
        # The last is the joined provider's. Earlier providers may still have spans open.
        self.junctions: list[RoutingSpanProcessor] = []
        self.wrappers: list[Any] = []

    def after_fork(self) -> None:
        for junction in self.junctions:
            junction.after_fork()


_now = Pipeline()


def is_disabled() -> bool:
    return (env.text("OTEL_SDK_DISABLED") or "").lower() == "true"


def connect(current: Runtime, chosen: Settings) -> None:
    """Join `tracer_provider`, or the application's, or make one that gives way to the application's.

    Calling it again changes nothing, unless the provider or the variables are new. After
    `export=False` no destination is added until `disconnect()`. A bad setting raises `SettingError`
    and leaves everything as it was.
    """
    with _lock:
        if is_disabled():
            return
        current.pipeline = _now
        tracer_provider, export = chosen.options.tracer_provider, current.exports
        variables = settings.fingerprint() if export else _now.variables
        routes = _now.routes if variables == _now.variables else settings.routes()
        provider = tracer_provider or (_now.provider if _now.given else trace.get_tracer_provider())
        if type(provider) is trace.ProxyTracerProvider:
            provider = trace.get_tracer_provider()  # The proxy may have been given after one was set.
        if type(provider) is trace.ProxyTracerProvider:
            provider = default_provider.DefaultTracerProvider()
            provider.install()

        if provider is _now.provider and routes is _now.routes:
            return
        if _now.provider is None:
            exits.watch(_senders)
        retired = [] if routes is _now.routes else _now.routes
        _now.variables, _now.routes = variables, routes
        _now.given = provider is not trace.get_tracer_provider()
        default_provider.on_replaced = _follow_global
        _join(provider)
        _close(retired)


def add_processor(processor: SpanProcessor) -> None:
    """Add a processor to whichever provider is joined, now or later, until `disconnect()`."""
    with _lock:
        _now.extras = [*_now.extras, processor]
        _update()


def flush(timeout: float = 10) -> bool:
    """Whether every span that has ended has arrived, through the application's exporters too.

    It returns within `timeout` seconds. After a loss it is false until newer spans have got through.
    """
    deadline = monotonic() + timeout
    answers = [sender.flush(deadline) for sender in _senders()]
    return all_true(answers, deadline)


def disconnect(current: Runtime) -> None:
    """Send what is queued, stop the threads and leave the provider. `connect()` works again afterwards."""
    global _now
    with _lock:
        old, _now = _now, Pipeline()
        current.tracer = trace.NoOpTracer()
        theirs: list[exits.Sender] = [each for junction in old.junctions for each in junction.neighbours]
        for junction in old.junctions:
            junction.use((), (), enabled=False)
        _close(old.routes, *dict.fromkeys(theirs))
        release_neighbours()
        exits.forget(_senders)
        for wrapper in old.wrappers:
            vars(wrapper).pop("set_provider", None)
        if isinstance(installed := trace.get_tracer_provider(), default_provider.DefaultTracerProvider):
            installed.uninstall()


def destinations() -> list[Destination]:
    """Where bagtag sends spans now. Each has `kind`, `address`, `dropped`, `failed` and `probe(timeout)`."""
    return [each for junction in _planned()[-1:] for each in junction.destinations]


def application_exporters() -> list[str]:
    """The class names of the exporters that the joined provider has of its own."""
    return [name for junction in _planned()[-1:] for name in junction.application_exporters]


def _planned() -> list[RoutingSpanProcessor]:
    junctions = _now.junctions
    for junction in junctions:
        junction.refresh()
    return junctions


def _senders() -> list[exits.Sender]:
    senders: list[exits.Sender] = [route.destination for route in _now.routes]
    for junction in _planned():
        senders += (*junction.destinations, *junction.neighbours)
    return list(dict.fromkeys(senders))


def _follow_global() -> None:
    with _lock:
        if _now.provider is not None and not _now.given:
            _join(trace.get_tracer_provider())


def _join(provider: Any) -> None:
    known = provider is _now.provider
    _now.provider = provider
    if not known and hasattr(provider, "set_provider") and hasattr(provider, "provider"):
        _join_wrapper(provider)
    elif not known:
        _attach(provider)
    _update()
    runtime.current.tracer = provider.get_tracer(names.SCOPE)


def _join_wrapper(wrapper: Any) -> None:
    """Logfire's provider wraps the SDK's, and swaps it for a new one each time that it is configured."""

    def set_provider(inner: Any) -> None:
        type(wrapper).set_provider(wrapper, inner)
        with _guard, _lock:
            _attach(inner)
            _update()

    wrapper.set_provider = set_provider
    _now.wrappers.append(wrapper)
    _attach(wrapper.provider)


def _attach(provider: Any) -> None:
    if hasattr(provider, "add_span_processor"):
        junction = RoutingSpanProcessor.on(
            provider, has_provider=not isinstance(provider, default_provider.DefaultTracerProvider)
        )
        _now.junctions = [*(other for other in _now.junctions if other is not junction), junction]
    elif not isinstance(provider, trace.NoOpTracerProvider):
        warn_once(
            "bagtag cannot stamp or send the spans of a %s, which takes no span processors",
            type(provider).__name__,
        )


def _update() -> None:
    for junction in _now.junctions:
        junction.use(_now.routes, _now.extras)


def _close(routes: list[settings.Route], *others: exits.Sender) -> None:
    exits.drain([*(route.destination for route in routes), *others])
    for route in routes:
        route.destination.close()
