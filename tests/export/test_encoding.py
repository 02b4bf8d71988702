"""bagtag's encoder against the SDK's."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import Link, SpanContext, SpanKind, StatusCode, TraceFlags, TraceState

from bagtag.export.sinks.otlp.encoding import Encoder, request_of
from tests.support.otlp import decode

# Few enough that they repeat, and equal to each other across types.
LOOKALIKES = st.sampled_from([0, 1, True, False, 0.0, -0.0, 1.0, "", "1", "x", b"1"])
TEXT = st.text(max_size=8) | st.text("ax", min_size=120, max_size=300)
BYTES = st.text(max_size=4).map(str.encode)  # Older SDKs fail on a list of bytes that are not UTF-8.
SCALARS = LOOKALIKES | TEXT | st.integers(-(2**63), 2**63 - 1) | st.floats() | BYTES
VALUES = (
    SCALARS
    | st.builds(lambda value, count: [value] * count, SCALARS, st.integers(0, 2))
    | st.dictionaries(st.just("inner"), SCALARS | st.none() | st.lists(SCALARS, max_size=2))
)
ATTRIBUTES = st.dictionaries(st.sampled_from(["a", "b", "é", "gen_ai.input.messages"]), VALUES)
CONTEXTS = st.builds(
    SpanContext,
    trace_id=st.integers(1, 2**128 - 1),
    span_id=st.integers(1, 2**64 - 1),
    is_remote=st.booleans(),
    trace_flags=st.just(TraceFlags(1)),
    trace_state=st.sampled_from([TraceState(), TraceState([("a", "1"), ("b", "2")])]),
)
SPANS = st.fixed_dictionaries(
    {
        "service": st.sampled_from(["shop", "billing"]),
        "scope": st.sampled_from([("a",), ("a", "1.0"), ("b", "2", "https://schema", {"on": True})]),
        "name": TEXT,
        "kind": st.sampled_from(SpanKind),
        "parent": st.none() | CONTEXTS,
        "attributes": ATTRIBUTES,
        "events": st.lists(st.tuples(TEXT, ATTRIBUTES), max_size=3),
        "links": st.lists(st.builds(Link, CONTEXTS, ATTRIBUTES), max_size=3),
        "status": st.sampled_from([(), (StatusCode.OK,), (StatusCode.ERROR,), (StatusCode.ERROR, "né")]),
    }
)


def ended(
    name="work", service="shop", scope=("app",), parent=None, events=(), status=(), limit=128, **options
):
    kept = InMemorySpanExporter()
    provider = TracerProvider(
        resource=Resource({"service.name": service}, "https://resource"),
        span_limits=SpanLimits(max_attributes=limit + 1, max_events=limit, max_links=limit),
        shutdown_on_exit=False,
    )
    provider.add_span_processor(SimpleSpanProcessor(kept))
    context = parent and trace.set_span_in_context(trace.NonRecordingSpan(parent))
    span = provider.get_tracer(*scope).start_span(name, context, **options)
    for event in events:
        span.add_event(*event)
    if status:
        span.set_status(*status)
    span.end()
    return kept.get_finished_spans()[0]


def parsed(spans, encoder=None):
    encoder = encoder or Encoder()
    return ExportTraceServiceRequest.FromString(request_of(map(encoder.encode, spans)))


SHARED = Encoder()


@settings(
    derandomize=True,
    deadline=None,
    max_examples=100,
    phases=[Phase.generate],
    suppress_health_check=HealthCheck,
)
@given(st.lists(SPANS, max_size=4), st.sampled_from([2, 128]))
def test_a_request_decodes_to_exactly_what_the_sdks_encoder_gives(described, limit):
    spans = [ended(**each, limit=limit) for each in described]
    # As text, since NaN is not equal to itself and 0.0 is equal to -0.0.
    assert str(parsed(spans, SHARED)).splitlines() == str(encode_spans(spans)).splitlines()


def test_values_that_are_equal_in_python_keep_their_types():
    values = [1, True, 1.0, (1,), (True,), (1.0,), 0.0, -0.0]
    spans = decode(parsed([ended(attributes={"value": value}) for value in values]))
    assert [repr(span["attributes"]["value"]) for span in spans] == [
        repr(list(value) if isinstance(value, tuple) else value) for value in values
    ]


@pytest.mark.parametrize(("value", "sent"), [("a\udcffb", "a\\udcffb"), (2**70, str(2**70))])
def test_a_value_that_protobuf_cannot_hold_is_sent_as_text(value, sent):
    odd = ended(
        "\udcff",
        attributes={"odd": value},
        events=[("e", {"odd": value})],
        status=(StatusCode.ERROR, "\udcff"),
    )
    (span,) = decode(parsed([odd]))
    assert span["attributes"] == span["events"][0]["attributes"] == {"odd": sent}
    assert span["name"] == span["status_message"] == "\\udcff"


def test_a_huge_span_loses_only_the_ends_of_its_longest_values():
    huge = ended(
        attributes={"user.id": "u-1", "text": "日" * 90_000}, events=[("e", {"list": ["x" * 90_000]})]
    )
    request = parsed([huge], Encoder(max_bytes=50_000))
    (span,) = decode(request)
    assert request.ByteSize() < 50_200
    assert span["attributes"]["user.id"] == "u-1" and span["attributes"]["text"].endswith("日 [cut]")


def test_the_cache_keeps_no_content_and_does_not_grow_for_ever():
    encoder, span = Encoder(), ended()
    for number in range(5000):
        encoder.encode(span, {"id": str(number), "gen_ai.input.messages": "private", "long": "x" * 1000})
    assert len(encoder._attributes) < 5000
    assert {name for name, *_ in encoder._attributes} == {"id"}
