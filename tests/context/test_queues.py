"""Work that outlives its request keeps it, until it takes another request's job from a queue."""

import asyncio
import copy
import inspect
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import baggage, trace

import bagtag
from bagtag.context.scope import Scope, is_inbound
from bagtag.context.state import State

pytestmark = pytest.mark.usefixtures("bagtag_spans")


def user():
    return bagtag.current().user_id


async def directly(jobs):
    return await jobs.get()


async def with_wait_for(jobs):
    return await asyncio.wait_for(jobs.get(), 60)


async def with_wait_for_around_a_function(jobs):
    return await asyncio.wait_for(with_wait_for(jobs), 60)


async def with_wait(jobs):
    (done,), _ = await asyncio.wait([asyncio.ensure_future(jobs.get())])
    return done.result()


async def by_polling(jobs):
    while jobs.empty():
        await asyncio.sleep(0)
    return jobs.get_nowait()


async def inside_a_span(jobs):
    with trace.get_tracer("app").start_as_current_span("waiting"):
        return await jobs.get()


@pytest.mark.parametrize("kind", [asyncio.Queue, asyncio.PriorityQueue])
@pytest.mark.parametrize(
    "take", [directly, with_wait_for, with_wait_for_around_a_function, with_wait, by_polling, inside_a_span]
)
async def test_a_worker_does_its_own_job_as_its_user_and_no_later_one(kind, take):
    jobs, seen = kind(), asyncio.Queue()

    async def work():
        while True:
            await take(jobs)
            with bagtag.request() as opened:
                pass
            seen.put_nowait((user(), opened.user_id, opened.parent_id))

    with bagtag.request(user_id="ann"):
        worker = asyncio.create_task(work())
        await jobs.put(1)
    assert await seen.get() == ("ann", None, None)
    with bagtag.request(user_id="ben"):
        await jobs.put(1)
        assert await seen.get() == (None, None, None)
    jobs.put_nowait(1)
    assert await seen.get() == (None, None, None)
    worker.cancel()


async def test_a_task_that_the_worker_started_for_its_own_job_keeps_the_request():
    jobs, go = asyncio.Queue(), asyncio.Event()

    async def handle():
        await go.wait()
        return user()

    async def work():
        handlers = []
        for _ in range(2):
            await jobs.get()
            handlers.append(asyncio.create_task(handle()))
        go.set()
        return await asyncio.gather(*handlers), dict(baggage.get_all())

    with bagtag.request(user_id="ann"):
        worker = asyncio.create_task(work())
        jobs.put_nowait("job")
    with bagtag.request(user_id="ben"):
        jobs.put_nowait("job")
    assert await worker == (["ann", None], {})


async def test_a_subscriber_in_an_open_request_keeps_it():
    messages = asyncio.Queue()

    async def listen():
        await messages.get()
        return user()

    with bagtag.request(user_id="ann"):
        listener = asyncio.create_task(listen())
        with bagtag.detached(), bagtag.request(user_id="ben"):
            messages.put_nowait("hello")
        assert await listener == "ann"


async def test_a_decorated_coroutine_has_not_outlived_its_request():
    messages = asyncio.Queue()

    @bagtag.request(user_id="ann")
    async def listen():
        await messages.get()
        return user()

    with bagtag.request(user_id="ben"):
        messages.put_nowait("hello")
    assert await listen() == "ann"


@pytest.mark.parametrize("kind", [asyncio.Queue, asyncio.LifoQueue])
@pytest.mark.parametrize("how", ["warmed", "timed out", "was empty"])
async def test_a_pool_of_connections_costs_a_background_task_nothing(kind, how):
    pool, go = kind(), asyncio.Event()

    async def background():
        await go.wait()
        pool.put_nowait(await pool.get())
        return user()

    with bagtag.request(user_id="ann"):
        task = asyncio.create_task(background())
    with bagtag.request(user_id="ben"):
        if how == "warmed":
            pool.put_nowait("first"), pool.put_nowait("second")
            await pool.get()
        elif how == "timed out":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(pool.get(), 0.001)
        else:
            with pytest.raises(asyncio.QueueEmpty):
                pool.get_nowait()
        pool.put_nowait("connection")
    go.set()
    assert await task == "ann"


