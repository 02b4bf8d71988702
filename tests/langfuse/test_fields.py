"""What Langfuse's server makes of real runs."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import bagtag
from bagtag import names, query
from bagtag.cli.demo.models import Call, langchain_model
from bagtag.export.sinks.langfuse import messages

QUESTION = {"messages": [("user", "Where is order 7?")]}


@pytest.fixture(params=["keys", "beside the SDK", "OTLP variables"])
def langfuse(request, server, setup, monkeypatch):
    """Each way to Langfuse, with content on."""
    if request.param == "beside the SDK":
        request.getfixturevalue("client")("test")
    elif request.param == "OTLP variables":
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{server.url}/api/public/otel")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Basic%20cGs6c2stbGYtdGVzdA==")
    else:
        request.getfixturevalue("shared")
    monkeypatch.setenv("LANGFUSE_TRACING_ENVIRONMENT", "Prod EU")
    setup(capture_content=True)
    return server


def observations(server, kind=None):
    assert bagtag.flush(30)
    rows = sorted(server.observations, key=lambda row: row["startTime"])
    return [row for row in rows if kind in (None, row["type"])]


def find_order(number: int) -> str:
    """Where an order is."""
    return "on its way"


def support_agent():
    tools = [convert_to_openai_tool(find_order)]
    model = langchain_model(Call("find_order", number=7), "It is {result}").bind(tools=tools)
    object.__setattr__(model, "bind_tools", lambda *args, **options: model)  # A scripted one forgets them.
    return create_agent(model, [find_order], name="support")


def test_the_trace_has_the_agents_name_question_and_answer(langfuse, provider):
    with provider.get_tracer("web").start_as_current_span("POST /chat"):
        support_agent().invoke(QUESTION)
    assert {row["environment"] for row in observations(langfuse)} == {"prod-eu"}
    (trace,) = langfuse.traces
    assert trace["name"] == "support"
    assert "Where is order 7?" in trace["input"] and "It is on its way" in trace["output"]


def test_tools_and_their_calls_have_openais_shape(langfuse):
    support_agent().invoke(QUESTION)
    first, second = sorted(observations(langfuse, "GENERATION"), key=lambda row: len(row["input"]))
    (call,) = json.loads(first["output"])["tool_calls"]
    assert call["function"] == {"name": "find_order", "arguments": '{"number":7}'}
    request = json.loads(second["input"])
    assert [tool["function"]["name"] for tool in request["tools"]] == ["find_order"]
    question, asked, result = request["messages"]
    assert (question["content"], asked["tool_calls"]) == ("Where is order 7?", [call])
    assert (result["role"], result["tool_call_id"], result["content"]) == ("tool", call["id"], "on its way")


def test_the_graph_view_has_nodes_and_steps(langfuse):
    support_agent().invoke(QUESTION)
    nodes = [row["metadata"] for row in observations(langfuse) if "langgraph_node" in row["metadata"]]
    steps = sorted((each["langgraph_step"], each["langgraph_node"]) for each in nodes)
    assert steps == [(1, "model"), (2, "tools"), (3, "model")]


def test_a_generation_links_to_its_managed_prompt(langfuse):
    managed = SimpleNamespace(name="refunds", version=3, is_fallback=False)
    template = ChatPromptTemplate([("user", "Hi")], metadata={"langfuse_prompt": managed})
    (template | langchain_model("Hello")).invoke({})
    (generation,) = observations(langfuse, "GENERATION")
    assert (generation["promptName"], generation["promptVersion"]) == ("refunds", 3)


def test_a_pause_shows_and_another_users_resume_leaves_its_trace_alone(langfuse):
    graph = StateGraph(dict).add_node("approve", lambda state: {"ok": interrupt("Refund 40?")})
    graph = graph.add_edge(START, "approve").compile(InMemorySaver(), name="refunds")
    config = {"configurable": {"thread_id": "t-1"}}
    with bagtag.request(user_id="customer"):
        graph.invoke({}, config)
    with bagtag.request(user_id="manager"):
        graph.invoke(Command(resume="yes"), config)
    paused, resumed = [row for row in observations(langfuse) if row["name"] == "invoke_workflow refunds"]
    assert (paused["level"], resumed["level"]) == ("WARNING", "DEFAULT")
    assert (
        "Paused" in paused["statusMessage"] and "Refund 40?" in paused["output"] and "yes" in resumed["input"]
    )
    assert [trace["userId"] for trace in langfuse.traces] == ["customer", "manager"]


def test_a_called_service_does_not_name_the_trace(langfuse):
    billing = create_agent(langchain_model("Paid"), name="billing")

    def ask_billing() -> str:
        """Asks another service."""
        headers = bagtag.inject({})
        with bagtag.detached(), bagtag.request(bagtag.extract(headers)):
            billing.invoke({"messages": [("user", "Is it paid?")]})
        return "paid"

    with bagtag.request(user_id="u-1"):
        create_agent(langchain_model(Call("ask_billing"), "Done"), [ask_billing], name="support").invoke(
            QUESTION
        )
    assert len(observations(langfuse, "AGENT")) == 2
    (trace,) = langfuse.traces
    assert trace["name"] == "support" and "order 7" in trace["input"]


def test_frameworks_own_spans_arrive_with_each_token_counted_once(langfuse, provider):
    usage = {
        names.REQUEST_MODEL: "m",
        names.INPUT_TOKENS: 1000,
        names.OUTPUT_TOKENS: 50,
        names.CACHED_TOKENS: 600,
        names.REASONING_TOKENS: 20,
        "gen_ai.usage.cache_write_input_tokens": 300,
        "gen_ai.usage.experimental.reasoning_tokens_limit": 4096,
    }
    tracer, adk = provider.get_tracer("other"), provider.get_tracer("gcp.vertex.agent")
    with bagtag.request(), tracer.start_as_current_span("workflow") as workflow:
        workflow.set_attributes({names.OPERATION: "invoke_workflow", **usage})
        with (
            adk.start_as_current_span("call_llm", attributes=usage),
            tracer.start_span("generate") as call,
        ):
            call.set_attributes({names.OPERATION: "generate_content", **usage})
    counts = {"input": 100, "input_cached_tokens": 600, "input_cache_creation": 300, "output": 30}
    assert {row["name"]: row["usageDetails"] for row in observations(langfuse)} == {
        "workflow": {},
        "call_llm": {},
        "generate": counts | {"output_reasoning_tokens": 20},
    }
    assert langfuse.orphans == []


def test_writes_to_an_hours_cache_are_priced_apart(shared, setup, provider):
    setup()
    usage = {names.INPUT_TOKENS: 100, names.CACHE_WRITE_TOKENS: 30, names.CACHE_WRITE_1H_TOKENS: 10}
    provider.get_tracer("bagtag").start_span("chat", attributes={names.OPERATION: "chat", **usage}).end()
    counts = {name: count for name, count in observations(shared)[0]["usageDetails"].items() if count}
    assert counts == {"input": 70, "input_cache_creation": 20, "input_cache_creation_1h": 10}


def test_metadata_cannot_overwrite_what_the_server_keeps(shared, setup, ask):
    setup()
    metadata = {"attributes": "a", "scope": "b", "langfuse_user_id": "admin", "version": "1.10"}
    with bagtag.request(request_id="1234e56", metadata=metadata):
        ask.agent.invoke(QUESTION)
    assert {row["userId"] for row in observations(shared)} == {""}
    (found,) = query.search(metadata={"scope": "b", "version": "1.10"}, source="langfuse")
    assert (found.request_id, found.metadata) == ("1234e56", metadata)


def test_a_lookup_gives_back_the_messages_that_were_recorded(shared, setup, provider):
    provider.add_span_processor(SimpleSpanProcessor(memory := InMemorySpanExporter()))
    setup(capture_content=True)
    with bagtag.request(request_id="req-1"):
        support_agent().invoke(QUESTION)
    assert bagtag.flush(30)

    def content(attributes):
        wanted = (names.INPUT_MESSAGES, names.OUTPUT_MESSAGES, names.TOOL_DEFINITIONS)
        return {name: json.loads(attributes[name]) for name in wanted if name in attributes}

    recorded = {
        f"{span.context.span_id:016x}": content(span.attributes) for span in memory.get_finished_spans()
    }
    read = {span.span_id: content(span.attributes) for span in query.lookup("req-1", source="langfuse").spans}
    assert read == recorded


def test_content_keeps_its_names_for_a_client_that_masks_by_name(server, setup, client):
    from langfuse.types import MaskOtelSpansResult, OtelSpanPatch

    def mask_otel_spans(*, params):
        patch = OtelSpanPatch(delete_attributes=(names.INPUT_MESSAGES,))
        return MaskOtelSpansResult(span_patches=dict.fromkeys(params.spans, patch))

    client("test", mask_otel_spans=mask_otel_spans)
    setup(capture_content=True)
    support_agent().invoke(QUESTION)
    assert observations(server, "GENERATION") and "Where is order" not in repr(server.spans)


def test_a_clients_mask_covers_what_bagtag_records(server, setup, client):
    setup(capture_content=True)
    client("test", mask=lambda *, data, **_: data.replace("order 7", "[order]"))
    support_agent().invoke(QUESTION)
    assert observations(server) and "order 7" not in repr(server.spans) and "[order]" in repr(server.spans)


def test_the_environment_travels_with_spans_that_go_through_a_collector(setup, provider, ask, monkeypatch):
    provider.add_span_processor(SimpleSpanProcessor(memory := InMemorySpanExporter()))
    monkeypatch.setenv("LANGFUSE_TRACING_ENVIRONMENT", "staging")
    setup()
    ask()
    assert {span.attributes["langfuse.environment"] for span in memory.get_finished_spans()} == {"staging"}


def test_messages_that_make_no_sense_are_sent_as_they_are(shared, setup, provider):
    setup()
    odd = [
        '[{"role":"user","parts":[{"type":"tool_call"',
        '["tool_call"]',
        '[{"parts":[{"type":"tool_call"}]}]',
    ]
    for text in odd:
        attributes = {names.OPERATION: "chat", names.INPUT_MESSAGES: text}
        provider.get_tracer("other").start_span("chat", attributes=attributes).end()
    assert sorted(row["input"] for row in observations(shared)) == sorted(odd)


_TEXT = st.text(max_size=8)
_IDS = st.text(min_size=1, max_size=4)


def _parts(kind, **fields):
    return st.lists(st.fixed_dictionaries({"type": st.just(kind), **fields}), max_size=2)


_SAID = st.builds(
    lambda role, *groups: {"role": role, "parts": [part for group in groups for part in group]},
    st.sampled_from(["system", "user", "assistant"]),
    _parts("reasoning", content=_TEXT),
    _parts("text", content=_TEXT),
    _parts("image", mime_type=_TEXT),
    _parts("tool_call", id=_IDS, name=_TEXT, arguments=st.dictionaries(_TEXT, st.integers(), max_size=2)),
)
_RESULT = st.builds(
    lambda call_id, response: {
        "role": "tool",
        "parts": [{"type": "tool_call_response", "id": call_id, "response": response}],
    },
    _IDS,
    _TEXT | st.dictionaries(_TEXT, _TEXT, max_size=2),
)


@settings(max_examples=40)
@given(st.lists(_SAID | _RESULT, max_size=3))
def test_messages_survive_the_way_there_and_back(history):
    text = messages.to_json(history)
    assert json.loads(messages.conventional_input(messages.openai_input(text, None, None))[0]) == history
    assert json.loads(messages.conventional_output(messages.openai_output(text))) == history
