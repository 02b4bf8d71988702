"""The ways to trace a run. Each is set up once, in a process of its own, and given the same ids."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import cycle
from pkgutil import resolve_name
from typing import Any, NamedTuple

from opentelemetry import baggage, context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import bagtag
from bagtag import guard
from bagtag.export import batch

RECEIVER = "BENCHMARK_RECEIVER"
"""The variable that tells each process where the receiver is."""

USER, SESSION, TAGS = "u-123", "s-456", ["beta", "support"]


class Tracing(NamedTuple):
    scope: Callable[[str], AbstractContextManager[Any]]
    """Surrounds one run, given its request id. It yields the LangChain config, if it needs one."""
    flush: Callable[[], bool]


def receiver_url():
    return os.environ[RECEIVER]


def _provider():
    """The SDK's provider, batch processor and OTLP exporter, as OpenTelemetry's docs set them up."""
    provider = TracerProvider()
    batches = BatchSpanProcessor(OTLPSpanExporter(f"{receiver_url()}/v1/traces"))
    provider.add_span_processor(batches)
    trace.set_tracer_provider(provider)
    return provider, batches.force_flush


def untraced():
    return Tracing(lambda request_id: nullcontext(), _provider()[1])


def floor(spans):
    """The SDK alone: `spans` lists names and attributes, and the last is the parent of the others."""
    provider, flush = _provider()
    tracer = provider.get_tracer("floor")
    *children, (root, root_attributes) = spans

    @contextmanager
    def scope(request_id):
        parent = tracer.start_span(root, attributes=root_attributes)
        within = trace.set_span_in_context(parent)
        yield
        for name, attributes in children:
            tracer.start_span(name, within, attributes=attributes).end()
        parent.end()

    return Tracing(scope, flush)


@contextmanager
def _request(request_id):
    with bagtag.request(request_id=request_id, user_id=USER, session_id=SESSION, tags=TAGS):
        yield


def _set_up(**options):
    guard.strict = True  # A hook that failed quietly would look cheap.
    # bagtag encodes a few dozen spans at a time as they end, which no short round would see. So that
    # work is left to the flush, where it is timed with the rest of the export.
    batch._MAX_UNPREPARED = sys.maxsize
    bagtag.setup(**options)
    return Tracing(_request, bagtag.flush)


def ours(content=False, variables=None, **options):
    """As the README sets it up. `variables` take the place of the OTLP endpoint."""
    os.environ.update(variables or otlp_variables())
    return _set_up(capture_content=content, **options)


def ours_unsampled():
    return ours(variables=otlp_variables() | {"OTEL_TRACES_SAMPLER": "always_off"})


def ours_on_the_applications_exporter(content=False):
    _, flush = _provider()
    return _set_up(capture_content=content)._replace(flush=flush)


def ours_by_tenant(tenants):
    def project(tenant):
        return {"public_key": f"pk-{tenant}", "secret_key": f"sk-{tenant}"}

    tracing = ours(variables=langfuse_variables(), langfuse_project=project)
    names = cycle(range(tenants))

    @contextmanager
    def scope(request_id):
        ids = {"user_id": USER, "session_id": SESSION, "tags": TAGS}
        with bagtag.request(request_id=request_id, metadata={"tenant": f"t-{next(names)}"}, **ids):
            yield

    return tracing._replace(scope=scope)


def otlp_variables():
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver_url()}


def langfuse_variables():
    return {"LANGFUSE_PUBLIC_KEY": "pk", "LANGFUSE_SECRET_KEY": "sk", "LANGFUSE_BASE_URL": receiver_url()}


def _with_baggage():
    from opentelemetry.processor.baggage import ALLOW_ALL_BAGGAGE_KEYS, BaggageSpanProcessor

    provider, flush = _provider()
    provider.add_span_processor(BaggageSpanProcessor(ALLOW_ALL_BAGGAGE_KEYS))

    @contextmanager
    def scope(request_id):
        ids = {"request.id": request_id, "user.id": USER, "session.id": SESSION, "tags": ",".join(TAGS)}
        carrying = None
        for key, value in ids.items():
            carrying = baggage.set_baggage(key, value, carrying)
        token = context.attach(carrying)
        yield
        context.detach(token)

    return Tracing(scope, flush)


def _instrumentor(path):
    return resolve_name(path)()


def official(content, instrumentors=("langchain:LangChainInstrumentor",)):
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = (
        "SPAN_ONLY" if content else "NO_CONTENT"
    )
    tracing = _with_baggage()
    for each in instrumentors:
        _instrumentor(f"opentelemetry.instrumentation.genai.{each}").instrument()
    return tracing


def openllmetry(content):
    os.environ["TRACELOOP_TRACE_CONTENT"] = str(content)
    _, flush = _provider()
    _instrumentor("opentelemetry.instrumentation.langchain:LangchainInstrumentor").instrument()
    ids = {"user_id": USER, "session_id": SESSION, "tags": TAGS}
    return Tracing(lambda request_id: nullcontext({"metadata": {"request_id": request_id, **ids}}), flush)


def openllmetry_with_baggage(content, instrumentor):
    os.environ["TRACELOOP_TRACE_CONTENT"] = str(content)
    tracing = _with_baggage()
    _instrumentor(f"opentelemetry.instrumentation.{instrumentor}").instrument()
    return tracing


def langfuse(content):
    from langfuse import Langfuse, propagate_attributes
    from langfuse.langchain import CallbackHandler

    # It adds its own subclass of the batch processor. It has no switch for content, so a mask drops that.
    provider = TracerProvider()
    trace.set_tracer_provider(provider)
    Langfuse(
        public_key="pk",
        secret_key="sk",
        base_url=receiver_url(),
        tracer_provider=provider,
        flush_interval=600,
        mask=None if content else lambda **_: None,
    )
    config = {"callbacks": [CallbackHandler()]}

    @contextmanager
    def scope(request_id):
        with propagate_attributes(
            user_id=USER, session_id=SESSION, tags=TAGS, metadata={"request_id": request_id}
        ):
            yield config

    return Tracing(scope, provider.force_flush)


def openinference(content, instrumentor="langchain:LangChainInstrumentor"):
    from openinference.instrumentation import TraceConfig, using_attributes

    _, flush = _provider()
    config = TraceConfig(hide_inputs=not content, hide_outputs=not content)
    _instrumentor(f"openinference.instrumentation.{instrumentor}").instrument(config=config)

    @contextmanager
    def scope(request_id):
        with using_attributes(
            user_id=USER, session_id=SESSION, tags=TAGS, metadata={"request_id": request_id}
        ):
            yield

    return Tracing(scope, flush)


def pydantic_ai(content):
    from pydantic_ai import Agent, InstrumentationSettings

    tracing = _with_baggage()
    Agent.instrument_all(InstrumentationSettings(include_content=content))
    return tracing
