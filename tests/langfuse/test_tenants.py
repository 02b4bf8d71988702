"""No tenant's span reaches another's project."""

import threading

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import bagtag
from bagtag import names, runtime
from bagtag.export import batch
from bagtag.export.sinks.langfuse import tenants
from bagtag.langfuse import LangfuseSpanProcessor
from bagtag.settings.langfuse import Project
from tests.support.processes import eventually

QUESTION = {"messages": [("user", "Hi")]}


def placed(server):
    """Each project, with a tenant whose spans it has. No project may have a span twice."""
    arrived = [(span["project"], span["span_id"]) for span in server.spans]
    assert len(arrived) == len(set(arrived))
    return {(span["project"], span["attributes"].get(names.TENANT)) for span in server.spans}


def own_project(server):
    return lambda tenant: None if tenant == "small" else server.keys(tenant)


def only(tenant):
    return lambda span: span.attributes.get(names.TENANT) == tenant


def model_call(provider, **attributes):
    provider.get_tracer("app").start_span("chat", attributes={names.OPERATION: "chat", **attributes}).end()


@pytest.fixture(params=["client", "processor"])
def add(request, server, provider):
    if request.param == "client":
        return request.getfixturevalue("client")
    return lambda name, **options: provider.add_span_processor(
        LangfuseSpanProcessor(**server.keys(name), **options)
    )


def test_each_tenant_has_its_project_and_the_rest_share_one(shared, setup, ask):
    asked = []

    def project(tenant):
        asked.append((tenant, threading.current_thread() is threading.main_thread()))
        return own_project(shared)(tenant)

    setup(langfuse_project=project)
    for _ in range(2):
        for tenant in ("acme", 7, "small", None):
            ask(tenant)
        assert bagtag.flush(30)
    assert placed(shared) == {("acme", "acme"), ("7", 7), ("test", "small"), ("test", None)}
    assert (len(shared.traces), shared.orphans) == (8, [])
    assert sorted(asked, key=str) == [("acme", False), ("small", False), (7, False)]


def test_with_no_shared_project_the_rest_go_nowhere(server, setup, ask):
    setup(langfuse_project=own_project(server))
    for tenant in ("acme", "small", None):
        ask(tenant)
    assert bagtag.flush(30)
    assert placed(server) == {("acme", "acme")}


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (ConnectionError("sk-lf-secret"), "raised ConnectionError"),
        ({"public_key": "pk-lf-acme"}, "both public_key and secret_key"),
        (("pk-lf-acme", "sk-lf-secret"), "a dict or None, not tuple"),
        ({"public_key": "pk", "secret_key": "sk-lf-secret", "base_url": "nowhere"}, "base_url is not"),
    ],
)
def test_spans_wait_for_a_usable_answer(shared, setup, ask, caplog, answer, words):
    answers = {"acme": answer, "globex": shared.keys("globex")}

    def project(tenant):
        if isinstance(answers[tenant], Exception):
            raise answers[tenant]
        return answers[tenant]

    setup(langfuse_project=project)
    ask("acme"), ask("globex")
    assert not bagtag.flush(1)
    eventually(lambda: shared.spans and words in caplog.text)
    assert placed(shared) == {("globex", "globex")}
    assert "sk-lf-secret" not in caplog.text
    answers["acme"] = shared.keys("acme")
    assert bagtag.flush(30)
    assert placed(shared) == {("globex", "globex"), ("acme", "acme")}


def test_changed_keys_are_asked_for_when_the_old_ones_are_refused(server, setup, ask):
    keys = server.keys("old")
    setup(langfuse_project=lambda tenant: dict(keys))
    ask("acme")
    assert bagtag.flush(30)
    server.refusals["old"] = 401
    keys |= server.keys("new")
    ask("acme")
    assert bagtag.flush(30)
    assert placed(server) == {("old", "acme"), ("new", "acme")}


