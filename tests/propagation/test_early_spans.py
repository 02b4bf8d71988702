"""With no server span, what a request ran before `identify()` is still its user's."""

import threading

import flask
import pytest
from django.test import Client
from langchain_core.runnables import RunnableLambda
from opentelemetry.sdk.trace import TracerProvider

import bagtag
from bagtag import names, query
from bagtag.analysis.feedback import is_feedback
from bagtag.cli.demo.models import langchain_model
from bagtag.propagation import early_spans
from bagtag.query.reader import opened
from tests.support import django_site  # noqa: F401


@pytest.fixture
def tracer(monkeypatch, tmp_path):
    monkeypatch.setenv("BAGTAG_DB", str(tmp_path / "spans.db"))
    provider = TracerProvider(shutdown_on_exit=False)
    bagtag.setup(tracer_provider=provider)
    return provider.get_tracer("shop")


@pytest.fixture(params=["flask", "django"])
def serve(request, tracer):
    """Makes a request with the id `r-1`, whose view takes these steps. A name stands for `identify()`."""

    def serve(*steps, **headers):
        def work():
            for step in steps:
                bagtag.identify(user_id=step) if isinstance(step, str) else step()
            return {}

        headers["x-request-id"] = "r-1"
        if request.param == "flask":
            app = flask.Flask("shop")
            app.get("/work")(work)
            response = app.test_client().get("/work", headers=headers)
        else:
            response = Client().get("/work", headers=headers, **{"test.work": work})
        response.close()
        assert response.status_code == 200
        assert bagtag.flush(30)

    return serve


def call():
    langchain_model("Hello", provider="openai", name="gpt-5").invoke("Hi")


def run():
    RunnableLambda(lambda _: call()).invoke(None)


def calls_by_user():
    assert {row.requests for row in query.usage("user")} == {1}
    return {row.key: row.calls for row in query.usage("user")}


def added_spans():
    return [span for span in query.lookup("r-1").spans if span.name == names.IDENTIFY_SPAN]


@pytest.mark.parametrize("after", [(), (run,)])
def test_earlier_runs_calls_and_spans_are_one_request_with_the_later(serve, tracer, after):
    serve(lambda: tracer.start_span("SELECT").end(), run, call, "ann", *after)
    [found] = query.search(since="1h")
    assert (found.user_id, found.outcome) == ("ann", "completed")
    assert query.lookup("r-1").shared_ids == {}
    assert calls_by_user() == {"ann": 2 + len(after)}
    assert len(added_spans()) == 3


def test_strangers_with_the_same_id_stay_apart(serve):
    serve(run)
    serve(run, run, "ann", run)
    serve(run, "bob")
    serve(run)
    assert calls_by_user() == {None: 2, "ann": 3, "bob": 1}
    assert len(query.lookup("r-1").shared_ids["r-1"]) == 3


def test_a_second_user_takes_nothing_from_before(serve):
    serve(run, lambda: bagtag.identify(tags="beta"), run, "ann", run, "bob", run)
    assert calls_by_user() == {"ann": 3, "bob": 1}


def test_in_a_trusted_callers_trace(serve, monkeypatch):
    monkeypatch.setenv("BAGTAG_TRUST_INBOUND", "true")
    serve(run, "ann", run, traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01")
    assert {span.trace_id for span in query.lookup("r-1").spans} == {"ab" * 16}
    assert calls_by_user() == {"ann": 2}


def test_a_run_that_is_going_on_in_another_thread(serve):
    started, identified = threading.Event(), threading.Event()
    slow = RunnableLambda(lambda _: (started.set(), identified.wait(30), call()))
    threads = []

    def start():
        threads.append(threading.Thread(target=bagtag.bind(slow.invoke), args=[None]))
        threads[0].start()
        assert started.wait(30)

    serve(start, "ann", identified.set, lambda: threads[0].join())
    assert calls_by_user() == {"ann": 1}


def test_nothing_is_added_where_the_spans_name_the_user_themselves(serve, tracer):
    def under_a_span():
        with tracer.start_as_current_span("GET /work"):
            run()
            bagtag.identify(user_id="bob")

    serve("ann", run)
    serve(under_a_span)
    serve(lambda: RunnableLambda(lambda _: bagtag.identify(user_id="cy") and call()).invoke(None))
    assert calls_by_user() == {"ann": 1, "bob": 1, "cy": 1}
    assert added_spans() == []


def test_blocks_for_other_users_and_requests_are_left_alone(serve):
    serve(bagtag.request(user_id="bob")(run), bagtag.request(request_id="r-2")(run), "ann", run)
    assert calls_by_user() == {"ann": 1, "bob": 1, None: 1}
    assert added_spans() == []


def test_a_new_request_id_keeps_the_earlier_work_in_its_story(serve):
    serve(run, lambda: bagtag.identify(user_id="ann", request_id="mine"), run)
    assert [(row.key, row.calls) for row in query.usage("user")] == [("ann", 2)]
    assert len(query.lookup("mine").summary.billed) == 2


def test_only_so_many_spans_are_remembered(serve, monkeypatch):
    monkeypatch.setattr(early_spans, "MAX_SPANS", 2)
    serve(run, run, run, "ann")
    assert len(added_spans()) == 2


@pytest.mark.parametrize("from_another_process", [False, True])
@pytest.mark.parametrize("after", [(), (run,)])
def test_feedback_goes_to_the_latest_run(serve, tracer, after, from_another_process):
    def select():
        tracer.start_span("SELECT").end()

    serve(select, run, run, select, "ann", *after)
    if from_another_process:
        bagtag.shutdown()
        bagtag.setup(tracer_provider=TracerProvider(shutdown_on_exit=False))
    bagtag.feedback("r-1", "helpful", True)
    assert bagtag.flush(30)
    story = query.lookup("r-1")
    latest_run = [span for span in story.spans if names.RUN_OUTCOME in span.attributes][-1]
    assert [each.name for each in story.summary.feedback] == ["helpful"]
    assert [each.user_id for each in query.search(feedback={"helpful": True})] == ["ann"]
    with opened("local", None) as reader:
        assert [span.trace_id for span in reader.spans("r-1") if is_feedback(span)] == [latest_run.trace_id]
