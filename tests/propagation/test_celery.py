import json
import os
import signal
import subprocess
from contextlib import ExitStack, suppress

import pytest
from celery import chain
from celery.signals import before_task_publish
from opentelemetry import baggage, trace
from opentelemetry import context as otel

import bagtag
from bagtag.propagation.foundry import Foundry
from bagtag.propagation.inbound import Inbound
from tests.support import services
from tests.support.otlp import receiver
from tests.support.processes import environment, eventually, free_port, serving
from tests.support.programs import require

WHO = {"user_id": "u 1", "session_id": "s-1", "tags": ["beta"], "metadata": {"n": 1, "long": "x" * 20_000}}
WORKERS = [
    "filesystem-solo-never",
    "filesystem-threads-before",
    "filesystem-prefork-after",
    "redis-prefork-never",
]


@pytest.fixture(scope="module", params=WORKERS)
def app(request, tmp_path_factory):
    """An app whose worker is running, on a broker and pool, and with the stock instrumentor or not."""
    broker, pool, stock = request.param.split("-")
    if stock != "never":
        pytest.importorskip("opentelemetry.instrumentation.celery")
    folder, url = tmp_path_factory.mktemp("celery"), "filesystem://"
    with ExitStack() as stack:
        if broker == "redis":
            port = free_port()
            options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--loglevel", "warning"]
            stack.enter_context(serving(require("redis-server"), *options, port=port, cwd=folder))
            url = f"redis://127.0.0.1:{port}"
        app = stack.enter_context(services.celery_app(url, folder))
        app.collector = stack.enter_context(receiver())
        worker = services.command(services.run_worker, url, folder, pool, stock)
        stack.enter_context(serving(*worker, OTEL_BSP_SCHEDULE_DELAY=20, **app.collector.env))
        yield app


def result_of(task):
    return task.get(timeout=120, interval=0.02)


def test_a_task_sees_the_request_that_sent_it_and_the_next_does_not(app, spans, sampled):
    token = otel.attach(baggage.set_baggage("theirs", "1"))
    with bagtag.request(**WHO) as sent, trace.get_tracer("test").start_as_current_span("send"):
        tasks = [
            app.tasks["who"].delay(),
            app.tasks["second_try"].delay(),
            chain(app.tasks["who"].s(), app.tasks["who"].s()).delay(),
        ]
        trace_id = bagtag.trace_id()
    otel.detach(token)
    everything = [got for task in tasks for got in result_of(task)]
    assert len(everything) == 4
    for got in everything:
        assert got.items() >= sent.model_dump(mode="json").items()
        assert got["trace_id"] == trace_id
        assert got["baggage"] == {"bagtag.request_id": sent.request_id, "theirs": "1"}

    (following,) = result_of(app.tasks["who"].delay())
    assert (following["request_id"], following["user_id"], following["baggage"]) == (None, None, {})
    assert following["trace_id"] != trace_id

    def exported():
        return [span for span in app.collector.spans if span["trace_id"] == trace_id]

    eventually(lambda: not sampled or [span["name"] for span in exported()].count("work") == 4)
    assert {span["attributes"]["user.id"] for span in exported()} == ({"u 1"} if sampled else set())


def test_secrets_and_what_foundry_said_stay_behind(app, bagtag_spans):
    published = []

    def keep(headers, **_):
        published.append(json.dumps(headers))

    before_task_publish.connect(keep)
    platform = {"x-agent-user-id": "hidden", "x-agent-foundry-call-id": "hidden"}
    with (
        Inbound().read(platform, trusted=False, foundry=Foundry(session_id=None)),
        bagtag.request(metadata={"api_key": "hidden", "n": 1}),
    ):
        own = {"traceparent": "mine"}
        (got,) = result_of(app.tasks["who"].apply_async(headers=own))
    before_task_publish.disconnect(keep)
    assert "bagtag" in published[0] and "hidden" not in published[0] and own == {"traceparent": "mine"}
    assert (got["user_id"], got["metadata"], got["inbound"]) == (None, {"n": 1}, True)


@pytest.mark.parametrize("header", ["{", '{"v": 99, "request_id": "r", "user_id": "u"}', 7])
def test_a_damaged_header_does_not_fail_the_task(app, header):
    (got,) = result_of(app.tasks["who"].apply_async(headers={"bagtag": header}))
    assert got["user_id"] is None


def test_an_eager_task_stays_in_its_callers_request(bagtag_spans, tmp_path):
    with bagtag.request(**WHO):
        (got,) = services.celery_app("memory://", tmp_path).tasks["who"].apply().get()
    assert got["user_id"] == "u 1"


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_worker_that_is_stopped_as_a_group_has_sent_its_finished_tasks_spans(bagtag_spans, tmp_path, stop):
    command = services.command(services.run_worker, "filesystem://", tmp_path, "prefork", "never")
    with services.celery_app("filesystem://", tmp_path) as app, receiver() as collector:
        env = environment(OTEL_BSP_SCHEDULE_DELAY=600_000, **collector.env)
        worker = subprocess.Popen(command, env=env, start_new_session=True)
        try:
            with bagtag.request(user_id="u-1"):
                for _ in range(3):
                    result_of(app.tasks["who"].delay())
            if stop == signal.SIGKILL:  # A task's result is stored before the worker waits for its spans.
                eventually(lambda: len(collector.spans) == 3)
        finally:
            os.killpg(worker.pid, stop)
        try:
            eventually(lambda: len(collector.spans) == 3)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # The worker may have started another child.
            worker.wait()
        assert {span["attributes"]["user.id"] for span in collector.spans} == {"u-1"}
