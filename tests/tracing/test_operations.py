"""What each kind of operation puts on its span, and that one request to a model is one model span."""

import asyncio
import gc
import json
import threading
import weakref

import pytest
from opentelemetry import context, trace
from opentelemetry.sdk.trace import (
    ConcurrentMultiSpanProcessor,
    SpanLimits,
    SpanProcessor,
    TracerProvider,
    sampling,
)
from opentelemetry.trace import StatusCode

import bagtag
from bagtag.tracing.operations import (
    ModelCall,
    RetrievalCall,
    Run,
    ToolExecution,
    current_model_call,
    in_model_call,
)
from bagtag.tracing.pauses import Pause
from bagtag.tracing.records import (
    Approval,
    Document,
    ModelRequest,
    ModelResponse,
    Retrieval,
    RunInfo,
    ToolCall,
    ToolResult,
    Usage,
)
from tests.support.spans import outcomes, own_span, values
from tests.tracing.helpers import chat, during, run, tool

A_MODEL_SPAN = {
    "gen_ai.operation.name": "chat",
    "gen_ai.request.model": "m-1",
    "gen_ai.usage.input_tokens": 10,
}


def with_tokens(spans):
    return [
        span.instrumentation_scope.name for span in spans if "gen_ai.usage.input_tokens" in span.attributes
    ]


def test_a_model_call_is_recorded_in_the_conventions_words(bagtag_spans):
    parameters = {"temperature": 1, "maxTokens": 9, "stop": "END", "n": 2, "seed": "x", "api_key": "sk-1"}
    request = ModelRequest(
        "m", "google-gla", parameters=parameters, server_url="https://a:b@host.test/v1?k=1"
    )
    usage = Usage(100, 20, cache_read_tokens=60, cache_write_tokens=0, reasoning_tokens=5)
    ModelCall(request).end(None, ModelResponse("m-2", "r-1", ["MAX_TOKENS", "tool_use"], usage, "flex"))
    assert bagtag_spans[0].name == "chat m"
    assert {name.removeprefix("gen_ai."): value for name, value in bagtag_spans[0].attributes.items()} == {
        "operation.name": "chat",
        "provider.name": "gcp.gemini",
        "request.model": "m",
        "request.temperature": 1.0,
        "request.max_tokens": 9,
        "request.stop_sequences": ("END",),
        "request.choice.count": 2,
        "request.service_tier": "flex",
        "server.address": "host.test",
        "server.port": 443,
        "response.model": "m-2",
        "response.id": "r-1",
        "response.finish_reasons": ("length", "tool_call"),
        "usage.input_tokens": 100,
        "usage.output_tokens": 20,
        "usage.cache_read.input_tokens": 60,
        "usage.reasoning.output_tokens": 5,
    }


@pytest.mark.parametrize(
    "response",
    [
        ModelResponse(usage=Usage(9, 9), from_cache=True),
        ModelResponse(usage=Usage(0, 0)),
        ModelResponse(7, [], [3], Usage("9")),
    ],
)
def test_tokens_that_were_not_billed_or_cannot_be_read_are_left_out(response, bagtag_spans):
    ModelCall(ModelRequest("m")).end(None, response)
    assert not [name for name in bagtag_spans[0].attributes if ".usage." in name or ".response." in name]


def test_a_sampler_sees_the_operation_provider_model_and_tool(bagtag_spans):
    seen = []

    class Watching(sampling.StaticSampler):
        def should_sample(self, parent, trace_id, name, kind=None, attributes=None, links=None):
            seen.append(list(attributes.values()))
            return super().should_sample(parent, trace_id, name, kind, attributes, links)

    bagtag.setup(tracer_provider=TracerProvider(Watching(sampling.Decision.RECORD_AND_SAMPLE)))
    with run(), chat(), tool():
        pass
    assert seen == [["invoke_agent", "support"], ["chat", "m-1", "openai"], ["execute_tool", "work"]]


