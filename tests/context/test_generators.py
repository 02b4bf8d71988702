"""`with request()` in a generator applies to its body, and not to whoever reads it."""

import asyncio
import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from opentelemetry import baggage, trace
from opentelemetry import context as otel

import bagtag
from bagtag.context import scope
from tests.support.frameworks import Carrier, LangGraph, PydanticAI

pytestmark = pytest.mark.usefixtures("bagtag_spans")


def user():
    return bagtag.current().user_id


async def auser():
    await asyncio.sleep(0)
    return user()


@contextlib.contextmanager
def signed_in(name):
    with bagtag.request(user_id=name):
        yield


@contextlib.asynccontextmanager
async def asigned_in(name):
    async with bagtag.request(user_id=name):
        yield


def plain(name):
    with bagtag.request(user_id=name):
        for _ in range(3):
            yield user()


def through_a_context_manager(name):
    with signed_in(name):
        for _ in range(3):
            yield user()


def through_an_exit_stack(name):
    with contextlib.ExitStack() as stack:
        stack.enter_context(signed_in(name))
        for _ in range(3):
            yield user()


def delegating(name):
    yield from plain(name)


def nested(name):
    with bagtag.request(tags="outer"):
        with bagtag.request(user_id=name):
            yield user()
            yield user()
        yield user() or name


def with_a_span(name):
    with bagtag.request(user_id=name), trace.get_tracer("app").start_as_current_span("held"):
        for _ in range(3):
            yield user()


GENERATORS = [plain, through_a_context_manager, through_an_exit_stack, delegating, nested]


@pytest.mark.parametrize("generator", [*GENERATORS, with_a_span])
def test_two_are_read_in_turn_and_the_reader_stays_itself(generator):
    with bagtag.request(user_id="reader"):
        rows = [(ann, ben, user()) for ann, ben in zip(generator("ann"), generator("ben"), strict=True)]
        assert rows[:2] == [("ann", "ben", "reader")] * 2
        assert user() == "reader"
    assert user() is None
    assert not scope.generator_scopes


@pytest.mark.parametrize("generator", GENERATORS)
def test_the_body_keeps_its_request_wherever_it_is_resumed(generator):
    made = generator("ann")
    first = copy_context().run(next, made)
    with bagtag.request(user_id="ben"):
        second = next(made)
    with ThreadPoolExecutor(1) as pool:
        assert [first, second, *pool.submit(list, made).result()] == ["ann"] * 3


def test_the_reader_has_none_of_its_baggage_or_its_remote_parent():
    def generator():
        with bagtag.request(bagtag.extract(sent)):
            yield baggage.get_baggage("bagtag.request_id"), bagtag.trace_id()

    with bagtag.request(request_id="r"), trace.get_tracer("app").start_as_current_span("send"):
        sent, trace_id = bagtag.inject(), bagtag.trace_id()
    made = generator()
    assert next(made) == ("r", trace_id)
    assert (dict(baggage.get_all()), bagtag.trace_id(), bagtag.inject()) == ({}, None, {})
    made.close()


def test_a_context_that_is_saved_stays_the_bodys_or_the_readers():
    def generator():
        with bagtag.request(user_id="ann"):
            yield otel.get_current()

    def user_under(saved):
        token = otel.attach(saved)
        found = user()
        otel.detach(token)
        return found

    with bagtag.request(user_id="ben"):
        made = generator()
        saved = [next(made), otel.get_current()]
        made.close()
    assert list(map(user_under, saved)) == ["ann", "ben"]


async def test_tasks_and_jobs_go_with_whoever_started_them():
    go = asyncio.Event()

    async def later():
        await go.wait()
        return user()

    async def generator():
        async with asigned_in("ann"):
            yield asyncio.create_task(later()), asyncio.create_task(later_than_the_block())
            go.set()
            yield await asyncio.to_thread(user), await readers_task, *await asyncio.gather(auser())

    async def later_than_the_block():
        await done.wait()
        return user()

    made, done = generator(), asyncio.Event()
    bodys_task, background = await anext(made)
    readers_task = asyncio.create_task(later())
    assert await asyncio.to_thread(user) is None
    assert await anext(made) == ("ann", None, "ann")
    await made.aclose()
    done.set()
    assert [await bodys_task, await background] == ["ann", "ann"]