def test_a_slow_project_or_answer_holds_up_no_other(server, setup, provider):
    answered = threading.Event()

    def project(tenant):
        if tenant == "unanswered":
            answered.wait(60)
        return server.keys(tenant)

    server.stalled["slow"].clear()
    threads = threading.active_count()
    setup(langfuse_project=project)
    for tenant in ("slow", "unanswered", *range(100)):
        with bagtag.request(metadata={"tenant": tenant}):
            model_call(provider)
    server.wait_for(100)
    assert sum(thread.name.startswith("bagtag") for thread in threading.enumerate()) <= 16 + threads
    answered.set(), server.stalled["slow"].set()
    assert bagtag.flush(30) and len(placed(server)) == 102


def test_500_projects_share_one_limit_on_memory(server, setup, provider, monkeypatch):
    monkeypatch.setattr(batch, "MAX_QUEUE_BYTES", 5_000_000)
    monkeypatch.setattr(tenants, "MAX_TENANTS", 300)
    answered = threading.Event()
    setup(langfuse_project=lambda tenant: answered.wait(60) and None)
    for number in range(1500):
        with bagtag.request(metadata={"tenant": number % 500}):
            model_call(provider, text="x" * 20_000)
    (sink,) = runtime.current.pipeline.destinations()
    assert 0 < sink.pending * 20_000 <= 5_000_000 and sink.pending + sink.dropped == 1500
    answered.set()


@pytest.mark.parametrize("rule", ["function", "filters"])
def test_spans_that_end_before_identify_follow_their_tenant(server, setup, ask, client, rule):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    default = client("test", **({"should_export_span": only(None)} if rule == "filters" else {}))
    client("acme", **({"should_export_span": only("acme")} if rule == "filters" else {}))
    setup(langfuse_project=server.keys if rule == "function" else None)
    app = FastAPI()

    @app.get("/")
    def chat(tenant: str = ""):
        ask.agent.invoke(QUESTION)
        if tenant:
            bagtag.identify(user_id="u-1", metadata={"tenant": tenant})
        ask.agent.invoke(QUESTION)

    TestClient(app).get("/?tenant=acme")
    assert bagtag.flush(30)
    assert placed(server) == {("acme", "acme")}
    assert sum(span["name"] == "invoke_agent support" for span in server.spans) == 2
    server.spans.clear()
    TestClient(app).get("/")
    default.flush()
    assert ("test", None) in placed(server)


def test_an_earlier_run_follows_its_tenant_when_identify_also_changes_the_id(shared, setup, ask):
    from flask import Flask

    setup(langfuse_project=shared.keys)
    app = Flask("desk")

    @app.get("/")
    def chat():
        ask.agent.invoke(QUESTION)
        bagtag.identify(request_id="req-own", user_id="u-1", metadata={"tenant": "acme"})
        return "ok"

    app.test_client().get("/").close()
    assert bagtag.flush(30)
    assert {(row["projectId"], row["userId"]) for row in shared.observations} == {("acme", "u-1")}


@pytest.mark.parametrize("first_tenant", [None, "acme"])
def test_a_second_user_and_their_tenant_get_no_earlier_run(shared, setup, ask, first_tenant):
    from flask import Flask

    setup(langfuse_project=shared.keys)
    app = Flask("desk")

    @app.get("/")
    def chat():
        ask.agent.invoke(QUESTION)
        bagtag.identify(user_id="u-1", metadata={"tenant": first_tenant} if first_tenant else {})
        bagtag.identify(user_id="u-2", metadata={"tenant": "globex"})
        ask.agent.invoke(QUESTION)
        return "ok"

    app.test_client().get("/").close()
    assert bagtag.flush(30)
    traces = {(row["traceId"], row["projectId"], row["userId"]) for row in shared.observations}
    assert sorted(each[1:] for each in traces) == sorted([(first_tenant or "test", "u-1"), ("globex", "u-2")])


def test_several_keys_and_no_rule_send_no_tenants_span_and_say_why(server, setup, ask, add, caplog):
    add("acme"), add("globex")
    setup()
    for tenant in ("acme", "globex", None):
        ask(tenant)
    assert bagtag.flush(30)
    assert placed(server) == {("acme", None), ("globex", None)}
    (error,) = [record for record in caplog.records if record.name == "bagtag"]
    assert error.levelname == "ERROR" and "langfuse_project=" in error.message


