import asyncio
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context

import pytest
from opentelemetry import baggage, trace

import bagtag
from bagtag import RequestContext

mine = ContextVar("mine")


def user():
    return bagtag.current().user_id


def test_scopes_nest_and_unwind():
    with bagtag.request(user_id="u", tags="a") as outer:
        with bagtag.request(tags="b", metadata={"k": 1}) as inner:
            assert bagtag.current() is inner
            assert (inner.request_id, inner.user_id, inner.tags) == (outer.request_id, "u", ("a", "b"))
        assert bagtag.current() is outer
    assert not bagtag.current()


def test_keywords_are_laid_over_a_given_context():
    given = RequestContext(user_id="u", tags="a", metadata={"k": 1})
    with bagtag.request(given, session_id=7, tags="b", metadata={"j": 2}, user_id=None) as context:
        assert (context.user_id, context.session_id, context.tags) == ("u", "7", ("a", "b"))
        assert context.metadata == {"k": 1, "j": 2}


def test_only_the_request_id_is_in_ordinary_baggage():
    with bagtag.request(request_id="r", user_id="u", tags="a"):
        assert dict(baggage.get_all()) == {"bagtag.request_id": "r"}
    assert not baggage.get_all()


def test_a_misuse_says_what_to_write():
    with pytest.raises(TypeError, match=r"request\(request_id="):
        bagtag.request("req-1")


@bagtag.request(user_id="u")
def plain():
    return bagtag.current()


@bagtag.request(user_id="u")
async def coroutine():
    await asyncio.sleep(0)
    return bagtag.current()


@bagtag.request(user_id="u")
def generator():
    yield bagtag.current()


@bagtag.request(user_id="u")
async def async_generator():
    yield bagtag.current()


async def test_a_decorated_function_keeps_its_kind_and_gets_a_new_id_each_call():
    assert inspect.iscoroutinefunction(coroutine)
    assert inspect.isgeneratorfunction(generator)
    assert inspect.isasyncgenfunction(async_generator)
    assert pickle.loads(pickle.dumps(coroutine)) is coroutine
    seen = [plain(), plain(), await coroutine(), *generator(), *[c async for c in async_generator()]]
    assert {context.user_id for context in seen} == {"u"}
    assert len({context.request_id for context in seen}) == 5
    assert not bagtag.current()


async def test_a_method_can_be_decorated():
    class Service:
        @bagtag.request(user_id="u")
        async def handle(self, value):
            return self, value, user()

    service = Service()
    assert await service.handle(1) == (service, 1, "u")


def test_a_decorated_generator_keeps_the_whole_protocol():
    @bagtag.request(user_id="u")
    def echo():
        try:
            sent = yield user()
            yield sent
        except KeyError:
            yield "caught"
        return "returned"

    stream = echo()
    assert [next(stream), user(), stream.send("hi"), stream.throw(KeyError())] == ["u", None, "hi", "caught"]
    with pytest.raises(StopIteration, match="returned"):
        next(stream)


async def test_the_applications_own_variables_flow_both_ways():
    @bagtag.request()
    async def stream():
        yield mine.get(None)
        yield mine.get(None)
        yield mine.get(None)
        mine.set("from the stream")
        yield None

    first, second = [], []
    made = stream()
    token = mine.set(first)
    assert await anext(made) is first
    mine.set(second)
    assert await anext(made) is second
    mine.reset(token)
    assert await anext(made) is None
    await anext(made)
    assert mine.get() == "from the stream"


async def test_a_span_held_across_a_yield_closes_quietly_from_another_task(bagtag_spans, caplog):
    @bagtag.request(user_id="u")
    async def stream():
        with trace.get_tracer(__name__).start_as_current_span("held"):
            yield 1
            yield 2

    made = stream()
    await anext(made)
    assert not trace.get_current_span().is_recording()
    await asyncio.create_task(made.aclose())
    assert [span.attributes["user.id"] for span in bagtag_spans] == ["u"]
    assert not caplog.records


@pytest.mark.parametrize("ending", ["closed", "drained"])
async def test_a_scope_in_a_generator_that_ends_elsewhere_applies_nowhere(ending):
    async def stream():
        with bagtag.request(request_id="r", user_id="u"):
            yield 1

    async def drain():
        async for _ in made:
            pass

    made = stream()
    await anext(made)
    await asyncio.create_task(made.aclose() if ending == "closed" else drain())
    assert not bagtag.current()
    assert not baggage.get_all()
    with bagtag.request() as following:
        assert (following.user_id, following.parent_id) == (None, None)
        assert following.request_id != "r"


def test_closing_a_generator_late_does_not_bring_back_the_scope_around_it():
    def stream():
        with bagtag.request(user_id="inner"):
            yield 1

    with bagtag.request(user_id="outer"):
        made = stream()
        next(made)
    assert user() is None
    with bagtag.request(user_id="next"):
        made.close()
        assert user() == "next"
    assert user() is None


async def test_a_task_keeps_its_request_but_passes_none_of_it_to_new_jobs():
    go = asyncio.Event()

    async def worker():
        await go.wait()
        with bagtag.request() as job:
            pass
        return user(), job

    with bagtag.request(request_id="first", user_id="u", tags="a"):
        task = asyncio.create_task(worker())
    go.set()
    own, job = await task
    assert own == "u"
    assert (job.user_id, job.tags, job.parent_id) == (None, (), None)
    assert job.request_id != "first"


def test_bind_brings_an_ended_scope_along():
    def job():
        with bagtag.request(tags="job") as context:
            return context.user_id

    with bagtag.request(user_id="u"):
        bound, copied = bagtag.bind(job), copy_context()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(bound).result() == "u"
    assert copied.run(job) is None


def test_detached_has_no_request_and_no_span(bagtag_spans):
    with bagtag.request(user_id="u"), trace.get_tracer(__name__).start_as_current_span("outer"):
        with bagtag.detached():
            assert (user(), bagtag.trace_id(), dict(baggage.get_all())) == (None, None, {})
        assert user() == "u"
        assert bagtag.trace_id()
