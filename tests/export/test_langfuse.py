"""What a stand-in for Langfuse receives, alone and beside the real Langfuse SDK."""

import textwrap

import pytest

REQUEST = """
    fields = dict(user_id="u-123", session_id="s-456", tags=["beta"], parent_id="req-0")
    metadata = {"tenant": "acme", "vip": True, "request_id": "forged", "note": "n" * 300}
    emit("health check")
    with span("server"), bagtag.request(request_id="req-1", metadata=metadata, **fields):
        with run("graph", **{"gen_ai.operation.name": "invoke_workflow"}):
            with span("node", "bagtag", **{"bagtag.node": "plan"}):
                with span("model", "bagtag", **{"gen_ai.operation.name": "chat"}) as model:
                    model.set_attribute("gen_ai.response.time_to_first_chunk", 0.25)
                with span("tool", "bagtag", **{"gen_ai.operation.name": "execute_tool"}):
                    emit("query")
        emit("audit")
"""
SDK = "from langfuse import Langfuse; client = Langfuse()"


def by_name(ingest):
    return {span["name"]: span["attributes"] for span in ingest.spans}


def assert_request_arrived(ingest):
    assert ingest.names == ["graph", "model", "node", "query", "tool"]
    assert ingest.orphans == []
    spans = by_name(ingest)
    expected = {
        "user.id": "u-123",
        "session.id": "s-456",
        "langfuse.trace.tags": ["beta"],
        "langfuse.trace.metadata.request_id": "req-1",
        "langfuse.trace.metadata.parent_id": "req-0",
        "langfuse.trace.metadata.tenant": "acme",
        "langfuse.trace.metadata.vip": "true",
        "langfuse.trace.metadata.note": "n" * 200,
    }
    for attributes in spans.values():
        assert {name: attributes.get(name) for name in expected} == expected
    assert {name: each.get("langfuse.observation.type") for name, each in spans.items()} == {
        "graph": "chain",
        "node": "chain",
        "model": "generation",
        "tool": "tool",
        "query": None,
    }
    assert [name for name, each in spans.items() if "langfuse.internal.is_app_root" in each] == ["graph"]
    assert spans["model"]["langfuse.observation.completion_start_time"].endswith('+00:00"')


def test_each_run_is_sent_with_all_beneath_it_and_other_destinations_are_not_mapped(
    program, ingest, collector
):
    deployment = {"LANGFUSE_TRACING_ENVIRONMENT": "staging", "LANGFUSE_RELEASE": "1.2"}
    program("bagtag.setup()" + textwrap.dedent(REQUEST), **ingest.env, **collector.env, **deployment)
    assert_request_arrived(ingest)
    assert [span["name"] for span in ingest.spans if span["parent_span_id"] is None] == ["graph"]
    for attributes in by_name(ingest).values():
        assert (attributes["langfuse.environment"], attributes["langfuse.release"]) == ("staging", "1.2")
    assert ingest.requests[0]["headers"]["x-langfuse-ingestion-version"] == "4"

    assert len(collector.spans) == 8
    assert not [name for each in by_name(collector).values() for name in each if "langfuse" in name]
    assert sum(span["parent_span_id"] is None for span in collector.spans) == 2


BY_HAND = (
    "from bagtag.langfuse import LangfuseSpanProcessor; trace.set_tracer_provider(mine := TracerProvider());"
    "mine.add_span_processor(LangfuseSpanProcessor())"
)


@pytest.mark.parametrize(
    "set_up",
    [
        f"{SDK}; bagtag.setup()",
        f"bagtag.setup(); {SDK}",
        f"trace.set_tracer_provider(TracerProvider()); bagtag.setup(); {SDK}",
        f"{BY_HAND}; {SDK}",
    ],
    ids=["SDK first", "SDK last", "SDK last, on the application's provider", "by hand"],
)
def test_beside_the_sdk_it_only_maps(program, ingest, set_up):
    program(set_up + textwrap.dedent(REQUEST) + "assert provider.flush(60) and kinds() == []", **ingest.env)
    assert_request_arrived(ingest)
    assert all("x-langfuse-sdk-name" in request["headers"] for request in ingest.requests)