def test_several_keys_go_by_their_own_filters(server, setup, ask, add, caplog):
    setup()
    for tenant in ("acme", "globex"):
        add(tenant, should_export_span=only(tenant))
        ask(tenant)
    ask("acme"), ask("initech")
    assert bagtag.flush(30)
    assert placed(server) == {("acme", "acme"), ("globex", "globex")}
    assert not [record for record in caplog.records if record.name == "bagtag"]


def test_the_function_outranks_a_filter_that_knows_nothing_of_tenants(shared, setup, ask, add):
    add("acme", should_export_span=lambda span: span.name != "invoke_agent support"), add("globex")
    setup(langfuse_project=shared.keys)
    for tenant in ("acme", "globex", "initech"):
        ask(tenant)
    assert bagtag.flush(30)
    assert placed(shared) == {("acme", "acme"), ("globex", "globex"), ("initech", "initech")}
    runs = {span["project"] for span in shared.spans if span["name"] == "invoke_agent support"}
    assert runs == {"globex", "initech"}


def test_the_sdks_default_filter_is_no_rule(server, setup, ask, client):
    from langfuse.span_filter import is_default_export_span

    for tenant in ("acme", "globex"):
        client(tenant, should_export_span=is_default_export_span)
    setup()
    ask("acme")
    assert bagtag.flush(30) and not server.spans


def test_processors_keep_tenants_apart_without_setup_and_after_shutdown(server, setup, provider, client):
    client("acme")
    provider.add_span_processor(
        LangfuseSpanProcessor(**server.keys("globex"), should_export_span=only("globex"))
    )
    for _ in range(2):
        for tenant in ("acme", "globex"):
            with bagtag.request(metadata={"tenant": tenant}):
                model_call(provider)
        assert provider.force_flush()
        assert placed(server) == {("globex", "globex")}
        server.spans.clear()
        setup()
        bagtag.shutdown()


def test_a_clients_own_spans_follow_the_tenant(shared, setup, ask, client):
    default, _ = client("test"), client("globex")
    setup(langfuse_project=own_project(shared))
    for tenant in ("acme", "globex", "small"):
        with (
            bagtag.request(metadata={"tenant": tenant}),
            default.start_as_current_observation(name="observed"),
        ):
            ask.agent.invoke(QUESTION)
    default.flush()
    assert placed(shared) == {("acme", "acme"), ("globex", "globex"), ("test", "small")}
    assert ([trace["name"] for trace in shared.traces], shared.orphans) == (["observed"] * 3, [])


def test_bagtag_stands_down_only_for_the_same_key(shared, setup, ask, add):
    add("other")
    setup()
    ask("acme")
    assert bagtag.flush(30)
    assert placed(shared) == {("test", "acme"), ("other", "acme")}


def test_a_second_setup_keeps_tenants_apart_and_shutdown_lets_go(server, setup, ask, client, provider):
    client("acme"), client("globex")
    setup()
    setup(langfuse_project=server.keys)
    ask("acme")
    assert bagtag.flush(30)
    assert placed(server) == {("acme", "acme")}
    bagtag.shutdown()
    assert not [each for each in provider._active_span_processor._span_processors if "on_end" in vars(each)]


@pytest.mark.parametrize("exporter", ["bagtag's", "the application's"])
def test_an_otlp_exporter_to_langfuse_is_the_shared_project(
    server, setup, ask, provider, monkeypatch, exporter
):
    authorization = Project(**server.keys("test")).authorization.replace(" ", "%20")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{server.url}/api/public/otel")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"Authorization={authorization}")
    if exporter == "the application's":
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    setup(langfuse_project=own_project(server))
    for tenant in ("acme", "small", None):
        ask(tenant, request_id=f"req-{tenant}", tags=["beta"])
    bagtag.feedback("req-small", "helpful", True)
    assert bagtag.flush(30)
    assert placed(server) == {("acme", "acme"), ("test", "small"), ("test", None)}
    assert [(trace["name"], trace["tags"]) for trace in server.traces] == [("support", ["beta"])] * 3
    assert [score["project"] for score in server.scores] == ["test"]
