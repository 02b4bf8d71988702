"""`bagtag.feedback`, in the process that served the request and in others."""

import threading
from decimal import Decimal
from uuid import UUID

import pytest
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import bagtag
from bagtag import names, query
from bagtag.scores import recorder
from tests.support.processes import eventually, run_python


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(recorder, "RETRY_SECONDS", (0.01, 0.01))


@pytest.fixture(params=["local", "langfuse"])
def source(request, monkeypatch, tmp_path):
    if request.param == "langfuse":
        request.getfixturevalue("shared")
    else:
        monkeypatch.setenv("BAGTAG_DB", str(tmp_path / "spans.db"))
    return request.param


@pytest.fixture(params=["same process", "another process"])
def later(request, setup):
    """Ends the serving. A new set-up remembers nothing, as another process would."""

    def go_on(**options):
        assert bagtag.flush(30)
        if request.param == "another process":
            bagtag.shutdown()
            setup(**options)

    return go_on


def rated(request_id, source):
    return [
        (each.name, each.value, each.comment)
        for each in query.lookup(request_id, source=source).summary.feedback
    ]


def test_ratings_replace_by_name_and_leave_the_request_as_it_was(source, setup, ask, later):
    setup()
    ask(request_id="req-1", user_id="customer")
    later(mask=lambda text: text.replace("jane@example.test", "[email]"))
    bagtag.setup(mask=lambda text: text.replace("jane@example.test", "[email]"))
    before = query.lookup("req-1", source=source).summary
    with bagtag.request(request_id="req-2", user_id="reviewer"):
        bagtag.feedback(" req-1 ", "helpful", True)
        assert bagtag.flush(30)
        bagtag.feedback("req-1", "helpful", False, comment="Ask jane@example.test")
        bagtag.feedback("req-1", "stars", Decimal("4.5"))
        bagtag.feedback("req-1", "tone", "1.10")
    assert bagtag.flush(30)
    assert rated("req-1", source) == [
        ("helpful", False, "Ask [email]"),
        ("stars", 4.5, None),
        ("tone", "1.10", None),
    ]
    after = query.lookup("req-1", source=source).summary
    fields = ("user_id", "outcome", "start", "end", "duration", "span_count")
    assert [getattr(after, name) for name in fields] == [getattr(before, name) for name in fields]
    assert [each.request_id for each in query.search(feedback={"helpful": False}, source=source)] == ["req-1"]
    assert query.search(feedback={"helpful": True}, source=source) == []


def test_a_score_is_on_the_trace_in_its_tenants_project_and_environment(
    shared, setup, ask, later, monkeypatch
):
    monkeypatch.setenv("LANGFUSE_TRACING_ENVIRONMENT", "staging")
    setup(langfuse_project=shared.keys)
    traces = {tenant: ask(tenant, request_id="req-1", user_id="u-1") for tenant in ("acme", "globex")}
    assert bagtag.flush(30)
    sent = len(shared.spans)
    later(langfuse_project=shared.keys)
    with bagtag.request(metadata={"tenant": "globex"}):
        bagtag.feedback("req-1", "helpful", True, "Quick")
    assert bagtag.flush(30)
    (score,) = shared.scores
    fields = ("project", "traceId", "environment", "dataType", "value", "comment")
    assert [score[name] for name in fields] == ["globex", traces["globex"], "staging", "BOOLEAN", 1, "Quick"]
    assert len(shared.spans) == sent


def test_a_score_follows_a_tenant_that_was_identified_after_the_run(shared, setup, ask):
    from flask import Flask

    setup(langfuse_project=shared.keys)
    app = Flask("desk")

    @app.get("/")
    def chat():
        ask.agent.invoke({"messages": [("user", "Hi")]})
        bagtag.identify(user_id="u-1", metadata={"tenant": "acme"})
        bagtag.feedback("req-1", "during", True)
        return "ok"

    app.test_client().get("/", headers={"X-Request-ID": "req-1"}).close()
    bagtag.feedback("req-1", "after", True)
    assert bagtag.flush(30)
    assert [(score["project"], score["name"]) for score in shared.scores] == [
        ("acme", "during"),
        ("acme", "after"),
    ]
    assert {(row["projectId"], row["userId"]) for row in shared.observations} == {("acme", "u-1")}


def test_a_run_that_ended_before_identify_is_read_back_and_rated_as_the_users(source, setup, ask, later):
    from flask import Flask

    setup()
    app = Flask("desk")

    @app.get("/")
    def chat():
        ask.agent.invoke({"messages": [("user", "Hi")]})
        bagtag.identify(user_id="u-1")
        ask.agent.invoke({"messages": [("user", "Hi")]})
        return "ok"

    app.test_client().get("/", headers={"X-Request-ID": "req-1"}).close()
    later()
    bagtag.feedback("req-1", "helpful", True)
    assert bagtag.flush(30)
    assert rated("req-1", source) == [("helpful", True, None)]
    assert query.lookup("req-1", source=source).shared_ids == {}
    assert [each.user_id for each in query.search(source=source)] == ["u-1"]


def test_a_shared_id_needs_one_of_its_users(source, setup, ask, later, caplog):
    setup()
    for user in ("ann", "bob"):
        ask(request_id="req-1", user_id=user)
    later()
    for user in (None, "eve", "bob"):
        with bagtag.request(user_id=user):
            bagtag.feedback("req-1", f"by {user}", 1)
    assert not bagtag.flush(30)
    assert caplog.text.count("unrelated users share that id") == 2
    found = {each.user_id: [rating.name for rating in each.feedback] for each in query.search(source=source)}
    assert found == {"ann": [], "bob": ["by bob"]}


