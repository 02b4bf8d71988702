"""The ways to trace a run. Each is set up once, in a process of its own, and given the same ids."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from opentelemetry import baggage, context, trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import bagtag
from bagtag import guard

USER, SESSION, TAGS = "u-123", "s-456", ["beta", "support"]


class Tracing(NamedTuple):
    scope: Callable[[str], AbstractContextManager[Any]]
    """Surrounds one run, given its request id. It yields the LangChain config, if it needs one."""
    flush: Callable[[], bool]


class Encoder(SpanExporter):
    """The OTLP exporter's protobuf encoding, without the network."""

    def __init__(self):
        self.payloads = []

    def export(self, spans):
        self.payloads.append(encode_spans(spans).SerializeToString())
        return SpanExportResult.SUCCESS


encoder = Encoder()


def _provider(**options):
    provider, batches = TracerProvider(**options), BatchSpanProcessor(encoder)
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


def _set_up(content):
    guard.strict = True  # A hook that failed quietly would look cheap.
    bagtag.setup(capture_content=content)


def ours(content=False, sampled=True):
    _, flush = _provider(sampler=None if sampled else sampling.ParentBased(sampling.ALWAYS_OFF))
    _set_up(content)
    return Tracing(_request, flush)


def ours_sending(variables, content=False):
    """With no provider of the application's: bagtag sends where `variables` say."""
    os.environ.update(variables)
    _set_up(content)
    return Tracing(_request, bagtag.flush)


def otlp_variables(url):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}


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


def official(content):
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = (
        "SPAN_ONLY" if content else "NO_CONTENT"
    )
    from opentelemetry.instrumentation.genai.langchain import LangChainInstrumentor

    tracing = _with_baggage()
    LangChainInstrumentor().instrument()
    return tracing


def openllmetry(content):
    os.environ["TRACELOOP_TRACE_CONTENT"] = str(content)
    from opentelemetry.instrumentation.langchain import LangchainInstrumentor

    _, flush = _provider()
    LangchainInstrumentor().instrument()
    ids = {"user_id": USER, "session_id": SESSION, "tags": TAGS}
    return Tracing(lambda request_id: nullcontext({"metadata": {"request_id": request_id, **ids}}), flush)


def langfuse(content, url):
    from langfuse import Langfuse, propagate_attributes
    from langfuse.langchain import CallbackHandler

    # It adds its own subclass of the batch processor. It has no switch for content, so a mask drops that.
    provider = TracerProvider()
    trace.set_tracer_provider(provider)
    Langfuse(
        public_key="pk",
        secret_key="sk",
        base_url=url,
        tracer_provider=provider,
        span_exporter=encoder,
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


def openinference(content):
    from openinference.instrumentation import TraceConfig, using_attributes
    from openinference.instrumentation.langchain import LangChainInstrumentor

    _, flush = _provider()
    LangChainInstrumentor().instrument(config=TraceConfig(hide_inputs=not content, hide_outputs=not content))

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