def test_sqlalchemy_and_urllib3_cost_a_background_job_nothing(tmp_path):
    engine = pytest.importorskip("sqlalchemy").create_engine(f"sqlite:///{tmp_path}/db")
    hosts = pytest.importorskip("urllib3").HTTPConnectionPool("127.0.0.1")
    go = threading.Event()

    def borrow():
        hosts._put_conn(hosts._get_conn())  # This connects to nothing.
        engine.connect().close()
        return user()

    with ThreadPoolExecutor(1) as pool:
        with bagtag.request(user_id="ann"):
            job = pool.submit(lambda: go.wait() and borrow())
        with bagtag.request(user_id="ben"):
            borrow()
        go.set()
        assert job.result() == "ann"
    engine.dispose()


@pytest.mark.parametrize("kind", ["Queue", "PriorityQueue", "SimpleQueue"])
@pytest.mark.parametrize("start", ["submit", "to_thread", "bind"])
async def test_a_worker_in_a_thread_leaves_its_request_too(kind, start):
    jobs, seen = getattr(queue, kind)(), queue.Queue()

    def work():
        while jobs.get(timeout=60):
            seen.put(user())

    with ThreadPoolExecutor(1) as pool:
        with bagtag.request(user_id="ann"):
            if start == "submit":
                worker = asyncio.wrap_future(pool.submit(work))
            elif start == "to_thread":
                worker = asyncio.create_task(asyncio.to_thread(work))
            else:
                worker = asyncio.create_task(asyncio.to_thread(bagtag.bind(work)))
            await asyncio.sleep(0)
            jobs.put(1)
        users = [seen.get(timeout=60)]
        with bagtag.request(user_id="ben"):
            jobs.put_nowait(1)
            users.append(seen.get(timeout=60))
            jobs.put(0)
            await worker
            users.append(pool.submit(user).result())
    assert users == ["ann", None, "ben"]


async def test_work_that_left_a_callers_request_never_passes_for_a_worker():
    jobs = asyncio.Queue()

    async def work():
        await jobs.get()
        with bagtag.request():
            nested = is_inbound()
        return user(), is_inbound(), nested

    state = State(bagtag.RequestContext(request_id="r", user_id="ann"), inbound=True)
    with Scope(state, state.into({})):
        worker = asyncio.create_task(work())
    with bagtag.request(user_id="ben"):
        jobs.put_nowait(1)
    assert await worker == (None, True, True)


async def test_two_users_under_one_endless_request_are_two_requests():
    jobs = asyncio.Queue()

    async def work():
        await jobs.get()
        return user()

    with bagtag.request(tags="consumer"):
        with bagtag.request(user_id="ann"):
            worker = asyncio.create_task(work())
        with bagtag.request(user_id="ben"):
            jobs.put_nowait(1)
        assert await worker is None


async def test_queues_behave_as_they_always_did():
    from _queue import SimpleQueue

    assert inspect.iscoroutinefunction(asyncio.Queue().get)
    assert isinstance(SimpleQueue(), queue.SimpleQueue) and isinstance(queue.SimpleQueue(), SimpleQueue)
    with bagtag.request():
        full, waiting = queue.Queue(1), asyncio.Queue()
        full.put(item=1)
        with pytest.raises(queue.Full):
            full.put(2, False)
        assert full.get(block=False) == 1
        assert not full._bagtag_log.put_by
        waiting.put_nowait(1)
        assert copy.deepcopy(waiting).get_nowait() == 1
    bagtag.shutdown()
    assert queue.SimpleQueue is SimpleQueue


@pytest.mark.parametrize("items", [[object() for _ in range(10_000)], [1] * 10_000], ids=["many", "one"])
def test_items_that_leave_unseen_are_not_remembered_for_ever(items):
    jobs = queue.Queue()
    with bagtag.request():
        for item in items:
            jobs.put(item)
            jobs.queue.clear()
    assert sum(map(len, jobs._bagtag_log.put_by.values())) < 2000


@pytest.mark.parametrize("fields", [{"tags": "worker"}, {"request_id": "worker"}])
async def test_a_block_of_the_workers_own_does_not_hold_on_to_the_first_user(fields):
    jobs = asyncio.Queue()

    @bagtag.request(**fields)
    async def work():
        await jobs.get()
        return user()

    with bagtag.request(user_id="ann"):
        worker = asyncio.create_task(work())
    with bagtag.request(user_id="ben"):
        jobs.put_nowait(1)
    assert await worker is None


async def test_the_second_stage_of_a_pipeline_leaves_its_request_too():
    first, second = asyncio.Queue(), asyncio.Queue()

    async def pass_on():
        await second.put(await first.get())

    async def finish():
        await second.get()
        return user()

    with bagtag.request(user_id="ann"):
        stages = asyncio.gather(pass_on(), finish())
    with bagtag.request(user_id="ben"):
        first.put_nowait(1)
    assert await stages == [None, None]
