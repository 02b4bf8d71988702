"""The Collector's mapping for Langfuse, on the real Collector, against bagtag's own."""

import json
from datetime import datetime

import pytest
import yaml
from opentelemetry.sdk.trace import TracerProvider

from bagtag import names, query
from bagtag.export.sinks.langfuse.mapper import Mapper
from bagtag.settings import Environment, Settings
from tests.query.remote import Recent
from tests.query.stories import Recording, ids
from tests.support.langfuse_query import LangfuseServer
from tests.support.servers import CONFIGS, collector

DEPLOYMENT = {"LANGFUSE_TRACING_ENVIRONMENT": "Prod EU", "LANGFUSE_RELEASE": "1.10"}
QUESTION = '[{"role":"user","parts":[{"type":"text","content":"Is \\"7\\" late?"}]}]'
ANSWER = '[{"role":"assistant","parts":[{"type":"text","content":"Yes"}]}]'


@pytest.fixture(scope="module")
def to_langfuse():
    with LangfuseServer() as langfuse, collector("langfuse.yaml", **langfuse.env, **DEPLOYMENT) as server:

        def send(spans):
            langfuse.spans.clear()
            assert server.post(spans) == 200
            langfuse.wait_for(len(spans))
            return langfuse

        yield send


def varied_spans():
    r = Recording()
    metadata = {"tenant": "acme", "seats": 3, "paid": True, "rate": 0.5, "long": "é\n" * 300}
    reserved = {"attributes": "a", "scope.name": "b", "scoped": "c", "langfuse_user_id": "d"}
    request = ids(
        "req-1", "u-123", "s-456", parent="req-0", tags=["beta", "eu"], agent="a", **metadata, **reserved
    )
    content = {names.INPUT_MESSAGES: QUESTION, names.OUTPUT_MESSAGES: ANSWER}
    server = r.span("POST /chat", 0, 9)
    root = r.span(
        "invoke_agent a", 0, 9, server, request=request, attributes={names.AGENT_NAME: "a", **content}
    )
    usage = {
        names.CACHED_TOKENS: 20,
        names.CACHE_WRITE_TOKENS: 30,
        names.REASONING_TOKENS: 4,
        "gen_ai.usage.experimental.limit": 1000,
    }
    theirs = {
        "langfuse.trace.tags": ("mine",),
        "langfuse.trace.metadata.tenant": "mine",
        "langfuse.trace.metadata.request_id": "mine",
        "langfuse.observation.type": "guardrail",
        "langfuse.environment": "canary",
    }
    for name, attributes in [
        ("invoke_workflow w", {names.RUN_CALLER: "run", names.WORKFLOW_NAME: "w", names.INPUT_TOKENS: 9}),
        ("node n", {names.NODE_STEP: 2}),
        ("execute_tool t", {}),
        ("execute_tool t", theirs),
        ("chat m", {names.TIME_TO_FIRST_CHUNK: 0.25, names.INPUT_TOKENS: 100, **usage, **content}),
        ("chat m", {names.PROMPT_NAME: "refunds", names.PROMPT_VERSION: 3}),
        ("chat m", {names.INPUT_TOKENS: 100, names.CACHE_WRITE_TOKENS: 30, names.CACHE_WRITE_1H_TOKENS: 10}),
        ("embeddings e", {names.OPERATION: "embeddings"}),
        ("retrieval d", {names.RETRIEVAL_QUERY: "q", names.RETRIEVAL_DOCUMENTS: "[]"}),
    ]:
        r.span(name, 1, 2, root, attributes=attributes)
    pause = {names.WORKFLOW_NAME: "w", names.INPUT_MESSAGES: QUESTION, names.PAUSE_QUESTION: "Refund?"}
    paused = r.span("invoke_workflow w", 0, 1, request=ids("req-2"), outcome="interrupted", attributes=pause)
    answer = {names.RESUME_ANSWER: "yes", names.OUTPUT_MESSAGES: ANSWER}
    r.span("invoke_workflow w", 2, 3, paused, mode="resume", outcome="cancelled", attributes=answer)
    r.span("invoke_agent bare", 0, 1, request=ids("req-3", parent_id="only metadata"))
    wrapper = TracerProvider(shutdown_on_exit=False).get_tracer("gcp.vertex.agent").start_span("call_llm")
    wrapper.set_attributes({names.REQUEST_MODEL: "m", names.INPUT_TOKENS: 100})
    wrapper.end()
    return [*r.spans, wrapper]


def comparable(attributes):
    values = json.loads(json.dumps(dict(attributes)))
    if first := values.get(key := "langfuse.observation.completion_start_time"):
        values[key] = datetime.fromisoformat(json.loads(first))
    if usage := values.get(key := "langfuse.observation.usage_details"):
        values[key] = json.loads(usage)
    return values


def test_the_collector_maps_names_as_bagtag_does(to_langfuse):
    spans = varied_spans()
    langfuse = to_langfuse(spans)
    got = {span["span_id"]: comparable(span["attributes"]) for span in langfuse.spans}
    mapper = Mapper(Settings(environment=Environment(DEPLOYMENT)).langfuse)
    for span in spans:
        assert got[f"{span.context.span_id:016x}"] == comparable(mapper.for_exporter(span).attributes)
    assert langfuse.requests[-1]["headers"]["x-langfuse-ingestion-version"] == "4"
    assert {row["environment"] for row in langfuse.observations} == {"prod-eu", "canary"}


def test_what_looks_like_json_is_read_back_exactly(to_langfuse, monkeypatch):
    r = Recent()
    odd = {"1234e56": "1.10", "a": '{"b": 1}', "c": '"quoted"', "d": "null", "e": str(2**60)}
    for number, (request_id, value) in enumerate(odd.items()):
        r.span("invoke_agent a", number, number + 1, request=ids(request_id, version=value))
    for name, value in to_langfuse(r.spans).env.items():
        monkeypatch.setenv(name, value)
    assert {each.request_id: each.metadata["version"] for each in query.search(source="langfuse")} == odd


def test_messages_stay_readable_beside_tool_definitions(to_langfuse, monkeypatch):
    r = Recent()
    tools = '[{"type":"function","name":"find_order"}]'
    content = {names.INPUT_MESSAGES: QUESTION, names.OUTPUT_MESSAGES: ANSWER, names.TOOL_DEFINITIONS: tools}
    r.span("chat m", 0, 1, request=ids("req-1"), attributes=content)
    langfuse = to_langfuse(r.spans)
    shown = json.loads(langfuse.observations[0]["input"])
    assert shown == {"messages": [{"role": "user", "content": 'Is "7" late?'}], "tools": json.loads(tools)}
    for name, value in langfuse.env.items():
        monkeypatch.setenv(name, value)
    (span,) = query.lookup("req-1", source="langfuse").spans
    assert {name: span.attributes[name] for name in content} == content


def test_a_large_batch_reaches_langfuse_in_bodies_that_it_accepts(to_langfuse):
    r = Recording()
    for _ in range(120):
        r.span("chat m", 0, 1, request=ids("req-1"), attributes={names.INPUT_MESSAGES: "x" * 100_000})
    langfuse = to_langfuse(r.spans)
    assert len(langfuse.spans) == 120
    assert max(request["size"] for request in langfuse.requests) < 5_000_000


def test_production_has_the_same_statements():
    def statements(name):
        config = yaml.safe_load((CONFIGS / name).read_text())
        [group] = config["processors"]["transform/langfuse"]["trace_statements"]
        return group["statements"]

    assert statements("production.yaml") == statements("langfuse.yaml")
