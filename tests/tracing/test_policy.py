"""Whose content is recorded, how it is masked, and what is sent of other people's spans."""

import json
import re
from contextlib import suppress

import pytest
from opentelemetry import trace
from opentelemetry.trace import StatusCode

import bagtag
from bagtag import guard
from bagtag.tracing import outgoing
from bagtag.tracing.operations import ModelCall, RetrievalCall, ToolExecution
from bagtag.tracing.records import Document, Messages, ModelRequest, Retrieval, ToolCall, ToolResult
from tests.support.spans import everything_in
from tests.tracing.helpers import chat, run, tool

ASKED = "order 7 for jane@example.test"


def hide_addresses(text):
    return re.sub(r"\w+@[\w.]+", "[email]", text)


def only_acme(context):
    return context.metadata.get("tenant") == "acme"


def everything_that_can_be_recorded():
    with suppress(LookupError), run(input=lambda: ASKED, resuming=True, answer=lambda: {ASKED: 1}) as whole:
        whole.output = lambda: {"text": ASKED}
        whole.mark_paused(lambda: [ASKED])
        with chat(ASKED, ASKED), tool({"to": ASKED}, ASKED):
            pass
        RetrievalCall(Retrieval("docs", lambda: ASKED)).end(None, [Document(ASKED, ASKED, {"by": ASKED})])
        raise LookupError(f"no {ASKED}")


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "bagtag"]


def test_with_content_off_nothing_is_even_read(bagtag_spans):
    never = pytest.fail
    with run(input=never, answer=never) as whole:
        whole.output = never
        ModelCall(ModelRequest("m", messages=Messages(never, never), tools=never)).end()
        ToolExecution(ToolCall("work", arguments=never)).end(None, ToolResult(never))
    everything_that_can_be_recorded()
    assert "order 7" not in everything_in(bagtag_spans)


def test_a_mask_covers_every_kind_of_content(bagtag_spans):
    bagtag.setup(capture_content=True, mask=hide_addresses)
    everything_that_can_be_recorded()
    assert "jane" not in everything_in(bagtag_spans)
    assert everything_in(bagtag_spans).count("order 7 for [email]") == 15


def test_the_function_is_asked_once_for_each_outermost_run(bagtag_spans):
    asked = []
    bagtag.setup(capture_content=lambda context: asked.append(context.agent_id) or only_acme(context))
    for tenant in ("acme", "other"):
        with bagtag.request(metadata={"tenant": tenant}), run("outer"), run("inner"), chat(tenant + "'s"):
            pass
    assert asked == ["outer", "outer"]
    assert ("acme's" in everything_in(bagtag_spans), "other's" in everything_in(bagtag_spans)) == (
        True,
        False,
    )


def test_work_for_another_tenant_within_a_run_is_decided_again(bagtag_spans):
    bagtag.setup(capture_content=only_acme)
    with bagtag.request(metadata={"tenant": "acme"}), run(), bagtag.request(metadata={"tenant": "other"}):
        with chat(ASKED):
            pass
        with run(), chat(ASKED):
            pass
    assert "order 7" not in everything_in(bagtag_spans)


@pytest.mark.parametrize(
    "settings",
    [
        {"capture_content": lambda context: 1 / 0},
        {"capture_content": lambda context: "false"},
        {"capture_content": True, "mask": int},
        {"capture_content": True, "mask": lambda text: None},
    ],
)
def test_a_function_that_fails_costs_the_content_and_one_log_line(settings, bagtag_spans, caplog):
    bagtag.setup(**settings)
    everything_that_can_be_recorded()
    everything_that_can_be_recorded()
    assert len(bagtag_spans) == 8
    assert len(warnings(caplog)) == 1
    assert "order 7" not in everything_in(bagtag_spans) + caplog.text


def test_a_mask_may_itself_ask_a_model(bagtag_spans):
    def mask(text):
        with chat(text, text, tokens=(1, 1)):
            return hide_addresses(text)

    bagtag.setup(capture_content=True, mask=mask)
    with run(), chat(ASKED):
        pass
    assert len(bagtag_spans.named("chat")) == 3
    assert (everything_in(bagtag_spans).count("order 7"), "jane" in everything_in(bagtag_spans)) == (1, False)