async def test_a_reader_that_hands_the_generator_on_is_not_in_its_request():
    go = asyncio.Event()

    async def generator():
        with bagtag.request(user_id="ann"):
            yield user()
            await go.wait()
            yield user()

    made = generator()
    await anext(made)
    rest = asyncio.ensure_future(anext(made))
    await asyncio.sleep(0)
    assert user() is None
    go.set()
    assert await rest == "ann"
    await made.aclose()


def test_bound_work_and_other_tasks_keep_their_own_request_in_the_body():
    with bagtag.request(user_id="ben"):
        bound, stream = bagtag.bind(user), bagtag.bind(user() for _ in "ab")
        context = copy_context()
    next(stream)

    async def main():
        return await asyncio.get_running_loop().create_task(auser(), context=context), await auser()

    def generator():
        with bagtag.request(user_id="ann"):
            yield bound(), next(stream), *asyncio.run(main())

    assert list(generator()) == [("ben", "ben", "ben", "ann")]


def test_detached_in_a_generator_does_not_detach_the_reader():
    def generator():
        with bagtag.detached():
            yield user()
            yield user()

    with bagtag.request(user_id="ann"):
        assert [(inside, user()) for inside in generator()] == [(None, "ann")] * 2


async def test_a_context_manager_lends_its_request():
    def helper():
        with bagtag.request(user_id="cy"):
            yield

    @contextlib.contextmanager
    def by_delegation():
        yield from helper()

    with signed_in("ann"):
        assert user() == "ann"
    async with asigned_in("ben"):
        assert await asyncio.create_task(auser()) == "ben"
    with by_delegation():
        assert user() == "cy"
    assert user() is None


@pytest.fixture
def _lent():
    with bagtag.request(user_id="ann"):
        yield


@pytest.fixture
async def _lent_by_an_async_fixture():
    with bagtag.request(user_id="ben"):
        yield


@pytest.mark.usefixtures("_lent")
def test_a_fixture_lends_its_request():
    assert user() == "ann"


@pytest.mark.usefixtures("_lent_by_an_async_fixture")
async def test_an_async_fixture_lends_its_request():
    assert user() == "ben"


def test_starlette_reads_a_plain_generator_on_several_threads():
    from starlette.applications import Starlette
    from starlette.responses import StreamingResponse
    from starlette.routing import Route
    from starlette.testclient import TestClient

    app = Starlette(routes=[Route("/", lambda request: StreamingResponse(plain("ann")))])
    assert TestClient(app).get("/").text == "ann" * 3


async def test_abandoned_generators_leave_nothing_behind():
    async def generator():
        with bagtag.request(user_id="ann") as context:
            contexts.append(weakref.ref(context))
            yield

    contexts = []
    for _ in range(200):
        async for _ in generator():
            break
        assert user() is None
        await asyncio.sleep(0)
    while scope.generator_scopes:
        await asyncio.sleep(0)
    gc.collect()
    assert sum(context() is not None for context in contexts) < 5


async def test_a_block_opened_from_the_body_still_wins_after_its_tasks_have_started_others():
    async def spawn():
        return await asyncio.create_task(auser())

    async def for_ben():
        with bagtag.request(user_id="ben"):
            return await asyncio.create_task(spawn()), user()

    async def generator():
        with bagtag.request(user_id="ann"):
            yield await for_ben(), user()

    assert [chunk async for chunk in generator()] == [(("ben", "ben"), "ann")]


@pytest.mark.parametrize("way", ["arun", "astream"])
@pytest.mark.parametrize("framework", [PydanticAI, LangGraph])
async def test_an_agent_runs_in_the_generators_request(framework, way, bagtag_spans):
    agent = framework(lambda carrier: carrier.request_context.user_id)

    async def answer(name):
        with bagtag.request(request_id=name, user_id=name):
            yield
            if way == "arun":
                yield await agent.arun(Carrier())
            else:
                async for chunk in agent.astream(Carrier()):
                    yield chunk

    async def read(name):
        assert {user() async for _ in answer(name)} == {None}

    await asyncio.gather(read("ann"), read("ben"))
    found = {(span.attributes["bagtag.request_id"], span.attributes["user.id"]) for span in bagtag_spans}
    assert found == {("ann", "ann"), ("ben", "ben")}
    assert len(bagtag_spans.runs) == len({span.context.trace_id for span in bagtag_spans}) == 2
