import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from opentelemetry import trace

import bagtag
from bagtag.integrations import activation
from bagtag.registry import INTEGRATIONS
from tests.support.services import seen


def user(*ignored):
    return bagtag.current().user_id


@pytest.fixture(params=[None, "before", "after"], ids=["alone", "stock-first", "stock-last"])
def _stock(request, spans):
    if request.param:
        instrumentor = pytest.importorskip("opentelemetry.instrumentation.threading").ThreadingInstrumentor()
        instrumentor.instrument()
        request.addfinalizer(instrumentor.uninstrument)
    if request.param == "before":
        activation.disable(INTEGRATIONS["threads"])
        activation.enable(INTEGRATIONS["threads"])


@pytest.mark.usefixtures("_stock")
def test_a_job_sees_the_request_that_submitted_it_and_the_next_does_not():
    go = threading.Event()

    def late():
        go.wait()
        with bagtag.request(tags="job"):
            return seen()

    with ThreadPoolExecutor(1) as pool:
        with bagtag.request(user_id="u-1") as sent, trace.get_tracer("test").start_as_current_span("submit"):
            job, trace_id = pool.submit(late), bagtag.trace_id()
        go.set()
        got, following = job.result(), pool.submit(seen).result()
    assert (got["request_id"], got["user_id"], got["trace_id"]) == (sent.request_id, "u-1", trace_id)
    assert (following["request_id"], following["baggage"]) == (None, {}) and following["trace_id"] != trace_id


async def test_every_way_of_submitting_is_covered(spans):
    with ThreadPoolExecutor(2) as executor, ThreadPool(2) as pool:
        with bagtag.request(user_id="u-1"):
            users = [
                await asyncio.get_running_loop().run_in_executor(executor, user),
                await asyncio.to_thread(user),
                *executor.map(user, [1]),
                pool.apply(func=user),
                *pool.map(user, [1]),
                *pool.starmap(user, [(1, 2)]),
                *pool.imap(user, [1]),
                *pool.imap_unordered(user, [1]),
            ]
        assert users == ["u-1"] * 8
        assert pool.map(user, range(4)) == [None] * 4


def test_arguments_results_and_errors_are_unchanged(bagtag_spans):
    generator = (n for n in range(2))
    with ThreadPoolExecutor(1) as pool, bagtag.request():
        assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert pool.submit(lambda: generator).result() is generator
        assert isinstance(pool.submit(int, "x").exception(), ValueError)


def test_bind_ties_a_function_to_its_request_in_any_thread():
    users = []
    with bagtag.request(user_id="u-1"):
        bound = bagtag.bind(lambda: users.append(user()))
    thread = threading.Thread(target=bound)
    thread.start()
    thread.join()
    with bagtag.request(user_id="u-2"):
        bound()
        users.append(user())
    assert users == ["u-1", "u-1", "u-2"]


async def test_bind_takes_coroutines_and_generators():
    async def function():
        return user()

    async def chunks():
        yield user()

    with bagtag.request(user_id="u-1"):
        bound = [bagtag.bind(each) for each in (function, function(), chunks(), (user() for _ in "ab"))]
    assert inspect.iscoroutinefunction(bound[0])
    assert [await bound[0](), await bound[1], *[chunk async for chunk in bound[2]]] == ["u-1"] * 3
    assert [(chunk, user()) for chunk in bound[3]] == [("u-1", None)] * 2
    with pytest.raises(TypeError, match="not int"):
        bagtag.bind(1)