def test_the_sdks_own_settings_and_attributes_are_kept(program, ingest):
    program(
        f"""
        from langfuse import Langfuse, propagate_attributes
        bagtag.setup()
        client = Langfuse(
            public_key="{ingest.public_key}", secret_key="{ingest.secret_key}", base_url="{ingest.url}",
            environment="canary", should_export_span=lambda span: span.name != "private",
        )
        with bagtag.request(request_id="req-1", tags="ours", metadata={{"tenant": "acme"}}):
            with client.start_as_current_observation(name="observed"):
                with propagate_attributes(tags=["theirs"], metadata={{"tenant": "other"}}), run():
                    emit("private")
        assert kinds() == []
        """
    )
    assert ingest.names == ["observed", "run"]
    for span in ingest.spans:
        assert span["resource"]["langfuse.environment"] == "canary"
        assert span["attributes"]["langfuse.trace.tags"] == ["theirs", "ours"]
        assert span["attributes"]["langfuse.trace.metadata.request_id"] == "req-1"
        assert "other" in span["attributes"]["langfuse.trace.metadata.tenant"]


def test_the_sdk_may_start_in_the_middle_of_a_run(program, ingest):
    program(
        f"""
        bagtag.setup()
        with run():
            emit("before")
            {SDK}
            emit("after")
        """,
        **ingest.env,
    )
    assert (ingest.names, ingest.orphans) == (["after", "before", "run"], [])


@pytest.mark.parametrize("set_up", [BY_HAND, f"bagtag.setup(); {BY_HAND}"], ids=["alone", "with set-up"])
def test_a_processor_added_by_hand_sends_each_span_once(program, ingest, set_up):
    program(set_up + textwrap.dedent(REQUEST), **ingest.env)
    assert_request_arrived(ingest)


def test_keys_can_be_given_in_code_and_flush_is_honest(program, ingest):
    done = program(
        f"""
        from bagtag.langfuse import LangfuseSpanProcessor
        trace.set_tracer_provider(mine := TracerProvider())
        good, bad = [
            LangfuseSpanProcessor(public_key="{ingest.public_key}", secret_key=key, base_url="{ingest.url}/")
            for key in ("{ingest.secret_key}", "hunter2")
        ]
        mine.add_span_processor(good)
        mine.add_span_processor(bad)
        bagtag.setup()
        with run():
            pass
        assert good.force_flush() and not bad.force_flush() and not provider.flush(60)
        assert [each.probe(60).ok for each in provider.destinations()] == [True, False]
        """,
        quiet=False,
    )
    assert ingest.names == ["run"]
    assert "LANGFUSE_SECRET_KEY" in done.stderr and "hunter2" not in done.stderr


@pytest.mark.parametrize("set_up", ["pass", SDK], ids=["alone", "beside the SDK"])
def test_identity_that_comes_while_a_span_is_open_is_mapped(program, ingest, set_up):
    program(
        f"""
        import asyncio
        from bagtag.asgi import RequestContextMiddleware
        bagtag.setup()
        {set_up}

        async def app(scope, receive, send):
            with run():
                bagtag.identify(user_id="u-123", tags=["late"])

        asyncio.run(RequestContextMiddleware(app)({{"type": "http", "headers": []}}, None, None))
        """,
        **ingest.env,
    )
    (attributes,) = by_name(ingest).values()
    assert (attributes["user.id"], attributes["langfuse.trace.tags"]) == ("u-123", ["late"])