@pytest.mark.parametrize("concurrent", [False, True])
def test_the_applications_processor_sees_the_operation_and_the_user_at_the_start(concurrent, bagtag_spans):
    seen = {}

    class Watching(SpanProcessor):
        def on_start(self, span, parent_context=None):
            seen[span.name] = dict(span.attributes)

    # One thread, so that its processors still take turns.
    processors = ConcurrentMultiSpanProcessor(1) if concurrent else None
    provider = TracerProvider(active_span_processor=processors, shutdown_on_exit=False)
    provider.add_span_processor(Watching())
    bagtag.setup(tracer_provider=provider)
    with bagtag.request(user_id="ann"), run(), chat(), tool():
        pass
    assert [(each["gen_ai.operation.name"], each["user.id"]) for each in seen.values()] == [
        ("invoke_agent", "ann"),
        ("chat", "ann"),
        ("execute_tool", "ann"),
    ]


def test_content_stays_valid_under_the_providers_length_limit(bagtag_spans):
    limited = TracerProvider(span_limits=SpanLimits(max_attribute_length=300))
    bagtag.setup(capture_content=True, tracer_provider=limited)
    with chat("x" * 999 + "?") as call:
        pass
    (message,) = json.loads(call.span.attributes["gen_ai.input.messages"])
    assert message["parts"][0]["content"].endswith("x?")


def test_a_run_that_was_left_frees_its_carrier_without_the_garbage_collector(bagtag_spans):
    class Carrier:
        pass

    def run_and_end():
        started = Run(RunInfo(name="support", framework="toy", carrier=(carrier := Carrier())))
        started.leave()
        started.end()
        return weakref.ref(carrier)

    gc.disable()
    try:
        assert run_and_end()() is None
    finally:
        gc.enable()


def test_a_lone_call_is_its_own_run_in_one_span(bagtag_spans):
    with pytest.raises(KeyError), chat(own_run=RunInfo(name="m-1", framework="toy")):
        assert bagtag.current().framework == "toy"
        raise KeyError
    (span,) = bagtag_spans
    assert (span.name, outcomes(bagtag_spans), len(span.events)) == ("chat m-1", ["failed"], 1)
    assert not bagtag.current()


def test_a_run_can_be_left_entered_again_and_ended_from_another_thread(bagtag_spans):
    with bagtag.request(user_id="ann"):
        started = Run(RunInfo(name="support", framework="toy"))
        started.leave()
        assert bagtag.current().agent_id is None
    with bagtag.request(user_id="bob"):
        with started.entered(), tool():
            pass
        ending = threading.Thread(target=started.end)
        ending.start()
        ending.join()
        started.end(KeyError())
        assert bagtag.current().user_id == "bob"
    assert bagtag_spans.tree() == "invoke_agent support\n  execute_tool work\n"
    assert (outcomes(bagtag_spans), values(bagtag_spans, "user.id")) == (["completed"], {"ann"})


@pytest.mark.parametrize(
    ("before", "error", "outcome"),
    [
        (lambda run: None, asyncio.CancelledError(), "cancelled"),
        (Run.mark_finished, GeneratorExit(), "completed"),
        (Run.mark_finished, KeyError(), "failed"),
        (Run.mark_paused, GeneratorExit(), "interrupted"),
        (lambda run: run.fail("max_turns"), None, "failed"),
    ],
)
def test_the_outcome_of_a_run(before, error, outcome, bagtag_spans):
    before(started := Run(RunInfo(name="support", framework="toy")))
    started.end(error)
    assert outcomes(bagtag_spans) == [outcome]
    assert (bagtag_spans[0].status.status_code is StatusCode.ERROR) is (outcome == "failed")


@pytest.mark.parametrize(("error", "error_type"), [("tool_error", "tool_error"), (KeyError("k"), "KeyError")])
def test_a_failure_that_became_a_value_still_shows(error, error_type, bagtag_spans):
    ToolExecution(ToolCall("work")).end(None, ToolResult(error=error))
    assert bagtag_spans[0].status.status_code is StatusCode.ERROR
    assert bagtag_spans[0].attributes["error.type"] == error_type


