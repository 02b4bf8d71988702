"""The tracer that bagtag's own spans come from."""

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Tracer

from bagtag import names

current: trace.Tracer = trace.NoOpTracer()


def use(provider: trace.TracerProvider | None) -> None:
    """Make spans with `provider` from now on, or none at all."""
    global current
    current = trace.NoOpTracer() if provider is None else provider.get_tracer(names.SCOPE)
    if isinstance(current, Tracer) and type(current.resource) is Resource:
        current.resource = hashed_once(current.resource)


class _HashedOnce(Resource):
    _hash = 0

    def __hash__(self) -> int:
        self._hash = self._hash or super().__hash__()
        return self._hash


def hashed_once(resource: Resource) -> Resource:
    """An equal resource. The OTLP encoder hashes one for every span, and the SDK serialises it each time."""
    equal = object.__new__(_HashedOnce)
    vars(equal).update(vars(resource))
    return equal