def test_a_remote_parent_is_kept_only_if_it_is_the_paused_run(program, ingest):
    program(
        """
        bagtag.setup()
        tracer = trace.get_tracer("bagtag")
        with run("paused") as paused:
            pass
        trace_id = paused.context.trace_id
        for name, span_id in [("resumed", paused.context.span_id), ("called", 7)]:
            remote = trace.SpanContext(trace_id, span_id, True, trace.TraceFlags(1))
            parent = trace.set_span_in_context(trace.NonRecordingSpan(remote))
            links = [trace.Link(remote)] if name == "resumed" else []
            tracer.start_span(name, parent, attributes={"bagtag.run.mode": "resume"}, links=links).end()
        """,
        **ingest.env,
    )
    paused, resumed, called = ingest.spans
    assert (resumed["parent_span_id"], called["parent_span_id"]) == (paused["span_id"], None)


def test_no_body_passes_the_size_limit(program, ingest):
    program(
        """
        bagtag.setup()
        with run(text="x" * 6_000_000) as big:
            big.add_event("event", {"texts": ["語" * 500_000] * 4})
            for _ in range(60):
                emit("child", text="語" * 60_000)
        """,
        **ingest.env,
    )
    assert (len(ingest.spans), ingest.orphans) == (61, [])
    assert max(request["size"] for request in ingest.requests) < 5_000_000
    assert len(by_name(ingest)["child"]["text"]) == 60_000


def test_no_credential_crosses_between_destinations(program, ingest, collector, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login someone password other")
    (tmp_path / "client.pem").touch()
    program(
        """
        import os
        from bagtag.export.sinks.otlp.http import HttpClient

        def request(client, url, *more):
            if url.startswith(os.environ["LANGFUSE_BASE_URL"] + "/"):
                certificates.append((client._authorities, client._tls))
            return native(client, url, *more)

        certificates, native, HttpClient.request = [], HttpClient.request, request
        bagtag.setup()
        with run():
            pass
        assert provider.flush(60)
        assert len(certificates) == 1 and "client.pem" not in str(certificates)
        """,
        **ingest.env,
        **collector.env,
        NETRC=tmp_path / "netrc",
        OTEL_EXPORTER_OTLP_HEADERS="x-api-key=vendor",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        OTEL_EXPORTER_OTLP_CERTIFICATE=tmp_path / "client.pem",
        OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE=tmp_path / "client.pem",
    )
    (to_langfuse,), (to_collector,) = ingest.requests, collector.requests
    assert ingest.names == collector.names == ["run"]
    assert "vendor" in str(to_collector) and "vendor" not in str(to_langfuse)
    assert to_langfuse["headers"]["authorization"] not in str(to_collector)
    assert "langfuse" not in str(to_collector)


def test_the_sample_rate_keeps_or_drops_whole_traces(program, ingest):
    program(
        """
        bagtag.setup()
        for _ in range(200):
            with run():
                emit("child")
        """,
        **ingest.env,
        LANGFUSE_SAMPLE_RATE="0.5",
    )
    assert 40 < ingest.names.count("run") == ingest.names.count("child") < 160
    assert ingest.orphans == []


@pytest.mark.parametrize("set_up", ["pass", SDK], ids=["alone", "beside the SDK"])
def test_a_real_graph_that_pauses_and_resumes_is_one_trace(program, ingest, set_up):
    program(
        f"""
        bagtag.setup()
        {set_up}
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.graph import START, StateGraph
        from langgraph.types import Command, interrupt

        def approve(state):
            emit("query")
            return interrupt("go on?")

        graph = StateGraph(dict).add_node(approve).add_edge(START, "approve").compile(InMemorySaver())
        config = {{"configurable": {{"thread_id": "t-1"}}}}
        with span("server"), bagtag.request(request_id="req-1", user_id="u-123", tags="beta"):
            graph.invoke({{}}, config)
        graph.invoke(Command(resume="yes"), config)
        assert bagtag.flush(60)
        """,
        **ingest.env,
    )
    assert (len(ingest.spans), ingest.names.count("query"), ingest.orphans) == (6, 2, [])
    assert len({span["trace_id"] for span in ingest.spans}) == 1
    for span in ingest.spans:
        assert (span["attributes"]["user.id"], span["attributes"]["langfuse.trace.tags"]) == (
            "u-123",
            ["beta"],
        )
