"""Enters a scope for a `with` block of the application's, which may lie in a generator."""

from types import FrameType

from bagtag.compat import cpython
from bagtag.context.scope import STREAMS_MODULE, GeneratorScope, Scope

_ENTERING = ("__enter__", "__aenter__", "enter_context", "enter_async_context")

# These run a generator up to its `yield` in order to set something up for other code.
_FIXTURE_RUNNERS = (
    *("_pytest.", "pluggy.", "pytest_", "anyio.pytest_plugin", "behave.fixture"),
    *("litestar.di", "litestar._kwargs.", "dishka.", "fast_depends.", "taskiq_dependencies."),
)
_FIXTURE_METHODS_OF_ANYIO = ("_run_tests_and_fixtures", "run_asyncgen_fixture")


def enter_block(scope: Scope) -> Scope:
    """Enter `scope` from an `__enter__` or `__aenter__` method. Returns the scope to exit."""
    frame = _generator_around(cpython.calling_frame(1))
    if frame is not None:
        scope = GeneratorScope(scope, frame)
    scope.__enter__()
    return scope


def _generator_around(frame: FrameType | None) -> FrameType | None:
    """The generator whose body holds the `with` statement, looking through context managers."""
    while frame is not None:
        caller = frame.f_back
        if frame.f_code.co_name in _ENTERING:
            frame = caller
        elif caller is None or not cpython.is_generator(frame) or _lends(caller):
            return None
        elif caller.f_code.co_name in _ENTERING or cpython.is_in_yield_from(caller):
            frame = caller
        else:
            return frame
    return None


def _lends(reader: FrameType) -> bool:
    """Whether `reader` wants what the generator sets: it runs a fixture, or isolates the generator itself."""
    module = str(reader.f_globals.get("__name__"))
    if module.startswith("anyio._backends."):
        return reader.f_code.co_name in _FIXTURE_METHODS_OF_ANYIO
    return module == STREAMS_MODULE or module.startswith(_FIXTURE_RUNNERS)