def test_a_user_whose_use_of_the_id_was_in_another_process_rates_their_own(shared, setup, ask):
    setup()
    bobs = ask(request_id="req-1", user_id="bob")
    bagtag.shutdown()
    setup()
    ask(request_id="req-1", user_id="ann")
    with bagtag.request(user_id="bob"):
        bagtag.feedback("req-1", "helpful", True)
    assert bagtag.flush(30)
    assert [score["traceId"] for score in shared.scores] == [bobs]


def test_an_unknown_request_is_reported_and_rates_no_other(source, setup, ask, caplog):
    setup()
    ask(request_id="req-10")
    bagtag.feedback("req-1", "helpful", True)
    assert not bagtag.flush(30)
    assert "did not record the feedback 'helpful' for request 'req-1': no such request is in" in caplog.text
    assert rated("req-10", source) == []
    assert bagtag.flush(30)


def test_a_lookup_blocks_nobody_and_is_tried_again(shared, setup, ask, monkeypatch):
    monkeypatch.setattr(recorder, "RETRY_SECONDS", (0.01,) * 5)
    setup()
    trace_id = ask(request_id="req-1")
    bagtag.shutdown()
    setup()
    returned = threading.Event()
    shared.interfere = lambda path, query: returned.wait(30) and len(shared.queries) < 3 and (503, {})
    bagtag.feedback("req-1", "helpful", True)
    returned.set()
    eventually(lambda: shared.scores)
    assert (shared.scores[0]["traceId"], len(shared.queries)) == (trace_id, 3)


def test_any_exporter_gets_the_evaluation_event_even_during_the_run(setup, provider):
    from langchain.agents import create_agent

    from bagtag.cli.demo.models import Call, langchain_model

    def rate() -> str:
        """Rates this request."""
        bagtag.feedback(bagtag.current().request_id, "tone", "polite", "Said please")
        return "rated"

    provider.add_span_processor(SimpleSpanProcessor(memory := InMemorySpanExporter()))
    setup()
    with bagtag.request(request_id=UUID(int=7), user_id="u-1"):
        create_agent(langchain_model(Call("rate"), "Done"), [rate]).invoke({"messages": [("user", "Hi")]})
    spans = memory.get_finished_spans()
    (span,) = [span for span in spans if span.name == "feedback tone"]
    assert len({span.context.trace_id for span in spans}) == 1
    assert names.REQUEST_ID not in span.attributes and names.USER_ID not in span.attributes
    assert [(event.name, dict(event.attributes)) for event in span.events] == [
        (
            "gen_ai.evaluation.result",
            {
                "gen_ai.evaluation.name": "tone",
                "gen_ai.evaluation.score.label": "polite",
                "gen_ai.evaluation.explanation": "Said please",
            },
        )
    ]


def test_with_nowhere_to_look_it_is_sent_in_a_trace_of_its_own(setup, provider, caplog):
    provider.add_span_processor(SimpleSpanProcessor(memory := InMemorySpanExporter()))
    setup()
    bagtag.feedback("req-1", "stars", 4)
    assert bagtag.flush(30)
    (span,) = memory.get_finished_spans()
    assert (span.parent, span.attributes[names.FEEDBACK_REQUEST_ID]) == (None, "req-1")
    assert "cannot look up request 'req-1'" in caplog.text


def test_beside_clients_a_score_goes_where_the_spans_went(server, setup, ask, client, later):
    for tenant in ("acme", "globex"):
        client(
            tenant,
            environment="canary",
            should_export_span=lambda s, t=tenant: s.attributes.get(names.TENANT) == t,
        )
    setup()
    trace_id = ask("acme", request_id="req-1")
    later()
    with bagtag.request(metadata={"tenant": "acme"}):
        bagtag.feedback("req-1", "helpful", True)
    assert bagtag.flush(30)
    assert [(s["project"], s["traceId"], s["environment"]) for s in server.scores] == [
        ("acme", trace_id, "canary")
    ]
    assert {row["environment"] for row in server.observations} == {"canary"}


@pytest.mark.parametrize("version", [4, 3])
def test_exit_waits_for_the_lookup(shared, setup, ask, version):
    shared.version = version
    setup()
    trace_id = ask(request_id="req-1")
    assert bagtag.flush(30)
    done = run_python(
        "import bagtag; bagtag.setup(); bagtag.feedback('req-1', 'a', 1); bagtag.feedback('no', 'b', 1)"
    )
    assert [score["traceId"] for score in shared.scores] == [trace_id]
    assert rated("req-1", "langfuse") == [("a", 1, None)]
    assert done.stderr.count("\n") == 1 and "did not record the feedback 'b'" in done.stderr


def test_a_mask_that_fails_costs_only_the_comment(source, setup, ask):
    setup(mask=lambda text: 1 / 0)
    ask(request_id="req-1")
    bagtag.feedback("req-1", "helpful", True, "private")
    assert bagtag.flush(30)
    assert rated("req-1", source) == [("helpful", True, None)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((None, "a", 1), "request id must be text"),
        (("req-1", " ", 1), "name is blank"),
        (("req-1", "a", None), "a bool, a number or a word"),
        (("req-1", "a", float("nan")), "finite"),
        (("req-1", "a", 10**400), "finite"),
        (("req-1", "a", "x" * 201), "the most is 200"),
        (("req-1", "a", 1, b"x"), "comment must be text"),
    ],
)
def test_a_bad_argument_is_named(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        bagtag.feedback(*arguments)


def test_without_setup_it_says_so(provider, caplog):
    bagtag.feedback("req-1", "helpful", True)
    assert "until bagtag.setup()" in caplog.text
