"""The newer frameworks: what their spans say, whether bagtag made them or adopted them."""

import json
import sys

import pytest

import bagtag
from bagtag import query
from bagtag.cli.demo.models import NAME, Call
from bagtag.cli.demo.more_models import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS
from tests.support.frameworks import QUESTION, Carrier, call
from tests.support.processes import ROOT, run
from tests.support.spans import ancestors, outcomes, own_span, values

WAYS = ["arun", "astream"]


def usage_of(span):
    prefix = "gen_ai.usage."
    return {
        name.removeprefix(prefix): n for name, n in span.attributes.items() if name.startswith(prefix) and n
    }


def texts(span, name):
    messages = json.loads(span.attributes[f"gen_ai.{name}.messages"])
    return [part["content"] for message in messages for part in message["parts"] if part["type"] == "text"]


@pytest.mark.parametrize("way", WAYS)
def test_each_model_call_is_one_span_and_only_those_count_tokens(newer, way, bagtag_spans):
    call(newer(), way)
    used = {
        "input_tokens": INPUT_TOKENS,
        "output_tokens": OUTPUT_TOKENS,
        "cache_read.input_tokens": CACHED_TOKENS,
    }
    counting = [(span.name, usage_of(span)) for span in bagtag_spans if usage_of(span)]
    assert counting == [(f"{newer.model_span} {NAME}", used)] * 2
    for span in bagtag_spans.named(newer.model_span):
        assert isinstance(span.attributes.get("gen_ai.response.finish_reasons", ()), tuple)


@pytest.mark.parametrize("way", WAYS)
def test_with_content_on_the_run_the_model_and_the_tool_have_theirs(newer, way, bagtag_spans):
    bagtag.setup(capture_content=True, mask=lambda text: text.replace("private", "[masked]"))
    call(newer(), way, Carrier(region="a carrier's secret"))
    (run,), (tool,) = bagtag_spans.runs, bagtag_spans.named("execute_tool work")
    for span in (run, bagtag_spans.named(newer.model_span)[-1]):
        assert texts(span, "input")[-1] == "a [masked] question"
        assert "".join(texts(span, "output")) == "the answer is done"
    assert json.loads(tool.attributes["gen_ai.tool.call.arguments"]) == {"topic": "a [masked] topic"}
    assert "done" in tool.attributes["gen_ai.tool.call.result"]
    assert not any("a carrier's secret" in span.to_json() for span in bagtag_spans)


def test_a_tool_that_raises_has_a_failed_span(newer, bagtag_spans):
    def body(carrier):
        raise LookupError

    try:
        newer(body).run()
    except LookupError:
        assert (newer.framework, outcomes(bagtag_spans)) == ("google_adk", ["failed"])
    else:  # The others tell the model.
        assert outcomes(bagtag_spans) == ["completed"]
    (tool,) = bagtag_spans.named("execute_tool work")
    assert (tool.attributes["error.type"], tool.status.is_ok) == ("LookupError", False)


@pytest.mark.parametrize("way", WAYS)
def test_a_model_that_raises_fails_the_run(newer, way, bagtag_spans):
    with pytest.raises(IndexError):
        call(newer(script=()), way)  # It has no reply to give.
    assert outcomes(bagtag_spans) == ["failed"]
    assert values(bagtag_spans.named(newer.model_span), "error.type") == {"IndexError"}


@pytest.mark.parametrize("way", WAYS)
def test_an_agent_that_is_another_agents_tool_works_in_its_request_and_thread(newer, way, bagtag_spans):
    seen = []

    def body(carrier):
        seen.append(bagtag.current())
        with own_span():
            return "done"

    tool, arguments = newer(body, name="ask").as_tool()
    with bagtag.request(request_id="r", user_id="u"):
        call(newer(tools=[tool], script=(Call("ask", **arguments), "{result}")), way, Carrier())
    (inner,), outer = seen, bagtag_spans.contexts[0]
    assert (inner.request_id, inner.user_id, inner.agent_id, inner.parent_id) == ("r", "u", "ask", None)
    assert outer.thread_id in (inner.thread_id, None)
    assert "execute_tool ask" in ancestors(bagtag_spans, *bagtag_spans.named("mine"))
    assert outcomes(bagtag_spans) == ["completed"] * 2
    assert sum(usage_of(span).get("output_tokens", 0) for span in bagtag_spans) == 4 * OUTPUT_TOKENS


PRIVATE_RUNS = """
import asyncio, contextlib, sys, tempfile
import bagtag
from tests.support.frameworks import Carrier, call
from tests.support.more_frameworks import load

bagtag.setup()
framework = load(sys.argv[1])

def broken(carrier):
    raise LookupError(sys.argv[2])

async def pause_and_resume():
    with tempfile.TemporaryDirectory() as folder:
        await framework(approval=True).resume(folder, await framework(approval=True).pause(folder))

with bagtag.request(request_id="r"):
    for way in ("arun", "astream"):
        call(framework(lambda carrier: "a private result"), way, Carrier("a private region"))
        with contextlib.suppress(LookupError):
            call(framework(broken), way)
    asyncio.run(pause_and_resume())
"""
RECORDING_EVERYTHING = {
    "ENABLE_SENSITIVE_DATA": "true",
    "ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN": "1",
    "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental,gen_ai_span_attributes_only",
}


@pytest.mark.parametrize("variables", [{}, RECORDING_EVERYTHING], ids=["defaults", "recording everything"])
def test_with_content_off_nothing_private_is_stored(newer, variables, tmp_path):
    store = str(tmp_path / "spans.db")
    arguments = (newer.__name__, "a private order")
    done = run(sys.executable, "-c", PRIVATE_RUNS, *arguments, cwd=ROOT, BAGTAG_DB=store, **variables)
    assert "bagtag failed" not in done.stderr
    spans = query.lookup("r", url=store).spans
    assert sum("bagtag.run.outcome" in span.attributes for span in spans) == 6
    assert "private" in QUESTION
    assert [span for span in spans if "private" in repr(span)] == []
    # Five turns of two model calls, less the second call of a turn that its tool's error ended.
    calls = 10 - sum(span.attributes.get("bagtag.run.outcome") == "failed" for span in spans)
    assert sum(span.attributes.get("gen_ai.usage.output_tokens", 0) for span in spans) == 5 * calls
