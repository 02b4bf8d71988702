"""The tracer that bagtag's own spans come from."""

from opentelemetry import trace

from bagtag import names

current: trace.Tracer = trace.NoOpTracer()


def use(provider: trace.TracerProvider | None) -> None:
    """Make spans with `provider` from now on, or none at all."""
    global current
    current = trace.NoOpTracer() if provider is None else provider.get_tracer(names.SCOPE)
