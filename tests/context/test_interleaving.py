"""Users take turns at random over everything that copies or keeps a context.

Each piece of work says whose it should be. Every span, log record, header, carrier and store is checked.
"""

import asyncio
import itertools
import logging
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from opentelemetry import context as otel
from opentelemetry import trace

import bagtag
from tests.support.frameworks import Carrier, PydanticAI

USERS = ["ann", "ben", "cy", None]
logger = logging.getLogger("application")


class Application:
    """Long-lived things that all requests share. Most are made in whichever request needs them first."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.allowed = {}
        self.problems = []
        self.background = []
        self.tracer = trace.get_tracer("application")
        self.pool, self.runner_thread = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self.worker_thread = ThreadPoolExecutor(1)
        self.runner = asyncio.Runner()
        self.jobs, self.thread_jobs, self.messages = asyncio.Queue(), queue.Queue(), asyncio.Queue()
        self.reader = None
        self.carrier = Carrier()
        self.agent = PydanticAI(lambda deps: str(deps.request_context.user_id))
        self.decorated = bagtag.request(tags="decorated")(self.acheck)
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def expect(self, *allowed):
        with self._lock:
            name = f"check {next(self._numbers)}"
        self.allowed[name] = allowed
        return name

    def check(self, *allowed):
        name, context = self.expect(*allowed), bagtag.current()
        self.tracer.start_span(name).end()
        logger.warning(name)
        found = [context.user_id, bagtag.extract(bagtag.inject()).user_id]
        if context:
            found.append(context.store.get("owner") or context.user_id)
            context.store.set("owner", context.user_id)
        if not set(found) <= set(allowed):
            self.problems.append((name, allowed, found))

    async def acheck(self, *allowed):
        await self.dawdle()
        self.check(*allowed)

    async def dawdle(self):
        for _ in range(self.random.randrange(4)):
            await asyncio.sleep(0)

    async def start_workers(self):
        async def work():
            while True:
                user, done = await asyncio.wait_for(self.jobs.get(), 60)
                self.check(user, None)
                done.set()

        def work_in_a_thread():
            while job := self.thread_jobs.get():
                self.check(job[0], None)
                job[1].set()

        with bagtag.request(user_id="first"):
            self.worker = asyncio.create_task(work())
            self.worker_thread.submit(work_in_a_thread)

    async def close(self):
        await asyncio.gather(*self.background)
        for task in filter(None, (self.worker, self.reader)):
            task.cancel()
        self.thread_jobs.put(None)
        self.runner_thread.submit(self.runner.close).result()
        for pool in (self.pool, self.runner_thread, self.worker_thread):
            pool.shutdown()

    async def by_task(self, user):
        await asyncio.create_task(self.acheck(user))

    async def by_background_task(self, user):
        self.background.append(asyncio.create_task(self.acheck(user)))

    async def by_thread(self, user):
        await asyncio.wrap_future(self.pool.submit(self.check, user))
        await asyncio.to_thread(self.check, user)

    async def by_runner(self, user):
        await asyncio.wrap_future(self.runner_thread.submit(self.runner.run, self.acheck(user)))

    async def by_decorator(self, user):
        await self.decorated(user)

    async def by_queue(self, user):
        await self.jobs.put((user, done := asyncio.Event()))
        await done.wait()

    async def by_thread_queue(self, user):
        self.thread_jobs.put((user, done := threading.Event()))
        await asyncio.to_thread(done.wait)

    async def by_message(self, user):
        """The reader starts in a request that is still open, so each message has to bring its own."""

        async def read():
            while True:
                await (await self.messages.get())()

        async def extracted(headers):
            with bagtag.request(bagtag.extract(headers)):
                await self.acheck(user)

        async def attached(saved):
            self.tracer.start_span(self.expect(user), saved).end()
            token = otel.attach(saved)
            await self.acheck(user)
            otel.detach(token)

        async def finish():
            done.set()

        self.reader = self.reader or asyncio.create_task(read())
        done = asyncio.Event()
        self.messages.put_nowait(partial(extracted, bagtag.inject()))
        self.messages.put_nowait(partial(attached, otel.get_current()))
        self.messages.put_nowait(bagtag.bind(partial(self.acheck, user)))
        self.messages.put_nowait(finish)
        await done.wait()

    async def by_generators(self, user):
        async def answer(other):
            with bagtag.request(user_id=other):
                for _ in range(3):
                    await self.random.choice([self.acheck, self.by_task, self.by_thread])(other)
                    yield

        streams = [answer(other) for other in self.random.sample(USERS[:3], 2)]
        for _ in range(self.random.randrange(1, 8)):
            await anext(self.random.choice(streams), None)
            await self.random.choice([self.acheck, self.by_background_task, self.by_thread])(user)
        for stream in streams:
            await asyncio.create_task(stream.aclose())

    async def by_acting_for_another(self, user):
        other = self.random.choice(USERS[:3])
        with bagtag.request(user_id=other):
            await self.step(other)

    async def by_agent(self, user):
        reply = await self.agent.arun(self.carrier)
        if reply != f"the answer is {user}" or self.carrier.request_context is not None:
            self.problems.append(("carrier", user, reply))

    async def step(self, user):
        await getattr(self, self.random.choice([name for name in dir(self) if name.startswith("by_")]))(user)
        self.check(user)

    async def serve(self):
        await self.dawdle()
        user = self.random.choice(USERS)
        with bagtag.request(user_id=user, session_id=user and self.random.choice([None, "same"])):
            for _ in range(4):
                await self.step(user)
        self.check(None)


@pytest.mark.parametrize("seed", range(6))
async def test_nothing_ever_shows_another_user(seed, bagtag_spans, caplog):
    application = Application(seed)
    await application.start_workers()
    try:
        await asyncio.gather(*(application.serve() for _ in range(25)))
    finally:
        await application.close()

    assert application.problems == []
    spans = {span.name: span.attributes.get("user.id") for span in bagtag_spans.named("check")}
    records = {record.message: getattr(record, "user_id", None) for record in caplog.records}
    assert spans.keys() == application.allowed.keys() and len(records) > 200
    for found in (spans, records):
        assert {name: user for name, user in found.items() if user not in application.allowed[name]} == {}
