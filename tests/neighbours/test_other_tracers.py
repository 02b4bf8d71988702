"""Beside other tracers: one tree, one span for each model request and tool call, and ids on everything."""

import json
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from importlib.metadata import distributions
from types import SimpleNamespace

import pytest

from bagtag import query
from tests.support.langfuse_ingest import LangfuseIngest
from tests.support.openai_server import INPUT_TOKENS, OUTPUT_TOKENS, openai_server
from tests.support.otlp import receiver
from tests.support.processes import environment

STOCK = "opentelemetry-instrumentation-"
BOTH = "langchain_agents pydantic_ai_agents"
ALL = f"{BOTH} direct_calls"

# The steps that switch each one on, and the distribution that it needs.
TRACERS = {
    "stock": (f"stock {BOTH}", f"{STOCK}fastapi"),
    "pydantic_ai": ("pydantic_ai_all", "pydantic-ai-slim"),
    "pydantic_ai, by agent": ("pydantic_ai_each", "pydantic-ai-slim"),
    "pydantic_ai, in a fallback": ("pydantic_ai_inner", "pydantic-ai-slim"),
    "logfire": (f"logfire_keeping_sessions logfire_frameworks {BOTH}", "logfire"),
    "logfire, client": (f"logfire_keeping_sessions logfire_openai {ALL}", "logfire"),
    "langfuse": ("langfuse", "langfuse"),
    "langfuse, client": (f"langfuse_openai {ALL}", "langfuse"),
    "openinference": (f"openinference {BOTH}", "openinference-instrumentation-langchain"),
    "openinference, client": (f"openinference_openai {ALL}", "openinference-instrumentation-openai"),
    "opentelemetry": ("genai_langchain langchain_agents", f"{STOCK}genai-langchain"),
    "opentelemetry, client": (f"genai_openai {ALL}", f"{STOCK}genai-openai"),
    "opentelemetry, client v2": (f"openai_v2 {ALL}", f"{STOCK}openai-v2"),
    "openllmetry": ("openllmetry langchain_agents", f"{STOCK}langchain"),
    "openllmetry, client": (f"openllmetry_openai {ALL}", f"{STOCK}openai"),
}


def need(name):
    """Unlike `importorskip`, it imports nothing here."""
    if not any(distributions(name=name)):
        pytest.skip(f"{name} is not installed")


@pytest.fixture(scope="module")
def application():
    command = [sys.executable, "-m", "tests.neighbours.application"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with openai_server() as url, subprocess.Popen(command, env=environment(), **pipes) as process:

        def follow(**plan):
            print(json.dumps({"url": url, **plan}), file=process.stdin, flush=True)
            return int(process.stdout.readline())

        yield follow


@pytest.fixture
def serve(application, tmp_path):
    """Runs the application with these steps, and gives what each destination got."""

    def serve(steps):
        log, store = tmp_path / "log", str(tmp_path / "spans.db")
        with ExitStack() as stack:
            collector = stack.enter_context(receiver("http/protobuf"))
            langfuse = stack.enter_context(LangfuseIngest()) if "langfuse" in steps else None
            env = collector.env | (langfuse.env if langfuse else {})
            env |= {"BAGTAG_DB": store, "OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}
            status = application(env=env, log=str(log), steps=steps.split())
        assert (status, log.read_text()) == (0, "")
        return SimpleNamespace(spans=collector.spans, store=store, langfuse=langfuse)

    return serve


def is_a(span, operation, openinference, langfuse):
    attributes = span["attributes"]
    return attributes.get("logfire.span_type") != "log" and (
        attributes.get("gen_ai.operation.name") == operation
        or attributes.get("openinference.span.kind") == openinference
        or attributes.get("langfuse.observation.type") == langfuse
    )


def shape(spans):
    known = {span["span_id"] for span in spans}
    # This one has ended by the time that the endpoint says who is asking.
    identified = [span for span in spans if span["name"] != "fastapi.dependencies"]
    return {
        "traces": len({span["trace_id"] for span in spans}),
        "roots": sum(span["parent_span_id"] not in known for span in spans),
        "runs": sum("bagtag.run.mode" in span["attributes"] for span in spans),
        "models": sum(is_a(span, "chat", "LLM", "generation") for span in spans),
        "tools": sum(is_a(span, "execute_tool", "TOOL", "tool") for span in spans),
        "errors": sum(span["status"] == "error" for span in spans),
        "who": {tuple(map(span["attributes"].get, ("user.id", "session.id"))) for span in identified},
    }


def by_request(spans):
    requests = defaultdict(list)
    for span in spans:
        requests[span["attributes"].get("bagtag.request_id")].append(span)
    assert [span["name"] for span in requests.pop(None, ())] == []
    assert {request_id.split(".")[1] for request_id in requests} == {"run", "arun", "stream", "astream"}
    return requests


@pytest.mark.parametrize("order", ["bagtag {}", "{} bagtag"], ids=["bagtag first", "bagtag last"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_each_request_is_one_tree_in_which_nothing_is_doubled(serve, tracer, order):
    steps, distribution = TRACERS[tracer]
    need(distribution)

    got = serve(order.format(steps))

    assert {span["scope"] for span in got.spans} - {"bagtag", "application", "fastapi"}
    for request_id, spans in by_request(got.spans).items():
        models, tools = (1, 0) if request_id.startswith(("bare", "direct")) else (2, 1)
        runs = 0 if request_id.startswith("direct") else 1  # The other tracer has the whole of such a call.
        expected = {"traces": 1, "roots": 1, "runs": runs, "models": models, "tools": tools, "errors": 0}
        assert shape(spans) == expected | {"who": {("u-123", "s-456")}}, request_id
        summary = query.lookup(request_id, url=got.store).summary
        tokens = (models * INPUT_TOKENS, models * OUTPUT_TOKENS)
        assert (summary.input_tokens, summary.output_tokens) == tokens, request_id
        # A back end adds up every span's tokens.
        reported = sum(span["attributes"].get("gen_ai.usage.output_tokens", 0) for span in spans)
        assert reported <= tokens[1], request_id
    if got.langfuse:
        assert got.langfuse.orphans == []
        assert len({span["span_id"] for span in got.langfuse.spans}) == len(got.langfuse.spans)
        for request_id, spans in by_request(got.langfuse.spans).items():
            assert shape(spans)["models"] == (1 if request_id.startswith(("bare", "direct")) else 2), (
                request_id
            )


def test_logfire_scrubs_the_session_id_only_from_what_it_exports(serve):
    need("logfire")

    got = serve("logfire bagtag pydantic_ai_agents")

    assert shape(got.spans)["who"] == {("u-123", "[Scrubbed due to 'session']")}
    assert query.lookup("pydantic_ai.run", url=got.store).summary.session_id == "s-456"
