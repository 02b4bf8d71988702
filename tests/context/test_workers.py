"""Process pools, forks, reused event loops, schedulers and saved OpenTelemetry contexts."""

import asyncio
import contextvars
import multiprocessing
import os
import queue
import threading
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timedelta

import pytest
from opentelemetry import baggage, trace
from opentelemetry import context as otel

import bagtag

pytestmark = [
    pytest.mark.usefixtures("bagtag_spans"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

WHO = "(lambda bagtag: (bagtag.current().user_id, bagtag.trace_id()))(__import__('bagtag'))"
"""For `eval`, since a spawned child cannot import this file."""


def user():
    return bagtag.current().user_id


@pytest.mark.parametrize("method", [pytest.param("fork", marks=forks), "spawn"])
def test_a_process_pools_job_runs_in_the_request_that_submitted_it(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        for name in ("ann", "ben"):
            with bagtag.request(user_id=name), trace.get_tracer("app").start_as_current_span("submit"):
                assert pool.submit(eval, WHO).result() == (name, bagtag.trace_id())
                assert list(pool.map(eval, [WHO])) == [(name, bagtag.trace_id())]
                assert pool.submit(dict, self=1, fn=2).result() == {"self": 1, "fn": 2}
                assert isinstance(pool.submit(int, "x").exception(), ValueError)
        assert pool.submit(eval, WHO).result() == (None, None)


@forks
def test_a_multiprocessing_pool_made_in_a_request_does_not_keep_it():
    with bagtag.request(user_id="ann"):
        pool = multiprocessing.get_context("fork").Pool(1)
    with pool:
        assert pool.apply(eval, [WHO]) == (None, None)
        with bagtag.request(user_id="ben"):
            found = [pool.apply(eval, [WHO]), *pool.map(eval, [WHO]), *pool.imap(func=eval, iterable=[WHO])]
        assert found == [("ben", None)] * 3


@forks
def test_a_forked_process_keeps_its_request_until_it_turns_out_to_be_a_worker():
    forking = multiprocessing.get_context("fork")
    jobs, seen, go = forking.Queue(), forking.Queue(), forking.Event()

    def report():
        with bagtag.request() as opened:
            pass
        seen.put((user(), opened.user_id))

    def work():
        jobs.get()
        report()
        go.wait()
        report()
        jobs.get()
        report()

    with bagtag.request(user_id="ann"):
        (child := forking.Process(target=work, daemon=True)).start()
        jobs.put("hers")
        assert seen.get(timeout=60) == ("ann", "ann")
    go.set()
    assert seen.get(timeout=60) == ("ann", None)
    jobs.put("anybody's")
    assert seen.get(timeout=60) == (None, None)
    child.join()


@forks
def test_a_fork_does_not_wait_for_a_store_that_another_thread_is_using():
    from bagtag.context import store

    holding, done = threading.Event(), threading.Event()

    def hold():
        with store._lock:
            holding.set()
            done.wait()

    def use():
        with bagtag.request() as context:
            context.store.set("k", 1)

    (thread := threading.Thread(target=hold)).start()
    holding.wait()
    (child := multiprocessing.get_context("fork").Process(target=use, daemon=True)).start()
    done.set(), thread.join(), child.join(60)
    assert child.exitcode == 0


def test_a_reused_runner_runs_each_coroutine_in_the_request_that_gave_it():
    async def who():
        return user(), baggage.get_baggage("bagtag.request_id")

    async def start(go):
        async def later():
            await go.wait()
            return user()

        return asyncio.create_task(later())

    async def finish(go, task):
        go.set()
        return await task

    with asyncio.Runner() as runner:
        with bagtag.request(request_id="1", user_id="ann"):
            assert runner.run(who()) == ("ann", "1")
            background = runner.run(start(go := asyncio.Event()))
        assert runner.run(who()) == (None, None)
        with bagtag.request(request_id="2", user_id="ben"):
            assert runner.run(who()) == ("ben", "2")
            assert runner.run(finish(go, background)) == "ann"


def test_a_runner_that_is_opened_in_a_request_does_not_keep_it():
    async def who():
        return user()

    with bagtag.request(user_id="ann"):
        runner = asyncio.Runner().__enter__()
    assert runner.run(who()) is None
    runner.close()


@pytest.mark.parametrize("kind", ["asyncio:AsyncIOScheduler", "background:BackgroundScheduler"])
async def test_a_scheduled_job_is_not_run_as_whoever_last_woke_the_scheduler(kind):
    module, name = kind.split(":")
    scheduler = getattr(pytest.importorskip(f"apscheduler.schedulers.{module}"), name)()
    seen = queue.Queue()
    with bagtag.request(user_id="ann"):
        scheduler.start(paused=True)
    scheduler.add_job(lambda: seen.put(user()), misfire_grace_time=None)
    with bagtag.request(user_id="ben"):
        scheduler.add_job(print, "date", run_date=datetime.now() + timedelta(days=9))
        scheduler.resume()
        assert user() == "ben"
    assert await asyncio.to_thread(seen.get, timeout=60) is None
    scheduler.shutdown(wait=False)


def saved_in(**fields):
    with bagtag.request(**fields):
        return otel.get_current()


def test_code_under_a_saved_context_is_in_its_request():
    ann, ben = saved_in(user_id="ann"), saved_in(user_id="ben")
    with bagtag.request(user_id="cy"):
        outer = otel.attach(ann)
        inner = otel.attach(ben)
        users = [user()]
        otel.detach(inner)
        users.append(user())
        nothing = otel.attach(otel.Context())
        users.append(user())
        otel.detach(nothing)
        with bagtag.request(user_id="dee"):
            users.append(user())
        otel.detach(outer)
        users.append(user())
    assert users == ["ben", "ann", "ann", "dee", "cy"]
    assert user() is None


def test_a_span_started_with_a_saved_context_is_its_requests(bagtag_spans):
    tracer, ann = trace.get_tracer("app"), saved_in(user_id="ann")
    tracer.start_span("outside", ann).end()
    with bagtag.request(tags="batch"):
        batch = otel.get_current()
        with bagtag.request(user_id="ben"):
            tracer.start_span("in another", ann).end()
            tracer.start_span("from nowhere", otel.Context()).end()
            tracer.start_span("from around", batch).end()
    assert [span.attributes["user.id"] for span in bagtag_spans] == ["ann", "ann", "ben", "ben"]


def test_a_late_detach_does_not_bring_back_an_old_request(bagtag_spans):
    tracer = trace.get_tracer("app")

    def later():
        with bagtag.request(user_id="ann"):
            token = otel.attach(otel.set_value("key", 1))
        with bagtag.request(user_id="ben"):
            otel.detach(token)
            tracer.start_span("after", otel.get_current()).end()
            return user()

    assert contextvars.copy_context().run(later) == "ben"
    assert bagtag_spans[0].attributes["user.id"] == "ben"


def test_a_new_request_under_a_context_that_stays_attached_inherits_only_while_the_first_is_open():
    def opened():
        with bagtag.request() as context:
            return context.user_id

    thread = contextvars.Context()
    with bagtag.request(user_id="ann"):
        thread.run(otel.attach, otel.get_current())
        assert thread.run(opened) == "ann"
    assert (thread.run(user), thread.run(opened)) == ("ann", None)


@forks
def test_a_pool_that_forks_in_a_generators_block_does_not_keep_it():
    def generator():
        with bagtag.request(user_id="ann"):
            yield pool.submit(eval, WHO).result()

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert list(generator()) == [("ann", None)]
        assert pool.submit(eval, WHO).result() == (None, None)
