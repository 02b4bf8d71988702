"""One `begin` function traces a call of any shape, and the call behaves as it did."""

import asyncio
import functools
import inspect
import traceback
import warnings
from contextlib import asynccontextmanager, contextmanager

import pytest

import bagtag
from bagtag import guard
from bagtag.compat.patching import Patches
from bagtag.tracing import wrappers
from bagtag.tracing.operations import Run
from bagtag.tracing.records import RunInfo
from tests.support.spans import outcomes


def who():
    return bagtag.current().user_id, bagtag.current().agent_id


def hidden(function):
    return functools.wraps(function)(lambda *args: function(*args))


class Feed:
    """An async stream that is also a context manager and has a method, as model clients return."""

    async def __aiter__(self):
        yield who()
        yield who()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        pass

    async def result(self):
        return who()


class Library:
    def method(self):
        return who()

    @classmethod
    def class_method(cls):
        return who()

    @staticmethod
    def static_method():
        return who()

    async def coroutine(self):
        return who()

    @hidden
    async def decorated(self):
        return who()

    def generator(self):
        yield who()

    @classmethod
    async def async_generator(cls):
        yield who()

    @contextmanager
    def block(self):
        yield who()

    @asynccontextmanager
    async def async_block(self):
        yield who()

    async def feed(self):
        return Feed()

    def discreet(self, secret):
        del secret
        raise KeyError

    async def discreet_coroutine(self, secret):
        del secret
        raise KeyError

    def deprecated(self):
        warnings.warn("use another", DeprecationWarning, stacklevel=2)

    async def deprecated_coroutine(self):
        warnings.warn("use another", DeprecationWarning, stacklevel=2)


def begin(instance, args, kwargs):
    return Run(RunInfo(name="traced", framework="toy"))


@pytest.fixture
def patches(bagtag_spans):
    patches = Patches()
    yield patches
    patches.undo()


async def result_of(made):
    if inspect.isawaitable(made):
        return await made
    if inspect.isgenerator(made):
        return list(made).pop()
    if inspect.isasyncgen(made):
        return [chunk async for chunk in made].pop()
    if hasattr(made, "__enter__"):
        with made as value:
            return value
    return made


@pytest.mark.parametrize(
    "name",
    [
        "method",
        "class_method",
        "static_method",
        "coroutine",
        "decorated",
        "generator",
        "async_generator",
        "block",
    ],
)
async def test_each_shape_is_one_run_and_keeps_its_kind(name, patches, bagtag_spans):
    def kind():
        function = getattr(Library(), name)
        tests = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        return [test(function) for test in tests], inspect.signature(function)

    before, original = kind(), vars(Library)[name]
    wrappers.trace(patches, (Library, name), begin)
    with bagtag.request(user_id="ann"):
        assert await result_of(getattr(Library(), name)()) == ("ann", "traced")
        assert who() == ("ann", None)
    assert (outcomes(bagtag_spans), kind()) == (["completed"], before)
    patches.undo()
    assert vars(Library)[name] is original


async def test_a_block_runs_in_the_request_that_made_it(patches, bagtag_spans):
    wrappers.trace(patches, (Library, "async_block"), begin)
    with bagtag.request(user_id="ann"):
        block = Library().async_block()
    with bagtag.request(user_id="bob"):
        with pytest.raises(KeyError):
            async with block as seen:
                raise KeyError
        assert (seen, who()) == (("ann", "traced"), ("bob", None))
    assert outcomes(bagtag_spans) == ["failed"]


async def test_an_async_stream_object_ends_in_each_way(patches, bagtag_spans):
    wrappers.trace(patches, (Library, "feed"), begin, wrappers.stream_object(ends_with=["result"]))
    with bagtag.request(user_id="ann"):
        read, asked, left = [await Library().feed() for _ in range(3)]
    assert [(chunk, who()) async for chunk in read] == [(("ann", "traced"), (None, None))] * 2
    assert await asyncio.create_task(asked.result()) == ("ann", "traced")
    async with left as entered:
        assert isinstance(entered, Feed)
        assert not hasattr(entered, "__iter__")
    assert outcomes(bagtag_spans) == ["completed", "completed", "cancelled"]


@pytest.mark.parametrize("shape", [None, wrappers.stream_object()])
@pytest.mark.parametrize("name", ["discreet", "discreet_coroutine"])
async def test_a_traceback_has_no_argument_that_the_library_kept_out_of_it(name, shape, patches):
    wrappers.trace(patches, (Library, name), begin, shape)
    for args, kwargs in ((["4111"], {}), ([], {"secret": "4111"})):
        with pytest.raises(KeyError) as caught:
            await result_of(getattr(Library(), name)(*args, **kwargs))
        frames = [frame for frame, _ in traceback.walk_tb(caught.tb) if frame.f_code.co_filename != __file__]
        assert frames
        assert "4111" not in repr([frame.f_locals for frame in frames])


def test_a_block_within_a_generator_is_not_its_readers(patches, bagtag_spans):
    wrappers.trace(patches, (Library, "block"), begin)

    def chunks():
        with Library().block():
            yield who()
            yield who()

    with bagtag.request(user_id="ann"):
        assert [(chunk, who()) for chunk in chunks()] == [(("ann", "traced"), ("ann", None))] * 2
    assert outcomes(bagtag_spans) == ["completed"]


async def test_a_warning_still_names_the_caller(patches):
    wrappers.trace(patches, (Library, "deprecated"), begin)
    wrappers.trace(patches, (Library, "deprecated_coroutine"), begin)
    with pytest.warns(DeprecationWarning, match="use another") as caught:
        Library().deprecated()
        await Library().deprecated_coroutine()
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_a_hook_that_has_moved_or_that_fails_costs_itself_alone(patches, bagtag_spans, monkeypatch):
    monkeypatch.setattr(guard, "strict", False)
    wrappers.trace(patches, f"{__name__}:Library.gone", begin)
    wrappers.trace(patches, f"{__name__}:Library.method", lambda *call: 1 / 0)
    wrappers.trace(patches, f"{__name__}:Library.class_method", begin)
    assert not patches.require(f"{__name__}:Library._private")
    assert patches.missing == [f"{__name__}:Library.gone", f"{__name__}:Library._private"]
    assert (Library().method(), Library.class_method()) == ((None, None), (None, "traced"))