@pytest.mark.parametrize(("resumer", "same_trace"), [("ann", True), (None, True), ("bob", False)])
def test_only_the_paused_user_goes_on_in_the_paused_trace(resumer, same_trace, bagtag_spans):
    with bagtag.request(user_id="ann"), run() as paused:
        pause = Pause(paused.context, paused.span.get_span_context())
    with (
        bagtag.request(user_id=resumer),
        run(resuming=True, pause=pause, approvals=[Approval("rejected", "pay")]),
    ):
        pass
    first, second = bagtag_spans
    assert (first.context.trace_id == second.context.trace_id) is same_trace
    assert second.links[0].context == first.context
    assert second.attributes["bagtag.approval.decisions"] == ("rejected",)


def test_documents_keep_their_metadata_but_not_its_secrets(bagtag_spans):
    bagtag.setup(capture_content=True)
    found = [Document("x" * 9000, f"d{n}", {"page": n, "api_key": "sk-1"}, 0.5) for n in range(5)]
    RetrievalCall(Retrieval("docs")).end(None, iter(found))
    documents = json.loads(bagtag_spans[0].attributes["gen_ai.retrieval.documents"])
    assert [each["metadata"] for each in documents] == [{"page": n, "api_key": "[masked]"} for n in range(5)]


@pytest.mark.parametrize(
    ("scope", "keeper"), [("opentelemetry.instrumentation.x",) * 2, ("com.anthropic.sdk.python", "bagtag")]
)
@pytest.mark.parametrize("ends_late", [False, True])
def test_a_clients_own_span_and_bagtags_count_once(scope, keeper, ends_late, bagtag_spans):
    with run(), chat(), own_span():
        theirs = trace.get_tracer(scope).start_span("chat m-1", attributes=A_MODEL_SPAN)
        if not ends_late:
            theirs.end()
    if ends_late:
        theirs.end()
    assert with_tokens(bagtag_spans) == [keeper]
    assert len(bagtag_spans.named("chat")) == 1


@pytest.mark.parametrize(("outer", "count"), [((10, 5), 1), ((30, 7), 2)])
def test_a_model_that_wraps_another_counts_only_usage_of_its_own(outer, count, bagtag_spans):
    with run(), chat(tokens=outer), chat(tokens=(10, 5)):
        pass
    assert len(with_tokens(bagtag_spans)) == count


def test_an_adopted_span_has_bagtags_facts_and_the_requests_user(bagtag_spans):
    tracer = trace.get_tracer("strands.telemetry.tracer")
    with bagtag.request(user_id="ann"), run(), tracer.start_as_current_span("chat") as theirs:
        call = ModelCall(ModelRequest("m-1", "bedrock"), span=theirs)
        call.read_result = lambda _: ModelResponse(usage=Usage(12, 5))
        with own_span():
            assert current_model_call() is call
        theirs.set_attributes({"user.id": "bob", "gen_ai.usage.total_tokens": 9, "gen_ai.provider.name": "x"})
    (span,) = bagtag_spans.named("chat m-1")
    assert (span.attributes["user.id"], span.attributes["gen_ai.provider.name"]) == ("ann", "aws.bedrock")
    assert [value for name, value in span.attributes.items() if ".usage." in name] == [12, 5]


def test_a_tool_within_another_tracers_model_span_is_not_in_a_model_call(bagtag_spans):
    with run(), trace.get_tracer("x").start_as_current_span("chat", attributes=A_MODEL_SPAN):
        assert in_model_call()
        with tool():
            assert not in_model_call()
    with run(), during(ModelCall(ModelRequest("m"), traced_elsewhere=True)):
        assert in_model_call()
    assert not bagtag_spans.named("chat m")


def test_a_span_started_from_a_saved_context_belongs_to_that_request(bagtag_spans):
    with bagtag.request(user_id="ann"):
        saved = context.get_current()
    with bagtag.request(user_id="bob"):
        trace.get_tracer("application").start_span("later", saved).end()
    assert values(bagtag_spans, "user.id") == {"ann"}


def test_the_tenant_has_an_attribute_however_much_metadata_comes_first(bagtag_spans):
    with bagtag.request(metadata={**{f"m{n}": n for n in range(40)}, "tenant": "acme"}), run():
        pass
    assert values(bagtag_spans, "bagtag.metadata.tenant") == {"acme"}