MESSAGES = json.dumps([{"role": "user", "parts": [{"type": "text", "content": ASKED}]}]).replace(
    "@", "\\u0040"
)
THEIR_CONTENT = {
    "gen_ai.input.messages": MESSAGES,
    "gen_ai.prompt.0.content": ASKED,
    "input.value": MESSAGES[:-3].replace("\\u0040", "@"),
    "llm.input_messages.0.message.content": ASKED,
    "llm.prompts": [ASKED],
    "traceloop.entity.output": json.dumps({"nested": MESSAGES}),
    "pydantic_ai.all_messages": MESSAGES,
    "langfuse.observation.input": ASKED,
    "gcp.vertex.agent.llm_request": MESSAGES,
    "system_prompt": ASKED,
}


def their_span(scope):
    tracer = trace.get_tracer(scope)
    with suppress(LookupError), tracer.start_as_current_span("theirs", attributes={"kept": 1}) as span:
        span.set_attributes(THEIR_CONTENT)
        span.add_event("gen_ai.user.message", {"body": ASKED})
        raise LookupError(f"there is no {ASKED}")


@pytest.mark.parametrize("scope", ["openinference.instrumentation", "strands.telemetry.tracer"])
@pytest.mark.parametrize(("tenant", "copies"), [("acme", 14), ("other", 0)])
def test_a_function_and_a_mask_cover_other_tracers(scope, tenant, copies, sent, bagtag_spans):
    bagtag.setup(capture_content=only_acme, mask=hide_addresses)
    with bagtag.request(metadata={"tenant": tenant}):
        their_span(scope)
    assert (everything_in(sent).count("order 7"), "jane" in everything_in(sent)) == (copies, False)
    assert sent[0].attributes["kept"] == 1
    assert bagtag_spans[0].attributes["system_prompt"] == ASKED


def test_an_instrumentor_records_what_its_settings_say_unless_there_is_a_rule(sent):
    their_span("openinference.instrumentation")
    assert sent.pop().attributes["gen_ai.input.messages"] == MESSAGES
    bagtag.setup(mask=str.upper)
    their_span("openinference.instrumentation")
    assert json.loads(sent.pop().attributes["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": ASKED.upper()}]}
    ]


@pytest.mark.parametrize("scope", ["gcp.vertex.agent", "com.anthropic.sdk.python.bedrock"])
def test_a_library_that_traces_itself_sends_no_content_by_default(scope, sent):
    their_span(scope)
    with trace.get_tracer(scope).start_as_current_span("handled") as span:
        span.record_exception(ValueError(ASKED))
        span.set_status(StatusCode.ERROR, ASKED)
    assert "order 7" not in everything_in(sent)
    assert [span.status.description for span in sent] == ["LookupError: there is no …", "…"]
    assert "in their_span" in sent[0].events[0].attributes["exception.stacktrace"]


def test_what_bagtag_wrote_on_an_adopted_span_is_masked_once(sent):
    bagtag.setup(capture_content=True, mask=lambda text: f"<{text}>")
    with run(), trace.get_tracer("agent_framework").start_as_current_span("theirs") as span:
        ToolExecution(ToolCall("work", arguments=lambda: "ours"), span=span)
        span.set_attribute("gen_ai.tool.call.result", "theirs")
    held = sent[0].attributes
    assert (held["gen_ai.tool.call.arguments"], held["gen_ai.tool.call.result"]) == ("<ours>", "<theirs>")


def test_a_fault_while_filtering_lets_nothing_out(sent, monkeypatch):
    monkeypatch.setattr(guard, "strict", False)
    monkeypatch.setattr(outgoing, "_filtered", None)
    with bagtag.request(request_id="r"):
        their_span("strands.telemetry.tracer")
    assert dict(sent[0].attributes) == {"bagtag.request_id": "r"}
    assert "order 7" not in everything_in(sent)
